"""DeepSpeed ZeRO-2 around the trainable heads: it reduces gradients, holds the fp32 shards and gathers the weights.

DeepSpeed spends some twenty operations on each parameter in each step, which is more than the models do. So it is
given a single one, a vector of which the models' parameters are views. It also reduces the gradient in every backward
pass. So a rank sums its micro-batches itself, and DeepSpeed sees one backward pass in each step.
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
from semdec.saved.checkpoint import State
from semdec.settings.run import TrainConfig
from semdec.training.execution_mode import ExecutionMode
from semdec.training.flat_parameters import FlatParameters
from semdec.training.optimizer import ShardedOptimizer


class Engine:
    def __init__(
        self, groups: Sequence[ParameterGroup], train: TrainConfig, ds_config: dict[str, Any], world: World
    ) -> None:
        """Takes over these parameters, which move to the device and into the run's precision."""
        self.world, self.flat = world, FlatParameters(groups, world.size)
        weights = self.flat.join(p.detach() for p in self.flat.parameters)
        self._vector = _Vector(weights.to(world.device, copy=True))
        self._optimizer = ShardedOptimizer(self._vector.weights, self.flat, train, world)

        with redirect_stdout(sys.stderr):  # where DeepSpeed logs, from its import on
            deepspeed = _import_deepspeed(world.device)
            try:
                self._engine = deepspeed.initialize(model=self._vector, optimizer=self._optimizer, config=ds_config)[0]
            except (ValueError, AssertionError) as error:
                raise SemdecError(f"DeepSpeed refuses its config: {error}", "Correct the --deepspeed file.") from error
        # ZeRO makes a process group of its own, which would wait for 30 minutes.
        self._engine.data_parallel_group.set_timeout(timedelta(seconds=train.timeout))
        # In bf16, DeepSpeed makes its fp32 weights from the rounded ones.
        self._take_shard(self._optimizer.shard, weights)
        for parameter, view in zip(
            self.flat.parameters, self.flat.split(self._vector.weights.data).values(), strict=True
        ):
            parameter.data = view
        self.dtype: torch.dtype = self._vector.weights.dtype

    def update(self, gradient: Tensor, lr: float, loss: Tensor, mode: ExecutionMode) -> Tensor:
        """Reduce, clip and update. Returns the gradient's norm. If that is not finite, all ranks skip the update.

        In a bf16 run, ZeRO-2 takes each rank's sum in bf16, and adds those up in fp32. `loss` is for its monitors.
        It may overwrite the `gradient`.
        """
        self._engine.backward(self._engine(loss, gradient))
        self._optimizer.param_groups[0]["lr"], self._optimizer.mode = lr, mode
        self._engine.step()
        return self._optimizer.grad_norm

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """For a trial, after which all is as it was. Meanwhile no weight is 0, which would hide some gradients."""
        weights = self._vector.weights.data
        noise = torch.randn(len(weights), generator=torch.Generator().manual_seed(0)).mul_(0.02)
        with _restored(weights):
            weights.add_(noise.to(weights) * (weights == 0))
            yield

    def trial_update(self, gradient: Tensor, mode: ExecutionMode) -> Tensor:
        """What an update with this gradient alone, at a rate of 1, would add to this rank's shard."""
        optimizer, shard = self._optimizer, self._optimizer.shard
        with _restored(shard.data, optimizer.updates, *optimizer.moments.values()) as (before, *_):
            shard.grad = gradient.chunk(self.world.size)[self.world.rank].to(shard, copy=True)
            optimizer.param_groups[0]["lr"], optimizer.mode = 1.0, mode
            optimizer.step()
            shard.grad = None
            return shard.data - before

    def state(self) -> State:
        """Whole fp32 tensors by parameter name. Every rank must call this; only rank 0 gets them."""

        def whole(shard: Tensor, prefix: str = "") -> dict[str, Tensor]:
            shards = self.world.gather(shard.detach())
            views = self.flat.split(torch.cat(shards)) if shards else {}
            return {prefix + name: view.to("cpu", copy=True) for name, view in views.items()}

        moments = (whole(shard, f"{key}/") for key, shard in self._optimizer.moments.items())
        return State(whole(self._optimizer.shard), {name: x for moment in moments for name, x in moment.items()})

    def load(self, state: State, updates: int) -> None:
        """Take this rank's shard of a state that has had this many optimizer updates."""
        weights = self.flat.join(state.weights[name] for name in self.flat.offsets)
        self._vector.weights.data.copy_(weights)
        self._take_shard(self._optimizer.shard, weights)
        for key, shard in self._optimizer.moments.items():
            self._take_shard(shard, self.flat.join(state.moments[f"{key}/{name}"] for name in self.flat.offsets))
        self._optimizer.updates.fill_(updates)

    def close(self) -> None:
        """Without this, DeepSpeed's hooks keep all its tensors alive."""
        self._engine.destroy()

    def _take_shard(self, shard: Tensor, vector: Tensor) -> None:
        shard.data.copy_(vector.chunk(self.world.size)[self.world.rank])


class _Vector(nn.Module):
    """The model as DeepSpeed sees it. Its output is a loss that has whatever gradient it is told to."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.weights = nn.Parameter(weights)

    def forward(self, loss: Tensor, gradient: Tensor) -> Tensor:
        return _WithGradient.apply(self.weights, loss, gradient)


class _WithGradient(torch.autograd.Function):
    """It hands over an alias, because autograd copies a gradient that anything else refers to."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, loss: Tensor, gradient: Tensor) -> Tensor:
        ctx.gradient = gradient
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient.detach(), None, None


@contextmanager
def _restored(*tensors: Tensor) -> Iterator[list[Tensor]]:
    copies = [tensor.clone() for tensor in tensors]
    try:
        yield copies
    finally:
        torch._foreach_copy_(tensors, copies)


def end_process_group() -> None:
    """Before the process ends. DeepSpeed must forget its own copy of the group too."""
    atexit.unregister(torch.distributed.destroy_process_group)
    deepspeed = sys.modules.get("deepspeed")
    (deepspeed.comm if deepspeed and deepspeed.comm.is_initialized() else torch.distributed).destroy_process_group()


def _import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    # Its default is in the home folder, and a cache on NFS hangs at exit.
    os.environ.setdefault("TRITON_CACHE_DIR", f"{tempfile.gettempdir()}/semdec-triton-{os.getuid()}")
    warnings.filterwarnings("ignore", "`torch.distributed.all_gather_into_tensor` is deprecated")  # in DeepSpeed
    import deepspeed

    logging.getLogger("DeepSpeed").addFilter(_is_news)
    deepspeed.ops.__compatible_ops__ = {}  # or it probes the compilers, and takes a minute to build an inference op
    return deepspeed


def _is_news(record: logging.LogRecord) -> bool:
    return "untested optimizer" not in record.getMessage()  # which is what DeepSpeed calls any that it does not list
