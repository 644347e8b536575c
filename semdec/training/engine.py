"""DeepSpeed ZeRO-2 around the trainable heads: it reduces gradients, holds the fp32 shards and gathers the weights.

DeepSpeed spends some twenty operations on each parameter in each step, which is more than the models do. So it is
given a single one, a vector of which the models' parameters are views.
"""

import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from semdec.config import TrainConfig
from semdec.errors import SemdecError
from semdec.models.joint import ParameterGroup
from semdec.saved.checkpoint import State
from semdec.training.optimizer import Flat, ShardedAdamW
from semdec.world import World


class Engine:
    def __init__(
        self, groups: Sequence[ParameterGroup], train: TrainConfig, ds_config: dict[str, Any], world: World
    ) -> None:
        """Takes over these parameters, which move to the device and into the run's precision."""
        self.world, self._flat = world, Flat(groups, world.size)
        self._parameters = [parameter for group in groups for parameter in group.parameters.values()]
        weights = self._flat.join(p.detach() for p in self._parameters)
        self._vector = _Vector(weights.to(world.device, copy=True))
        self._adam = ShardedAdamW(self._vector.weights, self._flat, train, world)

        with redirect_stdout(sys.stderr):  # where DeepSpeed logs, from its import on
            deepspeed = _import_deepspeed(world.device)
            try:
                self._engine = deepspeed.initialize(model=self._vector, optimizer=self._adam, config=ds_config)[0]
            except (ValueError, AssertionError) as error:
                raise SemdecError(f"DeepSpeed refuses its config: {error}", "Correct the --deepspeed file.") from error
        # ZeRO makes a process group of its own, which would wait for 30 minutes.
        self._engine.data_parallel_group.set_timeout(timedelta(seconds=train.timeout))
        self._take_shard(self._adam.shard, weights)  # in bf16, DeepSpeed makes its fp32 weights from the rounded ones
        for parameter, view in zip(self._parameters, self._flat.split(self._vector.weights.data).values(), strict=True):
            parameter.data = view
        self.dtype: torch.dtype = self._vector.weights.dtype

    def backward(self, loss: Tensor) -> None:
        """Add this rank's part of the global loss to the step. Every rank must call this equally often."""
        # DeepSpeed averages over ranks, and the parts must add up.
        gradients = torch.autograd.grad(loss * self.world.size, self._parameters)
        self._engine.backward(self._engine(lambda: self._flat.join(gradients)))

    def step(self, lr: float) -> Tensor:
        """Clip and update. Returns the gradient's norm. If that is not finite, all ranks have skipped the update."""
        self._adam.param_groups[0]["lr"] = lr
        self._engine.step()
        return self._adam.grad_norm

    def state(self) -> State:
        """Whole fp32 tensors by parameter name. Every rank must call this; only rank 0 gets them."""

        def whole(shard: Tensor, prefix: str = "") -> dict[str, Tensor]:
            shards = self.world.gather(shard.detach())
            views = self._flat.split(torch.cat(shards)) if shards else {}
            return {prefix + name: view.to("cpu", copy=True) for name, view in views.items()}

        moments = (whole(shard, f"{key}/") for key, shard in self._adam.moments.items())
        return State(whole(self._adam.shard), {name: x for moment in moments for name, x in moment.items()})

    def load(self, state: State, updates: int) -> None:
        """Take this rank's shard of a state that has had this many optimizer updates."""
        weights = self._flat.join(state.weights[name] for name in self._flat.places)
        self._vector.weights.data.copy_(weights)
        self._take_shard(self._adam.shard, weights)
        for key, shard in self._adam.moments.items():
            self._take_shard(shard, self._flat.join(state.moments[f"{key}/{name}"] for name in self._flat.places))
        self._adam.updates.fill_(updates)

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

    def forward(self, gradient: Callable[[], Tensor]) -> Tensor:
        return _WithGradient.apply(self.weights, gradient)


class _WithGradient(torch.autograd.Function):
    """The gradient is made on demand, because autograd copies one that anything else refers to."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
        ctx.gradient = gradient
        return weights.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.gradient(), None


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
