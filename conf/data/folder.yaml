# Your images, in a folder per class. The generative recipes also take one flat folder.
_target_: safetrain_recipes.data.ImageFolder
root: null
classes: null  # the class folders to use, in order; all of them by default
val_fraction: 0.2  # held out when there are no train/ and val/ folders
skip_bad: false
