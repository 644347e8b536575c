"""The batches of a training run, read ahead of their steps, at a cost to each rank that hardly grows with the others.

A batch goes through three stages. A thread looks up this rank's slice of its index entries. The ranks gather those.
Then a thread assigns the whole batch to the ranks, and reads the samples that fall to this rank.
"""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np
import torch

from semdec.batches.order import MixedOrder, Order
from semdec.batches.reader import Batch, BatchReader
from semdec.device.transfer import AsyncHostCopy
from semdec.shards.split import ENTRY

_SHUFFLED_AT_ONCE = 8192  # samples. For fewer, the order takes nearly as long


class BatchStream:
    """Making one and `advance` are collective."""

    def __init__(self, reader: BatchReader, order: Order | MixedOrder, steps: range, lead: int) -> None:
        """`lead` is how many steps the host may start while it has not heard of the one before."""
        train, world = reader.train, reader.world
        self._reader, self._order, self._batch_size, self.lead = reader, order, train.batch_size, lead
        self._slice_size = -(-train.batch_size // world.size)
        self._pool = ThreadPoolExecutor(2 * train.read_threads, initializer=_start_thread, initargs=(world.device,))
        self._message = np.dtype([("found", bool), ("entries", ENTRY, (self._slice_size,))])
        """What each rank tells the others of a batch."""
        self._to_look_up = ((step, self._pool.submit(reader.split.entries, own)) for step, own in self._numbers(steps))
        self._lookups = deque(islice(self._to_look_up, train.read_threads + 1))
        self._batches: deque[Future[Batch | None]] = deque()
        self.waited = 0.0
        """Seconds that the last `advance` spent on reads that were not ready."""
        # With a lead, entries come back from the device two steps late, and a batch must be whole one step sooner.
        for _ in range(train.read_threads + 1 + 3 * lead):
            self._gather(wait=True)

    def take(self) -> Batch:
        """The next step's batch, which all ranks must have found whole."""
        batch = self._batches.popleft().result()
        assert batch is not None
        return batch

    def advance(self, wait: bool) -> int:
        """Start on one more batch, and count how many of the next `1 + lead` are whole, up to one that is not.

        A rank that will not `wait` spoils a batch for all, so the job must stop.
        """
        started, whole = time.perf_counter(), 0
        self._gather(wait)
        while wait and whole <= self.lead and (whole >= len(self._batches) or _is_whole(self._batches[whole])):
            whole += 1
        self.waited = time.perf_counter() - started
        return whole

    def peek(self) -> Batch | None:
        """The next step's batch, or whatever this rank met in reading it. None if another rank did, or at the end."""
        return self._batches[0].result() if self._batches else None

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _numbers(self, steps: range) -> Iterator[tuple[int, np.ndarray]]:
        """Each step, and the samples in this rank's slice of it."""
        rows = self._reader.world.rank * self._slice_size + np.arange(self._slice_size)
        rows, count = rows[rows < self._batch_size], -(-_SHUFFLED_AT_ONCE // self._slice_size)
        for start in range(0, len(steps), count):
            some = steps[start : start + count]
            positions = (np.array(some)[:, None] - 1) * self._batch_size + rows
            yield from zip(some, self._order.at(positions.ravel()).reshape(positions.shape), strict=True)

    def _gather(self, wait: bool) -> None:
        if not self._lookups:
            return
        step, lookup = self._lookups.popleft()
        self._lookups.extend(islice(self._to_look_up, 1))
        mine = np.zeros(1, self._message)
        if wait and not lookup.exception():
            mine["found"] = True
            mine["entries"][0, : len(lookup.result())] = lookup.result()
        gathered = self._reader.world.all_gather_array(mine.view(np.uint8))
        self._batches.append(self._pool.submit(self._read, step, lookup, gathered))

    def _read(self, step: int, lookup: Future[np.ndarray], gathered: AsyncHostCopy) -> Batch | None:
        """None if another rank could not look up its slice. That rank raises the cause."""
        lookup.result()
        messages = gathered.get().view(self._message)
        if not messages["found"].all():
            return None
        return self._reader.read(messages["entries"].ravel()[: self._batch_size], step=step)


def _start_thread(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)  # a new thread would pin its memory through GPU 0


def _is_whole(batch: Future[Batch | None]) -> bool:
    return not batch.exception() and batch.result() is not None
