"""The symmetric InfoNCE loss between the predictor's embeddings and the Y-Encoder's, over the global batch.

No rank holds the full similarity matrix. Each rank computes only the rows and columns of its samples, in chunks, and
does so twice: first for their log-sum-exps and then, once those are all-gathered, for the exact gradient of its
embeddings.

Every rank has the same number of slots. A slot holds one of the rank's samples, or padding. In the shapes below, n is
the number of slots per rank, N the number on all ranks, and E the embedding width. An axis of size 2 holds the
predicted embedding and the Y-Encoder's.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from semdec.batches.reader import Batch
from semdec.cluster.world import World

TEMPERATURE = 0.07
_MAX_CHUNK_LOGITS = 1 << 23

# The rows of the array that `slot_text_hashes` returns.
_HASHES = slice(0, 2)
_IS_SAMPLE = 2


def slot_text_hashes(batch: Batch) -> np.ndarray:
    """Return a (3, N) array of each slot's problem hash, its solution hash, and 1 for a sample or 0 for padding."""
    batch_indices = batch.assignment.ravel()  # -1 for padding
    problem_hashes = batch.entries["problem"][batch_indices]
    solution_hashes = batch.entries["solution"][batch_indices]
    return np.stack([problem_hashes, solution_hashes, batch_indices >= 0]).view(np.int64)


class InfoNCE:
    """An `InfoNCE` computes the loss of one step, whose embeddings arrive one micro-batch at a time.

    Call `record_embeddings` for every micro-batch, then `compute_loss` once, and then backpropagate through each
    micro-batch's `surrogate_loss`.

    For a micro-batch of B samples, `embeddings` (B, 2, E) are fp32 unit vectors, and `slots` (B,) are the samples'
    slots on this rank, or -1 for padding.
    """

    def __init__(self, text_hashes: Tensor, embed_dim: int, world: World) -> None:
        self._text_hashes = text_hashes
        self._world = world
        slots_per_rank = text_hashes.shape[1] // world.size
        # The extra last slot absorbs the writes of padding, whose index is -1.
        self._embeddings = torch.zeros(slots_per_rank + 1, 2, embed_dim, device=text_hashes.device)

    def record_embeddings(self, slots: Tensor, embeddings: Tensor) -> None:
        """Store a micro-batch's embeddings in their slots."""
        self._embeddings[slots] = embeddings.detach()

    def compute_loss(self, compile_function: Callable[[Callable], Callable]) -> Tensor:
        """Return this rank's contribution to the loss, and cache its embeddings' gradient. All ranks must call this."""
        queries = self._embeddings[:-1]
        first_slot = self._world.rank * len(queries)
        # The flip makes predicted embeddings score against the Y-Encoder's, and the reverse.
        keys = self._world.all_gather(queries.flip(1))
        log_sums, loss = compile_function(_log_sums_and_loss)(queries, keys, self._text_hashes, first_slot)
        all_log_sums = self._world.all_gather(log_sums)
        self._gradient = compile_function(_gradient)(queries, keys, self._text_hashes, first_slot, all_log_sums)
        return loss

    def surrogate_loss(self, slots: Tensor, embeddings: Tensor) -> Tensor:
        """Return a scalar that has the same gradient with respect to `embeddings` as the global loss has."""
        return (embeddings * self._gradient[slots]).sum()


class _Chunk(NamedTuple):
    """The similarities of C consecutive slots of this rank to all slots."""

    slots: slice
    """The chunk's range among the slots of all ranks."""
    logits: Tensor
    """The logits (2, C, N) in both directions. Pairs that are neither positives nor negatives have -inf."""
    is_positive: Tensor
    """The mask (C, N) of the pairs in which both slots are the same."""


