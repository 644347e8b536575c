"""This module writes safetensors files from a background thread, without stalling training.

The safetensors library is not used for writing. Its `save` copies every tensor while it holds the GIL, which takes
seconds, and its `save_file` reports a full disk as a `SafetensorError` and not as an `OSError`.
"""

import json
from pathlib import Path

import torch
from torch import Tensor

from semdec.files import atomic_replace


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Write contiguous fp32 tensors to a safetensors file, atomically."""
    assert all(tensor.dtype == torch.float32 for tensor in tensors.values())
    names = sorted(tensors)
    header: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name in names:
        tensor = tensors[name]
        header[name] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)  # Align the tensors' data to 8 bytes.

    with atomic_replace(path) as partial_path, partial_path.open("wb") as file:
        file.write(len(header_bytes).to_bytes(8, "little") + header_bytes)
        for name in names:
            file.write(tensors[name].numpy().data)
