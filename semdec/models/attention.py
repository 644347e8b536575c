"""Multi-head attention over packed sequences. The projections see real tokens only."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from semdec.device.layout import Layout
from semdec.models.buckets import Buckets
from semdec.models.dropout import Masks

_ROTARY_BASE = 1000.0

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Decides who sees whom. Takes queries, keys and values as (N, heads, D)."""


class Attention(nn.Module):
    """Has the parameters of `nn.MultiheadAttention`, under their names and with their initial scale.

    A `modern` one has no biases, normalizes its queries and keys, and starts with an output of zero.
    """

    def __init__(self, width: int, heads: int, modern: bool = False) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"{heads} heads do not divide a width of {width}")
        self.width, self.heads, self.modern = width, heads, modern
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = None if modern else nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width, bias=not modern)
        nn.init.zeros_(self.out_proj.weight if modern else self.out_proj.bias)

    def forward(self, x: Tensor, attend: Attend, memory: tuple[Tensor, ...] = (), masks: Masks | None = None) -> Tensor:
        """Attend from x (N, width) to itself, or to a `memory` that `keys_and_values` made.

        Fused kernels take no mask on their weights. So `masks` drop a key's value in one head, for all queries at once.
        """
        q, k, v = (*self._project(x, 0, 1), *memory) if memory else self._project(x, 0, 3)
        return self.out_proj(attend(q, k, masks(v) if masks else v).flatten(1))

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
    """Rotary positions (Su et al., 2021): a cosine and a sine (N, 1, width / 2, 2) for each pair of channels."""
    angles = positions[..., None, None] * _ROTARY_BASE ** -torch.linspace(0, 1, width // 2, device=positions.device)
    return torch.stack([angles.cos(), angles.sin()], -1)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """(N, width): the same angles as positions to add."""
    return rotations(positions, width + width % 2).flatten(1)[:, :width]


def rotated(attend: Attend, rope: Tensor | None) -> Attend:
    """The same with its queries and keys turned, if there are any `rotations`."""
    if rope is None:
        return attend

    def turned(x: Tensor) -> Tensor:
        pairs = x.float().unflatten(-1, (-1, 2))
        if torch.compiler.is_compiling():  # it makes no code for complex numbers, which are otherwise the fastest way
            (first, second), (cos, sin) = pairs.unbind(-1), rope.unbind(-1)
            pairs = torch.stack([first * cos - second * sin, first * sin + second * cos], -1)
        else:
            pairs = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rope))
        return pairs.flatten(-2).to(x.dtype)

    return lambda q, k, v: attend(turned(q), turned(k), v)


def attend_within(queries: Layout, keys: Layout, like: Tensor, heads: int, causal: bool = False) -> Attend:
    """Each sequence of queries sees its own sequence of keys. `like` (N, width) is what the queries are made from."""
    if queries.on_host is None and has_flash_attention(like, like.shape[1] // heads):
        return partial(_attend_packed, queries, keys, causal)
    buckets = Buckets.of(queries, keys)
    return partial(attend_padded, buckets, [None if causal else sees[:, None] for sees in buckets.sees])


def has_flash_attention(like: Tensor, head_width: int) -> bool:
    return like.is_cuda and like.dtype == torch.bfloat16 and head_width % 8 == 0 and head_width <= 256


def _attend_packed(queries: Layout, keys: Layout, causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """The kernel writes nothing past the last sequence, forward or backward, so both its sides are masked."""
    bounds = queries.bounds.int(), keys.bounds.int(), queries.longest, keys.longest
    # With no window at all, torch 2.14 takes cuDNN past 128 queries. One that no sequence fills keeps flash attention.
    window = (-1, 0) if causal else (max(queries.longest, keys.longest), -1)
    attended = varlen_attn(queries.masked(q), keys.masked(k), keys.masked(v), *bounds, window_size=window)
    return queries.masked(attended)  # type: ignore[arg-type]


def attend_padded(buckets: Buckets, masks: Sequence[Tensor | None], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A bucket's mask says which keys count, or is a bias for each. None is causal, as padding is on the right."""
    outputs = []
    for *sides, mask in zip(buckets.queries.pad(q), buckets.keys.pad(k), buckets.keys.pad(v), masks, strict=True):
        queries, keys, values = (x.transpose(1, 2) for x in sides)
        attended = F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=mask is None)
        outputs.append(attended.transpose(1, 2))
    return buckets.queries.unpad(outputs).to(q.dtype)
