# Your images with Pascal VOC XML annotations.
_target_: safetrain_recipes.data.Voc
root: null
classes: null  # the allowed names, in order; the names found by default
keep_difficult: true
val_fraction: 0.2  # held out when the data has no split of its own
skip_bad: false
