"""Decides whether a step is applied, redone, skipped or the last."""
