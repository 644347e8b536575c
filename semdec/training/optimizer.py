"""The learning rate, and AdamW and Muon on one rank's shard of all the weights, which lie end to end in one vector."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from semdec.cluster.world import World
from semdec.saved.checkpoint import MOMENTS
from semdec.settings.run import TrainConfig
from semdec.training.execution_mode import EAGER
from semdec.training.flat_parameters import ALIGNMENT, FlatParameters
from semdec.training.muon import nesterov, orthogonalized, reach_of, stacks_in

_BETAS = {"adamw": (0.9, 0.999), "muon": (0.8, 0.95)}  # AdamW's, alone and beside Muon
_DECAYING_TENTHS = {"adamw": 2, "muon": 9}  # of a run


def warmup_steps(train: TrainConfig, steps: int, guarded: bool) -> int:
    """At most a third of the run, or a short one would never reach its rate."""
    return min(train.warmup_steps, steps // 3) if guarded else train.warmup_steps


def learning_rate(step: int, steps: int, warmup: int, train: TrainConfig) -> float:
    """Warm up, hold, and decay linearly. Steps count from 1, and none has a rate of 0."""
    decaying = steps * _DECAYING_TENTHS[train.optimizer] // 10
    return train.lr * min(step / max(1, warmup), 1, (steps + 1 - step) / (decaying + 1))


class ShardedOptimizer(torch.optim.Optimizer):
    """Clips by the global norm and skips a step that is not finite. Both are decided on the device, with no wait.

    ZeRO replaces the vector that it is given with this rank's fp32 shard of it.
    """

    def __init__(self, vector: Tensor, flat: FlatParameters, train: TrainConfig, world: World) -> None:
        super().__init__([vector], {"lr": 0.0})
        self._vector, self._flat, self._train, self._world = vector, flat, train, world
        size = flat.size // world.size
        self._own = slice(world.rank * size, (world.rank + 1) * size)
        self.moments = {key: torch.zeros(size, device=world.device) for key in MOMENTS}
        self.updates = torch.zeros(len(flat.groups), device=world.device)
        self.grad_norm, self._lr = torch.zeros(()), torch.zeros((), device=world.device)
        self.mode = EAGER
        self._reach, self._stacks = reach_of(flat, world.size), stacks_in(flat, self._own)

    @property
    def shard(self) -> Tensor:
        return self.param_groups[0]["params"][0]

    @cached_property
    def _directions(self) -> Tensor:
        """Muon's, in the run's precision, which DeepSpeed sets. It is 0 for the rest of the shard."""
        return torch.zeros_like(self.shard, dtype=self._vector.dtype)

    def step(self, closure: Any = None) -> Any:
        self._lr.fill_(self.param_groups[0]["lr"])
        self.grad_norm = self.mode.run(self._update, self.shard.grad)

    @torch.no_grad()
    def _update(self, grad: Tensor) -> Tensor:
        squares = self.mode.compiled(_sum_of_squares)(grad)
        norm, clip = self._world.all_reduce_sum(squares).sqrt_(), self._train.max_grad_norm
        excess = ((norm + 1e-6) / clip).clamp_(min=1) if clip else None
        skip = (~norm.isfinite()).float()
        for (start, end, group), updates in zip(self._flat.groups, self.updates, strict=True):
            part = slice(max(start - self._own.start, 0), max(end - self._own.start, 0))
            lr = self._lr * group.lr_multiplier
            if group.matrices:
                self._muon(grad, part, lr, excess, skip)
            elif len(grad[part]):
                self._adamw(updates, grad, part, lr, excess, skip)
        return norm

    def _adamw(
        self, updates: Tensor, grad: Tensor, part: slice, lr: Tensor, excess: Tensor | None, skip: Tensor
    ) -> None:
        weights, grads, means, variances = ([x[part]] for x in (self.shard, grad, *self.moments.values()))
        beta1, beta2 = _BETAS[self._train.optimizer]
        adamw(
            *(weights, grads, means, variances, [], [updates]),
            lr=lr,
            weight_decay=self._train.weight_decay or 0.0,
            beta1=beta1,
            beta2=beta2,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            fused=True,
            grad_scale=excess,
            found_inf=skip,
        )

    def _muon(self, grad: Tensor, part: slice, lr: Tensor, excess: Tensor | None, skip: Tensor) -> None:
        """Shards cut through matrices. Each rank takes all of those that it touches, so its neighbours do too."""
        goes, own = 1 - skip, self._directions
        scale = goes if excess is None else goes / excess
        self.mode.compiled(nesterov)(own[part], grad[part], self.moments["exp_avg"][part], scale, goes)

        directions, first = self._with_neighbours(own)
        rate, decay = goes * -lr, 1 - goes * lr * (self._train.weight_decay or 0.0)
        for start, stop, shape in self._stacks:
            update = orthogonalized(directions[start - first : stop - first].view(-1, *shape), rate).flatten()
            low, high = max(start, self._own.start), min(stop, self._own.stop)
            weights = self.shard[low - self._own.start : high - self._own.start]
            torch.addcmul(update[low - start : high - start], weights, decay, out=weights)

    def _with_neighbours(self, own: Tensor) -> tuple[Tensor, int]:
        """A stretch of the vector that holds this shard and every matrix that it touches, and where that starts."""
        reach, rank, ranks = self._reach, self._world.rank, self._world.size
        if not reach:
            return own, self._own.start
        if 2 * reach >= len(own):
            return self._world.all_gather(own), 0
        edges = self._world.all_gather(torch.cat([own[:reach], own[-reach:]])).view(ranks, 2, reach)
        return torch.cat([edges[rank - 1, 1], own, edges[(rank + 1) % ranks, 0]]), self._own.start - reach


def _sum_of_squares(x: Tensor) -> Tensor:
    """In two stages, because a CPU adds up one long norm in sequence, and loses digits."""
    return torch.linalg.vector_norm(x.view(-1, ALIGNMENT), dim=1).square().sum()
