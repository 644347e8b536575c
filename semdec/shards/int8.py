"""Data B in eight bits.

Some encoders put values a hundred times the usual size into a few channels. One scale for a token or a tensor would
round all the other channels to nothing, so each channel of each sample has its own centre and step.
"""

import numpy as np
import torch
from torch import Tensor


def quantize(b: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """(L, H) to int8 (L, H), and (2, H) of this float type: the centres and the steps."""
    centre = ((b.max(0) + b.min(0)) / 2).astype(dtype)
    step = np.nextafter((np.abs(b - centre).max(0) / 127).astype(dtype), dtype.type(np.inf))  # rounded up
    return np.rint((b - centre) / step).astype(np.int8), np.stack([centre, step])


def dequantize(b: Tensor, centre: Tensor, step: Tensor) -> Tensor:
    """In the type of the centres."""
    largest = torch.finfo(centre.dtype).max
    return torch.addcmul(centre.float(), b, step).clamp_(-largest, largest).to(centre.dtype)
