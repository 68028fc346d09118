"""The loaders' batches: each rank's share, their indices, and the place in an epoch."""
