"""Storing a run folder: checkpoints, logs and their formats."""
