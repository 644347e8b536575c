"""The batches of a training run, read ahead of their steps, at a cost to each rank that hardly grows with the others.

A batch goes through three stages. A thread looks up this rank's slice of its index entries. The ranks gather those.
Then a thread assigns the whole batch to the ranks, and reads the samples that fall to this rank.
"""

import time
from collections import deque
from concurrent.futures import Future
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from semdec.batches.feeder import Feeder
from semdec.batches.order import MixedOrder, Order
from semdec.batches.reader import Batch, Reader
from semdec.packed import to_device
from semdec.shards.split import ENTRY


class BatchStream:
    """Making one and `advance` are collective. `advance` never waits for the device."""

    def __init__(self, reader: Reader, feeder: Feeder, order: Order | MixedOrder, steps: range) -> None:
        train, world = reader.config.train, reader.world
        self._reader, self._feeder, self._order, self._batch_size = reader, feeder, order, train.batch_size
        self._slice_size, self._pool = -(-train.batch_size // world.size), reader.pool(2 * train.read_threads)
        self._message = np.dtype([("found", bool), ("entries", ENTRY, (self._slice_size,))])
        """What each rank tells the others of a batch."""
        self._to_look_up = ((step, self._pool.submit(self._look_up, step)) for step in steps)
        self._lookups = deque(islice(self._to_look_up, train.read_threads + 1))
        self._batches: deque[Future[Batch | None]] = deque()
        self._arriving: list[tuple[int, Future[np.ndarray], Tensor]] = []
        self.waited = 0.0
        """Seconds that the last `advance` spent on reads that were not ready."""
        for _ in range(train.read_threads + 1):
            self._gather(wait=True)
        if world.device.type == "cuda":
            torch.cuda.synchronize(world.device)
        self._start_reading()

    def take(self) -> Batch:
        """The next step's batch. All ranks must have passed `advance`, and have waited for their devices since."""
        self._start_reading()
        batch = self._batches.popleft().result()
        assert batch is not None
        return batch

    def advance(self, wait: bool) -> bool:
        """Start on one more batch, and send the next step's on its way to the device. False if that is not whole.

        A rank that will not `wait` spoils a batch for all, so the job must stop.
        """
        started = time.perf_counter()
        self._gather(wait)
        if not self._batches:  # the run ends here
            return True
        batch = self._batches[0].result() if wait and not self._batches[0].exception() else None
        self.waited = time.perf_counter() - started
        if batch:
            self._feeder.stage(batch.micro_batches[0])
        return batch is not None

    def check(self) -> None:
        """Raise whatever this rank met in reading the next step's batch."""
        if self._batches:
            self._batches[0].result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _look_up(self, step: int) -> np.ndarray:
        rows = self._reader.world.rank * self._slice_size + np.arange(self._slice_size)
        return self._reader.split.entries(self._order.at((step - 1) * self._batch_size + rows[rows < self._batch_size]))

    def _gather(self, wait: bool) -> None:
        if not self._lookups:
            return
        step, lookup = self._lookups.popleft()
        self._lookups.extend(islice(self._to_look_up, 1))
        world, mine = self._reader.world, np.zeros(1, self._message)
        if wait and not lookup.exception():
            mine["found"] = True
            mine["entries"][0, : len(lookup.result())] = lookup.result()
        gathered = world.all_gather(to_device(mine.view(np.uint8), world.device))
        self._arriving.append((step, lookup, gathered.to("cpu", non_blocking=True)))

    def _start_reading(self) -> None:
        """The entries have arrived from the device by now, so no thread has to wait for it."""
        self._batches.extend(self._pool.submit(self._read, *arrived) for arrived in self._arriving)
        self._arriving.clear()

    def _read(self, step: int, lookup: Future[np.ndarray], gathered: Tensor) -> Batch | None:
        """None if another rank could not look up its slice. That rank raises the cause."""
        lookup.result()
        messages = gathered.numpy().view(self._message)
        if not messages["found"].all():
            return None
        return self._reader.read(messages["entries"].ravel()[: self._batch_size], step=step)
