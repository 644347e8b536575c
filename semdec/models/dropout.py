"""Dropout whose masks follow from each token's key, and so are the same on any rank and in any micro-batch."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import count

import numpy as np
import torch
from torch import Tensor

from semdec.config import Config
from semdec.hashing import hashed
from semdec.packed import positions_of

_KEYS = 1 << 16


@dataclass(frozen=True)
class DropoutKeys:
    """What picks each token's masks: a hash of the seed, the step, its sample's place in the batch and its position."""

    decoder: Tensor
    memory: Tensor
    y: Tensor

    @staticmethod
    def of(config: Config, step: int, rows: np.ndarray, entries: np.ndarray) -> "DropoutKeys":
        """For the samples at these places in the step's batch, which have these index entries."""

        def keys(part: int, lengths: np.ndarray) -> Tensor:
            samples = np.repeat(hashed(config.train.seed, step, part, rows), lengths)
            return torch.from_numpy((hashed(samples, positions_of(lengths)) % _KEYS).astype(np.int64))

        model = config.model
        inputs = entries["target"] - 1 + (model.uses_a and not model.is_modern)  # whose layers drop in the prefix
        return DropoutKeys(keys(0, inputs), keys(1, model.memory_lengths(entries["source"])), keys(2, entries["y"]))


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

    def tokens(self, x: Tensor) -> Tensor:
        """Drop whole rows of (N, width), at half the rate."""
        return x * _bank(next(self._sites), self._rate / 2, 1, x.device, x.dtype).index_select(0, self._keys)


@lru_cache(maxsize=1024)
def _bank(site: int, rate: float, width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """(_KEYS, width): overlapping windows on one ring of draws. It stays in cache, and every column is fair."""
    kept = np.random.RandomState(site).permutation(_KEYS) >= rate * _KEYS
    ring = np.resize(kept / (1 - rate), _KEYS + width - 1)
    return torch.from_numpy(ring).to(device, dtype).unfold(0, width, 1)
