"""Dropout whose masks follow from each token's key, and so are the same on any rank and in any micro-batch."""

from functools import lru_cache
from itertools import count

import numpy as np
import torch
from torch import Tensor

from semdec.data.layout import DROPOUT_KEYS


class Masks:
    """For one forward pass over some packed tokens. Each call is the next site of dropout, with masks of its own."""

    def __init__(self, keys: Tensor, rate: float) -> None:
        self._keys, self._rate, self._sites = keys, rate, count()

    @staticmethod
    def of(keys: Tensor | None, rate: float, training: bool) -> "Masks | None":
        return Masks(keys, rate) if training and rate and keys is not None else None

    def __call__(self, x: Tensor) -> Tensor:
        """Drop elements of (N, width), or whole heads of (N, heads, D)."""
        mask = _bank(next(self._sites), self._rate, x.shape[1], x.device, x.dtype).index_select(0, self._keys)
        return x * (mask if x.dim() == 2 else mask[:, :, None])


@lru_cache(maxsize=1024)
def _bank(site: int, rate: float, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """(DROPOUT_KEYS, width): overlapping windows on one ring of draws. It stays in cache, and every column is fair."""
    kept = np.random.RandomState(site).permutation(DROPOUT_KEYS) >= rate * DROPOUT_KEYS
    ring = np.resize(kept / (1 - rate), DROPOUT_KEYS + width - 1)
    return torch.from_numpy(ring).to(device, dtype).unfold(0, width, 1)