def _log_sums_and_loss(queries: Tensor, keys: Tensor, text_hashes: Tensor, first_slot: int) -> tuple[Tensor, Tensor]:
    """Return the log-sum-exps (n, 2) of this rank's rows and columns, and this rank's contribution to the loss."""
    chunks = _similarity_chunks(queries, keys, text_hashes, first_slot)
    log_sums = torch.cat([chunk.logits.logsumexp(2) for chunk in chunks], 1).T
    # The cross-entropies of both directions, which have the same positive logit.
    slot_losses = log_sums.sum(1) - 2 * (queries[:, 0] * queries[:, 1]).sum(1) / TEMPERATURE
    log_sums = log_sums.contiguous()
    is_sample = text_hashes[_IS_SAMPLE]
    loss_sum = (slot_losses * is_sample[first_slot : first_slot + len(queries)]).sum()
    return log_sums, loss_sum / (2 * is_sample.sum())


def _gradient(queries: Tensor, keys: Tensor, text_hashes: Tensor, first_slot: int, all_log_sums: Tensor) -> Tensor:
    """Return the gradient (n + 1, 2, E) of the global loss with respect to `queries`, with zeros for padding."""
    is_sample = text_hashes[_IS_SAMPLE]
    chunk_gradients = []
    for slots, logits, is_positive in _similarity_chunks(queries, keys, text_hashes, first_slot):
        # Each logit is in two softmaxes, its query's and its key's. Each contributes `probability - is_positive`.
        logit_gradients = (
            (logits - all_log_sums[slots].T[:, :, None]).exp()
            + (logits - all_log_sums.flip(1).T[:, None]).exp()
            - 2 * is_positive
        )
        query_gradients = (logit_gradients @ keys.transpose(0, 1)).transpose(0, 1)
        chunk_gradients.append(query_gradients * is_sample[slots, None, None])
    padding_gradient = torch.zeros_like(queries[:1])
    return torch.cat([*chunk_gradients, padding_gradient]) / (2 * is_sample.sum() * TEMPERATURE)


def _similarity_chunks(queries: Tensor, keys: Tensor, text_hashes: Tensor, first_slot: int) -> Iterator[_Chunk]:
    """Yield the logits of this rank's `queries` (n, 2, E) against all ranks' `keys` (N, 2, E), in chunks."""
    chunk_size = max(1, _MAX_CHUNK_LOGITS // (2 * len(keys)))
    all_slots = torch.arange(len(keys), device=queries.device)
    hashes = text_hashes[_HASHES]
    is_sample = text_hashes[_IS_SAMPLE]
    for start in range(0, len(queries), chunk_size):
        stop = min(start + chunk_size, len(queries))
        slots = slice(first_slot + start, first_slot + stop)
        is_positive = all_slots[slots, None] == all_slots
        # Samples with the same problem or the same solution are not each other's negatives, and neither is padding.
        has_same_text = (hashes[:, slots, None] == hashes[:, None]).any(0)
        is_excluded = has_same_text | (is_sample * is_sample[slots, None] == 0)
        logits = queries[start:stop].transpose(0, 1) / TEMPERATURE @ keys.permute(1, 2, 0)
        yield _Chunk(slots, logits.masked_fill(is_excluded & ~is_positive, -torch.inf), is_positive)


def infonce_flops(rank_samples: int, batch_size: int, embed_dim: int) -> float:
    """Return the FLOPs of one step on one rank: three fp32 matmuls in each of the two directions."""
    return 12.0 * rank_samples * batch_size * embed_dim


def infonce_bytes(rank_samples: int, batch_size: int, embed_dim: int) -> tuple[int, int]:
    """Return the bytes that are all-gathered in one step, and the bytes of memory that one rank needs."""
    pair_bytes = 2 * embed_dim * 4  # two fp32 embeddings
    gathered = batch_size * pair_bytes
    embeddings_and_gradient = 2 * rank_samples * pair_bytes
    chunk_temporaries = 16 * min(_MAX_CHUNK_LOGITS, rank_samples * batch_size)
    return gathered, gathered + embeddings_and_gradient + chunk_temporaries
