"""Data B can be stored as int8, with a centre and a step size for each channel of each sample.

Some encoders put values a hundred times the typical size into a few channels. A single scale for a token or a tensor
would round all the other channels to zero.
"""

import numpy as np
import torch
from torch import Tensor


def quantize(b: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Quantize L vectors with H channels, given as (L, H).

    Return the int8 values (L, H), and an array (2, H) of the float type `dtype` with the centres and the step sizes.
    """
    centre = ((b.max(0) + b.min(0)) / 2).astype(dtype)
    smallest_step = np.finfo(np.float32).smallest_normal  # a process that has trained may flush anything less to 0
    step = np.maximum(np.abs(b - centre).max(0) / 127, smallest_step).astype(dtype)
    step = np.nextafter(step, dtype.type(np.inf))  # round up, so that no value overflows and no step is 0
    values = np.rint((b - centre) / step).astype(np.int8)
    return values, np.stack([centre, step])


def dequantize(b: Tensor, centre: Tensor, step: Tensor) -> Tensor:
    """Return `centre + b * step` in the dtype of `centre`, clamped to that dtype's finite range."""
    largest = torch.finfo(centre.dtype).max
    return torch.addcmul(centre.float(), b, step).clamp_(-largest, largest).to(centre.dtype)
