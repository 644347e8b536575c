"""The parity check at the start of a job: a fast execution mode must reproduce eager results, or the job falls back."""

import gc
import logging
from dataclasses import replace

import torch
from torch import Tensor

from semdec.batches.reader import Batch
from semdec.device.graphs import GraphRunner
from semdec.errors import first_line
from semdec.training.engine import Engine
from semdec.training.execution_mode import EAGER, ExecutionMode
from semdec.training.step import Objective

log = logging.getLogger("semdec")

_RELATIVE_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 0.1}
# The floor on the denominator of a relative error. If the model has memorized the batch, its gradient is only noise.
_MIN_REFERENCE_NORM = 0.1
_MAX_FAILURE_CHARACTERS = 200


def verified_mode(mode: ExecutionMode, objective: Objective, engine: Engine, batch: Batch) -> ExecutionMode:
    """Return `mode` if it passes the parity check on every rank, or else a slower mode that does.

    All ranks must call this. It leaves the weights and the optimizer state unchanged.
    """
    world = objective.world
    while mode is not EAGER:
        compile_notice = " The first compilation can take minutes." if mode.uses_compiler else ""
        log.info(f"Checking a step {mode}.{compile_notice}")
        failure = _find_failure(mode, objective, engine, batch)
        failed_rank = world.all_reduce_max(world.rank if failure else -1)
        if failed_rank < 0:
            break

        capture_failed = bool(world.all_reduce_max(mode.graphs is not None and mode.graphs.has_failed))
        fallback = _fallback_mode(mode, capture_failed)
        cause = world.broadcast_object(failure, failed_rank)
        log.warning(
            f"a step {mode} does not work on rank {failed_rank}: {cause}. Going on {fallback}, which is slower."
        )
        mode.graphs = None
        gc.collect()  # frees the graphs' memory
        mode = fallback
    return mode


def _fallback_mode(mode: ExecutionMode, capture_failed: bool) -> ExecutionMode:
    """Return the mode to try after `mode` has failed.

    CUDA graphs need no compiler and give most of the speed-up, so they are worth trying alone. But after a capture
    has failed, CUDA cannot do another.
    """
    if mode.uses_compiler and mode.uses_graphs and not capture_failed:
        return ExecutionMode(uses_graphs=True)
    return EAGER


def _find_failure(mode: ExecutionMode, objective: Objective, engine: Engine, batch: Batch) -> str:
    """Run the check on this rank alone. Return why it failed, or an empty string if it passed."""
    try:
        with objective.world.without_communication(), engine.dry_run():
            _check_parity(mode, objective, engine, batch)
    except torch.OutOfMemoryError:
        return "the GPU ran out of memory"
    except Exception as error:  # a compiler or a kernel can raise anything
        cause = getattr(error, "inner_exception", error)  # torch.compile wraps the errors of its backend
        return first_line(cause)[:_MAX_FAILURE_CHARACTERS]
    return ""


def _check_parity(mode: ExecutionMode, objective: Objective, engine: Engine, batch: Batch) -> None:
    """Raise unless a step in `mode` gives the gradient, losses and update of an eager step.

    This is also where the mode's functions are compiled and its CUDA graphs are captured.
    """
    if not batch.static_shapes:
        raise ValueError("the first batch does not fit the static shapes")
    # Two micro-batches are enough to reach every stage of a step.
    first_micro_batch = batch.packed_batches[0]
    batch = replace(batch, packed_batches=[first_micro_batch, first_micro_batch])

    def run_step(step_mode: ExecutionMode, update_gradient: Tensor | None = None) -> dict[str, Tensor]:
        gradient, losses = objective.compute_gradient(batch, step_mode)
        gradient = gradient / objective.world.size
        loss = torch.stack(list(losses.values()))
        update = engine.preview_update(gradient if update_gradient is None else update_gradient, step_mode)
        return {"gradient": gradient, "loss": loss, "update": update}

    if mode.uses_compiler:
        torch.compiler.reset()  # otherwise the jobs of an ablation, which run in one process, hit the recompile limit
    actual = run_step(mode)
    if mode.uses_graphs:
        mode.graphs = GraphRunner(objective.world.device)
        actual = run_step(mode)
    # The eager step runs last, to show that it fits in memory beside the graphs. It updates from the same gradient,
    # so that the updates are compared independently of the gradients.
    expected = run_step(EAGER, update_gradient=actual["gradient"])

    for name in actual:
        error = float((actual[name] - expected[name]).norm() / expected[name].norm().clamp(min=_MIN_REFERENCE_NORM))
        if not error <= _RELATIVE_TOLERANCES[engine.dtype]:  # also true for NaN
            raise ArithmeticError(f"its {name} differs from the eager one by {error:.1%}")
