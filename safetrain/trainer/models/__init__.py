"""The models, optimizers and schedulers that a Trainer holds, and their state."""
