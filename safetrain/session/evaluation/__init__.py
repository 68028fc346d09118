"""The model outside its training steps: evaluation, validation and export."""
