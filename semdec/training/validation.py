"""Validation loss with each answer's own problem, and with another one's. The gap is what the conditioning gives."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from semdec.data.batch import Batch, MicroBatch
from semdec.data.feeder import Feeder
from semdec.data.order import Order, Shuffle
from semdec.data.reader import Reader
from semdec.kernels import fast_kernels
from semdec.models.decoder import evaluating
from semdec.models.head import Head
from semdec.models.joint import JointModel
from semdec.progress_bar import progress_bar
from semdec.saved.checkpoint import Validation
from semdec.world import World

_ROWS_PER_RANK = 64


def other_problems(problems: np.ndarray) -> np.ndarray | None:
    """For each row, a row with a different problem, given the problems' hashes. None if there is only one."""
    distinct, first_row, which = np.unique(problems, return_index=True, return_inverse=True)
    return first_row[(which + 1) % len(distinct)] if len(distinct) > 1 else None


def per_sample(
    reader: Reader,
    feeder: Feeder,
    entries: np.ndarray,
    measure: Callable[[MicroBatch, np.ndarray], Tensor],
    shape: tuple[int, ...],
    label: str,
    problems: np.ndarray | None = None,
) -> np.ndarray:
    """(N, *shape): `measure` of each sample, which gets a micro-batch and its places in `entries`. It is collective."""
    world, size = reader.world, _ROWS_PER_RANK * reader.world.size
    found = torch.zeros(len(entries), *shape, device=world.device)
    spans = [slice(start, start + size) for start in range(0, len(entries), size)]
    batches = reader.read_ahead((entries[span], None if problems is None else problems[span]) for span in spans)
    with world.together(), fast_kernels(), progress_bar(label, "samples", len(entries)) as bar:
        for batch, span in zip(batches, spans, strict=True):
            micro_batches = [micro for micro in batch.micro_batches if micro.weight]
            for on_host, micro in zip(micro_batches, feeder.feed(micro_batches), strict=True):
                found[span.start + micro.rows] = measure(micro, span.start + on_host.rows.numpy()).float()
            bar.update(len(batch.entries))
    return world.sum(found).cpu().double().numpy()


def losses(
    model: JointModel, head: Head, reader: Reader, feeder: Feeder, entries: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each sample's summed loss with its own problem, and with another one if there is any."""

    def nll(micro: MicroBatch, _: np.ndarray) -> Tensor:
        return micro.inputs.like(model.nll(micro, head)).sums()

    own = per_sample(reader, feeder, entries, nll, (), "Loss")
    if (others := other_problems(entries["problem"])) is None:
        return own, None
    return own, per_sample(reader, feeder, entries, nll, (), "Loss with other problems", entries[others])


def gives_finite_loss(model: JointModel, head: Head, batch: Batch, feeder: Feeder, world: World) -> bool:
    """Whether the weights, and all that they compute on this batch, are finite on every rank."""
    with evaluating(model), fast_kernels():
        results = (model(micro, head) for micro in feeder.feed(batch.micro_batches))
        outputs = [x for token_losses, pairs in results for x in (*token_losses.values(), pairs)]
        finite = torch.stack([x.isfinite().all() for x in (*outputs, *model.parameters()) if x is not None])
    return not world.max(not finite.all())


class Validator:
    """Takes both losses on a fixed random part of a split."""

    def __init__(self, reader: Reader, feeder: Feeder, most: int, shuffle: Shuffle) -> None:
        self._reader, self._feeder, size = reader, feeder, len(reader.split)
        with reader.world.together():
            self._entries = reader.split.entries(np.sort(Order(size, 0, shuffle).at(np.arange(min(size, most)))))

    def __call__(self, model: JointModel, table: Tensor, step: int) -> Validation:
        tokens = int((self._entries["target"] - 1).sum())
        with evaluating(model):
            head = model.decoder.head(table, 2 * tokens // self._reader.world.size)
            own, other = losses(model, head, self._reader, self._feeder, self._entries)
        shuffled = None if other is None else float(other.sum()) / tokens
        return Validation(step, len(self._entries), float(own.sum()) / tokens, shuffled)
