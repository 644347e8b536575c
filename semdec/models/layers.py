"""The two kinds of decoder layer. Both work on packed tokens (N, d_model)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.models.attention import Attend, Attention, norm
from semdec.models.dropout import Masks, no_dropout
from semdec.settings.run import ModelConfig


class DecoderLayer(nn.Module):
    """The classic layer: `nn.TransformerDecoderLayer` with post-norm and GELU, under the same parameter names."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.d_model
        self.self_attn = Attention(width, config.nhead)
        self.multihead_attn = Attention(width, config.nhead)
        self.linear1 = nn.Linear(width, config.dim_feedforward)
        self.linear2 = nn.Linear(config.dim_feedforward, width)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        self.norm3 = nn.LayerNorm(width)

    def forward(
        self,
        x: Tensor,
        self_attention: Attend,
        cross_attention: Attend,
        memory_kv: tuple[Tensor, ...],
        masks: Masks | None = None,
        memory_masks: Masks | None = None,
    ) -> Tensor:
        dropout = masks or no_dropout
        x = self.norm1(x + dropout(self.self_attn(x, self_attention, masks=masks)))
        x = self.norm2(x + dropout(self.multihead_attn(x, cross_attention, memory_kv, masks=memory_masks)))
        return self.norm3(x + dropout(self.linear2(dropout(F.gelu(self.linear1(x))))))


class ModernLayer(nn.Module):
    """A pre-norm layer with a squared ReLU, no biases and no dropout, following modded-nanogpt.

    Its output projections are initialized to zero, so the layer starts as the identity.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.d_model
        self.self_attn = Attention(width, config.nhead, modern=True)
        self.multihead_attn = Attention(width, config.nhead, modern=True)
        self.linear1 = nn.Linear(width, config.dim_feedforward, bias=False)
        self.linear2 = nn.Linear(config.dim_feedforward, width, bias=False)
        nn.init.zeros_(self.linear2.weight)

    def forward(
        self, x: Tensor, self_attention: Attend, cross_attention: Attend, memory_kv: tuple[Tensor, ...]
    ) -> Tensor:
        x = x + self.self_attn(norm(x), self_attention)
        x = x + self.multihead_attn(norm(x), cross_attention, memory_kv)
        return x + self.linear2(squared_relu(self.linear1(norm(x))))


def squared_relu(x: Tensor) -> Tensor:
    return _SquaredReLU.apply(x)


class _SquaredReLU(torch.autograd.Function):
    """Compute `relu(x) ** 2` with a backward pass of one multiplication. Autograd would use two, a sum and a mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        positive = x.relu()
        ctx.save_for_backward(positive)
        return positive * positive

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (positive,) = ctx.saved_tensors
        return torch.addcmul(grad.new_zeros(()), grad, positive, value=2)  # 2 * grad * positive in one kernel


Layer = DecoderLayer | ModernLayer
LAYERS: dict[str, type[Layer]] = {"classic": DecoderLayer, "modern": ModernLayer}
"""The layer class for each value of `ModelConfig.block`."""
