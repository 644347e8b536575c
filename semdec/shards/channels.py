"""These functions compute statistics of feature vectors that are robust to a few outliers."""

import numpy as np

# For a normal distribution, the standard deviation is this many times the median absolute deviation.
_STD_PER_MEDIAN_DEVIATION = 1.4826
# A channel is faint if its scale is this many times smaller than that of a typical channel.
_FAINT_RATIO = 1000
# A faint channel's scale is measured without this share of its largest deviations, which normalizing clips.
_CLIPPED_SHARE = 0.01
# Values that differ by at most this fraction of their size may differ only by the rounding errors of fp32.
_ROUNDING_NOISE = 16 * float(np.finfo(np.float32).eps)
# A model folder stores weights that are divided by the scale, and they must stay finite in fp32.
_MIN_SCALE = 1e-30

MAX_NORMALIZED_VALUE = 8
"""The floor on a channel's scale aims to keep its largest normalized value within this bound."""
SAME_NORM_RATIO = 1.02
"""Two norms whose ratio is within this factor count as equal. Vectors that were normalized in bf16 differ by 1%."""


def centre_and_scale(vectors: np.ndarray, has_mixed_units: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return a robust centre (H,) and scale (H,) for N vectors with H channels, given as (N, H).

    A channel's centre is its median. Its scale comes from the median of its nonzero deviations from that centre, which
    also suits sparse channels. The scale has a floor, because normalizing a nearly constant channel would otherwise
    make its rare values and its rounding errors dominate the other channels.

    A faint channel of a pretrained encoder is a dead one, and the floor keeps it small. With `has_mixed_units`, as in
    a user's own features, it may be in another unit, so it gets its own scale unless it varies only by rounding.
    """
    centre = np.median(vectors, axis=0).astype(np.float32)
    deviations = np.sort(np.abs(vectors - centre), axis=0).astype(float)
    zero_counts = (deviations == 0).sum(0)
    middle_of_nonzero = (zero_counts + len(vectors) - 1) // 2
    scale = _STD_PER_MEDIAN_DEVIATION * deviations[middle_of_nonzero, np.arange(len(centre))]

    varies = scale > 0
    largest_deviation = deviations[-1]
    has_signal = largest_deviation > _ROUNDING_NOISE * np.abs(centre)
    reference_scales = scale[has_signal if has_signal.any() else varies]
    typical_scale = np.median(reference_scales) if varies.any() else np.abs(centre).max() or 1.0
    faint_scale = typical_scale / _FAINT_RATIO
    floor = np.clip(largest_deviation / MAX_NORMALIZED_VALUE, faint_scale, typical_scale)
    if has_mixed_units:
        own_floor = deviations[int((1 - _CLIPPED_SHARE) * (len(vectors) - 1))] / MAX_NORMALIZED_VALUE
        floor = np.where(has_signal & (np.maximum(scale, own_floor) < faint_scale), own_floor, floor)
    return centre, np.where(varies, np.maximum(scale, floor), typical_scale).clip(min=_MIN_SCALE).astype(np.float32)


def is_faint(scale: np.ndarray) -> np.ndarray:
    """Return a mask of the channels whose scale (H,) is below the floor that holds without `has_mixed_units`."""
    margin = 0.99  # for a scale that is at the floor, but was rounded down
    return scale < margin * np.quantile(scale, 0.5, method="lower") / _FAINT_RATIO


def common_norm(vectors: np.ndarray) -> float:
    """Return the L2 norm that all of the vectors (N, H) have in common, or 0 if their norms differ."""
    norms = np.linalg.norm(vectors.astype(float), axis=1)
    return float(np.median(norms)) if norms.max() <= SAME_NORM_RATIO * norms.min() else 0.0
