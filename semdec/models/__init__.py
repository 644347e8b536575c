"""Models and losses: plain modules and functions that know nothing of files or launchers."""
