"""Checkpoints and weight files on disk."""
