"""The learning rate schedule, and the optimizer that applies AdamW and Muon to one partition of the flat vector."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from semdec.cluster.world import World
from semdec.saved.checkpoint import MOMENT_NAMES
from semdec.settings.run import TrainConfig
from semdec.training.execution_mode import EAGER, ExecutionMode
from semdec.training.flat_parameters import ALIGNMENT, FlatParameters
from semdec.training.muon import muon_halo_size, nesterov_direction, orthogonalize, overlapping_stacks

# Both are keyed by `TrainConfig.optimizer`. A Muon run still uses AdamW for the parameters that Muon does not train.
_ADAMW_BETAS = {"adamw": (0.9, 0.999), "muon": (0.8, 0.95)}
_LR_DECAY_PERCENT = {"adamw": 20, "muon": 90}  # the final part of the run in which the learning rate decays


def warmup_steps(train: TrainConfig, total_steps: int, cap_warmup: bool) -> int:
    """Return the length of the warm-up, capped at a third of the run if `cap_warmup` is set.

    Without the cap, a short run would never reach its peak learning rate.
    """
    return min(train.warmup_steps, total_steps // 3) if cap_warmup else train.warmup_steps


def learning_rate(step: int, total_steps: int, warmup: int, train: TrainConfig) -> float:
    """Return a step's learning rate: a linear warm-up, then a constant rate, then a linear decay.

    Steps count from 1, and no step has a rate of 0.
    """
    decay_steps = total_steps * _LR_DECAY_PERCENT[train.optimizer] // 100
    warmup_factor = step / max(1, warmup)
    decay_factor = (total_steps + 1 - step) / (decay_steps + 1)
    return train.lr * min(warmup_factor, 1, decay_factor)


class PartitionOptimizer(torch.optim.Optimizer):
    """A `PartitionOptimizer` updates this rank's partition of the flat vector.

    It clips the gradient by its global norm, and skips the update if that norm is not finite. Both decisions are made
    on the device, so a step never synchronizes with it.
    """

    def __init__(self, vector: Tensor, flat: FlatParameters, train: TrainConfig, world: World) -> None:
        super().__init__([vector], {"lr": 0.0})
        self._vector = vector
        self._flat = flat
        self._train = train
        self._world = world
        self._mode = EAGER

        # The bounds of this rank's partition in the flat vector.
        self._start = world.rank * flat.partition_size
        self._stop = self._start + flat.partition_size
        self._muon_stacks = overlapping_stacks(flat, self._start, self._stop)
        self._halo_size = muon_halo_size(flat, world.size)

        self.moments = {name: torch.zeros(flat.partition_size, device=world.device) for name in MOMENT_NAMES}
        self.step_counts = torch.zeros(len(flat.groups), device=world.device)
        """The number of updates so far for each parameter group, which AdamW needs for its bias correction."""
        self.grad_norm = torch.zeros(())
        """The global gradient norm of the latest step, before clipping."""
        self._lr = torch.zeros((), device=world.device)  # a tensor, because a CUDA graph would freeze a float

    @property
    def partition(self) -> Tensor:
        """This rank's fp32 weights. ZeRO substitutes them for the flat vector that the constructor was given."""
        return self.param_groups[0]["params"][0]

    @cached_property
    def _muon_directions(self) -> Tensor:
        """A buffer for Muon's update directions. It covers the whole partition, and is 0 outside Muon's matrices.

        It is created on first use, because its dtype is the run's precision, which DeepSpeed sets after `__init__`.
        """
        return torch.zeros_like(self.partition, dtype=self._vector.dtype)

    def prepare_step(self, lr: float, mode: ExecutionMode) -> None:
        """Set the learning rate and execution mode for the next `step`, which DeepSpeed calls without arguments."""
        self.param_groups[0]["lr"] = lr
        self._mode = mode

    def step(self, closure: Any = None) -> Any:
        self._lr.fill_(self.param_groups[0]["lr"])
        self.grad_norm = self._mode.run(self._update, self.partition.grad)

    @torch.no_grad()
    def _update(self, grad: Tensor) -> Tensor:
        """Update the partition from its gradient, and return the global gradient norm.

        The update of each group divides the gradient by `clip_divisor`, which is None if clipping is off, and changes
        nothing if `skip` is 1.
        """
        sum_of_squares = self._mode.compile(_sum_of_squares)(grad)
        norm = self._world.all_reduce_sum(sum_of_squares).sqrt_()
        max_norm = self._train.max_grad_norm
        clip_divisor = ((norm + 1e-6) / max_norm).clamp_(min=1) if max_norm else None
        skip = (~norm.isfinite()).float()

        for (start, stop, group), step_count in zip(self._flat.groups, self.step_counts, strict=True):
            # The group's slice of this partition, which is empty if the group lies entirely on other ranks.
            group_slice = slice(max(start - self._start, 0), max(stop - self._start, 0))
            lr = self._lr * group.lr_multiplier
            if group.matrices:  # Muon communicates, so it runs even for an empty slice
                self._muon(grad, group_slice, lr, clip_divisor, skip)
            elif len(grad[group_slice]):
                self._adamw(grad, group_slice, lr, clip_divisor, skip, step_count)
        return norm

    def _adamw(
        self,
        grad: Tensor,
        group_slice: slice,
        lr: Tensor,
        clip_divisor: Tensor | None,
        skip: Tensor,
        step_count: Tensor,
    ) -> None:
        """Apply AdamW to a slice of the partition. The fused kernel's loss-scaling inputs clip and skip."""
        beta1, beta2 = _ADAMW_BETAS[self._train.optimizer]
        adamw(
            params=[self.partition[group_slice]],
            grads=[grad[group_slice]],
            exp_avgs=[self.moments["exp_avg"][group_slice]],
            exp_avg_sqs=[self.moments["exp_avg_sq"][group_slice]],
            max_exp_avg_sqs=[],
            state_steps=[step_count],
            lr=lr,
            weight_decay=self._train.weight_decay or 0.0,
            beta1=beta1,
            beta2=beta2,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            fused=True,
            grad_scale=clip_divisor,
            found_inf=skip,
        )

    def _muon(self, grad: Tensor, group_slice: slice, lr: Tensor, clip_divisor: Tensor | None, skip: Tensor) -> None:
        """Apply Muon to a slice of the partition.

        A partition boundary can cut through a matrix, and orthogonalization needs the whole matrix. So every rank
        that holds a piece of a matrix orthogonalizes all of it, and then applies only its piece of the result.
        """
        apply = 1 - skip
        directions = self._muon_directions
        grad_scale = apply if clip_divisor is None else apply / clip_divisor
        self._mode.compile(nesterov_direction)(
            directions[group_slice], grad[group_slice], self.moments["exp_avg"][group_slice], grad_scale, apply
        )

        window, window_start = self._gather_halo(directions)
        update_scale = apply * -lr
        decay_factor = 1 - apply * lr * (self._train.weight_decay or 0.0)
        for stack in self._muon_stacks:
            matrices = window[stack.start - window_start : stack.stop - window_start].view(-1, *stack.shape)
            update = orthogonalize(matrices, update_scale).flatten()
            overlap_start = max(stack.start, self._start)
            overlap_stop = min(stack.stop, self._stop)
            weights = self.partition[overlap_start - self._start : overlap_stop - self._start]
            update = update[overlap_start - stack.start : overlap_stop - stack.start]
            torch.addcmul(update, weights, decay_factor, out=weights)  # weights = update + weights * decay_factor

    def _gather_halo(self, directions: Tensor) -> tuple[Tensor, int]:
        """Extend this rank's directions with enough of its neighbours' to complete the matrices at its boundaries.

        Return the extended window, and the offset in the flat vector at which it starts.
        """
        halo_size = self._halo_size
        if halo_size == 0:
            return directions, self._start
        if 2 * halo_size >= len(directions):  # the two edges cover the whole partition
            return self._world.all_gather(directions), 0

        rank, world_size = self._world.rank, self._world.size
        edges = torch.cat([directions[:halo_size], directions[-halo_size:]])
        all_edges = self._world.all_gather(edges).view(world_size, 2, halo_size)
        end_of_previous = all_edges[rank - 1, 1]
        start_of_next = all_edges[(rank + 1) % world_size, 0]
        return torch.cat([end_of_previous, directions, start_of_next]), self._start - halo_size


def _sum_of_squares(x: Tensor) -> Tensor:
    """Sum the squares in two stages, because a CPU accumulates one long norm sequentially and loses precision."""
    return torch.linalg.vector_norm(x.view(-1, ALIGNMENT), dim=1).square().sum()
