"""The output head, tied to the frozen table. At the default sizes it is 95% of the decoder's arithmetic."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Logits held at once. At 131,072 rows: 512 tokens on a CPU, 2,048 on a GPU.
_CHUNK_LOGITS = {"cpu": 1 << 26, "cuda": 1 << 28}


def folding_pays(tokens: int, table_width: int, d_model: int) -> bool:
    """Whether folding `output_proj` into the table costs less than it saves on this many tokens."""
    return tokens * (table_width - d_model) > table_width * d_model


class TiedHead:
    """`hidden @ weight.T @ table.T` for about `tokens` tokens. Valid until `weight` (H, d_model) changes."""

    def __init__(self, table: Tensor, weight: Tensor, tokens: int) -> None:
        self.table, self.weight = table, weight
        self.folded = table @ weight.detach() if folding_pays(tokens, *weight.shape) else None

    def logits(self, hidden: Tensor) -> Tensor:
        """(N, V), for generation."""
        if self.folded is None:
            return F.linear(F.linear(hidden, self.weight), self.table)
        return F.linear(hidden, self.folded)

    def nll(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy (N,) of hidden (N, d_model), in fp32, never holding (N, V)."""
        projected = F.linear(hidden, self.weight)
        queries, keys = (projected, self.table) if self.folded is None else (hidden, self.folded)
        return _ChunkedLoss.apply(projected, self.table, queries.detach(), keys, labels)


class _ChunkedLoss(torch.autograd.Function):
    """The loss of the logits `projected @ table.T`, which are computed as the equal `queries @ keys.T`.

    The table is frozen, so the only gradient is `(softmax - onehot) @ table`, of shape (N, H). Each chunk's
    is taken while its logits are at hand, and they are neither kept nor computed again.
    """

    @staticmethod
    def forward(ctx: Any, projected: Tensor, table: Tensor, queries: Tensor, keys: Tensor, labels: Tensor) -> Tensor:
        nll = torch.empty(len(labels), dtype=torch.float32, device=table.device)
        grad = torch.empty_like(projected) if ctx.needs_input_grad[0] else None
        chunk = max(1, _CHUNK_LOGITS[table.device.type] // len(table))
        buffer = table.new_empty(min(chunk, len(labels)), len(table))
        for start in range(0, len(labels), chunk):
            rows = slice(start, start + chunk)
            label = labels[rows, None]
            logits = torch.mm(queries[rows], keys.T, out=buffer[: len(label)]).float()
            log_p = torch.log_softmax(logits, 1, out=logits)
            log_p_label = log_p.gather(1, label)
            nll[rows] = -log_p_label[:, 0]
            if grad is not None:
                error = log_p.exp_().scatter_(1, label, log_p_label.expm1())
                torch.mm(error.to(table.dtype), table, out=grad[rows])
        ctx.save_for_backward(grad)
        return nll

    @staticmethod
    def backward(ctx: Any, grad_nll: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = ctx.saved_tensors
        return (grad * grad_nll[:, None]).to(grad.dtype), None, None, None, None
