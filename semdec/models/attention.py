"""Multi-head attention over packed sequences, so that the projections spend nothing on padding.

Shapes use N for the number of packed tokens, and D for the channels per head.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn

from semdec.device.layout import Layout
from semdec.models.buckets import Buckets
from semdec.models.dropout import Masks

_ROPE_BASE = 1000.0
_QUERY, _KEY, _VALUE = range(3)  # the order of the three projections in `in_proj_weight`

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A function that computes attention from queries, keys and values (N, heads, D). It chooses the mask and kernel."""


class Attention(nn.Module):
    """Multi-head attention, with the parameter names and the initialization of `nn.MultiheadAttention`.

    The `modern` variant has no biases, normalizes its queries and keys, and initializes its output projection to zero.
    """

    def __init__(self, width: int, heads: int, modern: bool = False) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"{heads} heads do not divide a width of {width}")
        self.width = width
        self.heads = heads
        self.modern = modern
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = None if modern else nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width, bias=not modern)
        nn.init.zeros_(self.out_proj.weight if modern else self.out_proj.bias)

    def forward(
        self, x: Tensor, attend: Attend, memory_kv: tuple[Tensor, ...] | None = None, masks: Masks | None = None
    ) -> Tensor:
        """Attend from x (N, width) to itself or, if `memory_kv` is given, to that result of `keys_and_values`.

        Fused kernels accept no dropout mask for the attention weights. So `masks` is applied to the values instead,
        which drops a key in one head for all queries at once.
        """
        if memory_kv is None:
            q, k, v = self._project(x, first=_QUERY, last=_VALUE)
        else:
            (q,) = self._project(x, first=_QUERY, last=_QUERY)
            k, v = memory_kv
        return self.out_proj(attend(q, k, masks(v) if masks else v).flatten(1))

    def keys_and_values(self, memory: Tensor) -> tuple[Tensor, ...]:
        """Project the memory to the keys and the values for cross-attention."""
        return self._project(memory, first=_KEY, last=_VALUE)

    def count_query_key_parameters(self) -> int:
        """Count the parameters of the query and key projections, which get no gradient when there is only one key."""
        bias_size = 0 if self.modern else self.width
        return 2 * (self.width * self.width + bias_size)

    def _project(self, x: Tensor, first: int, last: int) -> tuple[Tensor, ...]:
        """Apply the projections from `first` to `last` inclusive in one matmul. Each result is (N, heads, D)."""
        weight: Tensor = self.in_proj_weight
        bias: Tensor | None = self.in_proj_bias
        if (first, last) != (_QUERY, _VALUE):
            channels = slice(first * self.width, (last + 1) * self.width)
            weight = weight[channels]
            bias = None if bias is None else bias[channels]
        kinds = range(first, last + 1)
        outputs = F.linear(x, weight, bias).unflatten(1, (len(kinds), self.heads, -1)).unbind(1)
        if not self.modern:
            return outputs
        return tuple(output if kind == _VALUE else norm(output) for kind, output in zip(kinds, outputs, strict=True))


def norm(x: Tensor) -> Tensor:
    """Apply a layer norm with no parameters. An RMS norm would work as well, but has no fused kernel on a CPU."""
    return F.layer_norm(x, x.shape[-1:])


def rope_cos_sin(positions: Tensor, width: int) -> Tensor:
    """Return the rotary position embedding (Su et al., 2021) as a cosine and a sine for each pair of channels.

    The shape is (N, 1, width / 2, 2), where the 1 broadcasts over the heads.
    """
    frequencies = _ROPE_BASE ** -torch.linspace(0, 1, width // 2, device=positions.device)
    angles = positions[..., None, None] * frequencies
    return torch.stack([angles.cos(), angles.sin()], -1)


def sinusoidal_embedding(positions: Tensor, width: int) -> Tensor:
    """Return an additive position embedding (N, width) with the same frequencies as the rotary embedding."""
    even_width = width + width % 2
    return rope_cos_sin(positions, even_width).flatten(1)[:, :width]


def with_rope(attend: Attend, rope: Tensor | None) -> Attend:
    """Wrap `attend` so that it first rotates its queries and keys by `rope`. If `rope` is None, return it unchanged."""
    if rope is None:
        return attend
    return lambda q, k, v: attend(_apply_rope(q, rope), _apply_rope(k, rope), v)


def _apply_rope(x: Tensor, rope: Tensor) -> Tensor:
    pairs = x.float().unflatten(-1, (-1, 2))
    # A complex multiplication is the fastest way in eager mode, but the compiler generates no code for it.
    if torch.compiler.is_compiling():
        real, imag = pairs.unbind(-1)
        cos, sin = rope.unbind(-1)
        pairs = torch.stack([real * cos - imag * sin, real * sin + imag * cos], -1)
    else:
        pairs = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rope))
    return pairs.flatten(-2).to(x.dtype)


def make_attend(query_layout: Layout, key_layout: Layout, like: Tensor, heads: int, causal: bool = False) -> Attend:
    """Return an `Attend` in which the i-th sequence of queries sees only the i-th sequence of keys.

    `like` (N, width) has the device, dtype and width of the attention's input, which determine the kernel.
    """
    if not query_layout.is_exact and has_flash_attention(like, like.shape[1] // heads):
        return partial(_attend_packed, query_layout, key_layout, causal)
    buckets = Buckets.from_layouts(query_layout, key_layout)
    masks = [None if causal else mask[:, None] for mask in buckets.attention_masks]
    return partial(attend_padded, buckets, masks)


def has_flash_attention(like: Tensor, head_dim: int) -> bool:
    return like.is_cuda and like.dtype == torch.bfloat16 and head_dim % 8 == 0 and head_dim <= 256


def _attend_packed(query_layout: Layout, key_layout: Layout, causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Compute attention directly on packed sequences, with flash attention.

    The kernel leaves the padding tokens uninitialized, both in its output and in the gradients of its inputs. So the
    padding is zeroed on both sides of it.
    """
    # With no window at all, torch 2.14 switches to cuDNN above 128 queries. A window that is at least as long as every
    # sequence masks nothing, and keeps flash attention.
    window = (-1, 0) if causal else (max(query_layout.max_length, key_layout.max_length), -1)
    output = varlen_attn(
        query_layout.zero_padding(q),
        key_layout.zero_padding(k),
        key_layout.zero_padding(v),
        query_layout.offsets.int(),
        key_layout.offsets.int(),
        query_layout.max_length,
        key_layout.max_length,
        window_size=window,
    )
    return query_layout.zero_padding(output)  # type: ignore[arg-type]


def attend_padded(buckets: Buckets, masks: Sequence[Tensor | None], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Compute attention on packed sequences by padding them into buckets.

    Each bucket's element of `masks` is a boolean mask, an additive bias, or None for causal attention. Causal attention
    needs no padding mask, because the padding is on the right.
    """
    outputs = []
    for queries, keys, values, mask in zip(
        buckets.queries.pad(q), buckets.keys.pad(k), buckets.keys.pad(v), masks, strict=True
    ):
        output = F.scaled_dot_product_attention(
            queries.transpose(1, 2), keys.transpose(1, 2), values.transpose(1, 2), mask, is_causal=mask is None
        )
        outputs.append(output.transpose(1, 2))
    return buckets.queries.unpad(outputs).to(q.dtype)
