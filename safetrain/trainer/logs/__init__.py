"""Metrics, the progress display and trackers."""
