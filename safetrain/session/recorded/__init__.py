"""The steps of a loop that runs everything itself, and of which there is only a recording."""
