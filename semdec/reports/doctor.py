"""`semdec doctor`: whether a job will work on these ranks. Every rank runs every check, and rank 0 reports."""

import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from semdec.batches.prefetcher import Prefetcher
from semdec.batches.reader import BatchReader
from semdec.cluster.world import World, unusable_gpu
from semdec.device.kernels import has_bf16
from semdec.models.joint import JointModel
from semdec.settings.run import ModelConfig, TrainConfig, YEncoderConfig
from semdec.shards.manifest import EncoderInfo, EncoderShape, FeatureSpec, Manifest, TextFormat
from semdec.shards.samples import FEATURE, ID, Sample, Text, writing_shard
from semdec.shards.split import Split
from semdec.shards.storage import Location
from semdec.training.ds_config import read_ds_config, with_precision
from semdec.training.engine import Engine
from semdec.training.execution_mode import EAGER, ExecutionMode, keep_compiled_code
from semdec.training.flat_parameters import FlatParameters
from semdec.training.parity_check import verified_mode
from semdec.training.step import Objective

_SHAPE = EncoderShape(FeatureSpec(32, 1), FeatureSpec(96, 1), FeatureSpec(96, 1), table_rows=4096)
_POSITIONS, _SAMPLES_PER_RANK = 160, 2  # torch has other attention kernels past 128 tokens
_COLLECTIVE_BYTES = 1 << 25
_TRIAL_BYTES = 1 << 24
_FOLDER_SECONDS = 5  # a network file system may take a moment to show a new file


@dataclass(frozen=True)
class Finding:
    subject: str
    result: str
    remedy: str = ""
    """Only where the check failed."""

    def __str__(self) -> str:
        return f"{'FAILED' if self.remedy else 'ok':<8}{self.subject:<12}{self.result}"


def examine(world: World, out: Path, timeout: float) -> Iterator[Finding]:
    """Each finding as soon as it is known, so that a check that hangs leaves the earlier ones on the screen."""
    yield from _ranks(world)
    yield _folder(world, out)
    if world.size > 1:
        yield _collective(world)
    with tempfile.TemporaryDirectory() as folder:
        yield from _step(world, timeout, _made_up(folder, _SAMPLES_PER_RANK * world.size))


def _ranks(world: World) -> Iterator[Finding]:
    device = world.device
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.cpu.get_capabilities().get("cpu_name")
    facts = [socket.gethostname(), f"{device} ({name})", f"{torch.get_num_threads()} CPU thread(s)"]
    facts += ["has bf16" if has_bf16(device) else "no bf16", f"torch {torch.__version__}"]
    for rank, (line, trouble) in enumerate(world.all_gather_object([", ".join(facts), unusable_gpu() or ""])):
        cause, _, remedy = trouble.partition("\n")
        yield Finding(f"rank {rank}", f"{line}. {cause}" if cause else line, remedy)


def _folder(world: World, out: Path) -> Finding:
    """Rank 0 makes a file where the run's folder is or will be, and the others look for it."""
    with ExitStack() as cleanup:

        def leave_mark() -> list[str]:
            folder = next(folder for folder in (out, *out.parents) if folder.exists())
            try:
                mark = cleanup.enter_context(tempfile.NamedTemporaryFile(prefix=".semdec-doctor-", dir=folder))
                Path(mark.name).write_bytes(os.urandom(_TRIAL_BYTES))  # a full disk still takes an empty file
            except OSError as error:
                return ["", f"rank 0 cannot write to {folder}: {error.strerror}"]
            return [str(folder / Path(mark.name).name), ""]

        mark, failure = world.on_main(leave_mark)
        deadline = time.monotonic() + _FOLDER_SECONDS
        while not Path(mark).exists() and time.monotonic() < deadline:
            time.sleep(0.2)
        blind = [str(rank) for rank, sees in enumerate(world.all_gather_object(Path(mark).exists())) if not sees]
    if failure or blind:
        failure = failure or f"what rank 0 writes to {out} is not seen by rank {', '.join(blind)}"
        return Finding(
            "folder", failure, "Pass an --out that you can write to and that has room, on storage that all nodes share."
        )
    return Finding("folder", f"rank 0 can write {out}, and all ranks see it")


