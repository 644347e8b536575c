"""The training job. `loop.py` tells its story, and the other files are its nouns."""
