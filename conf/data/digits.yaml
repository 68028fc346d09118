# 1,797 real handwritten digits that need no download. The detector gets scenes made of them.
_target_: safetrain_recipes.data.Digits
root: null
