"""Deterministic dropout. A token's masks come from a hash, so they are the same on any rank and in any micro-batch.

No random numbers are drawn during training. Each dropout site, which is one call of dropout in the forward pass, has a
long precomputed random mask in a `MaskBank`. A token's mask is the slice of it that starts at the token's hash.
"""

from collections.abc import Collection
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from semdec.device.layout import Layout, windows
from semdec.hashing import SPLITMIX_INCREMENT, SPLITMIX_MULTIPLIERS

_NUM_OFFSETS = 1 << 16
_SITES_PER_LAYER = 5

MaskBank = dict[float, Tensor]
"""For each dropout rate, a matrix with one long mask for each site. Its values are 0 or 1 / (1 - rate).

Each mask is cyclic, so every channel is dropped at exactly the same rate when averaged over all offsets.
"""


class DropoutScope(IntEnum):
    """The sets of tokens that dropout is applied to. The value is hashed, so each scope gets independent masks."""

    DECODER = 0
    MEMORY = 1
    Y_ENCODER = 2


def make_mask_bank(rates: Collection[float], layers: int, width: int, like: Tensor) -> MaskBank:
    """Precompute masks for the nonzero `rates`, for models with up to this many layers and up to this width.

    The masks have the dtype and the device of `like`.
    """
    mask_bank = {}
    for rate in rates:
        if rate:
            is_kept = _cyclic_permutations(layers, width) >= rate * _NUM_OFFSETS
            mask_bank[rate] = torch.from_numpy(is_kept / (1 - rate)).to(like)
    return mask_bank


@lru_cache(maxsize=2)
def _cyclic_permutations(layers: int, width: int) -> np.ndarray:
    """Return a fixed random permutation for each site, extended cyclically so that `width` values follow any offset."""
    indices = np.arange(_NUM_OFFSETS + width - 1) % _NUM_OFFSETS
    sites = range(_SITES_PER_LAYER * layers)
    return np.array([np.random.RandomState(site).permutation(_NUM_OFFSETS)[indices] for site in sites], np.uint16)


@dataclass(frozen=True)
class Dropout:
    """A `Dropout` holds everything that determines the dropout masks of one micro-batch."""

    mask_bank: MaskBank
    seed_and_step: Tensor
    """The run's seed and the step number, (2,)."""
    batch_indices: Tensor
    """The index of each sample in the global batch."""

    @staticmethod
    def from_torch_rng(mask_bank: MaskBank, samples: int, device: torch.device) -> "Dropout":
        """Create the dropout for a module that is used outside a training run, seeded from torch's generator."""
        return Dropout(
            mask_bank=mask_bank,
            seed_and_step=torch.randint(2**62, (2,), device=device),
            batch_indices=torch.arange(samples, device=device),
        )

    def masks(self, scope: DropoutScope, layout: Layout, rate: float) -> "Masks | None":
        """Return the masks for the tokens of `layout`, or None if the rate is 0."""
        if not rate:
            return None
        seed, step = self.seed_and_step.unbind()
        sample_hashes = hash_on_device(seed, step, int(scope), self.batch_indices)
        token_hashes = hash_on_device(sample_hashes[layout.sequence_indices], layout.positions)
        return Masks(self.mask_bank, token_hashes & (_NUM_OFFSETS - 1), rate)


class Masks:
    """A `Masks` object applies dropout to N packed tokens during one forward pass.

    Each call uses the next site of the mask bank, so the order of the calls determines the masks.
    """

    def __init__(self, mask_bank: MaskBank, token_offsets: Tensor, rate: float) -> None:
        self._mask_bank = mask_bank
        self._token_offsets = token_offsets
        self._rate = rate
        self._next_site = 0

    def __call__(self, x: Tensor) -> Tensor:
        """Drop single channels of x (N, width), or whole heads of x (N, heads, head width)."""
        mask = self._next_mask(self._rate, width=x.shape[1])
        return x * (mask if x.dim() == 2 else mask[:, :, None])

    def drop_tokens(self, x: Tensor) -> Tensor:
        """Drop whole tokens of x (N, width), at half the rate."""
        return x * self._next_mask(self._rate / 2, width=1)

    def _next_mask(self, rate: float, width: int) -> Tensor:
        site_mask = self._mask_bank[rate][self._next_site]
        self._next_site += 1
        return windows(site_mask, self._token_offsets, width)


def no_dropout(x: Tensor) -> Tensor:
    return x


def hash_on_device(*parts: Tensor | int) -> Tensor:
    """Compute the same hash as `semdec.hashing.hash_integers` with torch, which has only signed 64-bit arithmetic."""
    state = torch.zeros_like(parts[0])  # type: ignore[arg-type]
    for part in parts:
        state = state + part + _as_signed(SPLITMIX_INCREMENT)
        state = (state ^ _logical_shift_right(state, 30)) * _as_signed(SPLITMIX_MULTIPLIERS[0])
        state = (state ^ _logical_shift_right(state, 27)) * _as_signed(SPLITMIX_MULTIPLIERS[1])
        state = state ^ _logical_shift_right(state, 31)
    return state


def _as_signed(constant: int) -> int:
    """Return the int64 with the same bits as an unsigned 64-bit constant whose top bit is set."""
    return constant - 2**64


def _logical_shift_right(x: Tensor, bits: int) -> Tensor:
    """Shift an int64 tensor right and fill in zeros, where `>>` alone would copy the sign bit."""
    return (x >> bits) & ((1 << (64 - bits)) - 1)
