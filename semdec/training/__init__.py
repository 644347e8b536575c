"""This package runs a training job. Start reading at `loop.py`, and see `start.py` for how the job is assembled."""
