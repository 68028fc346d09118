"""All that a training loop's owner sees of safetrain."""
