"""`semdec doctor` checks that a training job will work on the ranks that it is launched on.

Every rank runs every check, and rank 0 prints the results.
"""

import os
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from semdec.batches.prefetcher import Prefetcher
from semdec.batches.reader import BatchReader
from semdec.cluster.devices import unusable_gpu_warning
from semdec.cluster.world import World
from semdec.device.kernels import has_bf16
from semdec.models.joint import JointModel
from semdec.settings.run import ModelConfig, TrainConfig, YEncoderConfig
from semdec.shards.manifest import EncoderInfo, EncoderShape, FeatureSpec, Manifest, TextFormat
from semdec.shards.samples import FEATURE_DTYPE, ID_DTYPE, Sample, Text, open_shard_writer
from semdec.shards.split import Split
from semdec.shards.storage import Location
from semdec.training.ds_config import read_ds_config, resolve_precision
from semdec.training.engine import Engine
from semdec.training.execution_mode import EAGER, ExecutionMode, use_persistent_compile_cache
from semdec.training.flat_parameters import FlatParameters
from semdec.training.parity_check import verified_mode
from semdec.training.step import Objective

_TEST_FILE_BYTES = 1 << 24
_FILE_WAIT_SECONDS = 5  # A network file system may take a moment to show a new file.
_ALL_REDUCE_BYTES = 1 << 25
_ALL_REDUCE_REPEATS = 4

# The test step trains this small model on random samples.
_MODEL = ModelConfig(d_model=64, nhead=1, num_decoder_layers=1, dim_feedforward=64, dropout=0)
_Y_ENCODER = YEncoderConfig(hidden_dim=64, embed_dim=64, num_heads=1, num_blocks=1, dropout=0)
_ENCODER_SHAPE = EncoderShape(
    a=FeatureSpec(width=32, gain=1),
    b=FeatureSpec(width=96, gain=1),
    table=FeatureSpec(width=96, gain=1),
    table_rows=4096,
)
_MAX_TOKENS = 160  # PyTorch switches to other attention kernels above 128 tokens, and those must be tested too.
_SAMPLES_PER_RANK = 2
_STEP_TOLERANCES = {"bf16": 5e-2, "fp32": 1e-3}


@dataclass(frozen=True)
class Finding:
    """A `Finding` is the outcome of one check."""

    subject: str
    result: str
    remedy: str = ""
    """What the user should do about a failed check. It is empty if the check passed."""

    def __str__(self) -> str:
        status = "FAILED" if self.remedy else "ok"
        return f"{status:<8}{self.subject:<12}{self.result}"


class _StepResult(NamedTuple):
    """The results of one of the doctor's test steps."""

    loss: Tensor
    adam_moments: dict[str, Tensor]


def run_checks(world: World, out: Path, timeout: float) -> Iterator[Finding]:
    """Run all checks and yield each finding at once, so that a hanging check leaves the earlier ones on the screen."""
    yield from _check_devices(world)
    yield _check_shared_folder(world, out)
    if world.size > 1:
        yield _check_all_reduce(world)
    with tempfile.TemporaryDirectory() as folder:
        split = _write_random_split(folder, _SAMPLES_PER_RANK * world.size)
        yield from _check_training_step(world, timeout, split)


def _check_devices(world: World) -> Iterator[Finding]:
    """Describe each rank's hardware, and fail a rank that has a GPU but cannot use it."""
    device = world.device
    if device.type == "cuda":
        device_name: str | None = torch.cuda.get_device_name(device)
    else:
        device_name = torch.cpu.get_capabilities().get("cpu_name")
    details = [
        socket.gethostname(),
        f"{device} ({device_name})",
        f"{torch.get_num_threads()} CPU thread(s)",
        "has bf16" if has_bf16(device) else "no bf16",
        f"torch {torch.__version__}",
    ]
    reports = world.all_gather_object([", ".join(details), unusable_gpu_warning() or ""])
    for rank, (description, gpu_error) in enumerate(reports):
        cause, _, remedy = gpu_error.partition("\n")
        yield Finding(f"rank {rank}", f"{description}. {cause}" if cause else description, remedy)


