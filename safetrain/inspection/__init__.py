"""`safetrain inspect`: what is wrong in saved checkpoints. It needs no model code, and runs none of a file's."""
