"""Validation loss with each answer's own problem, and with another one's. The gap is what the conditioning gives."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from semdec.data.batch import Batch, MicroBatch
from semdec.data.feeder import Feeder
from semdec.data.loader import Loader
from semdec.data.plan import epoch_order
from semdec.kernels import fast_kernels
from semdec.models.decoder import evaluating
from semdec.models.head import Head
from semdec.models.joint import JointModel
from semdec.progress import progress
from semdec.saved.checkpoint import Validation
from semdec.world import World

_ROWS_PER_RANK = 64


def other_problems(problems: np.ndarray) -> np.ndarray | None:
    """For each row, a row with a different problem, given the problems' hashes. None if there is only one."""
    distinct, first_row, which = np.unique(problems, return_index=True, return_inverse=True)
    return first_row[(which + 1) % len(distinct)] if len(distinct) > 1 else None


def per_sample(
    loader: Loader,
    feeder: Feeder,
    numbers: np.ndarray,
    measure: Callable[[MicroBatch], Tensor],
    shape: tuple[int, ...],
    label: str,
) -> np.ndarray:
    """(N, *shape): a measure of each sample, for numbers as the loader takes them. All ranks share the work."""
    world, count = loader.world, numbers.shape[-1]
    found = torch.zeros(count, *shape, device=world.device)
    starts = range(0, count, _ROWS_PER_RANK * world.size)
    batches = loader.batches(numbers[..., start : start + starts.step] for start in starts)
    with world.together(), fast_kernels(), progress(label, "samples", count) as bar:
        for batch, start in zip(batches, starts, strict=True):
            for micro in feeder.feed([micro for micro in batch.passes if micro.weight]):
                found[start + micro.rows] = measure(micro).float()
            bar.update(len(batch.entries))
    return world.sum(found).cpu().double().numpy()


def losses(
    model: JointModel, head: Head, loader: Loader, feeder: Feeder, numbers: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each sample's summed loss with its own problem, and with another one if there is any."""

    def nll(micro: MicroBatch) -> Tensor:
        return micro.inputs.like(model(micro, head, embed=False)[0]).sums()

    own = per_sample(loader, feeder, numbers, nll, (), "Loss")
    if (others := other_problems(loader.split.entries(numbers)["problem"])) is None:
        return own, None
    return own, per_sample(loader, feeder, np.stack([numbers, numbers[others]]), nll, (), "Loss with other problems")


def gives_finite_loss(model: JointModel, head: Head, batch: Batch, feeder: Feeder, world: World) -> bool:
    """Whether the weights, and all that they compute on this batch, are finite on every rank."""
    with evaluating(model), fast_kernels():
        outputs = [x for micro in feeder.feed(batch.passes) for x in model(micro, head, embed=model.aligns)]
        finite = torch.stack([x.isfinite().all() for x in (*outputs, *model.parameters()) if x is not None])
    return not world.max(not finite.all())


def validate(model: JointModel, table: Tensor, loader: Loader, feeder: Feeder, most: int, step: int) -> Validation:
    """Both losses, on a fixed random part of the split."""
    numbers = np.sort(epoch_order(len(loader.split), 0, 0)[:most])
    tokens = int((loader.split.entries(numbers)["target"] - 1).sum())
    with evaluating(model):
        own, other = losses(model, model.head(table, 2 * tokens // loader.world.size), loader, feeder, numbers)
    return Validation(
        step, len(numbers), float(own.sum()) / tokens, None if other is None else float(other.sum()) / tokens
    )
