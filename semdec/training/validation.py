"""Validation during training, and the per-sample measurements on all ranks that `semdec eval` also uses.

Each target is scored twice: with its own problem, and with a different one. The gap between the two losses shows how
much the model gains from its conditioning.
"""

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
from semdec.inference.answers import Answer, AnswerParser
from semdec.inference.generator import GenerationRequest, SequenceGenerator
from semdec.models.decoder import eval_mode
from semdec.models.head import Head
from semdec.models.joint import MicroBatch
from semdec.saved.checkpoint import Progress, ValidationResult
from semdec.settings.decoding import Decoding
from semdec.shards.samples import Text
from semdec.shards.split import Split
from semdec.terminal import progress_bar
from semdec.training.step import Objective

_NUM_EXAMPLE_ANSWERS = 3
_MAX_EXAMPLE_TOKENS = 64


def mismatched_problem_indices(problem_hashes: np.ndarray) -> np.ndarray | None:
    """For each sample, return the index of a sample with a different problem. Return None if all have the same one."""
    unique_hashes, first_samples, problem_ids = np.unique(problem_hashes, return_index=True, return_inverse=True)
    if len(unique_hashes) <= 1:
        return None
    return first_samples[(problem_ids + 1) % len(unique_hashes)]


def for_each_micro_batch(
    reader: BatchReader,
    prefetcher: Prefetcher,
    entries: np.ndarray,
    visit: Callable[[MicroBatch, np.ndarray], None],
    label: str,
    problems: np.ndarray | None = None,
    samples_per_rank: int = 64,
) -> None:
    """Split the samples in `entries` over the ranks, and call `visit` on each of this rank's micro-batches.

    All ranks must call this. `visit` also gets the indices of the micro-batch's samples in `entries`. `label` names
    the progress bar. If `problems` is given, sample i takes its problem from the sample `problems[i]`. A rank reads
    about `samples_per_rank` samples at a time.
    """
    world = reader.world
    batch_size = samples_per_rank * world.size
    with world.fail_together(), fast_kernels(), progress_bar(label, "samples", len(entries)) as bar:
        for start in range(0, len(entries), batch_size):
            batch_slice = slice(start, start + batch_size)
            batch = reader.read(entries[batch_slice], None if problems is None else problems[batch_slice])
            for batch_indices, packed in zip(batch.batch_indices, prefetcher.feed(batch.packed_batches), strict=True):
                visit(packed.unpack(), start + batch_indices)
            bar.update(len(batch.entries))


def measure_samples(
    reader: BatchReader,
    prefetcher: Prefetcher,
    entries: np.ndarray,
    measure: Callable[[MicroBatch], Tensor],
    label: str,
    shape: tuple[int, ...] = (),
    problems: np.ndarray | None = None,
) -> np.ndarray:
    """Apply `measure` to all N samples in `entries`, and return the results (N, *shape) on every rank."""
    results = torch.zeros(len(entries), *shape, device=reader.world.device)

    def store(micro_batch: MicroBatch, indices: np.ndarray) -> None:
        results[to_device(indices, results.device)] = measure(micro_batch).to(results)

    for_each_micro_batch(reader, prefetcher, entries, store, label, problems)
    # Each sample was measured on one rank, and is 0 on the others.
    return reader.world.all_reduce_sum(results).cpu().numpy().astype(float)


