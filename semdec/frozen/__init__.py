"""What semdec takes from pretrained models: frozen backbones, tokenizers and embedding matrices."""
