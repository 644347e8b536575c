"""The output head and its loss. At the default sizes it is 95% of the decoder's arithmetic."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CHUNK_LOGITS = 1 << 28  # held at once on a GPU: 2,048 tokens at 131,072 rows
CPU_CHUNK_TOKENS = 256  # more only adds page faults
TILE = 2048, 2048  # tokens and rows of the table at once on a CPU


def folding_pays(tokens: int, table_width: int, d_model: int) -> bool:
    """Whether folding `output_proj` into the table costs less than it saves on this many tokens."""
    return tokens * (table_width - d_model) > table_width * d_model


class TiedHead:
    """`hidden @ weight.T @ table.T` for about `tokens` tokens. Valid until `weight` (H, d_model) changes."""

    def __init__(self, table: Tensor, weight: Tensor, tokens: int, compiled: bool = False) -> None:
        self.table, self.weight, self.compiled = table, weight, compiled
        self.folded = table @ weight.detach() if folding_pays(tokens, *weight.shape) else None

    def logits(self, hidden: Tensor) -> Tensor:
        """(N, V), for generation."""
        queries, keys = (F.linear(hidden, self.weight), self.table) if self.folded is None else (hidden, self.folded)
        return (keys @ queries.T).T.contiguous()  # for a few rows, this way round is a fifth faster on a CPU

    def nll(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy (N,) of hidden (N, d_model), in fp32, never holding (N, V)."""
        projected = F.linear(hidden, self.weight)
        queries, keys = (projected, self.table) if self.folded is None else (hidden, self.folded)
        return _ChunkedLoss.apply(projected, self.table, queries.detach(), keys, labels, self.compiled)


class UntiedHead:
    """`hidden @ weight.T`, where `weight` (V, d_model) trains. The table is only what the decoder reads through."""

    def __init__(self, table: Tensor, weight: Tensor, compiled: bool = False) -> None:
        self.table, self.weight, self.compiled = table, weight, compiled

    def logits(self, hidden: Tensor) -> Tensor:
        return (self.weight @ hidden.T).T.contiguous()

    def nll(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """As `TiedHead.nll`, but a loss that is differentiated must give all tokens the same weight."""
        return _UntiedLoss.apply(hidden, self.weight, labels, self.compiled)


Head = TiedHead | UntiedHead


class _UntiedLoss(torch.autograd.Function):
    """Takes both gradients while a chunk's logits are at hand. The weight's is summed over tokens there and then."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, compiled: bool) -> Tensor:
        nll = torch.empty(len(labels), dtype=torch.float32, device=weight.device)
        grads = (torch.empty_like(hidden), torch.zeros_like(weight)) if ctx.needs_input_grad[0] else ()
        for rows in _chunks(len(labels), weight, compiled):
            nll[rows], error = _softmax(compiled)(hidden[rows] @ weight.T, labels[rows, None].clone())
            if grads:
                torch.mm(error, weight, out=grads[0][rows])
                grads[1].addmm_(error.T, hidden[rows])
        ctx.save_for_backward(*grads)
        return nll

    @staticmethod
    def backward(ctx: Any, grad_nll: Tensor) -> tuple[Tensor | None, ...]:
        return *((grad * grad_nll[0]).to(grad.dtype) for grad in ctx.saved_tensors), None, None


class _ChunkedLoss(torch.autograd.Function):
    """The loss of the logits `projected @ table.T`, which are computed as the equal `queries @ keys.T`.

    The table is frozen, so the only gradient is `(softmax - onehot) @ table`, of shape (N, H). Each chunk's
    is taken while its logits are at hand, and they are neither kept nor computed again.
    """

    @staticmethod
    def forward(
        ctx: Any, projected: Tensor, table: Tensor, queries: Tensor, keys: Tensor, labels: Tensor, compiled: bool
    ) -> Tensor:
        nll = torch.empty(len(labels), dtype=torch.float32, device=table.device)
        grad = torch.empty_like(projected) if ctx.needs_input_grad[0] else None
        tiled = table.is_cpu and table.dtype == torch.float32 and not compiled
        for rows in _even_slices(len(labels), TILE[0]) if tiled else _chunks(len(labels), table, compiled):
            out = None if grad is None else grad[rows]
            if tiled:
                nll[rows] = _in_tiles(queries[rows], keys, table, labels[rows], out)
                continue
            # Cloned, because the compiler would specialize on a view's offset.
            nll[rows], error = _softmax(compiled)(queries[rows] @ keys.T, labels[rows, None].clone())
            if out is not None:
                torch.mm(error, table, out=out)
        ctx.save_for_backward(grad)
        return nll

    @staticmethod
    def backward(ctx: Any, grad_nll: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = ctx.saved_tensors
        return (grad * grad_nll[:, None]).to(grad.dtype), None, None, None, None, None


def _chunks(tokens: int, table: Tensor, compiled: bool) -> Iterator[slice]:
    logits = CHUNK_LOGITS if compiled else CHUNK_LOGITS // 4  # unfused, each takes four times the memory
    most = max(1, logits // len(table))
    return _even_slices(tokens, min(most, CPU_CHUNK_TOKENS) if table.is_cpu else most)


def _even_slices(count: int, most: int) -> Iterator[slice]:
    size = -(-count // -(-count // most))
    return (slice(start, start + size) for start in range(0, count, size))


@cache
def _softmax(compiled: bool) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Compiled, it never copies bf16 logits to fp32, and one compilation serves any number of tokens."""

    def loss_and_error(logits: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
        log_p = torch.log_softmax(logits, 1, dtype=torch.float32)
        p, is_label = log_p.exp(), torch.arange(logits.shape[1], device=logits.device) == label
        return -log_p.gather(1, label)[:, 0], p.sub_(is_label.float()).to(logits.dtype)

    return torch.compile(loss_and_error, dynamic=True, fullgraph=True) if compiled else loss_and_error


def _in_tiles(queries: Tensor, keys: Tensor, table: Tensor, labels: Tensor, grad: Tensor | None) -> Tensor:
    """A running softmax over parts of the table, as in flash attention: the logits never leave a CPU's cache.

    It takes the label's row from a sum of all rows, which needs fp32.
    """
    buffer = queries.new_empty(len(queries) * TILE[1])
    top, total = queries.new_full((len(queries), 1), -torch.inf), queries.new_zeros(len(queries), 1)
    if grad is not None:
        grad.zero_()
    for rows in _even_slices(len(table), TILE[1]):
        logits = buffer[: len(queries) * len(keys[rows])].view(len(queries), -1)
        torch.mm(queries, keys[rows].T, out=logits)
        old_top, top = top, torch.maximum(top, logits.amax(1, keepdim=True))
        weights, rescale = logits.sub_(top).exp_(), (old_top - top).exp()
        total = total * rescale + weights.sum(1, keepdim=True)
        if grad is not None:
            grad.mul_(rescale).addmm_(weights, table[rows])
    if grad is not None:
        grad.div_(total).sub_(table[labels])
    return (top + total.log())[:, 0] - (queries * keys[labels]).sum(1)
