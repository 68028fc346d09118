"""What the user is told: incidents, their log, and all advice."""
