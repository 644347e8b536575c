"""What a user learns of a run: its cost beforehand, and its scores and comparisons afterwards."""
