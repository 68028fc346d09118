"""The host for the Trainer of lightning.pytorch and of pytorch_lightning."""
