"""The check at the start of a job: a fast route must give the eager one's results here, or the job takes another."""

import gc
import logging
from dataclasses import replace

import torch
from torch import Tensor

from semdec.batches.reader import Batch
from semdec.device.graphs import Graphs
from semdec.errors import summary
from semdec.training.engine import Engine
from semdec.training.execution_mode import EAGER, ExecutionMode
from semdec.training.step import Objective

log = logging.getLogger("semdec")

_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 0.1}
_SMALLEST_NORM = 0.1  # that an error is held against. A model that knows its batch has a gradient of mere rounding


def verified_mode(mode: ExecutionMode, objective: Objective, engine: Engine, batch: Batch) -> ExecutionMode:
    """This route if it works on every rank, or else a slower one. It is collective, and changes nothing in the run."""
    if mode is EAGER:
        return mode
    log.info(f"Checking a step {mode}." + " The first compilation can take minutes." * mode.compiles)
    world, failure = objective.world, ""
    try:
        with world.alone(), engine.dry_run():
            _check(mode, objective, engine, batch)
    except torch.OutOfMemoryError:
        failure = "the GPU ran out of memory"
    except Exception as error:  # a compiler or a kernel can raise anything
        failure = summary(getattr(error, "inner_exception", error))[:200]
    if (rank := world.all_reduce_max(world.rank if failure else -1)) < 0:
        return mode
    # Graphs need no compiler, and bring most of the gain. But a capture that has failed leaves CUDA unfit for another.
    has_spoiled_capture = world.all_reduce_max(bool(mode.graphs and mode.graphs.has_failed))
    slower = ExecutionMode(replays=True) if mode.compiles and mode.replays and not has_spoiled_capture else EAGER
    cause = world.broadcast_object(failure, rank)
    log.warning(f"a step {mode} does not work on rank {rank}: {cause}. Going on {slower}, which is slower.")
    mode.graphs = None
    gc.collect()  # of their memory
    return verified_mode(slower, objective, engine, batch)


def _check(mode: ExecutionMode, objective: Objective, engine: Engine, batch: Batch) -> None:
    """The first micro-batch is taken twice, which reaches all that a step can run."""
    if not batch.static_shapes:
        raise ValueError("the first batch does not fit the fixed sizes")
    batch = replace(batch, packed_batches=batch.packed_batches[:1] * 2)

    def results(way: ExecutionMode, applied: Tensor | None = None) -> dict[str, Tensor]:
        gradient, losses = objective.gradient(batch, way)
        found = {"gradient": gradient / objective.world.size, "loss": torch.stack([*losses.values()])}
        return found | {"update": engine.trial_update(found["gradient"] if applied is None else applied, way)}

    if mode.compiles:
        torch.compiler.reset()  # or the jobs of an ablation would use up the recompilations that it allows
    found = results(mode)
    if mode.replays:
        mode.graphs = Graphs(objective.world.device)
        found = results(mode)
    expected = results(EAGER, found["gradient"])  # last, to show too that an eager step has room beside the graphs
    for name, ours in found.items():
        error = float((ours - expected[name]).norm() / expected[name].norm().clamp(min=_SMALLEST_NORM))
        if not error <= _TOLERANCES[engine.dtype]:
            raise ArithmeticError(f"its {name} differs from the eager one by {error:.1%}")
