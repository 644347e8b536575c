"""Leaving the weights that semdec never runs, such as Whisper's decoder, out of an exported copy of an encoder."""

from pathlib import Path

import xxhash
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from semdec.files import atomic_replace

_WEIGHTS_FILE = "model.safetensors"


def trim_weights(folder: Path, used_part: nn.Module) -> None:
    """Rewrite a model's weights in `folder` with only those of `used_part`.

    A tensor is recognized by its values, because transformers renames some as it loads them. The file stays whole
    unless it has every tensor of that part unchanged.
    """
    path = folder / _WEIGHTS_FILE
    if not path.is_file():
        return
    used = set(map(_hash, used_part.state_dict().values()))
    stored = load_file(path)
    hashes = {name: _hash(tensor) for name, tensor in stored.items()}
    if used < set(hashes.values()):
        with atomic_replace(path) as temporary_path:
            save_file({name: stored[name] for name in stored if hashes[name] in used}, temporary_path, {"format": "pt"})


def _hash(tensor: Tensor) -> int:
    return xxhash.xxh3_64_intdigest(tensor.detach().float().flatten().numpy().tobytes())
