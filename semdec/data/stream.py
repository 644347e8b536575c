"""The batches of a training run, read ahead of their steps, at a cost to each rank that hardly grows with the others.

A batch goes through three stages. A thread looks up this rank's slice of its index entries. The ranks gather those.
Then a thread assigns the whole batch to the ranks, and reads the samples that fall to this rank.
"""

import time
from collections import deque
from concurrent.futures import Future
from itertools import islice

import numpy as np
from torch import Tensor

from semdec.data.batch import Batch
from semdec.data.order import Order
from semdec.data.packed import to_device
from semdec.data.reader import Reader
from semdec.data.shards import ENTRY


class SampleStream:
    """Making one and `advance` are collective, and never wait for the device."""

    def __init__(self, reader: Reader, order: Order, batch_size: int, steps: range) -> None:
        self._reader, self._order, self._batch_size = reader, order, batch_size
        self._slice_size, self._pool = -(-batch_size // reader.world.size), reader.pool(2 * reader.threads)
        self._to_look_up = ((step, self._pool.submit(self._look_up, step)) for step in steps)
        self._lookups = deque(islice(self._to_look_up, reader.threads + 1))
        self._batches: deque[Future[Batch | None]] = deque()
        self.waited = 0.0
        """Seconds spent on reads that were not ready, since the last `take`."""
        for _ in range(reader.threads + 1):
            self._gather(wait=True)

    def take(self) -> Batch:
        """The next step's batch. Call it only when `advance` or `check` has passed on all ranks."""
        batch, self.waited = self._batches.popleft().result(), 0.0
        assert batch is not None
        return batch

    def advance(self, wait: bool) -> Batch | None:
        """Start on one more batch. Returns the next step's, if there is one and it was read well.

        A rank that will not `wait` spoils the batch for all, so the job must stop.
        """
        started = time.perf_counter()
        self._gather(wait)
        is_whole = wait and self._batches and not self._batches[0].exception()
        self.waited += time.perf_counter() - started
        return self._batches[0].result() if is_whole else None

    def check(self) -> None:
        """Raise whatever this rank met in reading the next step's batch."""
        self._batches[0].result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _look_up(self, step: int) -> np.ndarray:
        rows = self._reader.world.rank * self._slice_size + np.arange(self._slice_size)
        return self._reader.split.entries(self._order.at((step - 1) * self._batch_size + rows[rows < self._batch_size]))

    def _gather(self, wait: bool) -> None:
        if not self._lookups:
            return
        world, (step, lookup), mine = self._reader.world, self._lookups.popleft(), np.zeros(self._slice_size, ENTRY)
        self._lookups.extend(islice(self._to_look_up, 1))
        if wait and not lookup.exception():
            mine[: len(lookup.result())] = lookup.result()
        gathered = world.all_gather(to_device(mine.view(np.uint8), world.device))
        self._batches.append(self._pool.submit(self._read, step, lookup, gathered))

    def _read(self, step: int, lookup: Future[np.ndarray], gathered: Tensor) -> Batch | None:
        """None if another rank could not look up its slice. That rank raises the cause."""
        lookup.result()
        entries = gathered.cpu().numpy().view(ENTRY)[: self._batch_size]
        return self._reader.read(entries, step=step) if entries["size"].all() else None
