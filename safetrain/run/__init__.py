"""`python -m safetrain.run train.py ARGS`: protects a script that is not edited at all."""
