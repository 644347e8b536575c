"""What semdec takes from a pretrained model: a source of features, and a vocabulary to write with."""
