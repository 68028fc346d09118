# The four IDX files in `root`, or else downloaded once from `url`.
_target_: safetrain_recipes.data.FashionMnist
root: null
url: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com
classes: null  # other names, for another data set in the same format
