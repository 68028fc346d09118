# Detection scenes composed of the real digits.
_target_: safetrain_recipes.data.DigitScenes
root: null
train_scenes: 20000
val_scenes: 400
max_digits: 3
