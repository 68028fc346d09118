"""The host for the Trainer of transformers, and its subclasses."""
