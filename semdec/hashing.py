"""Stateless random numbers. Each is a hash of what it is for, so any rank can compute it, in any order."""

import numpy as np
from numpy.typing import ArrayLike

# The constants of SplitMix64.
SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15
SPLITMIX_MULTIPLIERS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def hash_integers(*parts: ArrayLike) -> np.ndarray:
    """Hash integers or arrays of integers, which are broadcast together, to an array of random uint64 values.

    It applies SplitMix64's mixing function once for each part. Stored runs depend on its exact output.
    """
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = state + np.asarray(part).astype(np.uint64) + SPLITMIX_INCREMENT
        state = (state ^ (state >> 30)) * SPLITMIX_MULTIPLIERS[0]
        state = (state ^ (state >> 27)) * SPLITMIX_MULTIPLIERS[1]
        state ^= state >> 31
    return state
