"""A step as a function: run it, read its health, put everything back, and run it again."""
