"""Copies of all that a step may change, and putting it back."""
