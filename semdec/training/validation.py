"""Validation loss with each answer's own problem, and with another one's. The gap is what the conditioning gives."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from semdec.batches.feeder import Feeder
from semdec.batches.order import Order, Shuffle
from semdec.batches.reader import Reader
from semdec.kernels import fast_kernels
from semdec.models.decoder import evaluating
from semdec.models.joint import MicroBatch
from semdec.packed import to_device
from semdec.progress_bar import progress_bar
from semdec.saved.checkpoint import Progress, Validation
from semdec.stopping import StopRequest
from semdec.training.step import Objective


def other_problems(problems: np.ndarray) -> np.ndarray | None:
    """For each row, a row with a different problem, given the problems' hashes. None if there is only one."""
    distinct, first_row, which = np.unique(problems, return_index=True, return_inverse=True)
    return first_row[(which + 1) % len(distinct)] if len(distinct) > 1 else None


def per_sample(
    reader: Reader,
    feeder: Feeder,
    entries: np.ndarray,
    measure: Callable[[MicroBatch, np.ndarray], Tensor],
    label: str,
    shape: tuple[int, ...] = (),
    dtype: torch.dtype = torch.float32,
    problems: np.ndarray | None = None,
    rows: int = 64,
) -> np.ndarray:
    """(N, *shape): `measure` of each sample, which gets a micro-batch and its places in `entries`. It is collective.

    A rank takes about this many `rows` at once.
    """
    world, size = reader.world, rows * reader.world.size
    found = torch.zeros(len(entries), *shape, dtype=dtype, device=world.device)
    spans = [slice(start, start + size) for start in range(0, len(entries), size)]
    batches = reader.read_ahead((entries[span], None if problems is None else problems[span]) for span in spans)
    with world.together(), fast_kernels(), progress_bar(label, "samples", len(entries)) as bar:
        for batch, span in zip(batches, spans, strict=True):
            for own, micro in zip(batch.rows, feeder.feed(batch.micro_batches), strict=True):
                places = span.start + own
                found[to_device(places, world.device)] = measure(micro, places).to(found)
            bar.update(len(batch.entries))
    return world.sum(found).cpu().numpy().astype(float if dtype.is_floating_point else int)


def losses(
    nll: Callable[[MicroBatch], Tensor], reader: Reader, feeder: Feeder, entries: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each sample's sum of its tokens' `nll`, with its own problem, and with another one if there is any."""

    def measure(micro: MicroBatch, _: np.ndarray) -> Tensor:
        return micro.inputs.like(nll(micro)).sums()

    own = per_sample(reader, feeder, entries, measure, "Loss")
    if (others := other_problems(entries["problem"])) is None:
        return own, None
    return own, per_sample(reader, feeder, entries, measure, "Loss with other problems", problems=entries[others])


class Validator:
    """Takes both losses on a fixed random part of a split."""

    def __init__(self, reader: Reader, objective: Objective, shuffle: Shuffle, steps: int) -> None:
        self._reader, self._objective, self._steps = reader, objective, steps
        size = len(reader.split)
        numbers = Order(size, 0, shuffle).at(np.arange(min(size, objective.train.eval_samples)))
        with reader.world.together():
            self._entries = reader.split.entries(np.sort(numbers))

    def is_due(self, progress: Progress) -> bool:
        if not len(self._entries) or progress.validated_step == progress.step:
            return False
        return progress.is_due(self._objective.train.eval_every, self._steps)

    def run(self, step: int, stop: StopRequest) -> Validation | None:
        """None, on all ranks, if a signal came to any. The time that is then left is for the save."""
        model, world, tokens = self._objective.model, self._reader.world, int((self._entries["target"] - 1).sum())

        def nll(micro: MicroBatch) -> Tensor:
            return torch.zeros_like(micro.labels) if stop.signal else model.nll(micro, head)

        with evaluating(model):
            head = model.decoder.head(self._objective.table, 2 * tokens // world.size)
            own, other = losses(nll, self._reader, self._objective.feeder, self._entries)
        if world.max(stop.signal):
            return None
        shuffled = None if other is None else float(other.sum()) / tokens
        return Validation(step, len(self._entries), float(own.sum()) / tokens, shuffled)
