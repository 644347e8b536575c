"""Muon (Jordan et al., 2024): Nesterov momentum, with the update of each weight matrix orthogonalized."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from semdec.training.flat_parameters import FlatParameters

_MOMENTUM = 0.9
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 3  # with the usual five, Muon takes over a fifth of a small decoder's training time
_UPDATE_RMS = 0.2  # about the RMS of an Adam update, so that both optimizers can use the same learning rate


class MatrixStack(NamedTuple):
    """A range of the flat vector that holds consecutive matrices of one shape, and so can be viewed as a batch."""

    start: int
    stop: int
    shape: tuple[int, int]


def nesterov_direction(out: Tensor, grad: Tensor, momentum: Tensor, grad_scale: Tensor, apply: Tensor) -> None:
    """Update `momentum` with `grad_scale * grad`, and write a multiple of the Nesterov direction to `out`.

    `apply` is 1, or 0 for a skipped step, which leaves the momentum unchanged. `grad` is overwritten.
    """
    grad.mul_(grad_scale).nan_to_num_(0, 0, 0)  # a skipped step multiplies this by 0, which would not remove a NaN
    momentum.lerp_(grad, apply * (1 - _MOMENTUM))
    out.copy_(grad.add_(momentum, alpha=_MOMENTUM / (1 - _MOMENTUM)))


def orthogonalize(matrices: Tensor, scale: Tensor) -> Tensor:
    """Approximately orthogonalize a batch of matrices (B, m, n) by Newton-Schulz iteration.

    The elements of the result have an RMS of about `_UPDATE_RMS * scale`.

    Each iteration multiplies the matrix by a polynomial of its Gram matrix. So we iterate on the Gram matrix, which is
    smaller, accumulate the product of the polynomials, and apply that product to the matrix once.
    """
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    _, height, width = matrices.shape
    is_wide = height <= width
    gram = matrices @ matrices.mT if is_wide else matrices.mT @ matrices
    squared_norm = gram.diagonal(dim1=1, dim2=2).sum(1, dtype=torch.float32).clamp(min=1e-14)[:, None, None]
    gram.div_(squared_norm)

    product = None
    for iteration in range(1, _NEWTON_SCHULZ_STEPS + 1):
        # polynomial = a * I + b * gram + c * gram @ gram
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        product = polynomial if product is None else polynomial @ product
        if iteration < _NEWTON_SCHULZ_STEPS:
            gram = polynomial @ gram @ polynomial
    assert product is not None

    product.mul_(scale * _UPDATE_RMS * max(height, width) ** 0.5 * squared_norm.rsqrt())
    return product @ matrices if is_wide else matrices @ product.mT


def overlapping_stacks(flat: FlatParameters, start: int, stop: int) -> list[MatrixStack]:
    """Return the Muon parameters that overlap a range of the flat vector, merging adjacent ones of the same shape."""
    stacks: list[MatrixStack] = []
    for parameter in _muon_parameters(flat):
        if parameter.stop <= start or stop <= parameter.start:
            continue
        if stacks and stacks[-1].stop == parameter.start and stacks[-1].shape == parameter.shape:
            stacks[-1] = MatrixStack(stacks[-1].start, parameter.stop, parameter.shape)
        else:
            stacks.append(parameter)
    return stacks


def muon_halo_size(flat: FlatParameters, world_size: int) -> int:
    """Return how many elements a rank may need from beyond each end of its partition to complete its matrices.

    This is the size of the largest Muon parameter that crosses a partition boundary, or 0 if none does.
    """
    partition_size = flat.size // world_size
    largest = 0
    for parameter in _muon_parameters(flat):
        first_rank = parameter.start // partition_size
        last_rank = (parameter.stop - 1) // partition_size
        if first_rank != last_rank:
            largest = max(largest, parameter.stop - parameter.start)
    return largest


def muon_flops(flat: FlatParameters, ranks: int) -> float:
    """Estimate Muon's FLOPs per step on the busiest rank: an even split, or the costliest parameter if that is more."""
    gram_sized_matmuls = 4 * _NEWTON_SCHULZ_STEPS - 3
    parameter_flops = []
    for parameter in _muon_parameters(flat):
        short_side, long_side = sorted(parameter.shape)
        matrix_count = (parameter.stop - parameter.start) / (short_side * long_side)
        parameter_flops.append(matrix_count * short_side**2 * (4 * long_side + 2 * gram_sized_matmuls * short_side))
    return max(sum(parameter_flops) / ranks, max(parameter_flops, default=0.0))


def _muon_parameters(flat: FlatParameters) -> Iterator[MatrixStack]:
    """Yield each parameter that Muon trains. A fused parameter, such as a QKV projection, holds several matrices."""
    for group_span in flat.groups:
        for name, matrix_count in group_span.group.matrices.items():
            span = flat.spans[name]
            height, width = span.shape
            yield MatrixStack(span.start, span.stop, (height // matrix_count, width))
