"""These functions copy what a program yields, because it may overwrite the same dict or buffer with its next item."""

import array
import copy
import io
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from semdec.errors import SemdecError, first_line

_IMMUTABLE_TYPES = frozenset({float, int, str, bytes, bool, type(None)})


def iter_snapshots(items: Iterable[Any], name: str) -> Iterator[Any]:
    """Yield each item as it is at its turn. An error calls an item by `name` and its number.

    A list, a tuple or an array holds all its items at once, so those are not copied.
    """
    if type(items) in (list, tuple) or hasattr(items, "__array__"):
        yield from items
    else:
        for number, item in enumerate(items, 1):
            yield _snapshot(item, f"{name} {number}")


def _snapshot(value: Any, location: str) -> Any:
    """Copy containers, arrays, tensors, pictures and buffers to any depth. Return any other value as it is."""
    if isinstance(value, Mapping):
        return {key: _snapshot(item, location) for key, item in value.items()}
    is_object_array = isinstance(value, np.ndarray) and value.ndim and value.dtype.kind == "O"
    if is_object_array or isinstance(value, list | tuple | deque):
        items = [item if type(item) in _IMMUTABLE_TYPES else _snapshot(item, location) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    if isinstance(value, np.memmap) and value.mode == "r":  # a copy would move a large corpus from disk to memory
        return value
    if isinstance(value, io.BytesIO | array.array):
        return copy.copy(value)
    if isinstance(value, memoryview):
        return np.array(value).data
    if hasattr(value, "detach") and hasattr(value, "clone"):  # a torch tensor
        clone = value.detach().clone()
        vars(clone).update(vars(value))  # `TrainedModel.encode` notes on a tensor which problem it came from
        return clone
    if hasattr(value, "getbands"):
        return _copy_picture(value, location)
    is_buffer = isinstance(value, bytearray) or (hasattr(value, "__array__") and hasattr(value, "copy"))
    return value.copy() if is_buffer else value


def _copy_picture(picture: Any, location: str) -> Any:
    """Copy a PIL image, which decodes it if it has only been opened."""
    try:
        return picture.copy()
    except (OSError, ValueError, SyntaxError) as error:
        raise SemdecError(
            f"cannot read the picture of {location}: {first_line(error)}.", "Save it again, or leave it out."
        ) from error
