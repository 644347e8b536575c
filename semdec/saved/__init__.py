"""This package reads and writes the two stored forms of a run: checkpoints for resuming, and model folders for use."""
