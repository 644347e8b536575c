"""DeepSpeed ZeRO-2 around the trainable heads. Nothing else knows how the optimizer's state is sharded."""

import os
import sys
import tempfile
import warnings
from contextlib import redirect_stdout
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, nn

from semdec.config import Config
from semdec.errors import SemdecError
from semdec.saved.checkpoint import MOMENTS, State
from semdec.world import World


class Engine:
    def __init__(self, model: nn.Module, config: Config, ds_config: dict[str, Any], world: World) -> None:
        self.world, self._parameters = world, dict(model.named_parameters())
        slow = [p for name, p in self._parameters.items() if name.startswith("y_encoder.")]
        rest = [p for name, p in self._parameters.items() if not name.startswith("y_encoder.")]
        groups = [{"params": rest, "share": 1.0}, {"params": slow, "share": config.y_encoder.lr_multiplier}]
        weights = {name: p.detach().clone() for name, p in self._parameters.items()}
        model.to(world.device)
        self._adam = torch.optim.AdamW(groups, weight_decay=config.train.weight_decay, fused=True)

        with redirect_stdout(sys.stderr):  # where DeepSpeed logs, from its import on
            self._deepspeed = _import_deepspeed(world.device)
            try:
                self._engine = self._deepspeed.initialize(model=model, optimizer=self._adam, config=ds_config)[0]
            except (ValueError, AssertionError) as error:
                raise SemdecError(f"DeepSpeed refuses its config: {error}", "Correct the --deepspeed file.") from error
        # ZeRO makes a process group of its own, which would wait for 30 minutes.
        self._engine.data_parallel_group.set_timeout(timedelta(seconds=config.train.timeout))
        self._create_adam_state()
        for name, weight in weights.items():  # in bf16, DeepSpeed makes its fp32 weights from the rounded ones
            self._deepspeed.utils.safe_set_full_fp32_param(self._parameters[name], weight)
        self.dtype: torch.dtype = rest[0].dtype

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self._engine(*inputs, **options)

    def backward(self, loss: Tensor) -> None:
        """Add this rank's part of the global loss to the step. Every rank must call this equally often."""
        self._engine.backward(loss * self.world.size)  # DeepSpeed averages over ranks, and the parts must add up

    def step(self, lr: float) -> float | None:
        """Clip and update. Returns the gradient's norm, or None if it was not finite and all ranks skipped it."""
        for group in self._adam.param_groups:
            group["lr"] = lr * group["share"]
        self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else None

    def state(self) -> State:
        """Whole fp32 tensors by parameter name. Every rank must call this; only rank 0 gets them."""
        utils, state = self._deepspeed.utils, State(weights={}, moments={})
        for name, parameter in self._parameters.items():
            weight = utils.safe_get_full_fp32_param(parameter)
            moments = {f"{key}/{name}": utils.safe_get_full_optimizer_state(parameter, key) for key in MOMENTS}
            if self.world.is_main:
                state.weights[name] = weight.cpu()
                state.moments.update({key: moment.cpu() for key, moment in moments.items()})
        return state

    def load(self, state: State, updates: int) -> None:
        """Take this rank's shard of a state that has had this many optimizer updates."""
        utils = self._deepspeed.utils
        for name, parameter in self._parameters.items():
            parameter.data.copy_(state.weights[name])
            utils.safe_set_full_fp32_param(parameter, state.weights[name])
            for key in MOMENTS:
                utils.safe_set_full_optimizer_state(parameter, state.moments[f"{key}/{name}"], key)
        for adam_state in self._adam.state.values():
            adam_state["step"].fill_(updates)

    def _create_adam_state(self) -> None:
        # Left alone, DeepSpeed links parameters to Adam's state once, after the first group's first update,
        # when the second group has no state yet. Linking is private, so pyproject.toml bounds the version.
        for group in self._adam.param_groups:
            (shard,) = group["params"]
            moments = {key: torch.zeros_like(shard) for key in MOMENTS}
            self._adam.state[shard] = {"step": torch.zeros((), device=shard.device), **moments}
        self._engine.optimizer._lazy_init_hp_params_optimizer_state()


def _import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    # Its default is in the home folder, and a cache on NFS hangs at exit.
    os.environ.setdefault("TRITON_CACHE_DIR", f"{tempfile.gettempdir()}/semdec-triton-{os.getuid()}")
    warnings.filterwarnings("ignore", "`torch.distributed.all_gather_into_tensor` is deprecated")  # in DeepSpeed
    import deepspeed

    deepspeed.ops.__compatible_ops__ = {}  # or it probes the compilers, and takes a minute to build an inference op
    return deepspeed
