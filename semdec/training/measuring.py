"""Measuring a model on validation samples, which are divided among the ranks. Training and `semdec eval` share it."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from semdec.batches.order import random_sample
from semdec.batches.prefetcher import Prefetcher
from semdec.batches.reader import BatchReader
from semdec.device.kernels import fast_kernels
from semdec.device.transfer import to_device
from semdec.models.joint import MicroBatch
from semdec.terminal import progress_bar


@dataclass(frozen=True)
class ValidationSet:
    """The samples of one shard set that every validation uses."""

    folder: str
    reader: BatchReader
    entries: np.ndarray
    mixture_weight: float

    @property
    def label_count(self) -> int:
        return int((self.entries["target"] - 1).sum())  # BOS is not a label

    def subset(self, count: int) -> "ValidationSet":
        """Return a fixed random choice of up to `count` of these samples."""
        return replace(self, entries=self.entries[random_sample(len(self.entries), min(count, len(self.entries)))])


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
