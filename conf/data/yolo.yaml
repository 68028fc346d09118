# Your images with YOLO label files. `root` is their folder, a data.yaml or a CSV of pairs.
_target_: safetrain_recipes.data.Yolo
root: null
classes: null  # names in the order of their numbers; from data.yaml or classes.txt by default
val_fraction: 0.2  # held out when the data has no split of its own
skip_bad: false
