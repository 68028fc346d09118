"""Saving a run, going on with it, and exporting its model."""
