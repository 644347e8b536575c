"""Symmetric InfoNCE between the predictor's embeddings and the Y-Encoder's, over the batch of all ranks.

No rank holds the matrix of similarities. Each computes the rows and the columns of its own samples, in chunks: once
for their log-sum-exps and, when all ranks have shared those, again for the exact gradient of its own embeddings.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from semdec.batches.reader import Batch
from semdec.cluster.world import World

TEMPERATURE = 0.07
_CHUNK_LOGITS = 1 << 23


def texts_of(batch: Batch) -> np.ndarray:
    """(3, ranks * n): the hashes of the problem and the solution in each slot of the shares, and if it has a sample."""
    slots = batch.shares.ravel()
    return np.stack([batch.entries["problem"][slots], batch.entries["solution"][slots], slots >= 0]).view(np.int64)


class InfoNCE:
    """One step's. `note` each micro-batch's embeddings, `solve`, and then add each one's `term` to its loss.

    Embeddings are unit vectors (n, 2, E) in fp32: the predicted one, and the true one. `slots` (n,) are their places in
    this rank's share, and -1 for padding.
    """

    def __init__(self, texts: Tensor, width: int, world: World) -> None:
        self._texts, self._world = texts, world
        self._own = torch.zeros(texts.shape[1] // world.size + 1, 2, width, device=texts.device)

    def note(self, slots: Tensor, pairs: Tensor) -> None:
        self._own[slots] = pairs.detach()

    def solve(self, compiled: Callable[[Callable], Callable]) -> Tensor:
        """This rank's part of the loss. It is collective."""
        own, first = self._own[:-1], self._world.rank * (len(self._own) - 1)
        rivals = self._world.all_gather(own.flip(1))  # each side is set against the other
        sums, loss = compiled(_log_sums)(own, rivals, self._texts, first)
        self._gradient = compiled(_gradient)(own, rivals, self._texts, first, self._world.all_gather(sums))
        return loss

    def term(self, slots: Tensor, pairs: Tensor) -> Tensor:
        """Something whose gradient with respect to `pairs` is that of the whole loss."""
        return (pairs * self._gradient[slots]).sum()


def _log_sums(own: Tensor, rivals: Tensor, texts: Tensor, first: int) -> tuple[Tensor, Tensor]:
    """(n, 2): the log-sum-exp of each of this rank's rows and columns, which start at `first`. And their loss."""
    sums = torch.cat([logits.logsumexp(2) for _, logits, _ in _chunks(own, rivals, texts, first)], 1).T
    losses = sums.sum(1) - 2 * (own[:, 0] * own[:, 1]).sum(1) / TEMPERATURE
    return sums.contiguous(), (losses * texts[2, first : first + len(own)]).sum() / (2 * texts[2].sum())


def _gradient(own: Tensor, rivals: Tensor, texts: Tensor, first: int, sums: Tensor) -> Tensor:
    """(n + 1, 2, E), with zeros for padding."""
    parts = []
    for rows, logits, is_own in _chunks(own, rivals, texts, first):
        errors = (logits - sums[rows].T[:, :, None]).exp() + (logits - sums.flip(1).T[:, None]).exp() - 2 * is_own
        parts.append((errors @ rivals.transpose(0, 1)).transpose(0, 1) * texts[2, rows, None, None])
    return torch.cat([*parts, torch.zeros_like(own[:1])]) / (2 * texts[2].sum() * TEMPERATURE)


def _chunks(own: Tensor, rivals: Tensor, texts: Tensor, first: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some of this rank's slots, the logits (2, n, all) of each side against the other, and which are their own."""
    size, slots = max(1, _CHUNK_LOGITS // (2 * len(rivals))), torch.arange(len(rivals), device=own.device)
    for start in range(0, len(own), size):
        rows = slice(first + start, first + min(len(own), start + size))
        is_own = slots[rows, None] == slots
        # Samples that share a problem or a solution are not each other's negatives.
        hidden = (texts[:2, rows, None] == texts[:2, None]).any(0) | (texts[2] * texts[2, rows, None] == 0)
        logits = own[start : start + size].transpose(0, 1) / TEMPERATURE @ rivals.permute(1, 2, 0)
        yield rows, logits.masked_fill(hidden & ~is_own, -torch.inf), is_own


def infonce_flops(own: int, batch_size: int, width: int) -> float:
    """For a rank with `own` samples: three products for each side, all in fp32."""
    return 12.0 * own * batch_size * width


def infonce_bytes(own: int, batch_size: int, width: int) -> tuple[int, int]:
    """What all ranks gather, and what one with `own` samples holds."""
    gathered = 8 * batch_size * width
    return gathered, gathered + 16 * own * width + 16 * min(_CHUNK_LOGITS, own * batch_size)
