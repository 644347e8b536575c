"""The two forms in which a run is stored: checkpoints to resume from, and a model folder to use."""
