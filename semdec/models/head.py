"""The output head and its loss. At the default sizes it is 90% of the decoder's arithmetic.

A token's cross-entropy is `softplus(others - own)`, where `own` is its label's logit and `others` the log-sum-exp of
the rest. Written so, a confident token's gradient is no difference of near-equal sums, which bf16 could not hold, and
a sampled loss only has to estimate `others`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from semdec.kernels import agrees, fast_kernels, product, rounded_up
from semdec.models.attention import Buckets, weight_on_equal_ids

CHUNK_LOGITS = 1 << 28  # held at once on a GPU: 2,048 tokens at 131,072 rows
TILE = 2048, 1024  # tokens and rows of the table at once on a CPU, so that the logits stay in its cache
_CPU_LOGITS, _FEWEST_CPU_TOKENS = 1 << 24, 256  # in a chunk that autograd keeps. More only adds page faults
CORRECTED_ROWS = 2048
_CORRECTION_GAIN = 0.25  # which slows its learning. Stored weights do not include it
_MASKED = -1e30  # finite, so that a tile with no other row gives no NaN
_ROW_MULTIPLE = 8
_TINY = 1e-30


def folding_pays(tokens: int, table_width: int, d_model: int) -> bool:
    """Whether folding `output_proj` into the table costs less than it saves on this many tokens."""
    return tokens * (table_width - d_model) > table_width * d_model


@dataclass(frozen=True)
class Candidates:
    """The rows of the table that one step's sampled softmax is over."""

    ids: Tensor
    """(K,), ascending."""
    log_weights: Tensor
    """(K,): minus the logarithm of each one's chance of being drawn."""

    def slots(self, labels: Tensor) -> Tensor:
        """Each label's place among the candidates, or -1."""
        slots = torch.searchsorted(self.ids, labels).clamp_(max=len(self.ids) - 1)
        return slots.masked_fill_(self.ids[slots] != labels, -1)


