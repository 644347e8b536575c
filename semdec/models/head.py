"""The output head and its loss. At the default sizes, it accounts for 90% of the decoder's FLOPs.

The head is written like attention: a logit is the dot product of a query, which comes from the hidden state, with the
key of a vocabulary entry.

A token's cross-entropy is computed as `softplus(margin)`. The margin is the log-sum-exp of the negatives' logits minus
the label's logit, where the negatives are all entries but the label. In this form the gradient of a confident token is
not a difference of nearly equal sums, which bf16 could not represent, and a sampled softmax only has to estimate the
log-sum-exp.

Shapes use N for tokens, V for the vocabulary size, and H for the width of the frozen embeddings.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from semdec.device.kernels import matmul, pad_rows
from semdec.models.token_prior import CORRECTION_SCALE, TokenPrior

# The loss is computed for one chunk of tokens at a time.
MAX_GPU_CHUNK_LOGITS = 1 << 28  # on a GPU. That is 2,048 tokens with a vocabulary of 131,072
_MAX_CPU_CHUNK_LOGITS = 1 << 24  # larger chunks only add page faults
_MIN_CPU_CHUNK_TOKENS = 256
# Where it can, a CPU also splits the keys, into tiles whose logits stay in its cache.
_CPU_TILE_TOKENS = 2048
_CPU_TILE_KEYS = 1024

_MASKED_LOGIT = -1e30  # finite, so that a tile whose keys are all masked gives no NaN
_GPU_KEY_MULTIPLE = 8


def is_folding_cheaper(num_tokens: int, embedding_dim: int, d_model: int) -> bool:
    """Return whether folding the head saves FLOPs on this many tokens.

    Folding multiplies the output projection into the embedding matrix once, instead of applying it to every hidden
    state. The keys then have width `d_model` instead of `embedding_dim`.
    """
    return num_tokens * (embedding_dim - d_model) > embedding_dim * d_model


@dataclass(frozen=True)
class Candidates:
    """The K vocabulary entries that one step's sampled softmax uses in place of the whole vocabulary."""

    ids: Tensor
    """The sampled token ids in ascending order, (K,)."""
    log_weights: Tensor
    """The importance weight of each id, as the negative log of its probability of being sampled, (K,)."""

    def find(self, labels: Tensor) -> Tensor:
        """Return each label's index among the candidates, or -1 if it was not sampled."""
        indices = torch.searchsorted(self.ids, labels).clamp(max=len(self.ids) - 1)
        return indices.masked_fill(self.ids[indices] != labels, -1)


