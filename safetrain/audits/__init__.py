"""The occasional closer look for faults that leave the loss finite."""
