"""Multi-head attention over packed sequences. The projections see real tokens only."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.data.packed import Packed, slots_of, starts_of, to_device

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""Decides who sees whom. Takes queries, keys and values as (N, heads, D), and a dropout rate."""


class Attention(nn.Module):
    """Has the parameters of `nn.MultiheadAttention`, under their names and with their initial scale."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"{heads} heads do not divide a width of {width}")
        self.width, self.heads, self.dropout = width, heads, dropout
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)
        nn.init.zeros_(self.out_proj.bias)

    def forward(self, x: Tensor, attend: Attend, memory: tuple[Tensor, ...] = ()) -> Tensor:
        """Attend from x (N, width) to itself, or to a `memory` that `keys_and_values` made."""
        q, k, v = (*self._project(x, 0, 1), *memory) if memory else self._project(x, 0, 3)
        return self.out_proj(attend(q, k, v, self.dropout if self.training else 0.0).flatten(1))

    def keys_and_values(self, memory: Tensor) -> tuple[Tensor, ...]:
        return self._project(memory, 1, 3)

    def idle_with_one_key(self) -> int:
        """A softmax over one key is constant, so the query and key projections get no gradient. Their size."""
        return 2 * self.width * (self.width + 1)

    def _project(self, x: Tensor, start: int, stop: int) -> tuple[Tensor, ...]:
        rows = slice(start * self.width, stop * self.width)
        projected = F.linear(x, self.in_proj_weight[rows], self.in_proj_bias[rows])
        return projected.unflatten(1, (stop - start, self.heads, -1)).unbind(1)


class PackedAttention:
    """Lets each packed sequence of queries see its own sequence of keys. Built once, used by every layer.

    Sequences within a factor of two in length share one padded call of the fused kernel, so padding
    costs at most a constant factor, and only here.
    """

    def __init__(self, queries: Packed, keys: Packed, causal: bool = False) -> None:
        device = queries.values.device
        size_class = np.ceil(np.log2(np.maximum(queries.lengths, keys.lengths).clip(min=32)))
        present = queries.lengths > 0
        self.causal = causal
        self.groups: list[tuple[tuple[int, ...], tuple[int, ...], Tensor | None]] = []
        q_slots, q_reals, k_slots = [], [], []
        for size in np.unique(size_class[present]):
            group = present & (size_class == size)
            q, q_real = slots_of(starts_of(queries.lengths)[group], queries.lengths[group])
            k, k_real = slots_of(starts_of(keys.lengths)[group], keys.lengths[group])
            # Padding is on the right, where the causal mask already hides it.
            mask = None if causal or k_real.all() else to_device(k_real[:, None, None], device)
            self.groups.append((q.shape, k.shape, mask))
            q_slots.append(q.ravel())
            q_reals.append(q_real.ravel())
            k_slots.append(k.ravel())
        rows, real = np.concatenate(q_slots), np.flatnonzero(np.concatenate(q_reals))
        self.pad_q, self.pad_k = to_device(rows, device), to_device(np.concatenate(k_slots), device)
        self.unpad = to_device(real[rows[real].argsort()], device)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        q_shapes, k_shapes, masks = zip(*self.groups, strict=True)
        padded = _pad(q, self.pad_q, q_shapes), _pad(k, self.pad_k, k_shapes), _pad(v, self.pad_k, k_shapes)
        outputs = [
            F.scaled_dot_product_attention(q, k, v, mask, dropout, self.causal).transpose(1, 2).flatten(0, 1)
            for q, k, v, mask in zip(*padded, masks, strict=True)
        ]
        return torch.cat(outputs).index_select(0, self.unpad)

    def weight_on_equal_ids(self, q: Tensor, k: Tensor, q_ids: Tensor, k_ids: Tensor) -> Tensor:
        """(N,) in fp32: how much of each query's attention, with one head, is on keys that have the query's id."""
        q_shapes, k_shapes, masks = zip(*self.groups, strict=True)
        queries = (_pad(x, self.pad_q, q_shapes) for x in (q[:, None], q_ids[:, None, None]))
        keys = (_pad(x, self.pad_k, k_shapes) for x in (k[:, None], k_ids[:, None, None]))
        weights = []
        for q, q_ids, k, k_ids, mask in zip(*queries, *keys, masks, strict=True):
            scores = (q @ k.mT).float() / q.shape[-1] ** 0.5
            scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
            weights.append((scores.softmax(-1) * (q_ids == k_ids.mT)).sum(-1).flatten())
        return torch.cat(weights).index_select(0, self.unpad)


def _pad(x: Tensor, slots: Tensor, shapes: tuple[tuple[int, int], ...]) -> list[Tensor]:
    """(N, heads, D) to one (B, heads, L, D) for each group."""
    parts = x.index_select(0, slots).split([batch * length for batch, length in shapes])
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]
