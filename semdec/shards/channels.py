"""These functions compute statistics of feature vectors that are robust to a few outliers."""

import numpy as np

# For a normal distribution, the standard deviation is this many times the median absolute deviation.
_STD_PER_MEDIAN_DEVIATION = 1.4826
# The floor on a channel's scale aims to keep its largest normalized value within this bound.
_MAX_NORMALIZED_VALUE = 8
# No channel is amplified by more than this factor, relative to a typical channel.
_MAX_AMPLIFICATION = 1000

SAME_NORM_RATIO = 1.02
"""Two norms whose ratio is within this factor count as equal. Vectors that were normalized in bf16 differ by 1%."""


def centre_and_scale(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a robust centre (H,) and scale (H,) for N vectors with H channels, given as (N, H).

    A channel's centre is its median. Its scale comes from the median of its nonzero deviations from that centre, which
    also suits sparse channels. The scale has a floor, because normalizing a nearly constant channel would otherwise
    make its rare values and its rounding errors dominate the other channels.
    """
    centre = np.median(vectors, axis=0).astype(np.float32)
    deviations = np.sort(np.abs(vectors - centre), axis=0).astype(float)
    zero_counts = (deviations == 0).sum(0)
    middle_of_nonzero = (zero_counts + len(vectors) - 1) // 2
    scale = _STD_PER_MEDIAN_DEVIATION * deviations[middle_of_nonzero, np.arange(len(centre))]

    varies = scale > 0
    scale_if_all_constant = np.abs(centre).max() or 1.0
    typical_scale = np.median(scale[varies]) if scale.any() else scale_if_all_constant
    largest_deviation = deviations[-1]
    floor = np.clip(largest_deviation / _MAX_NORMALIZED_VALUE, typical_scale / _MAX_AMPLIFICATION, typical_scale)
    return centre, np.where(varies, np.maximum(scale, floor), typical_scale).astype(np.float32)


def common_norm(vectors: np.ndarray) -> float:
    """Return the L2 norm that all of the vectors (N, H) have in common, or 0 if their norms differ."""
    norms = np.linalg.norm(vectors.astype(float), axis=1)
    return float(np.median(norms)) if norms.max() <= SAME_NORM_RATIO * norms.min() else 0.0
