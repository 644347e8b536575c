"""Using a trained model: loading it, writing answers, and the decoder as a PyTorch module."""
