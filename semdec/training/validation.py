"""Validation loss with each answer's own problem, and with another one's. The gap is what the conditioning gives."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from semdec.batches.mixture import Mixture
from semdec.batches.order import Order, Shuffle
from semdec.batches.prefetcher import Prefetcher
from semdec.batches.reader import BatchReader
from semdec.cluster.stopping import StopRequest
from semdec.cluster.world import World
from semdec.device.kernels import fast_kernels
from semdec.device.transfer import to_device
from semdec.errors import SemdecError
from semdec.frozen.vocabulary import Vocabulary
from semdec.inference.answers import Answer, AnswerReader
from semdec.inference.generator import Request, SequenceGenerator
from semdec.models.decoder import evaluating
from semdec.models.head import Head
from semdec.models.joint import MicroBatch
from semdec.saved.checkpoint import Progress, Validation
from semdec.settings.commands import Decoding
from semdec.shards.samples import Text
from semdec.shards.split import Split
from semdec.terminal import progress_bar
from semdec.training.step import Objective

_ANSWERS, _ANSWER_TOKENS = 3, 64


def other_problems(problems: np.ndarray) -> np.ndarray | None:
    """For each row, a row with a different problem, given the problems' hashes. None if there is only one."""
    distinct, first_row, which = np.unique(problems, return_index=True, return_inverse=True)
    return first_row[(which + 1) % len(distinct)] if len(distinct) > 1 else None


def visit_share(
    reader: BatchReader,
    prefetcher: Prefetcher,
    entries: np.ndarray,
    visit: Callable[[MicroBatch, np.ndarray], None],
    label: str,
    problems: np.ndarray | None = None,
    rows: int = 64,
) -> None:
    """This rank's share of these samples, as micro-batches of about this many `rows` and their places in `entries`.

    It is collective.
    """
    world, size = reader.world, rows * reader.world.size
    with world.together(), fast_kernels(), progress_bar(label, "samples", len(entries)) as bar:
        for start in range(0, len(entries), size):
            span = slice(start, start + size)
            batch = reader.read(entries[span], None if problems is None else problems[span])
            for own, packed in zip(batch.rows, prefetcher.feed(batch.packed_batches), strict=True):
                visit(packed.unpack(), start + own)
            bar.update(len(batch.entries))


def per_sample(
    reader: BatchReader,
    prefetcher: Prefetcher,
    entries: np.ndarray,
    measure: Callable[[MicroBatch], Tensor],
    label: str,
    shape: tuple[int, ...] = (),
    problems: np.ndarray | None = None,
) -> np.ndarray:
    """(N, *shape): `measure` of each sample, on all ranks."""
    found = torch.zeros(len(entries), *shape, device=reader.world.device)

    def visit(micro: MicroBatch, places: np.ndarray) -> None:
        found[to_device(places, found.device)] = measure(micro).to(found)

    visit_share(reader, prefetcher, entries, visit, label, problems)
    return reader.world.all_reduce_sum(found).cpu().numpy().astype(float)


