"""Writing a safetensors file from a thread, beside training.

The library's `save` copies every tensor while it holds the GIL, for seconds, and its `save_file` hides a full disk in
an error of its own.
"""

import json
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from semdec.files import replacing


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """They are fp32 and contiguous. The file appears whole, or not at all."""
    assert all(tensor.dtype == torch.float32 for tensor in tensors.values())
    names = sorted(tensors)
    header: dict[str, object] = {"__metadata__": metadata}
    for name, end in zip(names, accumulate(tensors[name].nbytes for name in names), strict=True):
        header[name] = {"dtype": "F32", "shape": tensors[name].shape, "data_offsets": [end - tensors[name].nbytes, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(tensors[name].numpy().data)
