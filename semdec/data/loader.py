"""From sample numbers to this rank's passes on the host, read ahead of the compute."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor

from semdec.data.batch import Batch, Collator
from semdec.data.manifest import TABLE, Manifest
from semdec.data.plan import plan_passes
from semdec.data.shards import Split
from semdec.data.storage import Place
from semdec.world import World


@dataclass(frozen=True)
class Loader:
    split: Split
    world: World
    cost: Callable[[np.ndarray], np.ndarray]
    """The work in each of some index entries, by which they are dealt to ranks."""
    collate: Collator
    micro_tokens: int
    threads: int

    def batches(self, requests: Iterable[np.ndarray]) -> Generator[Batch, None, None]:
        """A batch for each (B,) array of sample numbers.

        A (2, B) array pairs the answers of its first row with the problems of its second.
        """
        with ThreadPoolExecutor(self.threads, initializer=self._start_thread) as pool:
            reads = (pool.submit(self._read, np.atleast_2d(numbers)) for numbers in requests)
            ahead = deque(islice(reads, self.threads))
            while ahead:
                batch = ahead.popleft().result()
                ahead.extend(islice(reads, 1))
                yield batch

    def _read(self, numbers: np.ndarray) -> Batch:
        answers, problems = numbers[0], numbers[-1]
        entries = self.split.entries(answers)
        entries["source"] = self.split.entries(problems)["source"]
        tokens = entries["source"] + entries["target"]
        passes = []
        for rows in plan_passes(self.cost(entries), tokens, self.world.size, self.micro_tokens)[self.world.rank]:
            weight, rows = (1.0, rows) if len(rows) else (0.0, tokens.argmin(keepdims=True))
            needed = np.unique(numbers[:, rows])
            read = dict(zip(needed.tolist(), self.split.read(needed), strict=True))
            passes.append(self.collate(rows, weight, *([read[n] for n in side[rows]] for side in (problems, answers))))
        return Batch(entries, passes)

    def _start_thread(self) -> None:
        if self.world.device.type == "cuda":
            torch.cuda.set_device(self.world.device)  # a new thread would pin its memory through GPU 0


def read_table(folder: Place, manifest: Manifest) -> Tensor:
    """(V, H): the encoder's frozen embedding table, as a shard set stores it."""
    return load(manifest.read_file(folder, TABLE))["table"]
