"""The DeepSpeed ZeRO-2 engine, which reduces gradients, holds the fp32 weights and all-gathers the updated weights.

DeepSpeed dispatches about twenty operations per parameter in every step, which is more than the model itself does. So
we give it a single parameter: a flat vector, of which the model's parameters are views. ZeRO divides that vector into
equal partitions, and each rank updates one.

DeepSpeed also reduces the gradient in every backward pass. So `Objective` accumulates a rank's micro-batches itself,
and DeepSpeed sees one backward pass per step.
"""

import atexit
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from semdec.cluster.world import World
from semdec.errors import SemdecError
from semdec.models.joint import ParameterGroup
from semdec.saved.checkpoint import CheckpointTensors
from semdec.settings.run import TrainConfig
from semdec.training.execution_mode import ExecutionMode
from semdec.training.flat_parameters import FlatParameters
from semdec.training.optimizer import PartitionOptimizer

_DRY_RUN_NOISE_STD = 0.02


class Engine:
    """An `Engine` owns the model's weights and the optimizer state, and turns a gradient into an update.

    Creating it moves the parameters in `groups` to the device and casts them to the run's precision.
    """

    def __init__(
        self, groups: Sequence[ParameterGroup], train: TrainConfig, ds_config: dict[str, Any], world: World
    ) -> None:
        self.world = world
        self.flat = FlatParameters(groups, world.size)
        fp32_weights = self.flat.join(parameter.detach() for parameter in self.flat.parameters)
        self._module = _FlatModule(fp32_weights.to(world.device, copy=True))
        self._optimizer = PartitionOptimizer(self._module.weights, self.flat, train, world)
        self._deepspeed = _initialize_deepspeed(self._module, self._optimizer, ds_config, world.device)
        self.dtype: torch.dtype = self._module.weights.dtype

        # ZeRO creates a separate process group, which would otherwise keep the default timeout of 30 minutes.
        self._deepspeed.data_parallel_group.set_timeout(timedelta(seconds=train.timeout))
        # In a bf16 run, DeepSpeed derives its fp32 weights from the bf16 ones. Restore the precision that this loses.
        self._optimizer.partition.data.copy_(self._rank_partition(fp32_weights))
        # Point the model's parameters into the flat vector, so that the model sees every update.
        views = self.flat.split(self._module.weights.data)
        for parameter, view in zip(self.flat.parameters, views.values(), strict=True):
            parameter.data = view

    def update(self, gradient: Tensor, lr: float, loss: Tensor, mode: ExecutionMode) -> Tensor:
        """Reduce the gradient over ranks, clip it and update the weights. Return its norm before clipping.

        If the norm is not finite, all ranks skip the update. In a bf16 run, each rank supplies its gradient in bf16,
        and ZeRO-2 sums them in fp32. `gradient` may be overwritten. `loss` is used only by DeepSpeed's monitors.
        """
        self._deepspeed.backward(self._deepspeed(loss, gradient))
        self._optimizer.prepare_step(lr, mode)
        self._deepspeed.step()
        return self._optimizer.grad_norm

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Replace the weights that are exactly 0 with noise inside this block, and restore all weights afterwards.

        This is for the parity check: a zero-initialized weight would make some gradients 0, and so hide errors in them.
        """
        weights = self._module.weights.data
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(len(weights), generator=generator).mul_(_DRY_RUN_NOISE_STD)
        with _restore_on_exit(weights):
            weights.add_(noise.to(weights) * (weights == 0))
            yield

    def preview_update(self, gradient: Tensor, mode: ExecutionMode) -> Tensor:
        """Return how an update at learning rate 1 would change this rank's partition, without keeping the change.

        `gradient` is used as it is, with no reduction over ranks.
        """
        optimizer = self._optimizer
        partition = optimizer.partition
        with _restore_on_exit(partition.data, optimizer.step_counts, *optimizer.moments.values()) as originals:
            original_weights = originals[0]
            partition.grad = self._rank_partition(gradient).to(partition, copy=True)
            optimizer.prepare_step(1.0, mode)
            optimizer.step()
            partition.grad = None
            return partition.data - original_weights

    def gather_state(self) -> CheckpointTensors:
        """Gather the fp32 weights and optimizer moments on rank 0, by parameter name.

        All ranks must call this. The other ranks get an empty state.
        """
        weights = self._gather_by_name(self._optimizer.partition)
        moments = {}
        for moment_name, partition in self._optimizer.moments.items():
            for name, tensor in self._gather_by_name(partition).items():
                moments[f"{moment_name}/{name}"] = tensor
        return CheckpointTensors(weights, moments)

    def load_state(self, state: CheckpointTensors, updates: int) -> None:
        """Load the weights and this rank's partition of the optimizer state, as saved after `updates` updates."""
        weights = self.flat.join(state.weights[name] for name in self.flat.spans)
        self._module.weights.data.copy_(weights)
        self._optimizer.partition.data.copy_(self._rank_partition(weights))
        for moment_name, partition in self._optimizer.moments.items():
            moment = self.flat.join(state.moments[f"{moment_name}/{name}"] for name in self.flat.spans)
            partition.copy_(self._rank_partition(moment))
        self._optimizer.step_counts.fill_(updates)

    def close(self) -> None:
        """Remove DeepSpeed's hooks, which would otherwise keep all its tensors alive."""
        self._deepspeed.destroy()

    def _rank_partition(self, vector: Tensor) -> Tensor:
        return vector.chunk(self.world.size)[self.world.rank]

    def _gather_by_name(self, partition: Tensor) -> dict[str, Tensor]:
        """Gather all partitions of a flat vector on rank 0, and split the vector into one CPU tensor per parameter."""
        partitions = self.world.gather(partition.detach())
        if not self.world.is_main:
            return {}
        views = self.flat.split(torch.cat(partitions))
        return {name: view.to("cpu", copy=True) for name, view in views.items()}


