"""From the index entries of a whole batch to this rank's micro-batches, on the host."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor

from semdec.data.assignment import Assignment
from semdec.data.batch import Batch, Collator
from semdec.data.manifest import TABLE, Manifest
from semdec.data.shards import Split
from semdec.data.storage import Place
from semdec.world import World


@dataclass(frozen=True)
class Reader:
    split: Split
    world: World
    assign: Callable[[np.ndarray], Assignment]
    collate: Collator
    threads: int

    def read(self, entries: np.ndarray, problems: np.ndarray | None = None, step: int | None = None) -> Batch:
        """With the entries of other `problems`, the answers are paired with those. With a `step`, there is dropout."""
        if problems is not None:
            answers, entries = entries, entries.copy()
            entries["source"] = problems["source"]
        assignment, micro_batches = self.assign(entries), []
        for rows in assignment.micro_batches(self.world.rank):
            weight, rows = (1.0, rows) if len(rows) else (0.0, np.array([entries["size"].argmin()]))
            sides = [self.split.fetch(side[rows]) for side in ([entries] if problems is None else [problems, answers])]
            micro_batches.append(self.collate(rows, weight, sides[0], sides[-1], step))
        return Batch.of(entries, assignment, micro_batches)

    def read_ahead(self, requests: Iterable[tuple[np.ndarray, np.ndarray | None]]) -> Iterator[Batch]:
        """A batch for each pair of `entries` and `problems`."""
        with self.pool(self.threads) as pool:
            reads = (pool.submit(self.read, *request) for request in requests)
            ahead = deque(islice(reads, self.threads))
            while ahead:
                batch = ahead.popleft().result()
                ahead.extend(islice(reads, 1))
                yield batch

    def pool(self, threads: int) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(threads, initializer=self._start_thread)

    def _start_thread(self) -> None:
        if self.world.device.type == "cuda":
            torch.cuda.set_device(self.world.device)  # a new thread would pin its memory through GPU 0


def read_table(folder: Place, manifest: Manifest) -> Tensor:
    """(V, H): the encoder's frozen embedding table, as a shard set stores it."""
    return load(manifest.read_file(folder, TABLE))["table"]
