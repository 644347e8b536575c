"""Dropout whose masks follow from each token's key, and so are the same on any rank and in any micro-batch."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from semdec.device.layout import Layout, windows
from semdec.hashing import MULTIPLIERS, STEP

_KEYS = 1 << 16
_SITES_PER_LAYER = 5

MaskBank = dict[float, Tensor]
"""For each rate, a ring of scaled draws for each site. A mask is a window on one, so every column is fair."""


class Part(IntEnum):
    DECODER, MEMORY, Y = range(3)


def make_mask_bank(rates: Collection[float], layers: int, width: int, like: Tensor) -> MaskBank:
    """For masks of up to this width, in up to this many layers."""
    return {
        rate: torch.from_numpy((_draws(layers, width) >= rate * _KEYS) / (1 - rate)).to(like) for rate in rates if rate
    }


@lru_cache(maxsize=2)
def _draws(layers: int, width: int) -> np.ndarray:
    around, sites = np.arange(_KEYS + width - 1) % _KEYS, range(_SITES_PER_LAYER * layers)
    return np.array([np.random.RandomState(site).permutation(_KEYS)[around] for site in sites], np.uint16)


@dataclass(frozen=True)
class Dropout:
    """A micro-batch's. A token's key is a hash of the seed, the step, its sample's place and its position."""

    mask_bank: MaskBank
    seed_and_step: Tensor
    places: Tensor
    """(B,): in the global batch."""

    @staticmethod
    def drawn(mask_bank: MaskBank, samples: int, device: torch.device) -> "Dropout":
        """For a module outside a run: its seed comes from torch's generator."""
        return Dropout(mask_bank, torch.randint(2**62, (2,), device=device), torch.arange(samples, device=device))

    def masks(self, part: Part, layout: Layout, rate: float) -> "Masks | None":
        if not rate:
            return None
        samples = hashed_on_device(*self.seed_and_step.unbind(), int(part), self.places)
        return Masks(self.mask_bank, hashed_on_device(samples[layout.owners], layout.positions) & _KEYS - 1, rate)


class Masks:
    """For one forward pass over some packed tokens. Each call is the next site of dropout, with masks of its own."""

    def __init__(self, mask_bank: MaskBank, keys: Tensor, rate: float) -> None:
        self._mask_bank, self._keys, self._rate, self._site = mask_bank, keys, rate, -1

    def __call__(self, x: Tensor) -> Tensor:
        """Drop elements of (N, width), or whole heads of (N, heads, D)."""
        mask = self._next(self._rate, x.shape[1])
        return x * (mask if x.dim() == 2 else mask[:, :, None])

    def tokens(self, x: Tensor) -> Tensor:
        """Drop whole rows of (N, width), at half the rate."""
        return x * self._next(self._rate / 2, 1)

    def _next(self, rate: float, width: int) -> Tensor:
        self._site += 1
        return windows(self._mask_bank[rate][self._site], self._keys, width)


def unmasked(x: Tensor) -> Tensor:
    return x


def hashed_on_device(*parts: Tensor | int) -> Tensor:
    """`semdec.hashing.hashed` on the device, which has only signed integers."""

    def shifted(x: Tensor, bits: int) -> Tensor:
        return x >> bits & (1 << 64 - bits) - 1

    state = torch.zeros_like(parts[0])  # type: ignore[arg-type]
    for part in parts:
        state = state + part + (STEP - 2**64)
        state = (state ^ shifted(state, 30)) * (MULTIPLIERS[0] - 2**64)
        state = (state ^ shifted(state, 27)) * (MULTIPLIERS[1] - 2**64)
        state = state ^ shifted(state, 31)
    return state