class Head:
    """A `Head` turns hidden states into logits or losses. It is valid only until the weights change.

    There are three kinds, which differ in their keys:
    - Tied: a key is a frozen embedding, projected by `scale * weight`.
    - Tied with a `prior`: the prior also adds a correction to the key, and a bias to the logit.
    - Untied, which `scale=None` selects: the keys are the rows of `weight`.

    The keys are computed once, in the form that is cheapest for about `num_tokens` tokens. For the last two kinds,
    `keys` is a leaf tensor. The caller sums its gradient over the micro-batches, for `parameter_gradients`.

    With `candidates`, the loss is a sampled softmax over those entries, and `logits` has only theirs.
    """

    def __init__(
        self,
        embedding_matrix: Tensor,
        weight: Tensor,
        scale: float | None,
        num_tokens: int,
        prior: TokenPrior | None = None,
        candidates: Candidates | None = None,
    ) -> None:
        self.embedding_matrix = embedding_matrix
        self._weight = weight
        self._scale = scale
        self._prior = prior
        self._candidates = candidates
        if candidates:
            self.key_ids = candidates.ids
        else:
            self.key_ids = torch.arange(len(embedding_matrix), device=embedding_matrix.device)
        self._embeddings, self.bias = _pad_for_fast_matmul(self._select_embeddings(), self._compute_bias())

        self._is_plain_tied = scale is not None and not prior
        self._projects_queries = self._is_plain_tied and not is_folding_cheaper(num_tokens, *weight.shape)
        keys_need_grad = not self._is_plain_tied and weight.requires_grad and torch.is_grad_enabled()
        self.keys = self._compute_keys().detach().requires_grad_(keys_need_grad)

    def _select_embeddings(self) -> Tensor:
        """Return the vector that each key is computed from."""
        if self._scale is None:
            return self._weight.detach()
        if self._candidates:
            return self.embedding_matrix.index_select(0, self.key_ids)
        return self.embedding_matrix

    def _compute_bias(self) -> Tensor | None:
        terms = []
        if self._candidates:
            terms.append(self._candidates.log_weights)
        if self._prior:
            terms.append(self._prior.bias(self.key_ids))
        return torch.stack(terms).sum(0).to(self.embedding_matrix.dtype) if terms else None

    @torch.no_grad()
    def _compute_keys(self) -> Tensor:
        if self._scale is None or self._projects_queries:
            return self._embeddings
        keys = matmul(self._embeddings, self._scale * self._weight.T)
        if self._prior:
            keys[: len(self.key_ids)] += self._prior.corrections(self.key_ids)
        return keys

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits (N, V) of hidden states (N, d_model), for generation."""
        queries = self._project_to_embeddings(hidden) if self._projects_queries else hidden
        return matmul(queries, self.keys, self.bias)[:, : len(self.key_ids)]

    def nll(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy (N,) of hidden states (N, d_model) in fp32, with one chunk of logits at a time."""
        label_columns = self._candidates.find(labels) if self._candidates else labels
        if self._is_plain_tied:
            return F.softplus(self._plain_tied_margins(hidden, labels, label_columns[:, None]))
        return F.softplus(self._trained_key_margins(hidden, labels, label_columns[:, None]))

    @torch.no_grad()
    def parameter_gradients(self, keys_grad: Tensor) -> dict[Tensor, Tensor]:
        """Backpropagate the gradient of `keys`, and return the amount to add to the gradient of each parameter."""
        num_keys = len(self.key_ids)
        keys_grad = keys_grad[:num_keys]  # without the padding
        if not (self._prior and self._scale):  # the head is untied
            return {self._weight: keys_grad}

        correction = self._prior.correction.weight
        correction_grad = torch.zeros_like(correction, dtype=keys_grad.dtype)
        correction_grad.index_add_(0, self._prior.slots[self.key_ids], keys_grad)
        correction_grad[0].zero_()  # the slot of the tokens that have no correction
        weight_grad = matmul(self._embeddings[:num_keys].T, keys_grad.to(self._embeddings.dtype).T)
        return {self._weight: self._scale * weight_grad, correction: CORRECTION_SCALE * correction_grad}

    def _trained_key_margins(self, hidden: Tensor, labels: Tensor, label_columns: Tensor) -> Tensor:
        """Return the margins (N,) of a head whose keys need a gradient: an untied head, or one with a prior."""
        # The labels' keys are computed from the parameters, because a label may not be among the candidates.
        label_keys = F.embedding(labels, self._weight if self._scale is None else self.embedding_matrix)
        label_bias = self._prior.bias(labels) if self._prior else 0
        if self._prior and self._scale:
            label_keys = F.linear(label_keys, self._scale * self._weight.T) + self._prior.corrections(labels)
        logsumexp = self._negatives_logsumexp(hidden, label_columns)
        return logsumexp - (hidden * label_keys).sum(1, dtype=torch.float32) - label_bias

    def _negatives_logsumexp(self, hidden: Tensor, label_columns: Tensor) -> Tensor:
        """Return the log-sum-exp (N,) of the negatives. With several chunks, backward recomputes the logits."""
        chunks = _even_slices(len(hidden), _max_chunk_tokens(self.keys))
        recompute = len(chunks) > 1 and torch.is_grad_enabled()
        results = []
        for chunk in chunks:
            args = (hidden[chunk], self.keys, self.bias, label_columns[chunk])
            if recompute:
                results.append(checkpoint(_LogSumExp.apply, *args, use_reentrant=False, preserve_rng_state=False))
            else:
                results.append(_LogSumExp.apply(*args))
        return torch.cat(results)

    def _plain_tied_margins(self, hidden: Tensor, labels: Tensor, label_columns: Tensor) -> Tensor:
        """Return the margins (N,) of a tied head with no prior, whose keys need no gradient.

        The embeddings are frozen, so only the projected hidden states need a gradient. That gradient is the negatives'
        mean embedding under their softmax, minus the label's embedding. It is computed in the forward pass, so the
        logits are neither stored nor recomputed.
        """
        projected = self._project_to_embeddings(hidden)
        queries = (projected if self._projects_queries else hidden).detach()
        chunk_tokens = _CPU_TILE_TOKENS if _uses_tiles(self.keys) else _max_chunk_tokens(self.keys)
        margins = []
        for chunk in _even_slices(len(labels), chunk_tokens):
            logsumexp, mean_embeddings = self._attend_to_negatives(
                queries[chunk], label_columns[chunk], needs_mean=projected.requires_grad
            )
            detached = projected[chunk].detach()
            label_embeddings = F.embedding(labels[chunk], self.embedding_matrix).float()
            margin = logsumexp - (detached * label_embeddings).sum(1)
            if mean_embeddings is not None:  # add a term whose value is zero and whose gradient is the margin's
                margin = margin + ((projected[chunk] - detached) * (mean_embeddings - label_embeddings)).sum(1)
            margins.append(margin)
        return torch.cat(margins)

    def _attend_to_negatives(
        self, queries: Tensor, label_columns: Tensor, needs_mean: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the negatives' log-sum-exp (N,) and, if it is needed, their softmax-weighted mean embedding (N, H).

        This is attention over the vocabulary. Tiles of keys are combined by an online softmax, as in flash attention.
        """
        num_tokens = len(queries)
        queries = pad_rows(queries)
        label_columns = pad_rows(label_columns)
        tile_keys = _CPU_TILE_KEYS if _uses_tiles(self.keys) else len(self.keys)
        logsumexp: Tensor | None = None
        mean: Tensor | None = None
        for tile in _even_slices(len(self.keys), tile_keys):
            bias = None if self.bias is None else self.bias[tile]
            exps, max_logit, exp_sum = _exp_logits(queries, self.keys[tile], bias, label_columns - tile.start)
            tile_logsumexp = max_logit + exp_sum.log()
            old_logsumexp = logsumexp
            logsumexp = tile_logsumexp if old_logsumexp is None else torch.logaddexp(old_logsumexp, tile_logsumexp)
            if needs_mean:
                new_mean = matmul(exps, self._embeddings[tile].T).float().mul_((max_logit - logsumexp).exp())
                if mean is not None and old_logsumexp is not None:  # add the earlier tiles, renormalized
                    new_mean = new_mean.addcmul_(mean, (old_logsumexp - logsumexp).exp())
                mean = new_mean
        assert logsumexp is not None
        return logsumexp[:num_tokens, 0], None if mean is None else mean[:num_tokens]

    def _project_to_embeddings(self, hidden: Tensor) -> Tensor:
        """Project hidden states (N, d_model) into the space of the frozen embeddings, (N, H)."""
        assert self._scale
        return F.linear(hidden * self._scale, self._weight)


class _LogSumExp(torch.autograd.Function):
    """Compute the log-sum-exp of the negatives' logits in place. torch's own operations would make four copies."""

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, bias: Tensor | None, label_columns: Tensor) -> Tensor:
        num_tokens = len(queries)
        queries = pad_rows(queries)
        exps, max_logit, exp_sum = _exp_logits(queries, keys, bias, pad_rows(label_columns))
        ctx.save_for_backward(queries, keys, exps, exp_sum)
        return (max_logit + exp_sum.log())[:num_tokens, 0].clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, exps, exp_sum = ctx.saved_tensors
        scale = pad_rows(grad[:, None]) / exp_sum  # the gradient of the logits is `exps * scale`
        queries_grad = (matmul(exps, keys.T) * scale).to(queries.dtype)[: len(grad)]
        keys_grad = matmul(exps.T, (queries * scale).to(queries.dtype).T)
        return queries_grad, keys_grad, None, None


def _exp_logits(
    queries: Tensor, keys: Tensor, bias: Tensor | None, label_columns: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the unnormalized softmax of each query over the keys, leaving out the query's label.

    Return `exp(logits - max_logit)`, and in fp32 each query's `max_logit` and sum of exponentials, both (N, 1).
    A value in `label_columns` (N, 1) that is outside the range of the keys leaves out nothing.
    """
    logits = matmul(queries, keys, bias)
    if torch.compiler.is_compiling():  # only compiled code can convert the logits to fp32 without a copy
        is_label = label_columns == torch.arange(len(keys), device=keys.device)
        logits = logits.float().masked_fill(is_label, _MASKED_LOGIT)
    else:
        clamped_columns = label_columns.clamp(0, len(keys) - 1)
        is_in_range = clamped_columns == label_columns
        logits.scatter_add_(1, clamped_columns, is_in_range.to(logits.dtype) * _MASKED_LOGIT)
    max_logit = logits.amax(1, keepdim=True)
    exps = logits.sub_(max_logit).exp_()
    return exps.to(queries.dtype), max_logit.float(), exps.sum(1, keepdim=True).float()


def _pad_for_fast_matmul(embeddings: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Pad the embeddings to a multiple of 8 entries if the device needs that, and mask the padding through the bias."""
    num_missing = -len(embeddings) % _GPU_KEY_MULTIPLE
    if not (num_missing and _needs_padded_keys(embeddings)):
        return embeddings, bias
    if bias is None:
        bias = embeddings.new_zeros(len(embeddings))
    return F.pad(embeddings, (0, 0, 0, num_missing)), F.pad(bias, (0, num_missing), value=_MASKED_LOGIT)


def _needs_padded_keys(embeddings: Tensor) -> bool:
    """A GPU's fast bf16 matmuls require sizes that are multiples of 8, unlike vocabularies of 30,522 or 50,257."""
    return not embeddings.is_cpu and embeddings.dtype == torch.bfloat16


def _uses_tiles(keys: Tensor) -> bool:
    return keys.is_cpu and not torch.compiler.is_compiling()


def _max_chunk_tokens(keys: Tensor) -> int:
    """Return the number of tokens whose logits for all keys may be held at once."""
    if keys.is_cpu:
        return max(_MIN_CPU_CHUNK_TOKENS, _MAX_CPU_CHUNK_LOGITS // len(keys))
    return max(1, MAX_GPU_CHUNK_LOGITS // len(keys))


def _even_slices(length: int, max_size: int) -> list[slice]:
    """Split `range(length)` into as few slices of at most `max_size` as possible, with nearly equal sizes."""
    num_slices = (length + max_size - 1) // max_size
    size = (length + num_slices - 1) // num_slices
    return [slice(start, start + size) for start in range(0, length, size)]
