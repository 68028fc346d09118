"""What remembers earlier steps, to judge the next."""
