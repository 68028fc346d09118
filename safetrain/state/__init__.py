"""What a step reads and changes: an index of its weights, snapshots, nests of tensors, and their storage."""
