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
from semdec.training.optimizer import Flat, ShardedOptimizer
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
        self._optimizer = ShardedOptimizer(self._vector.weights, self._flat, train, world)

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
        for parameter, view in zip(self._parameters, self._flat.split(self._vector.weights.data).values(), strict=True):
            parameter.data = view
        self.dtype: torch.dtype = self._vector.weights.dtype
        self._gradient: Tensor | None = None

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of a part of the global loss to this rank's sum, in fp32. Nothing is sent."""
        # DeepSpeed averages over ranks, and the parts must add up.
        gradient = self._flat.join(torch.autograd.grad(loss * self.world.size, self._parameters))
        self._gradient = gradient if self._gradient is None else self._gradient.float().add_(gradient)

    def update(self, lr: float, loss: Tensor) -> Tensor:
        """Reduce, clip and update. Returns the gradient's norm. If that is not finite, all ranks skip the update.

        In a bf16 run, ZeRO-2 takes each rank's sum in bf16, and adds those up in fp32. `loss` is for its monitors.
        """
        self._engine.backward(self._engine(loss, self._take_gradient))
        self._optimizer.param_groups[0]["lr"] = lr
        self._engine.step()
        return self._optimizer.grad_norm

    def state(self) -> State:
        """Whole fp32 tensors by parameter name. Every rank must call this; only rank 0 gets them."""

        def whole(shard: Tensor, prefix: str = "") -> dict[str, Tensor]:
            shards = self.world.gather(shard.detach())
            views = self._flat.split(torch.cat(shards)) if shards else {}
            return {prefix + name: view.to("cpu", copy=True) for name, view in views.items()}

        moments = (whole(shard, f"{key}/") for key, shard in self._optimizer.moments.items())
        return State(whole(self._optimizer.shard), {name: x for moment in moments for name, x in moment.items()})

    def load(self, state: State, updates: int) -> None:
        """Take this rank's shard of a state that has had this many optimizer updates."""
        weights = self._flat.join(state.weights[name] for name in self._flat.places)
        self._vector.weights.data.copy_(weights)
        self._take_shard(self._optimizer.shard, weights)
        for key, shard in self._optimizer.moments.items():
            self._take_shard(shard, self._flat.join(state.moments[f"{key}/{name}"] for name in self._flat.places))
        self._optimizer.updates.fill_(updates)

    def close(self) -> None:
        """Without this, DeepSpeed's hooks keep all its tensors alive."""
        self._engine.destroy()

    def _take_gradient(self) -> Tensor:
        gradient, self._gradient = self._gradient, None
        assert gradient is not None
        return gradient

    def _take_shard(self, shard: Tensor, vector: Tensor) -> None:
        shard.data.copy_(vector.chunk(self.world.size)[self.world.rank])


class _Vector(nn.Module):
    """The model as DeepSpeed sees it. Its output is a loss that has whatever gradient it is told to."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.weights = nn.Parameter(weights)

    def forward(self, loss: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
        return _WithGradient.apply(self.weights, loss, gradient)


class _WithGradient(torch.autograd.Function):
    """The gradient is handed over on demand, because autograd copies one that anything else refers to."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, loss: Tensor, gradient: Callable[[], Tensor]) -> Tensor:
        ctx.gradient = gradient
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.gradient(), None, None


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
