"""Moves weights, optimizers, schedulers and the EMA as one."""