def _collective(world: World) -> Finding:
    """The rate is what each rank sends in a ring, which `semdec plan` takes as --cluster.network_gbps."""
    times, right = [], True
    for _ in range(4):
        values = torch.full((_COLLECTIVE_BYTES // 4,), world.rank % 7 + 1.0, device=world.device)
        world.all_reduce_max(0)  # all start together
        started = time.perf_counter()
        last = float(world.all_reduce_sum(values)[-1])
        times.append(time.perf_counter() - started)
        right &= last == sum(rank % 7 + 1 for rank in range(world.size))
    gbits = 8 * 2 * _COLLECTIVE_BYTES * (world.size - 1) / world.size / min(times) / 1e9
    result = f"{_COLLECTIVE_BYTES >> 20} MiB in {1000 * min(times):.1f} ms, {gbits:.1f} Gbit/s per rank"
    if world.all_reduce_max(not right):
        return Finding(
            "all-reduce", "its sum is wrong", "Have the nodes' interconnect checked, or ask for other nodes."
        )
    return Finding("all-reduce", result)


def _step(world: World, timeout: float, split: Split) -> Iterator[Finding]:
    """One step of a small model through DeepSpeed on all ranks, as a job takes it, against one CPU's in fp32."""
    train = TrainConfig(batch_size=len(split), max_grad_norm=0, timeout=timeout)
    sizes = ModelConfig(64, 1, 1, 64, 0), YEncoderConfig(64, 64, 1, 1, 0)
    torch.manual_seed(0)
    plain, model = (JointModel(*sizes, _SHAPE, _POSITIONS) for _ in range(2))
    model.load_state_dict(plain.state_dict())
    embedding_matrix, entries = (
        0.1 * torch.randn(_SHAPE.table_rows, _SHAPE.table.width),
        split.entries(np.arange(len(split))),
    )

    settings = with_precision(read_ds_config(None, train, world), train, world)
    with closing(Engine(model.parameter_groups(train.optimizer), train, settings, world)) as engine:
        here, reader, mode = (
            embedding_matrix.to(world.device, engine.dtype),
            BatchReader(split, *sizes, train, world),
            EAGER,
        )
        objective = Objective(
            model.to(world.device), engine.flat, here, {}, Prefetcher(world.device, None), train, world
        )
        if (asked := ExecutionMode.asked(train, world.device)) is not EAGER:
            keep_compiled_code()
            reader = reader.with_static_shapes(split.spaced)
            mode = verified_mode(asked, objective, engine, reader.read(entries))
            remedy = "A job would run all the same, and slower. The warning above has the cause."
            yield Finding("fast path", f"a step runs {mode}", "" if mode is asked else remedy)
        gradient, losses = objective.gradient(reader.read(entries), mode)
        engine.update(gradient, 0, found := losses["loss"], mode)
        means = engine.state().moments  # after one step, Adam's mean is a tenth of the gradient

    def error() -> float:
        one, flat = World(0, 1, torch.device("cpu")), FlatParameters(plain.parameter_groups(train.optimizer), 1)
        objective = Objective(plain, flat, embedding_matrix, {}, Prefetcher(one.device, None), train, one)
        theirs, expected = objective.gradient(BatchReader(split, *sizes, train, one).read(entries))
        ours = flat.join(10 * means[f"exp_avg/{name}"] for name in flat.offsets)
        return float(np.max([abs(float(found) / float(expected["loss"]) - 1), (ours - theirs).norm() / theirs.norm()]))

    off, bf16 = world.on_main(error), engine.dtype == torch.bfloat16
    result = f"in {'bf16' if bf16 else 'fp32'}, its loss and gradient are within {off:.1e} of one CPU's in fp32"
    remedy = "Run the doctor on each node alone to find a faulty one. If all fail, reinstall torch and DeepSpeed."
    yield Finding("step", result, "" if off <= (5e-2 if bf16 else 1e-3) else remedy)


def _made_up(folder: str, count: int) -> Split:
    """The same on every rank."""
    rng = np.random.default_rng(0)
    with writing_shard(Location(folder) / "train", "0.tar") as writer:
        for number in range(count):
            lengths = rng.integers(2, 24, 3) if number else [_POSITIONS] * 3
            source, target, y = (rng.integers(1, _SHAPE.table_rows, length, ID) for length in lengths)
            a, b = (rng.standard_normal(n).astype(FEATURE) for n in (_SHAPE.a.width, (len(source), _SHAPE.b.width)))
            writer.add(Sample(Text(str(number), "", str(number)), source, target, y, a, b))
    encoder, text = EncoderInfo("random", "", None, _SHAPE), TextFormat(0, 1, None, _POSITIONS, _POSITIONS)
    return Split(folder, Manifest("", encoder, text, "ab", "fp16", {}, {}, {"train": {"0.tar": count}}), "train")
