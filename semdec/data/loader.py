"""From sample numbers to this rank's packed tensors, read ahead of the compute."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor

from semdec.data.encoder import FrozenEncoder
from semdec.data.int8 import dequantize
from semdec.data.manifest import TABLE, Manifest
from semdec.data.packed import Packed, to_device
from semdec.data.plan import plan_passes
from semdec.data.shards import Sample, Split
from semdec.data.storage import Place
from semdec.world import World


@dataclass(frozen=True)
class MicroBatch:
    """What one forward pass takes."""

    rows: Tensor
    """(B,): its samples' positions in the global batch."""
    weight: float
    """1, or 0 for a filler that only keeps this rank in step with the others."""
    source: Packed
    """Stays on the host: only a live encoder and a copy head read it."""
    inputs: Packed
    """The targets without their EOS."""
    labels: Tensor
    """(N,): the targets without their BOS."""
    y: Packed
    a: Tensor | None
    b: Packed | None


@dataclass(frozen=True)
class Batch:
    entries: np.ndarray
    """Index entries of the global batch."""
    passes: list[MicroBatch]
    """This rank's share."""
    requested: float = 0.0
    """When the compute asked for it, by `time.perf_counter`."""
    waited: float = 0.0
    """Seconds from then until it was read."""

    @property
    def tokens(self) -> int:
        """Target tokens to predict, on all ranks."""
        return int((self.entries["target"] - 1).sum())

    @property
    def local_tokens(self) -> int:
        return sum(len(micro.labels) for micro in self.passes)


@dataclass(frozen=True)
class Loader:
    split: Split
    world: World
    cost: Callable[[np.ndarray], np.ndarray]
    """The work in each of some index entries, by which they are dealt to ranks."""
    micro_tokens: int
    threads: int
    encoder: FrozenEncoder | None
    """Computes the features that the shards do not hold."""

    def batches(self, requests: Iterable[np.ndarray]) -> Generator[Batch, None, None]:
        """A batch for each (B,) array of sample numbers.

        A (2, B) array pairs the answers of its first row with the problems of its second.
        """
        with ThreadPoolExecutor(self.threads, initializer=self._start_thread) as pool:
            reads = (pool.submit(self._read, np.atleast_2d(numbers)) for numbers in requests)
            ahead = deque(islice(reads, self.threads))
            while ahead:
                started = time.perf_counter()
                batch = ahead.popleft().result()
                waited = time.perf_counter() - started
                ahead.extend(islice(reads, 1))
                yield Batch(batch.entries, [self._encoded(micro) for micro in batch.passes], started, waited)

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
            passes.append(self._collate(rows, weight, *([read[n] for n in side[rows]] for side in (problems, answers))))
        return Batch(entries, self._uploaded(passes))

    def _collate(self, rows: np.ndarray, weight: float, problems: list[Sample], answers: list[Sample]) -> MicroBatch:
        source = Packed.of([sample.source for sample in problems])
        a, b = None, None
        if self.split.manifest.features == "ab":
            a = torch.from_numpy(np.stack([sample.a for sample in problems]))  # type: ignore[misc]
            # Data B is nearly all of the bytes, so it is gathered straight into pinned memory.
            shape = len(source.values), self.split.manifest.encoder.shape.b.width
            b = source.like(torch.empty(shape, dtype=torch.float16, pin_memory=self.world.device.type == "cuda"))
            np.concatenate([_data_b(sample) for sample in problems], out=b.values.numpy())
        return MicroBatch(
            rows=torch.from_numpy(rows),
            weight=weight,
            source=source,
            inputs=Packed.of([sample.target[:-1] for sample in answers]),
            labels=Packed.of([sample.target[1:] for sample in answers]).values.long(),
            y=Packed.of([sample.y for sample in answers]),
            a=a,
            b=b,
        )

    def _uploaded(self, passes: list[MicroBatch]) -> list[MicroBatch]:
        """Copy to the GPU on a stream of the loader's own, so that the copy runs beside an earlier step."""
        device = self.world.device
        if device.type != "cuda":
            return passes

        def upload(value: Any) -> Any:
            if isinstance(value, Packed):
                return value.like(upload(value.values))
            if isinstance(value, Tensor):
                value = to_device(value, device)
                value.record_stream(torch.cuda.default_stream(device))  # or its memory could be reused too early
            return value

        with torch.cuda.stream(stream := _copy_stream(device)):
            passes = [replace(p, **{k: upload(v) for k, v in vars(p).items() if k != "source"}) for p in passes]
        stream.synchronize()
        return passes

    def _encoded(self, micro: MicroBatch) -> MicroBatch:
        if not self.encoder:
            return micro
        a, b = self.encoder(micro.source)
        return replace(micro, a=a, b=b)

    def _start_thread(self) -> None:
        if self.world.device.type == "cuda":
            torch.cuda.set_device(self.world.device)  # a new thread would pin its memory through GPU 0


def _data_b(sample: Sample) -> np.ndarray:
    assert sample.b is not None
    return sample.b if sample.b_scale is None else dequantize(sample.b, sample.b_scale).numpy()


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def read_table(folder: Place, manifest: Manifest) -> Tensor:
    """(V, H): the encoder's frozen embedding table, as a shard set stores it."""
    return load(manifest.read_file(folder, TABLE))["table"]