def _check_shared_folder(world: World, out: Path) -> Finding:
    """Check that rank 0 can write a file in `out`, or in its nearest existing parent, and that all ranks see it."""
    with ExitStack() as cleanup:

        def write_test_file() -> tuple[str, str]:
            """Return the file's path and an error message. One of the two is empty."""
            folder = next(folder for folder in (out, *out.parents) if folder.exists())
            try:
                file = cleanup.enter_context(tempfile.NamedTemporaryFile(prefix=".semdec-doctor-", dir=folder))
                Path(file.name).write_bytes(os.urandom(_TEST_FILE_BYTES))  # Even a full disk accepts an empty file.
            except OSError as error:
                return "", f"rank 0 cannot write to {folder}: {error.strerror}"
            return str(folder / Path(file.name).name), ""

        path, failure = world.run_on_main(write_test_file)
        visible_by_rank = world.all_gather_object(_wait_for_file(Path(path)))

    if not failure and not all(visible_by_rank):
        failed_ranks = ", ".join(str(rank) for rank, is_visible in enumerate(visible_by_rank) if not is_visible)
        failure = f"what rank 0 writes to {out} is not seen by rank {failed_ranks}"
    if failure:
        remedy = "Pass an --out that you can write to and that has room, on storage that all nodes share."
        return Finding("folder", failure, remedy)
    return Finding("folder", f"rank 0 can write {out}, and all ranks see it")


def _wait_for_file(path: Path) -> bool:
    """Return whether the file appears within `_FILE_WAIT_SECONDS`."""
    deadline = time.monotonic() + _FILE_WAIT_SECONDS
    while not path.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    return path.exists()


