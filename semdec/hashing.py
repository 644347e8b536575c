"""Randomness without a state: a draw is a hash of what it is for, so any rank can make it, in any order."""

import numpy as np
from numpy.typing import ArrayLike

STEP, MULTIPLIERS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)


def hashed(*parts: ArrayLike) -> np.ndarray:
    """64 random bits for each combination of these integers, which broadcast. It is SplitMix64's mixer, chained.

    Stored runs depend on its values.
    """
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = state + np.asarray(part).astype(np.uint64) + STEP
        state = (state ^ state >> 30) * MULTIPLIERS[0]
        state = (state ^ state >> 27) * MULTIPLIERS[1]
        state ^= state >> 31
    return state
