"""The third stage: move weights, optimizers, schedulers and the EMA as one."""
