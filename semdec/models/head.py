"""The output head and its loss. At the default sizes it is 90% of the decoder's arithmetic.

A token's cross-entropy is `softplus(others - own)`, where `own` is its label's logit and `others` the log-sum-exp of
the rest. Written so, a confident token's gradient is no difference of near-equal sums, which bf16 could not hold, and
a sampled loss only has to estimate `others`.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from semdec.device.kernels import matmul, rounded_up

CHUNK_LOGITS = 1 << 28  # held at once on a GPU: 2,048 tokens at 131,072 rows
TILE = 2048, 1024  # tokens and rows of the table at once on a CPU, so that the logits stay in its cache
_CPU_LOGITS, _FEWEST_CPU_TOKENS = 1 << 24, 256  # in a chunk of whole rows. More only adds page faults
CORRECTED_ROWS = 2048
_CORRECTION_GAIN = 0.25  # which slows its learning. Stored weights do not include it
_MASKED = -1e30  # finite, so that a tile with no other row gives no NaN
_ROW_MULTIPLE = 8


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

    def columns(self, labels: Tensor) -> Tensor:
        """Each label's place among the candidates, or -1."""
        columns = torch.searchsorted(self.ids, labels).clamp(max=len(self.ids) - 1)
        return columns.masked_fill(self.ids[columns] != labels, -1)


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
        self.register_load_state_dict_post_hook(TokenPrior._loaded)

    def _loaded(self, _: object) -> None:
        self.set_counts(self.counts)

    def set_counts(self, counts: Tensor) -> None:
        """(V,): how often each row is a label. The most frequent get the slots from 1 on, and the others slot 0."""
        places = counts.argsort(descending=True, stable=True).argsort() + 1
        self.counts, self.slots = counts.float(), places.where(places < self.correction.num_embeddings, 0)

    @torch.no_grad()
    def recount(self, counts: Tensor) -> None:
        """For other data. A token that stays frequent takes its correction along to its new slot."""
        weight, before = self.correction.weight, self.slots
        self.set_counts(counts)
        frequent = self.slots > 0
        weight[self.slots[frequent]] = weight[before[frequent]]

    def bias(self, ids: Tensor) -> Tensor:
        return (self.counts[ids] + 0.3).log()

    def corrections(self, ids: Tensor) -> Tensor:
        return _CORRECTION_GAIN * self.correction(self.slots[ids])


