"""The replays that find a fault's cause and its cure."""
