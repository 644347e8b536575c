"""This module reads a run's batches ahead of their steps, at a cost per rank that barely grows with the cluster.

Each batch passes through three stages:

1. A background thread looks up the index entries of this rank's slice of the batch.
2. The main thread all-gathers those entries, so that every rank has the entries of the whole batch.
3. A background thread assigns the batch to the ranks, and reads this rank's samples.
"""

import math
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from semdec.batches.order import MixedOrder, Order
from semdec.batches.reader import Batch, BatchReader
from semdec.device.transfer import AsyncHostCopy
from semdec.shards.split import ENTRY

# The order is evaluated for several steps at once, because a call for fewer samples than this takes nearly as long.
_SAMPLES_PER_ORDER_CALL = 8192


class PrefetchResult(NamedTuple):
    """What a rank knows about its upcoming batches."""

    ready_batches: int
    """The number of upcoming batches that are ready, up to the first that failed. Steps past the end count too."""
    read_failed: bool
    """Whether the very next batch could not be read."""


class BatchStream:
    """A `BatchStream` supplies the batch of each training step in turn.

    The constructor and `prefetch` are collective operations, so all ranks must call them together.
    """

    def __init__(self, reader: BatchReader, order: Order | MixedOrder, steps: range, lead: int) -> None:
        """Start to read the batches of `steps`.

        `lead` is the number of steps that the host may launch before it has the results of the previous step.
        """
        self.lead = lead
        self.wait_seconds = 0.0
        """The seconds that the last call of `prefetch` spent waiting for reads."""
        self._reader = reader
        self._order = order
        self._batch_size = reader.train.batch_size
        self._slice_size = math.ceil(self._batch_size / reader.world.size)
        self._message_dtype = np.dtype([("succeeded", bool), ("entries", ENTRY, (self._slice_size,))])
        """The record that each rank contributes to the all-gather of a batch's entries."""

        threads = reader.train.read_threads
        self._pool = ThreadPoolExecutor(2 * threads, initializer=_init_thread, initargs=(reader.world.device,))
        self._upcoming_slices = self._iter_slices(steps)
        self._lookups: deque[tuple[int, Future[np.ndarray]]] = deque()
        """The step and the pending lookup of each batch in stage 1."""
        self._batches: deque[Future[Batch | None]] = deque()
        """The pending read of each batch in stage 3."""

        for _ in range(threads + 1):
            self._start_lookup()
        # A lead needs three more batches in flight. Gathered entries come back from the device two steps later, and
        # each batch must be ready one step sooner.
        for _ in range(threads + 1 + 3 * lead):
            self._gather_and_start_read(wait=True)

    def take(self) -> Batch:
        """Remove and return the next step's batch. All ranks must know that it was read successfully."""
        batch = self._batches.popleft().result()
        assert batch is not None
        return batch

    def prefetch(self, wait: bool) -> PrefetchResult:
        """Start to read one more batch, and wait for the next `1 + lead` batches.

        A failed read is not raised here: `peek` raises it. With `wait=False`, this rank waits for nothing and reports
        no ready batches. It then contributes no entries to the new batch, so the job must stop.
        """
        started = time.perf_counter()
        self._gather_and_start_read(wait)
        ready = self._count_ready() if wait else 0
        self.wait_seconds = time.perf_counter() - started
        return PrefetchResult(ready, read_failed=wait and ready == 0)

    def peek(self) -> Batch | None:
        """Return the next step's batch without removing it, or raise the error that this rank met in reading it.

        Return None if another rank failed to look up its entries, or if no steps are left.
        """
        return self._batches[0].result() if self._batches else None

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _iter_slices(self, steps: range) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each step, with the numbers of the samples in this rank's slice of its batch."""
        slice_start = self._reader.world.rank * self._slice_size
        batch_indices = np.arange(slice_start, min(slice_start + self._slice_size, self._batch_size))
        steps_per_call = math.ceil(_SAMPLES_PER_ORDER_CALL / self._slice_size)
        for start in range(0, len(steps), steps_per_call):
            chunk = steps[start : start + steps_per_call]
            positions = (np.array(chunk)[:, None] - 1) * self._batch_size + batch_indices
            numbers = self._order.sample_numbers(positions.ravel()).reshape(positions.shape)
            yield from zip(chunk, numbers, strict=True)

    def _start_lookup(self) -> None:
        """Begin stage 1 for one more step, if any is left."""
        upcoming = next(self._upcoming_slices, None)
        if upcoming is not None:
            step, numbers = upcoming
            self._lookups.append((step, self._pool.submit(self._reader.split.entries, numbers)))

    def _gather_and_start_read(self, wait: bool) -> None:
        """Run stage 2 for the oldest lookup, if any is left, and begin its stage 3."""
        if not self._lookups:
            return
        step, lookup = self._lookups.popleft()
        self._start_lookup()
        # A rank whose lookup failed still takes part in the all-gather, or the other ranks would hang.
        message = np.zeros(1, self._message_dtype)
        if wait and not lookup.exception():
            entries = lookup.result()
            message["succeeded"] = True
            message["entries"][0, : len(entries)] = entries
        gathered = self._reader.world.all_gather_array(message.view(np.uint8))
        self._batches.append(self._pool.submit(self._read_batch, step, lookup, gathered))

    def _read_batch(self, step: int, lookup: Future[np.ndarray], gathered: AsyncHostCopy) -> Batch | None:
        """Run stage 3. Return None if another rank's lookup failed, in which case that rank raises the error."""
        lookup.result()  # raises the error if this rank's lookup failed
        messages = gathered.get().view(self._message_dtype)
        if not messages["succeeded"].all():
            return None
        entries = messages["entries"].ravel()[: self._batch_size]
        return self._reader.read(entries, step=step)

    def _count_ready(self) -> int:
        """Wait for the next `1 + lead` batches, and return how many of them come before the first failure."""
        required = 1 + self.lead
        for i in range(min(required, len(self._batches))):
            batch = self._batches[i]
            if batch.exception() or batch.result() is None:
                return i
        return required


def _init_thread(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)  # otherwise a new thread would pin its memory through GPU 0
