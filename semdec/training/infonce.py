"""Symmetric InfoNCE between the predictor's embeddings and the Y-Encoder's, over the batch of all ranks.

No rank holds the matrix of similarities. Each computes the rows and the columns of its own samples, in chunks: once
for their log-sum-exps and, when all ranks have shared those, again for the exact gradient of its own embeddings.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from semdec.batches.reader import Batch
from semdec.packed import to_device
from semdec.world import World

TEMPERATURE = 0.07
_CHUNK_LOGITS = 1 << 23


class InfoNCE:
    """One step's. `note` each micro-batch's embeddings, `solve`, and then add each one's `term` to its loss.

    Embeddings are unit vectors (n, 2, E) in fp32: the predicted one, and the true one.
    """

    def __init__(self, batch: Batch, width: int, world: World) -> None:
        self._batch, self._world = batch, world
        self._spans = [slice(*ends) for ends in pairwise(accumulate(map(len, batch.rows), initial=0))]
        self._own = torch.zeros(batch.shares.shape[1], 2, width, device=world.device)

    def note(self, index: int, pairs: Tensor) -> None:
        self._own[self._spans[index]] = pairs.detach()

    def solve(self) -> None:
        """Work out the loss of each of this rank's samples, and its gradient. It is collective."""
        rivals = self._world.all_gather(self._own).unbind(1)[::-1]  # each side is set against the other
        sums, own_logits = self._own.new_zeros(2, len(self._own), 2)
        for side, rows, logits, diagonal in self._chunks(rivals):
            sums[rows, side], own_logits[rows, side] = logits.logsumexp(1), logits.diagonal(diagonal)

        all_sums, count = self._world.all_gather(sums), 2 * len(self._batch.entries)
        self._gradient = torch.empty_like(self._own)
        for side, rows, logits, diagonal in self._chunks(rivals):
            errors = (logits - sums[rows, side, None]).exp_().add_(logits.sub_(all_sums[:, 1 - side]).exp_())
            errors.diagonal(diagonal).sub_(2)
            self._gradient[rows, side] = errors @ rivals[side] / (count * TEMPERATURE)
        self._losses = (sums - own_logits).sum(1) / count

    def term(self, index: int, pairs: Tensor) -> Tensor:
        """This micro-batch's part of the loss. Its gradient with respect to `pairs` is that of the whole loss."""
        span = self._spans[index]
        stand_in = (pairs * self._gradient[span]).sum()
        return self._losses[span].sum() + (stand_in - stand_in.detach())

    def _chunks(self, rivals: tuple[Tensor, ...]) -> Iterator[tuple[int, slice, Tensor, int]]:
        """The side, some of this rank's samples, their logits against all, and the diagonal that has their own."""
        entries, slots, mine = self._batch.entries, self._batch.shares.ravel(), self._spans[-1].stop
        columns = np.stack([entries["problem"][slots], entries["solution"][slots], slots < 0]).view(np.int64)
        texts, is_padding = to_device(columns, self._world.device).split(2)
        size = max(1, _CHUNK_LOGITS // len(slots))
        for start in range(0, mine, size):
            rows, diagonal = slice(start, min(mine, start + size)), self._world.rank * len(self._own) + start
            # Samples that share a problem or a solution are not each other's negatives.
            own_texts = texts[:, diagonal : diagonal + rows.stop - start, None]
            hidden = (own_texts == texts[:, None]).any(0).logical_or_(is_padding)
            hidden.diagonal(diagonal).zero_()
            for side, others in enumerate(rivals):
                logits = self._own[rows, side] / TEMPERATURE @ others.T
                yield side, rows, logits.masked_fill_(hidden, -torch.inf), diagonal


def infonce_flops(own: int, batch_size: int, width: int) -> float:
    """For a rank with `own` samples: three products for each side, all in fp32."""
    return 12.0 * own * batch_size * width


def infonce_bytes(own: int, batch_size: int, width: int) -> tuple[int, int]:
    """What all ranks gather, and what one with `own` samples holds."""
    gathered = 8 * batch_size * width
    return gathered, gathered + 16 * own * width + 16 * min(_CHUNK_LOGITS, own * batch_size)
