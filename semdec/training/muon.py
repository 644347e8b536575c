"""Muon (Jordan et al., 2024): Nesterov momentum, with the update of each matrix orthogonalized."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from semdec.training.flat_parameters import FlatParameters

# With the usual five steps, it takes over a fifth of a small decoder's time.
_MOMENTUM, _NEWTON_SCHULZ, _STEPS = 0.9, (3.4445, -4.7750, 2.0315), 3


class Stack(NamedTuple):
    """Matrices of one shape that lie end to end in the vector, so that a view of it is a batch of them."""

    start: int
    stop: int
    shape: tuple[int, int]


def nesterov(direction: Tensor, grad: Tensor, momentum: Tensor, scale: Tensor, goes: Tensor) -> None:
    """Add `scale * grad` to the momentum if the step `goes` ahead, and write a multiple of Nesterov's direction."""
    grad.mul_(scale).nan_to_num_(0, 0, 0)  # a skipped step adds 0 times this
    momentum.lerp_(grad, goes * (1 - _MOMENTUM))
    direction.copy_(grad.add_(momentum, alpha=_MOMENTUM / (1 - _MOMENTUM)))


def orthogonalized(x: Tensor, rate: Tensor) -> Tensor:
    """Matrices (B, m, n) with their singular values brought near one value by Newton-Schulz steps, times the `rate`.

    That value gives their elements about the size of an update of Adam's, so that both take the same learning rate.
    Each step multiplies by a polynomial of the Gram matrix. So the steps run on that, which is smaller, and their
    product is applied once.
    """
    (a, b, c), is_wide = _NEWTON_SCHULZ, x.shape[1] <= x.shape[2]
    gram = x @ x.mT if is_wide else x.mT @ x
    squared_norm = gram.diagonal(0, 1, 2).sum(1, dtype=torch.float32).clamp(min=1e-14)[:, None, None]
    gram, product = gram.div_(squared_norm), None
    for step in range(1, _STEPS + 1):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(0, 1, 2).add_(a)
        product = factor if product is None else factor @ product
        if step < _STEPS:
            gram = factor @ gram @ factor
    assert product is not None
    product.mul_(rate * 0.2 * max(x.shape[1:]) ** 0.5 * squared_norm.rsqrt())
    return product @ x if is_wide else x @ product.mT


def stacks_in(flat: FlatParameters, shard: slice) -> list[Stack]:
    """Those of the weights that reach into this stretch of the vector."""
    stacks = list[Stack]()
    for weight in _weights(flat):
        if weight.start < shard.stop and shard.start < weight.stop:
            adjoins = stacks and (stacks[-1].stop, stacks[-1].shape) == (weight.start, weight.shape)
            stacks.append(stacks.pop()._replace(stop=weight.stop) if adjoins else weight)
    return stacks


def reach_of(flat: FlatParameters, ranks: int) -> int:
    """The size of the largest of Muon's weights that lies in more than one shard."""
    size = flat.size // ranks
    return max((stop - start for start, stop, _ in _weights(flat) if start // size != (stop - 1) // size), default=0)


def muon_flops(flat: FlatParameters, ranks: int) -> float:
    """About what the busiest rank computes: its share of the matrices, or the largest weight."""
    each = [0.0]
    for start, stop, shape in _weights(flat):
        short, long = sorted(shape)
        each.append((stop - start) / (short * long) * short**2 * (4 * long + 2 * (4 * _STEPS - 3) * short))
    return max(sum(each) / ranks, *each)


def _weights(flat: FlatParameters) -> Iterator[Stack]:
    for *_, group in flat.groups:
        for name, count in group.matrices.items():
            start, (rows, columns) = flat.offsets[name]
            yield Stack(start, start + rows * columns, (rows // count, columns))
