"""What a step reads and changes: inventory, snapshots, nests of tensors, and their storage."""