class Head:
    """A token's logit is the product of its key with the hidden state, plus its bias. Valid until the weights change.

    A key is the token's row of the table times `gain * weight`, plus the prior's correction. With no `gain` the head is
    untied, and the keys are the rows of `weight`. With `candidates` the loss is over those, and there are no logits.

    The keys are made once, for about `tokens` tokens. Where they need a gradient of their own they are a leaf, and
    `gradients` hands on its sum over all micro-batches.
    """

    def __init__(
        self,
        embedding_matrix: Tensor,
        weight: Tensor,
        gain: float | None,
        tokens: int,
        prior: TokenPrior | None = None,
        candidates: Candidates | None = None,
    ) -> None:
        self.embedding_matrix, self._weight, self._gain, self._prior, self._candidates = (
            embedding_matrix,
            weight,
            gain,
            prior,
            candidates,
        )
        self._ids = (
            candidates.ids if candidates else torch.arange(len(embedding_matrix), device=embedding_matrix.device)
        )
        rows = (
            weight.detach()
            if gain is None
            else embedding_matrix.index_select(0, self._ids)
            if candidates
            else embedding_matrix
        )
        biases = [candidates.log_weights] if candidates else []
        biases += [prior.bias(self._ids)] if prior else []
        self._rows, self.bias = _in_whole_tiles(
            rows, torch.stack(biases).sum(0).to(embedding_matrix.dtype) if biases else None
        )

        self._only_projects = gain is not None and not prior
        self._is_folded = not self._only_projects or folding_pays(tokens, *weight.shape)
        with torch.no_grad():
            keys = matmul(self._rows, gain * weight.T) if gain and self._is_folded else self._rows
            if prior:
                keys[: len(rows)] += prior.corrections(self._ids)
        trains = not self._only_projects and weight.requires_grad and torch.is_grad_enabled()
        self.keys = keys.detach().requires_grad_(trains)

    def logits(self, hidden: Tensor) -> Tensor:
        """(N, V), for generation."""
        queries = hidden if self._is_folded else self._projected(hidden)
        return matmul(queries, self.keys, self.bias)[:, : len(self.embedding_matrix)]

    def nll(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Cross-entropy (N,) of hidden (N, d_model), in fp32, never holding more than a chunk of the logits."""
        columns = (self._candidates.columns(labels) if self._candidates else labels)[:, None]
        if self._only_projects:
            return F.softplus(self._projected_margins(hidden, labels, columns))
        own_keys = F.embedding(labels, self._weight if self._gain is None else self.embedding_matrix)
        own_bias = self._prior.bias(labels) if self._prior else 0
        if self._prior and self._gain:
            own_keys = F.linear(own_keys, self._gain * self._weight.T) + self._prior.corrections(labels)
        return F.softplus(self._others(hidden, columns) - (hidden * own_keys).sum(1, dtype=torch.float32) - own_bias)

    @torch.no_grad()
    def gradients(self, of_keys: Tensor) -> dict[Tensor, Tensor]:
        """What a gradient of the keys adds to those of the weights."""
        of_keys = of_keys[: len(self._ids)]
        if not (self._prior and self._gain):
            return {self._weight: of_keys}
        correction, slots = self._prior.correction.weight, self._prior.slots[self._ids]
        of_correction = torch.zeros_like(correction, dtype=of_keys.dtype).index_add_(0, slots, of_keys)
        of_correction[0].zero_()
        of_weight = matmul(self._rows[: len(slots)].T, of_keys.to(self._rows.dtype).T)
        return {self._weight: self._gain * of_weight, correction: _CORRECTION_GAIN * of_correction}

    def _others(self, hidden: Tensor, columns: Tensor) -> Tensor:
        """If the logits are too many to keep, the backward pass computes each chunk's again."""
        chunks = _slices(len(hidden), _chunk_tokens(self.keys, in_tiles=False))
        parts = [(hidden[rows], self.keys, self.bias, columns[rows]) for rows in chunks]
        if len(parts) == 1 or not torch.is_grad_enabled():
            return torch.cat([_LogSumExp.apply(*part) for part in parts])
        return torch.cat(
            [checkpoint(_LogSumExp.apply, *part, use_reentrant=False, preserve_rng_state=False) for part in parts]
        )

    def _projected_margins(self, hidden: Tensor, labels: Tensor, columns: Tensor) -> Tensor:
        """`others - own` where the keys need no gradient, since the table is frozen and the projection has its own.

        That is the other rows' mean under their softmax, less the label's row. It is taken while the logits are at
        hand, so they are neither kept nor computed again.
        """
        projected, margins = self._projected(hidden), []
        queries = (hidden if self._is_folded else projected).detach()
        for rows in _slices(len(labels), _chunk_tokens(self.keys, in_tiles=True)):
            others, mean = self._attended(queries[rows], columns[rows], with_mean=projected.requires_grad)
            own, own_rows = projected[rows].detach(), F.embedding(labels[rows], self.embedding_matrix).float()
            margin = others - (own * own_rows).sum(1)
            margins.append(margin if mean is None else margin + ((projected[rows] - own) * (mean - own_rows)).sum(1))
        return torch.cat(margins)

    def _attended(self, queries: Tensor, columns: Tensor, with_mean: bool) -> tuple[Tensor, Tensor | None]:
        """The other rows' log-sum-exp (N,) and mean (N, H): attention over the table, in tiles as flash attention's."""
        count, queries, columns = len(queries), rounded_up(queries), rounded_up(columns)
        total: Tensor | None = None
        mean: Tensor | None = None
        for tile in _slices(len(self.keys), TILE[1] if _takes_tiles(self.keys) else len(self.keys)):
            bias = None if self.bias is None else self.bias[tile]
            weights, top, mass = _softmax(queries, self.keys[tile], bias, columns - tile.start)
            before, of_tile = total, top + mass.log()
            total = of_tile if before is None else torch.logaddexp(before, of_tile)
            if with_mean:
                part = matmul(weights, self._rows[tile].T).float().mul_((top - total).exp())
                mean = part if mean is None or before is None else part.addcmul_(mean, (before - total).exp())
        assert total is not None
        return total[:count, 0], None if mean is None else mean[:count]

    def _projected(self, hidden: Tensor) -> Tensor:
        assert self._gain
        return F.linear(hidden * self._gain, self._weight)


class _LogSumExp(torch.autograd.Function):
    """Of `_softmax`'s logits, in their own memory. torch's makes four copies."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, bias: Tensor | None, columns: Tensor) -> Tensor:
        count, queries = len(queries), rounded_up(queries)
        weights, top, mass = _softmax(queries, keys, bias, rounded_up(columns))
        ctx.save_for_backward(queries, keys, weights, mass)
        return (top + mass.log())[:count, 0].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, weights, mass = ctx.saved_tensors
        scale = rounded_up(grad[:, None]) / mass
        of_queries = (matmul(weights, keys.T) * scale).to(queries.dtype)[: len(grad)]
        return of_queries, matmul(weights.T, (queries * scale).to(queries.dtype).T), None, None


def _softmax(queries: Tensor, keys: Tensor, bias: Tensor | None, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`exp(logits - top)`, and in fp32 each row's top and its sum of those, without its own one of `columns` (N, 1).

    Only the compiler takes bf16 logits to fp32, because it needs no copy for that.
    """
    logits = matmul(queries, keys, bias)
    if torch.compiler.is_compiling():
        logits = logits.float().masked_fill(columns == torch.arange(len(keys), device=keys.device), _MASKED)
    else:
        inside = columns.clamp(0, len(keys) - 1)
        logits.scatter_add_(1, inside, (inside == columns).to(logits.dtype) * _MASKED)
    top = logits.amax(1, keepdim=True)
    weights = logits.sub_(top).exp_()
    return weights.to(queries.dtype), top.float(), weights.sum(1, keepdim=True).float()


def _in_whole_tiles(rows: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """With rows added, where that is needed, which their bias masks."""
    if not ((missing := -len(rows) % _ROW_MULTIPLE) and _needs_whole_tiles(rows)):
        return rows, bias
    bias = rows.new_zeros(len(rows)) if bias is None else bias
    return F.pad(rows, (0, 0, 0, missing)), F.pad(bias, (0, missing), value=_MASKED)


def _needs_whole_tiles(embedding_matrix: Tensor) -> bool:
    """A GPU's fast bf16 products take sizes in multiples of 8, which 30,522 and 50,257 rows are not."""
    return not embedding_matrix.is_cpu and embedding_matrix.dtype == torch.bfloat16


def _takes_tiles(keys: Tensor) -> bool:
    return keys.is_cpu and not torch.compiler.is_compiling()


def _chunk_tokens(keys: Tensor, in_tiles: bool) -> int:
    if in_tiles and _takes_tiles(keys):
        return TILE[0]
    return max(_FEWEST_CPU_TOKENS, _CPU_LOGITS // len(keys)) if keys.is_cpu else max(1, CHUNK_LOGITS // len(keys))


def _slices(count: int, most: int) -> list[slice]:
    """Of nearly equal sizes."""
    size = -(-count // -(-count // most))
    return [slice(start, start + size) for start in range(0, count, size)]
