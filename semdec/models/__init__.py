"""The PyTorch modules and their losses. Nothing here depends on files or on how a job is launched."""
