"""Where each channel of some features lies and how far it varies, by statistics that a few wild rows cannot move."""

import numpy as np

_NORMAL = 1.4826  # a normal distribution's standard deviation, over its median deviation
_MOST_UNITS, _MOST_GAIN = 8, 1000
SAME_LENGTH = 1.02
"""Lengths within this factor count as one. Vectors that were normalized in bf16 differ by 1%."""


def centre_and_scale(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of (N, H): each channel's median, and the median of its deviations that are not 0, which suits sparse ones too.

    A channel that is nearly constant gets a floor, or its rare values and its rounding would drown the others.
    """
    centre = np.median(vectors, axis=0).astype(np.float32)
    deviations = np.sort(np.abs(vectors - centre), axis=0).astype(float)
    zeros = (deviations == 0).sum(0)
    scale = _NORMAL * deviations[(zeros + len(vectors) - 1) // 2, np.arange(len(centre))]
    usual = np.median(scale[scale > 0]) if scale.any() else np.abs(centre).max() or 1.0
    floor = np.clip(deviations[-1] / _MOST_UNITS, usual / _MOST_GAIN, usual)
    return centre, np.where(scale > 0, np.maximum(scale, floor), usual).astype(np.float32)


def common_length(vectors: np.ndarray) -> float:
    """The one that all of (N, H) have, or 0."""
    lengths = np.linalg.norm(vectors.astype(float), axis=1)
    return float(np.median(lengths)) if lengths.max() <= SAME_LENGTH * lengths.min() else 0.0
