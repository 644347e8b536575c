"""The ranks of a job: finding them, talking to them, and stopping together."""