class TiedHead:
    """`gain * hidden @ weight.T @ table.T` for about `tokens` tokens. Valid until `weight` (H, d_model) changes.

    With `candidates`, the loss is a sampled softmax over those rows of the table, and there are no logits.
    """

    def __init__(
        self,
        table: Tensor,
        weight: Tensor,
        tokens: int,
        compiled: bool = False,
        candidates: Candidates | None = None,
        gain: float = 1.0,
    ) -> None:
        self.table, self.weight, self.compiled, self.candidates, self.gain = table, weight, compiled, candidates, gain
        rows = table.index_select(0, candidates.ids) if candidates else table
        self.rows, self.bias = _in_whole_tiles(rows, candidates.log_weights.to(table.dtype) if candidates else None)
        self.folded = product(self.rows, weight.detach().T) if folding_pays(tokens, *weight.shape) else None

    def logits(self, hidden: Tensor) -> Tensor:
        """(N, V), for generation."""
        hidden = hidden * self.gain
        queries, keys = (F.linear(hidden, self.weight), self.rows) if self.folded is None else (hidden, self.folded)
        return product(queries, keys)[:, : len(self.table)]

    def nll(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy (N,) of hidden (N, d_model), in fp32, never holding (N, V)."""
        hidden = hidden * self.gain
        return _TiedLoss.apply(F.linear(hidden, self.weight), hidden.detach(), labels, self)

    def others(self, queries: Tensor, labels: Tensor, with_mean: bool) -> tuple[Tensor, Tensor | None]:
        """The log-sum-exp (N, 1) over all rows but the label's, and those rows' mean (N, H) under their softmax.

        It is attention with the table as keys and values, and runs over tiles of it as flash attention does.
        """
        keys = self.rows if self.folded is None else self.folded
        queries, slots = rounded_up(queries), rounded_up(labels[:, None])
        if self.candidates:
            slots = self.candidates.slots(slots)
        total: Tensor | None = None
        mean: Tensor | None = None
        for tile in _even_slices(len(keys), TILE[1] if keys.is_cpu else len(keys)):
            logits = product(queries, keys[tile], None if self.bias is None else self.bias[tile])
            weights, top, mass = _softmax(self.compiled)(_without(logits, slots - tile.start))
            before, of_tile = total, top + mass.log()
            total = of_tile if before is None else torch.logaddexp(before, of_tile)
            if with_mean:
                part = product(weights, self.rows[tile].T).float().mul_((top - total).exp())
                mean = part if mean is None or before is None else part.addcmul_(mean, (before - total).exp())
        assert total is not None
        return total[: len(labels)], None if mean is None else mean[: len(labels)]


class TokenPrior(nn.Module):
    """What a modern decoder knows of tokens beside the table: their counts, and a correction for the frequent ones."""

    counts: Tensor
    slots: Tensor

    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.correction = nn.Embedding(1 + min(rows, CORRECTED_ROWS), width, padding_idx=0)
        nn.init.zeros_(self.correction.weight)
        self.register_buffer("counts", torch.zeros(rows))
        self.register_buffer("slots", torch.zeros(rows, dtype=torch.long), persistent=False)
        self.register_load_state_dict_post_hook(lambda prior, _: prior.set_counts(prior.counts))

    def set_counts(self, counts: Tensor) -> None:
        """(V,): how often each row is a label. The most frequent get the slots from 1 on, and the others slot 0."""
        places = counts.argsort(descending=True, stable=True).argsort() + 1
        self.counts, self.slots = counts.float(), places.where(places < self.correction.num_embeddings, 0)


class CorrectedHead:
    """A tied head with a `TokenPrior`. Valid until the weights change.

    A row's key is its projection plus its correction, and its bias is the logarithm of its count.
    """

    def __init__(
        self, table: Tensor, weight: Tensor, gain: float, prior: TokenPrior, candidates: Candidates | None = None
    ) -> None:
        self.table, self._weight, self._gain, self._prior, self._candidates = table, weight, gain, prior, candidates
        self._log_counts = (prior.counts + 0.3).log().to(table.dtype)
        rows, slots, bias = table, prior.slots, self._log_counts
        if candidates:
            rows, slots, bias = (x.index_select(0, candidates.ids) for x in (rows, slots, bias))
            bias = (bias + candidates.log_weights).to(table.dtype)
        self._rows, self._bias = _in_whole_tiles(rows, bias)
        self._slots = F.pad(slots, (0, len(self._rows) - len(slots)))

    def logits(self, hidden: Tensor) -> Tensor:
        return product(hidden, self._fixed_keys, self._bias)[:, : len(self.table)]

    def nll(self, hidden: Tensor, labels: Tensor) -> Tensor:
        keys = self._keys(self._rows, self._slots) if torch.is_grad_enabled() else self._fixed_keys
        own_keys = self._keys(self.table.index_select(0, labels), self._prior.slots[labels])
        own = (hidden * own_keys).sum(1, dtype=torch.float32) + self._log_counts[labels]
        columns = self._candidates.slots(labels) if self._candidates else labels
        return F.softplus(_in_chunks(partial(self._others, keys), hidden, columns, keys) - own)

    @fast_kernels()
    def _others(self, keys: Tensor, hidden: Tensor, columns: Tensor) -> Tensor:
        return _LogSumExp.apply(_without(F.linear(hidden, keys, self._bias), columns[:, None]))

    def _keys(self, rows: Tensor, slots: Tensor) -> Tensor:
        return F.linear(rows, self._gain * self._weight.T) + _CORRECTION_GAIN * self._prior.correction(slots)

    @cached_property
    def _fixed_keys(self) -> Tensor:
        with torch.no_grad(), fast_kernels():
            return self._keys(self._rows, self._slots)


class UntiedHead:
    """`hidden @ weight.T`, where `weight` (V, d_model) trains. The table is only what the decoder reads through."""

    def __init__(self, table: Tensor, weight: Tensor) -> None:
        self.table, self.weight = table, weight

    def logits(self, hidden: Tensor) -> Tensor:
        return product(hidden, self.weight.detach())

    def nll(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return _in_chunks(self._nll, hidden, labels, self.weight)

    @fast_kernels()
    def _nll(self, hidden: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(hidden, self.weight).float(), labels, reduction="none")


Head = TiedHead | CorrectedHead | UntiedHead


class CopyHead(nn.Module):
    """Each token is either written through the table or copied from the problem, as a learned gate decides."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.gate = nn.Linear(width, width), nn.Linear(width, width, False), nn.Linear(width, 1)

    def nll(
        self, written_nll: Tensor, hidden: Tensor, labels: Tensor, memory: Tensor, source: Tensor, buckets: Buckets
    ) -> Tensor:
        """The mixture's loss (N,), from the table's own. `source` (M,) are the ids behind the memory's rows."""
        copied = weight_on_equal_ids(buckets, self.query(hidden), self.key(memory), labels, source)
        gate = self.gate(hidden)[:, 0].float()
        # Where the label is not in the problem, a true log(0) would give a gradient of NaN.
        log_copied = copied.clamp(min=_TINY).log().masked_fill(copied == 0, -torch.inf)
        return -torch.logaddexp(F.logsigmoid(gate) - written_nll, F.logsigmoid(-gate) + log_copied)

    def log_probabilities(self, logits: Tensor, hidden: Tensor, dots: Tensor, source: Tensor, real: Tensor) -> Tensor:
        """The mixture (N, V), from each query's products (N, S) with its problem's keys, and their ids and mask."""
        scores = dots.float() / hidden.shape[-1] ** 0.5
        gate = self.gate(hidden).float().sigmoid()
        copied = (1 - gate) * scores.masked_fill(~real, -torch.inf).softmax(1)
        return (gate * logits.float().softmax(1)).scatter_add_(1, source.long(), copied).log_()


class _TiedLoss(torch.autograd.Function):
    """The table is frozen, so the only gradient is that of `projected` (N, H).

    It is taken while the logits are at hand, and they are neither kept nor computed again.
    """

    @staticmethod
    def forward(ctx: Any, projected: Tensor, hidden: Tensor, labels: Tensor, head: TiedHead) -> Tensor:
        queries, nlls, grads = projected if head.folded is None else hidden, [], []
        for rows in _chunks(len(labels), head.rows, TILE[0]):
            others, mean = head.others(queries[rows], labels[rows], with_mean=ctx.needs_input_grad[0])
            label_rows = head.table.index_select(0, labels[rows]).float()
            margin = others - (projected[rows] * label_rows).sum(1, keepdim=True)
            nlls.append(F.softplus(margin))
            if mean is not None:
                grads.append(mean.sub_(label_rows).mul_(margin.sigmoid()).to(projected.dtype))
        ctx.save_for_backward(torch.cat(grads) if grads else None)
        return torch.cat(nlls).view(-1)

    @staticmethod
    def backward(ctx: Any, grad_nll: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = ctx.saved_tensors
        return (grad * grad_nll[:, None]).to(grad.dtype), None, None, None


class _LogSumExp(torch.autograd.Function):
    """`logits.float().logsumexp(1)` in the memory of the logits, which it overwrites. torch's makes four copies."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        weights, top, mass = _softmax(False)(logits.detach())
        ctx.save_for_backward(weights, mass)
        return (top + mass.log()).view(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        weights, mass = ctx.saved_tensors
        return weights.mul_(grad[:, None] / mass)


def _in_whole_tiles(rows: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """With rows added, where that is needed, which their bias masks."""
    if not ((missing := -len(rows) % _ROW_MULTIPLE) and _needs_whole_tiles(rows)):
        return rows, bias
    bias = rows.new_zeros(len(rows)) if bias is None else bias
    return F.pad(rows, (0, 0, 0, missing)), F.pad(bias, (0, missing), value=_MASKED)


def _needs_whole_tiles(table: Tensor) -> bool:
    """A GPU's fast bf16 products take sizes in multiples of 8, which 30,522 and 50,257 rows are not."""
    return not table.is_cpu and table.dtype == torch.bfloat16


def _without(logits: Tensor, slots: Tensor) -> Tensor:
    """Mask each token's column in `slots` (N, 1), in place. A slot outside the logits masks nothing."""
    inside = slots.clamp(0, logits.shape[1] - 1)
    return logits.scatter_add_(1, inside, (inside == slots).to(logits.dtype) * _MASKED)


def _in_chunks(loss: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, labels: Tensor, keys: Tensor) -> Tensor:
    """`loss(hidden, labels)`. If its logits are too many to keep, the backward pass computes each chunk's again."""
    chunks = list(_chunks(len(labels), keys, max(_FEWEST_CPU_TOKENS, _CPU_LOGITS // len(keys))))
    if len(chunks) == 1:
        return loss(hidden, labels)
    recomputed = partial(checkpoint, loss, use_reentrant=False, preserve_rng_state=False)
    return torch.cat([recomputed(hidden[rows], labels[rows]) for rows in chunks])


def _chunks(tokens: int, rows: Tensor, on_cpu: int) -> Iterator[slice]:
    return _even_slices(tokens, on_cpu if rows.is_cpu else max(1, CHUNK_LOGITS // len(rows)))


def _even_slices(count: int, most: int) -> Iterator[slice]:
    size = -(-count // -(-count // most))
    return (slice(start, start + size) for start in range(0, count, size))


@cache
def _softmax(compiled: bool) -> Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]:
    """Logits to `exp(logits - top)`, and in fp32 each row's top and its sum of those. It may overwrite the logits.

    bf16 logits are never copied to fp32: each kernel widens them itself. One compilation serves any number of tokens.
    """

    def unnormalized(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        top = logits.amax(1, keepdim=True)
        weights = (logits.float() if compiled else logits).sub_(top).exp_()
        return weights.to(logits.dtype), top.float(), weights.sum(1, keepdim=True).float()

    return torch.compile(unnormalized, dynamic=True, fullgraph=True) if compiled else unnormalized


@torch.no_grad()
@fast_kernels()
def compiled_softmax_works(rows: int, like: Tensor) -> bool:
    """Compile it now, for logits over this many rows: the compiler fits its kernel to the first shape that it sees."""

    def run(compiled: bool) -> tuple[Tensor, ...]:
        columns = min(rows, TILE[1]) if like.is_cpu else rows + -rows % _ROW_MULTIPLE
        logits = torch.arange(500.0 * columns, device=like.device).sin_().mul_(8).view(500, columns)
        return _softmax(compiled)(logits.to(like.dtype, copy=True))

    return agrees("The compiled softmax", lambda: run(True), lambda: run(False))