def _check_all_reduce(world: World) -> Finding:
    """Check the result of a large all-reduce, and measure its bandwidth.

    The bandwidth is the rate at which each rank sends in a ring. `semdec plan` takes it as --cluster.network_gbps.
    """
    value_by_rank = [rank % 7 + 1.0 for rank in range(world.size)]  # Small integers add up exactly in fp32.
    durations = []
    is_correct = True
    for _ in range(_ALL_REDUCE_REPEATS):
        tensor = torch.full((_ALL_REDUCE_BYTES // 4,), value_by_rank[world.rank], device=world.device)
        world.all_reduce_max(0)  # This is a barrier, so that all ranks start their clocks together.
        started = time.perf_counter()
        total = float(world.all_reduce_sum(tensor)[-1])
        durations.append(time.perf_counter() - started)
        is_correct &= total == sum(value_by_rank)

    if world.all_reduce_max(not is_correct):
        remedy = "Have the nodes' interconnect checked, or ask for other nodes."
        return Finding("all-reduce", "its sum is wrong", remedy)
    seconds = min(durations)
    sent_bits = 8 * 2 * _ALL_REDUCE_BYTES * (world.size - 1) / world.size
    gbps = sent_bits / seconds / 1e9
    return Finding(
        "all-reduce", f"{_ALL_REDUCE_BYTES >> 20} MiB in {1000 * seconds:.1f} ms, {gbps:.1f} Gbit/s per rank"
    )


def _check_training_step(world: World, timeout: float, split: Split) -> Iterator[Finding]:
    """Take one real training step through DeepSpeed on all ranks, and compare it with an fp32 step on one CPU."""
    train = TrainConfig(batch_size=len(split), max_grad_norm=0, timeout=timeout)
    torch.manual_seed(0)
    reference_model = JointModel(_MODEL, _Y_ENCODER, _ENCODER_SHAPE, _MAX_TOKENS)
    model = JointModel(_MODEL, _Y_ENCODER, _ENCODER_SHAPE, _MAX_TOKENS)
    model.load_state_dict(reference_model.state_dict())
    embedding_matrix = 0.1 * torch.randn(_ENCODER_SHAPE.table_rows, _ENCODER_SHAPE.table.width)
    entries = split.entries(np.arange(len(split)))

    ds_config = resolve_precision(read_ds_config(None, train, world), train, world)
    with closing(Engine(model.parameter_groups(train.optimizer), train, ds_config, world)) as engine:
        device_matrix = embedding_matrix.to(world.device, engine.dtype)
        reader = BatchReader(split, _MODEL, _Y_ENCODER, train, world)
        prefetcher = Prefetcher(world.device, None)
        objective = Objective(model.to(world.device), engine.flat, device_matrix, {}, prefetcher, train, world)

        mode = EAGER
        requested_mode = ExecutionMode.from_config(train, world.device)
        if requested_mode is not EAGER:
            use_persistent_compile_cache()
            reader = reader.with_static_shapes(lambda count: np.arange(count) % len(split))
            mode = verified_mode(requested_mode, objective, engine, reader.read(entries))
            remedy = "A job would run all the same, and slower. The warning above has the cause."
            yield Finding("fast path", f"a step runs {mode}", "" if mode is requested_mode else remedy)

        gradient, losses = objective.compute_gradient(reader.read(entries), mode)
        engine.update(gradient, 0, losses["loss"], mode)
        step = _StepResult(losses["loss"], engine.gather_state().moments)

    error = world.run_on_main(lambda: _error_against_cpu(step, reference_model, embedding_matrix, split, train))
    precision = "bf16" if engine.dtype == torch.bfloat16 else "fp32"
    result = f"in {precision}, its loss and gradient are within {error:.1e} of one CPU's in fp32"
    remedy = "Run the doctor on each node alone to find a faulty one. If all fail, reinstall torch and DeepSpeed."
    yield Finding("step", result, "" if error <= _STEP_TOLERANCES[precision] else remedy)


def _error_against_cpu(
    step: _StepResult, model: JointModel, embedding_matrix: Tensor, split: Split, train: TrainConfig
) -> float:
    """Repeat a step on one CPU in fp32, and return the larger of the relative errors of its loss and its gradient."""
    cpu_world = World(rank=0, size=1, device=torch.device("cpu"))
    flat = FlatParameters(model.parameter_groups(train.optimizer), 1)
    objective = Objective(model, flat, embedding_matrix, {}, Prefetcher(cpu_world.device, None), train, cpu_world)
    reader = BatchReader(split, _MODEL, _Y_ENCODER, train, cpu_world)
    expected_gradient, expected_losses = objective.compute_gradient(reader.read(split.entries(np.arange(len(split)))))

    # After one step, Adam's first moment is a tenth of the gradient that DeepSpeed reduced.
    gradient = flat.join(10 * step.adam_moments[f"exp_avg/{name}"] for name in flat.spans)
    loss_error = abs(float(step.loss) / float(expected_losses["loss"]) - 1)
    gradient_error = (gradient - expected_gradient).norm() / expected_gradient.norm()
    return float(np.max([loss_error, gradient_error]))  # Unlike the built-in max, np.max always propagates NaN.


def _write_random_split(folder: str, num_samples: int) -> Split:
    """Write a training split of random samples, which are the same on every rank. The first has the maximum length."""
    rng = np.random.default_rng(0)
    with open_shard_writer(Location(folder) / "train", "0.tar") as writer:
        for i in range(num_samples):
            lengths = [_MAX_TOKENS] * 3 if i == 0 else rng.integers(2, 24, size=3)
            source, target, y = (rng.integers(1, _ENCODER_SHAPE.table_rows, length, ID_DTYPE) for length in lengths)
            a = rng.standard_normal(_ENCODER_SHAPE.a.width).astype(FEATURE_DTYPE)
            b = rng.standard_normal((len(source), _ENCODER_SHAPE.b.width)).astype(FEATURE_DTYPE)
            writer.add(Sample(Text(problem=str(i), thinking="", solution=str(i)), source, target, y, a, b))

    manifest = Manifest(
        fingerprint="",
        encoder=EncoderInfo(name="random", revision="", pooling=None, shape=_ENCODER_SHAPE),
        text=TextFormat(bos_id=0, eos_id=1, marker=None, max_source_tokens=_MAX_TOKENS, max_target_tokens=_MAX_TOKENS),
        features="ab",
        b_dtype="fp16",
        counts={},
        checksums={},
        shards={"train": {"0.tar": num_samples}},
    )
    return Split(folder, manifest, "train")
