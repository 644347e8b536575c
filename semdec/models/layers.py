"""The two kinds of decoder layer, for packed tokens."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.models.attention import Attend, Attention, normed
from semdec.models.dropout import Masks, unmasked
from semdec.settings.run import ModelConfig


class DecoderLayer(nn.Module):
    """`nn.TransformerDecoderLayer` (post-norm, GELU)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.d_model
        self.self_attn = Attention(width, config.nhead)
        self.multihead_attn = Attention(width, config.nhead)
        self.linear1 = nn.Linear(width, config.dim_feedforward)
        self.linear2 = nn.Linear(config.dim_feedforward, width)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))

    def forward(
        self,
        x: Tensor,
        to_self: Attend,
        to_memory: Attend,
        memory: tuple[Tensor, ...],
        masks: Masks | None = None,
        memory_masks: Masks | None = None,
    ) -> Tensor:
        drop = masks or unmasked
        x = self.norm1(x + drop(self.self_attn(x, to_self, masks=masks)))
        x = self.norm2(x + drop(self.multihead_attn(x, to_memory, memory, memory_masks)))
        return self.norm3(x + drop(self.linear2(drop(F.gelu(self.linear1(x))))))


class ModernLayer(nn.Module):
    """Pre-norm, with a squared ReLU, no biases and no dropout. It starts as the identity. After modded-nanogpt."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.d_model
        self.self_attn = Attention(width, config.nhead, modern=True)
        self.multihead_attn = Attention(width, config.nhead, modern=True)
        self.linear1 = nn.Linear(width, config.dim_feedforward, bias=False)
        self.linear2 = nn.Linear(config.dim_feedforward, width, bias=False)
        nn.init.zeros_(self.linear2.weight)

    def forward(self, x: Tensor, to_self: Attend, to_memory: Attend, memory: tuple[Tensor, ...]) -> Tensor:
        x = x + self.self_attn(normed(x), to_self)
        x = x + self.multihead_attn(normed(x), to_memory, memory)
        return x + self.linear2(_SquaredReLU.apply(self.linear1(normed(x))))


class _SquaredReLU(torch.autograd.Function):
    """Its gradient is one product, where autograd would take two, their sum and a mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(positive := x.relu())
        return positive * positive

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (positive,) = ctx.saved_tensors
        return torch.addcmul(grad.new_zeros(()), grad, positive, value=2)


Layer = DecoderLayer | ModernLayer
LAYERS: dict[str, type[Layer]] = {"classic": DecoderLayer, "modern": ModernLayer}
"""By `ModelConfig.block`."""