class _FlatModule(nn.Module):
    """The model that DeepSpeed sees: a single flat parameter, whose loss and gradient were computed elsewhere."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.weights = nn.Parameter(weights)

    def forward(self, loss: Tensor, gradient: Tensor) -> Tensor:
        return _InjectGradient.apply(self.weights, loss, gradient)


class _InjectGradient(torch.autograd.Function):
    """An autograd function that returns `loss`, and whose backward pass gives `weights` the supplied `gradient`."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, loss: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        # Autograd copies a gradient tensor that has other references. `detach` makes an alias that has none.
        return ctx.gradient.detach(), None, None


@contextmanager
def _restore_on_exit(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Yield copies of the tensors, and write those copies back when the block ends."""
    originals = [tensor.clone() for tensor in tensors]
    try:
        yield originals
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.copy_(original)


def end_process_group() -> None:
    """Destroy the process group now instead of at exit, and make DeepSpeed drop its reference to it too."""
    atexit.unregister(torch.distributed.destroy_process_group)
    deepspeed = sys.modules.get("deepspeed")
    if deepspeed and deepspeed.comm.is_initialized():
        deepspeed.comm.destroy_process_group()
    else:
        torch.distributed.destroy_process_group()


def _initialize_deepspeed(
    module: nn.Module, optimizer: PartitionOptimizer, ds_config: dict[str, Any], device: torch.device
) -> Any:
    """Return DeepSpeed's engine for this module and optimizer."""
    # DeepSpeed binds its logger to `sys.stdout` when it is imported, and its logs belong on stderr.
    with redirect_stdout(sys.stderr):
        deepspeed = _import_deepspeed(device)
        try:
            engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=ds_config)
        except (ValueError, AssertionError) as error:
            raise SemdecError(f"DeepSpeed refuses its config: {error}", "Correct the --deepspeed file.") from error
    return engine


def _import_deepspeed(device: torch.device) -> Any:
    """Import DeepSpeed for this device, without its slow start-up work and irrelevant warnings."""
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    # Triton's cache defaults to the home folder, and a cache on NFS hangs at exit.
    os.environ.setdefault("TRITON_CACHE_DIR", f"{tempfile.gettempdir()}/semdec-triton-{os.getuid()}")
    # DeepSpeed calls this deprecated function.
    warnings.filterwarnings("ignore", "`torch.distributed.all_gather_into_tensor` is deprecated")
    import deepspeed

    logging.getLogger("DeepSpeed").addFilter(_should_log)
    # Otherwise DeepSpeed probes the compilers, and spends a minute building an inference op that we do not use.
    deepspeed.ops.__compatible_ops__ = {}
    return deepspeed


def _should_log(record: logging.LogRecord) -> bool:
    """Filter out the warning that DeepSpeed gives for any optimizer that is not on its list."""
    return "untested optimizer" not in record.getMessage()
