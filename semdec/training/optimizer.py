"""The learning rate, and AdamW and Muon on one rank's shard of all the weights, which lie end to end in one vector."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from semdec.cluster.world import World
from semdec.device.graphs import Run
from semdec.models.joint import ParameterGroup
from semdec.saved.checkpoint import MOMENTS
from semdec.settings.run import TrainConfig

_ALIGNMENT = 64  # a weight that starts anywhere else misses the fast product kernels
_BETAS = {"adamw": (0.9, 0.999), "muon": (0.8, 0.95)}  # AdamW's, alone and beside Muon
_DECAYING_TENTHS = {"adamw": 2, "muon": 9}  # of a run
# Muon's (Jordan et al., 2024). With the usual five steps, it takes over a fifth of a small decoder's time.
_MOMENTUM, _NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = 0.9, (3.4445, -4.7750, 2.0315), 3


def warmup_steps(train: TrainConfig, steps: int, guarded: bool) -> int:
    """At most a third of the run, or a short one would never reach its rate."""
    return min(train.warmup_steps, steps // 3) if guarded else train.warmup_steps


def learning_rate(step: int, steps: int, warmup: int, train: TrainConfig) -> float:
    """Warm up, hold, and decay linearly. Steps count from 1, and none has a rate of 0."""
    decaying = steps * _DECAYING_TENTHS[train.optimizer] // 10
    return train.lr * min(step / max(1, warmup), 1, (steps + 1 - step) / (decaying + 1))


class Flat:
    """Where each parameter lies in the vector, group after group. The ranks get equal shards."""

    def __init__(self, groups: Sequence[ParameterGroup], ranks: int) -> None:
        self.places: dict[str, tuple[int, torch.Size]] = {}
        self.groups: list[tuple[int, int, ParameterGroup]] = []
        """Each with its start and its end."""
        self.parameters = [parameter for group in groups for parameter in group.parameters.values()]
        end = 0
        for group in groups:
            start = end
            for name, parameter in group.parameters.items():
                self.places[name] = end, parameter.shape
                end += _round_up(parameter.numel(), _ALIGNMENT)
            self.groups.append((start, end, group))
        self.size = _round_up(end, _ALIGNMENT * ranks)

    def join(self, tensors: Iterable[Tensor]) -> Tensor:
        """The vector, from a tensor for each of `places`, in their order. Zeros fill the gaps."""
        parts, ends = [], [*(start for start, _ in self.places.values()), self.size][1:]
        for tensor, (start, shape), end in zip(tensors, self.places.values(), ends, strict=True):
            gap = end - start - shape.numel()
            parts += [tensor.flatten(), tensor.new_zeros(gap)] if gap else [tensor.flatten()]
        return torch.cat(parts)

    def view(self, vector: Tensor, parameter: Tensor) -> Tensor:
        start, shape = next(
            at for at, own in zip(self.places.values(), self.parameters, strict=True) if own is parameter
        )
        return vector[start : start + shape.numel()].view(shape)

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """Views of it, by name."""
        return {name: vector[start : start + shape.numel()].view(shape) for name, (start, shape) in self.places.items()}


class ShardedOptimizer(torch.optim.Optimizer):
    """Clips by the global norm and skips a step that is not finite. Both are decided on the device, with no wait.

    ZeRO replaces the vector that it is given with this rank's fp32 shard of it.
    """

    def __init__(self, vector: Tensor, flat: Flat, train: TrainConfig, world: World) -> None:
        super().__init__([vector], {"lr": 0.0})
        self._vector, self._flat, self._train, self._world = vector, flat, train, world
        size = flat.size // world.size
        self._own = slice(world.rank * size, (world.rank + 1) * size)
        self.moments = {key: torch.zeros(size, device=world.device) for key in MOMENTS}
        self.updates = torch.zeros(len(flat.groups), device=world.device)
        self.grad_norm, self._lr = torch.zeros(()), torch.zeros((), device=world.device)
        self.run: Run = operator.call
        self._reach = muon_reach(flat, world.size)

    @property
    def shard(self) -> Tensor:
        return self.param_groups[0]["params"][0]

    def step(self, closure: Any = None) -> Any:
        self._lr.fill_(self.param_groups[0]["lr"])
        self.grad_norm = self.run(self._update, self.shard.grad)

    @torch.no_grad()
    def _update(self, grad: Tensor) -> Tensor:
        # In two stages, because a CPU adds up one long norm in sequence, and loses digits.
        squares = torch.linalg.vector_norm(grad.view(-1, _ALIGNMENT), dim=1).square_().sum()
        norm, clip = self._world.sum(squares).sqrt_(), self._train.max_grad_norm
        excess = ((norm + 1e-6) / clip).clamp_(min=1) if clip else None
        skip = (~norm.isfinite()).float()
        update = {"adamw": self._adamw, "muon": self._adamw}[self._train.optimizer]  # for all but Muon's matrices
        for (start, end, group), updates in zip(self._flat.groups, self.updates, strict=True):
            part = slice(max(start - self._own.start, 0), max(end - self._own.start, 0))
            lr = self._lr * group.lr_multiplier
            if group.matrices:
                self._muon(group.matrices, grad, part, lr, excess, skip)
            elif len(grad[part]):
                update(updates, grad, part, lr, excess, skip)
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

    def _muon(
        self, matrices: dict[str, int], grad: Tensor, part: slice, lr: Tensor, excess: Tensor | None, skip: Tensor
    ) -> None:
        """Shards cut through matrices. Each rank takes all of those that it touches, so its neighbours do too."""
        direction, momentum, goes = grad[part], self.moments["exp_avg"][part], 1 - skip
        if excess is not None:
            direction.div_(excess)
        direction.nan_to_num_(0, 0, 0)  # a skipped step adds 0 times this
        momentum.lerp_(direction, goes * (1 - _MOMENTUM))
        direction.lerp_(momentum, _MOMENTUM)  # Nesterov's

        around, first = self._with_neighbours(grad)
        by_shape = defaultdict[torch.Size, list[Tensor]](list)
        for name, count in matrices.items():
            start, shape = self._flat.places[name]
            if start < self._own.stop and self._own.start < start + shape.numel():
                stack = around[start - first :][: shape.numel()].view(count, -1, shape[1])
                stack = stack.mT if stack.shape[1] > stack.shape[2] else stack
                by_shape[stack.shape[1:]].append(stack)
        for stacks in by_shape.values():
            results = _orthogonalized(torch.cat(stacks).to(self._vector.dtype))
            torch._foreach_copy_(stacks, results.split([len(stack) for stack in stacks]))

        weights = self.shard[part].mul_(1 - goes * (lr * (self._train.weight_decay or 0.0)))
        weights.addcmul_(around[self._own.start - first :][: len(grad)][part], goes * -lr)

    def _with_neighbours(self, own: Tensor) -> tuple[Tensor, int]:
        """A stretch of the vector that holds this shard and every matrix that it touches, and where that starts."""
        reach, rank, ranks = self._reach, self._world.rank, self._world.size
        if not reach:
            return own, self._own.start
        own = own.to(self._vector.dtype)
        if 2 * reach >= len(own):
            return self._world.all_gather(own), 0
        edges = self._world.all_gather(torch.cat([own[:reach], own[-reach:]])).view(ranks, 2, reach)
        return torch.cat([edges[rank - 1, 1], own, edges[(rank + 1) % ranks, 0]]), self._own.start - reach


def _orthogonalized(x: Tensor) -> Tensor:
    """Wide matrices (B, m, n), with their singular values brought near one value by Newton-Schulz steps.

    That value gives their elements about the size of an update of Adam's, so that both take the same learning rate.
    """
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-7)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x * (0.2 * x.shape[2] ** 0.5)


def muon_reach(flat: Flat, ranks: int) -> int:
    """The size of the largest of Muon's weights that lies in more than one shard."""
    size, places = flat.size // ranks, (flat.places[name] for *_, group in flat.groups for name in group.matrices)
    return max((shape.numel() for start, shape in places if start % size + shape.numel() > size), default=0)


def muon_flops(groups: Sequence[ParameterGroup], ranks: int) -> float:
    """About what the busiest rank computes: its share of the matrices, or the largest weight."""
    each = [0.0]
    for group in groups:
        for name, count in group.matrices.items():
            rows, columns = group.parameters[name].shape
            short, long = sorted([rows // count, columns])
            each.append(_NEWTON_SCHULZ_STEPS * count * short**2 * (4 * long + 2 * short))
    return max(sum(each) / ranks, *each)


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
