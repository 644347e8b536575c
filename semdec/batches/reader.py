"""From the index entries of a whole batch to this rank's micro-batches, on the host."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from semdec.batches.assignment import assign_batch
from semdec.batches.mixture import Mixture
from semdec.config import Config
from semdec.models.attention import Buckets, Pattern
from semdec.models.dropout import DropoutKeys
from semdec.models.joint import MicroBatch
from semdec.packed import map_tensors
from semdec.shards.int8 import dequantize
from semdec.shards.manifest import EncoderShape
from semdec.shards.samples import Sample
from semdec.shards.split import Split
from semdec.world import World


@dataclass(frozen=True)
class Batch:
    step: int | None
    """None outside training."""
    entries: np.ndarray
    """Index entries of the global batch."""
    tokens: int
    """Target tokens to predict, on all ranks."""
    shares: np.ndarray
    """(ranks, n): each rank's positions in the global batch, in the order of its micro-batches, and then -1."""
    micro_batches: list[MicroBatch]
    """This rank's share, on the host."""
    rows: list[np.ndarray]
    """For each of those, its samples' positions in the global batch."""

    @property
    def local_tokens(self) -> int:
        return sum(len(micro.labels) for micro in self.micro_batches)


@dataclass(frozen=True)
class Reader:
    split: Split | Mixture
    config: Config
    world: World
    pattern: type[Pattern] = Buckets
    """Which attention kernel the layouts are for."""

    def read(self, entries: np.ndarray, problems: np.ndarray | None = None, step: int | None = None) -> Batch:
        """With the entries of other `problems`, the answers are paired with those. With a `step`, there is dropout."""

        def samples(rows: np.ndarray) -> list[Sample]:
            own = self.split.fetch(entries[rows])
            if problems is None:
                return own
            others = self.split.fetch(problems[rows])
            return [replace(other, target=mine.target, y=mine.y) for mine, other in zip(own, others, strict=True)]

        paired = entries.copy()
        if problems is not None:
            paired["source"] = problems["source"]
        shape = self.split.manifest.encoder.shape
        return make_batch(paired, samples, self.config, shape, self.world, self.pattern, step)

    def read_ahead(self, requests: Iterable[tuple[np.ndarray, np.ndarray | None]]) -> Iterator[Batch]:
        """A batch for each pair of `entries` and `problems`."""
        threads = self.config.train.read_threads
        with self.pool(threads) as pool:
            reads = (pool.submit(self.read, *request) for request in requests)
            ahead = deque(islice(reads, threads))
            while ahead:
                batch = ahead.popleft().result()
                ahead.extend(islice(reads, 1))
                yield batch

    def pool(self, threads: int) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(threads, initializer=self._start_thread)

    def _start_thread(self) -> None:
        if self.world.device.type == "cuda":
            torch.cuda.set_device(self.world.device)  # a new thread would pin its memory through GPU 0


def make_batch(
    entries: np.ndarray,
    fetch: Callable[[np.ndarray], list[Sample]],
    config: Config,
    shape: EncoderShape,
    world: World,
    pattern: type[Pattern],
    step: int | None = None,
) -> Batch:
    """`fetch` gives the samples at some positions of the batch. It is asked only for this rank's."""
    assignment, pins = assign_batch(entries, config, shape, world.size), world.device.type == "cuda"
    own, micro_batches = assignment.micro_batches(world.rank), []
    for rows in own:
        samples = fetch(rows)
        sources, targets, ys = zip(*((sample.source, sample.target, sample.y) for sample in samples), strict=True)
        micro = MicroBatch.of(config, pattern, sources, targets, ys)
        if samples[0].a is not None:
            micro = replace(micro, a=torch.from_numpy(np.stack([sample.a for sample in samples])))  # type: ignore[misc]
        if samples[0].b is not None and config.model.uses_b:
            micro = _with_data_b(micro, samples, pins)
        if step:
            micro = replace(micro, dropout=DropoutKeys.of(config, step, rows, entries[rows]))
        micro_batches.append(map_tensors(Tensor.pin_memory, micro) if pins else micro)
    tokens = int(entries["target"].sum()) - len(entries)
    return Batch(step, entries, tokens, assignment.shares(), micro_batches, own)


def _with_data_b(micro: MicroBatch, samples: list[Sample], pins: bool) -> MicroBatch:
    parts = [_data_b(sample) for sample in samples]
    # Data B is nearly all of the bytes, so it is gathered straight into pinned memory.
    b = torch.empty(len(micro.source.values), parts[0].shape[1], dtype=torch.float16, pin_memory=pins)
    np.concatenate(parts, out=b.numpy())
    return replace(micro, b=micro.source.like(b))


def _data_b(sample: Sample) -> np.ndarray:
    assert sample.b is not None
    return sample.b if sample.b_scale is None else dequantize(sample.b, sample.b_scale).numpy()
