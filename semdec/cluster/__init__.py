"""The processes of a job: finding their ranks, communicating between them, and stopping them together."""
