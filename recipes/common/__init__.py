"""What the recipes share: metrics, pictures, option checks and the run folder."""
