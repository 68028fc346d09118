"""The second stage: decide whether a step is applied, redone, skipped or the last."""