def matched_and_mismatched_losses(
    token_nll: Callable[[MicroBatch], Tensor], reader: BatchReader, prefetcher: Prefetcher, entries: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return each sample's total loss with its own problem, and with a mismatched problem.

    The second array is None if all samples have the same problem.
    """

    def sample_nll(micro_batch: MicroBatch) -> Tensor:
        return micro_batch.target_layout.sums(token_nll(micro_batch))

    matched = measure_samples(reader, prefetcher, entries, sample_nll, "Loss")
    mismatched_indices = mismatched_problem_indices(entries["problem"])
    if mismatched_indices is None:
        return matched, None
    problems = entries[mismatched_indices]
    mismatched = measure_samples(reader, prefetcher, entries, sample_nll, "Loss with other problems", problems=problems)
    return matched, mismatched


@dataclass(frozen=True)
class ValidationReport:
    """The results of one validation."""

    overall: ValidationResult
    """The mean of the shard sets' losses, weighted by their mixture weights."""
    by_folder: dict[str, ValidationResult]
    """The losses on each shard set."""
    examples: list[tuple[Text, Answer]]
    """A few samples' texts, each with the answer that the model generated. This is empty except on rank 0."""


@dataclass(frozen=True)
class _ValidationSet:
    """The samples of one shard set that every validation uses."""

    folder: str
    reader: BatchReader
    entries: np.ndarray
    mixture_weight: float

    @property
    def label_count(self) -> int:
        return int((self.entries["target"] - 1).sum())  # BOS is not a label


class Validator:
    """A `Validator` measures the loss on a fixed random subset of each validation split, and generates examples."""

    def __init__(
        self,
        train_reader: BatchReader,
        data: Mixture,
        objective: Objective,
        vocabulary: Vocabulary,
        shuffle: Shuffle,
        total_steps: int,
    ) -> None:
        self._objective = objective
        self._vocabulary = vocabulary
        self._total_steps = total_steps

        self._sets: dict[str, _ValidationSet] = {}
        with train_reader.world.fail_together():
            for (folder, manifest), mixture_weight in zip(data.sets, data.weights, strict=True):
                split = Split(folder, manifest, "val")
                if len(split) == 0:
                    continue
                subset_size = min(len(split), objective.train.eval_samples)
                sample_numbers = Order(len(split), 0, shuffle).sample_numbers(np.arange(subset_size))
                entries = split.entries(np.sort(sample_numbers))
                self._sets[folder] = _ValidationSet(folder, replace(train_reader, split=split), entries, mixture_weight)

        self.has_validation_rows = data.folders[0] in self._sets
        """Whether the run's main shard set, as opposed to those that are mixed in, has validation samples."""
        if objective.train.patience and not self._sets:
            raise SemdecError("--train.patience needs validation rows.", "Build the shards with --val SOURCE.")

    def is_due(self, progress: Progress) -> bool:
        if not self._sets or progress.last_validated_step == progress.step:
            return False
        return progress.is_due(self._objective.train.eval_every, self._total_steps)

    def run(self, step: int, stop: StopRequest) -> ValidationReport | None:
        """Validate the model. All ranks must call this.

        If any rank receives a stop signal, all return None early, to leave the remaining time for the checkpoint.
        """
        model = self._objective.model
        world = self._objective.world
        sets = self._sets.values()
        rank_tokens = 2 * sum(val_set.label_count for val_set in sets) // world.size  # each label is scored twice

        with eval_mode(model):
            head = model.decoder.head(self._objective.embedding_matrix, rank_tokens)
            by_folder = {val_set.folder: self._measure_losses(val_set, head, step, stop) for val_set in sets}
            overall = _weighted_mean(list(by_folder.values()), [val_set.mixture_weight for val_set in sets])
            examples = []
            with world.fail_together(), fast_kernels():
                if world.is_main and not stop.signal and math.isfinite(overall.nll):
                    examples = self._generate_examples(head)

        if world.all_reduce_max(stop.signal):
            return None
        return ValidationReport(overall, by_folder, examples)

    def _measure_losses(self, val_set: _ValidationSet, head: Head, step: int, stop: StopRequest) -> ValidationResult:
        def token_nll(micro_batch: MicroBatch) -> Tensor:
            if stop.signal:  # skip the model, but keep making the collective calls that the other ranks expect
                return torch.zeros_like(micro_batch.labels)
            return self._objective.model.nll(micro_batch, head)

        matched, mismatched = matched_and_mismatched_losses(
            token_nll, val_set.reader, self._objective.prefetcher, val_set.entries
        )
        return ValidationResult(
            step=step,
            samples=len(val_set.entries),
            nll=float(matched.sum()) / val_set.label_count,
            nll_shuffled=None if mismatched is None else float(mismatched.sum()) / val_set.label_count,
        )

    def _generate_examples(self, head: Head) -> list[tuple[Text, Answer]]:
        """Generate answers for the first few samples of each shard set, on this rank alone."""
        model = self._objective.model
        generator = SequenceGenerator(model.decoder, head, self._vocabulary.ids)
        answer_reader = AnswerParser(self._vocabulary)
        single_rank = World(rank=0, size=1, device=self._objective.world.device)
        examples_per_set = math.ceil(_NUM_EXAMPLE_ANSWERS / len(self._sets))

        examples = []
        for val_set in self._sets.values():
            entries = val_set.entries[:examples_per_set]
            batch = replace(val_set.reader, world=single_rank).read(entries)
            decoding = Decoding(max_new_tokens=min(_MAX_EXAMPLE_TOKENS, 2 * int(entries["target"].max())))
            micro_batches = self._objective.prefetcher.feed(batch.packed_batches)
            answers: dict[int, Answer] = {}
            for batch_indices, packed in zip(batch.batch_indices, micro_batches, strict=True):
                context = model.context(packed.unpack(), head.embedding_matrix)
                sequences = generator.generate(GenerationRequest(context, decoding))
                for index, (sequence,) in zip(batch_indices, sequences, strict=True):
                    answers[index] = answer_reader.parse(sequence)
            for index, sample in enumerate(val_set.reader.split.read_entries(entries)):
                examples.append((sample.text, answers[index]))
        return examples


def _weighted_mean(results: list[ValidationResult], mixture_weights: list[float]) -> ValidationResult:
    """Average the shard sets' losses by their mixture weights, or evenly if all of those weights are 0."""
    weights = np.array(mixture_weights) if any(mixture_weights) else np.ones(len(results))
    weights = weights / weights.sum()
    mismatched = [result.nll_shuffled for result in results if result.nll_shuffled is not None]
    return ValidationResult(
        step=results[0].step,
        samples=sum(result.samples for result in results),
        nll=float(weights @ [result.nll for result in results]),
        nll_shuffled=float(weights @ mismatched) if len(mismatched) == len(results) else None,
    )