def losses(
    nll: Callable[[MicroBatch], Tensor], reader: BatchReader, prefetcher: Prefetcher, entries: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each sample's sum of its tokens' `nll`, with its own problem, and with another one if there is any."""

    def measure(micro: MicroBatch) -> Tensor:
        return micro.targets.sums(nll(micro))

    own = per_sample(reader, prefetcher, entries, measure, "Loss")
    if (others := other_problems(entries["problem"])) is None:
        return own, None
    return own, per_sample(reader, prefetcher, entries, measure, "Loss with other problems", problems=entries[others])


@dataclass(frozen=True)
class Report:
    whole: Validation
    """Of a mixture, the mean of its sets by their shares."""
    sets: dict[str, Validation]
    answers: list[tuple[Text, Answer]]
    """A few, and only on rank 0."""


class Validator:
    """Takes both losses on a fixed random part of each set's validation split, and writes a few answers."""

    def __init__(
        self,
        reader: BatchReader,
        data: Mixture,
        objective: Objective,
        vocabulary: Vocabulary,
        shuffle: Shuffle,
        steps: int,
    ) -> None:
        """`reader` is that of training."""
        self._objective, self._vocabulary, self._steps, train = objective, vocabulary, steps, objective.train
        self._sets: dict[str, tuple[BatchReader, np.ndarray, float]] = {}
        with reader.world.together():
            for (folder, manifest), share in zip(data.sets, data.shares, strict=True):
                if size := len(split := Split(folder, manifest, "val")):
                    numbers = Order(size, 0, shuffle).at(np.arange(min(size, train.eval_samples)))
                    self._sets[folder] = replace(reader, split=split), split.entries(np.sort(numbers)), share
        self.has_rows = data.folders[0] in self._sets
        if train.patience and not self._sets:
            raise SemdecError("--train.patience needs validation rows.", "Build the shards with --val SOURCE.")

    def is_due(self, progress: Progress) -> bool:
        if not self._sets or progress.validated_step == progress.step:
            return False
        return progress.is_due(self._objective.train.eval_every, self._steps)

    def run(self, step: int, stop: StopRequest) -> Report | None:
        """None, on all ranks, if a signal came to any. The time that is then left is for the save."""
        model, world, found = self._objective.model, self._objective.world, dict[str, Validation]()
        tokens = {folder: int((entries["target"] - 1).sum()) for folder, (_, entries, _) in self._sets.items()}

        def nll(micro: MicroBatch) -> Tensor:
            return torch.zeros_like(micro.labels) if stop.signal else model.nll(micro, head)

        with evaluating(model):
            head = model.decoder.head(self._objective.embedding_matrix, 2 * sum(tokens.values()) // world.size)
            for folder, (reader, entries, _) in self._sets.items():
                own, other = losses(nll, reader, self._objective.prefetcher, entries)
                shuffled = None if other is None else float(other.sum()) / tokens[folder]
                found[folder] = Validation(step, len(entries), float(own.sum()) / tokens[folder], shuffled)
            whole = _mean(list(found.values()), [share for *_, share in self._sets.values()])
            with world.together(), fast_kernels():
                answers = self._answers(head) if world.is_main and not stop.signal and math.isfinite(whole.nll) else []
        return None if world.all_reduce_max(stop.signal) else Report(whole, found, answers)

    def _answers(self, head: Head) -> list[tuple[Text, Answer]]:
        model, found, read = self._objective.model, [], AnswerReader(self._vocabulary).answer
        generator = SequenceGenerator(model.decoder, head, self._vocabulary.ids)
        for reader, entries, _ in self._sets.values():
            entries = entries[: -(-_ANSWERS // len(self._sets))]
            batch = replace(reader, world=World(0, 1, reader.world.device)).read(entries)
            decoding = Decoding(max_new_tokens=min(_ANSWER_TOKENS, 2 * int(entries["target"].max())))
            written = dict[int, Answer]()
            for rows, packed in zip(batch.rows, self._objective.prefetcher.feed(batch.packed_batches), strict=True):
                some = generator.write(Request(model.context(packed.unpack(), head.embedding_matrix), decoding))
                written |= {row: read(one) for row, (one,) in zip(rows, some, strict=True)}
            found += [(sample.text, written[row]) for row, sample in enumerate(reader.split.fetch(entries))]
        return found


def _mean(sets: list[Validation], shares: list[float]) -> Validation:
    """A set that is not trained on counts only if no other has validation rows."""
    weights = np.array(shares) if any(shares) else np.ones(len(sets))
    weights, shuffled = weights / weights.sum(), [one.nll_shuffled for one in sets if one.nll_shuffled is not None]
    return Validation(
        step=sets[0].step,
        samples=sum(one.samples for one in sets),
        nll=float(weights @ [one.nll for one in sets]),
        nll_shuffled=float(weights @ shuffled) if len(shuffled) == len(sets) else None,
    )
