"""Multi-head attention over packed sequences. The projections see real tokens only."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from semdec.kernels import agrees, without_cudnn_attention
from semdec.models.dropout import Masks
from semdec.packed import moved, slots_of, starts_of

_ROTARY_BASE = 1000.0

Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]
"""Decides who sees whom. Takes queries, keys and values as (N, heads, D), and a dropout rate."""


@dataclass(frozen=True)
class Spans:
    """For variable-length attention: each sequence of queries sees its own sequence of keys, with no padding."""

    q_bounds: Tensor
    k_bounds: Tensor
    longest_q: int
    longest_k: int
    causal: bool

    @staticmethod
    def of(queries: np.ndarray, keys: np.ndarray, causal: bool = False) -> "Spans":
        q_bounds, k_bounds = (torch.from_numpy(np.append(0, n.cumsum()).astype(np.int32)) for n in (queries, keys))
        return Spans(q_bounds, k_bounds, int(queries.max()), int(keys.max()), causal)


@dataclass(frozen=True)
class Buckets:
    """The same for a kernel that takes padded batches. Sequences within a factor of two in length share one."""

    q_slots: Tensor
    """The packed row behind each slot of the padded batches, one batch after another."""
    k_slots: Tensor
    unpad: Tensor
    """The slot of each packed query."""
    q_shapes: tuple[tuple[int, ...], ...]
    k_shapes: tuple[tuple[int, ...], ...]
    masks: tuple[Tensor | None, ...]
    causal: bool

    @staticmethod
    def of(queries: np.ndarray, keys: np.ndarray, causal: bool = False) -> "Buckets":
        size_class, present = np.ceil(np.log2(np.maximum(queries, keys).clip(min=32))), queries > 0
        groups = [present & (size_class == size) for size in np.unique(size_class[present])]
        (q, q_real), (k, k_real) = (
            zip(*(slots_of(starts_of(lengths)[group], lengths[group]) for group in groups), strict=True)
            for lengths in (queries, keys)
        )
        rows, real = np.concatenate(q, None), np.flatnonzero(np.concatenate(q_real, None))
        return Buckets(
            q_slots=torch.from_numpy(rows),
            k_slots=torch.from_numpy(np.concatenate(k, None)),
            unpad=torch.from_numpy(real[rows[real].argsort()]),
            q_shapes=tuple(slots.shape for slots in q),
            k_shapes=tuple(slots.shape for slots in k),
            # Padding is on the right, where the causal mask already hides it.
            masks=tuple(None if causal or mask.all() else torch.from_numpy(mask[:, None, None]) for mask in k_real),
            causal=causal,
        )


Pattern = Spans | Buckets


class Attention(nn.Module):
    """Has the parameters of `nn.MultiheadAttention`, under their names and with their initial scale.

    A `modern` one has no biases, normalizes its queries and keys, and starts with an output of zero.
    """

    def __init__(self, width: int, heads: int, dropout: float, modern: bool = False) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"{heads} heads do not divide a width of {width}")
        self.width, self.heads, self.dropout, self.modern = width, heads, dropout, modern
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = None if modern else nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width, bias=not modern)
        nn.init.zeros_(self.out_proj.weight if modern else self.out_proj.bias)

    def forward(self, x: Tensor, attend: Attend, memory: tuple[Tensor, ...] = (), masks: Masks | None = None) -> Tensor:
        """Attend from x (N, width) to itself, or to a `memory` that `keys_and_values` made.

        Fused kernels take no mask on their weights. So `masks` drop a key's value in one head, for all queries at once.
        """
        q, k, v = (*self._project(x, 0, 1), *memory) if memory else self._project(x, 0, 3)
        attended = attend(q, k, masks(v), 0.0) if masks else attend(q, k, v, self.dropout if self.training else 0.0)
        return self.out_proj(attended.flatten(1))

    def keys_and_values(self, memory: Tensor) -> tuple[Tensor, ...]:
        return self._project(memory, 1, 3)

    def idle_with_one_key(self) -> int:
        """A softmax over one key is constant, so the query and key projections get no gradient. Their size."""
        return 2 * self.width * (self.width if self.modern else self.width + 1)

    def _project(self, x: Tensor, start: int, stop: int) -> tuple[Tensor, ...]:
        """Some of queries (0), keys (1) and values (2)."""
        weight: Tensor = self.in_proj_weight
        bias: Tensor | None = self.in_proj_bias
        if stop - start < 3:
            rows = slice(start * self.width, stop * self.width)
            weight, bias = weight[rows], None if bias is None else bias[rows]
        parts = F.linear(x, weight, bias).unflatten(1, (stop - start, self.heads, -1)).unbind(1)
        return tuple(normed(part) if self.modern and kind < 2 else part for kind, part in enumerate(parts, start))


def normed(x: Tensor) -> Tensor:
    """With nothing to train. An RMS norm would do as well, and has no fused kernel on a CPU."""
    return F.layer_norm(x, x.shape[-1:])


def rotations(positions: Tensor, width: int) -> Tensor:
    """Rotary positions (Su et al., 2021): a complex turn (N, 1, width / 2) for each pair of a head's channels."""
    angles = positions[..., None, None] * _ROTARY_BASE ** -torch.linspace(0, 1, width // 2, device=positions.device)
    return torch.polar(torch.ones_like(angles), angles)


def rotated(attend: Attend, turns: Tensor | None) -> Attend:
    """The same with its queries and keys turned, if there are any `rotations`."""
    if turns is None:
        return attend

    def turned(x: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)

    return lambda q, k, v, dropout: attend(turned(q), turned(k), v, dropout)


def attend_by(pattern: Pattern) -> Attend:
    return partial(_attend_spans, pattern) if isinstance(pattern, Spans) else partial(_attend_buckets, pattern)


def _attend_spans(spans: Spans, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    assert not dropout, "this kernel has no dropout of its own"
    bounds = spans.q_bounds, spans.k_bounds, spans.longest_q, spans.longest_k
    # With no window at all, torch 2.14 takes cuDNN past 128 queries, which builds a plan for each total of tokens.
    # A window that no sequence fills keeps it on flash attention.
    window = (-1, 0) if spans.causal else (max(spans.longest_q, spans.longest_k), -1)
    return varlen_attn(q, k, v, *bounds, window_size=window)  # type: ignore[return-value]


def _attend_buckets(buckets: Buckets, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
    queries, keys, values = _pad_queries(q, buckets), _pad_keys(k, buckets), _pad_keys(v, buckets)
    with without_cudnn_attention():
        outputs = [
            F.scaled_dot_product_attention(q, k, v, mask, dropout, buckets.causal).transpose(1, 2).flatten(0, 1)
            for q, k, v, mask in zip(queries, keys, values, buckets.masks, strict=True)
        ]
    return torch.cat(outputs).index_select(0, buckets.unpad).to(q.dtype)


def weight_on_equal_ids(buckets: Buckets, q: Tensor, k: Tensor, q_ids: Tensor, k_ids: Tensor) -> Tensor:
    """(N,) in fp32: how much of each query's attention, with one head, is on keys that have the query's id."""
    queries = (_pad_queries(x, buckets) for x in (q[:, None], q_ids[:, None, None]))
    keys = (_pad_keys(x, buckets) for x in (k[:, None], k_ids[:, None, None]))
    weights = []
    for q, q_ids, k, k_ids, mask in zip(*queries, *keys, buckets.masks, strict=True):
        scores = (q @ k.mT).float() / q.shape[-1] ** 0.5
        scores = scores if mask is None else scores.masked_fill(~mask, -torch.inf)
        weights.append((scores.softmax(-1) * (q_ids == k_ids.mT)).sum(-1).flatten())
    return torch.cat(weights).index_select(0, buckets.unpad)


def _pad_queries(x: Tensor, buckets: Buckets) -> list[Tensor]:
    return _pad(x, buckets.q_slots, buckets.q_shapes)


def _pad_keys(x: Tensor, buckets: Buckets) -> list[Tensor]:
    return _pad(x, buckets.k_slots, buckets.k_shapes)


def _pad(x: Tensor, slots: Tensor, shapes: tuple[tuple[int, ...], ...]) -> list[Tensor]:
    """(N, heads, D) to one (B, heads, L, D) for each bucket."""
    x = x.float() if x.is_cpu and x.dtype == torch.bfloat16 else x  # in bf16 a CPU's attention is four times slower
    parts = x.index_select(0, slots).split([batch * length for batch, length in shapes])
    return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes, strict=True)]


def spans_work(head_widths: set[int], like: Tensor) -> bool:
    """Whether variable-length attention, causal and across, has the padded kind's outputs and gradients."""
    queries, keys = np.array([3, 140, 1]), np.array([130, 2, 5])  # torch has other kernels past 128 tokens

    def run(kind: type[Pattern], dtype: torch.dtype) -> list[Tensor]:
        results = []
        for width in head_widths:
            for pattern, rows in ((kind.of(queries, queries, True), 144), (kind.of(queries, keys), 137)):
                qkv = torch.randn(144, 3, 2, width, generator=torch.Generator().manual_seed(0))
                qkv = qkv.to(like).to(dtype).requires_grad_()
                out = attend_by(moved(pattern, like.device))(qkv[:, 0], qkv[:rows, 1], qkv[:rows, 2], 0.0)
                results += [out.detach(), *torch.autograd.grad(out, qkv, out.detach())]
        return results

    return agrees("Variable-length attention", lambda: run(Spans, like.dtype), lambda: run(Buckets, torch.float32))
