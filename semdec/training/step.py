"""The gradient of one global batch, the same however the batch is split over ranks and micro-batches."""

from collections.abc import Callable

import torch
from torch import Tensor

from semdec.config import TrainConfig
from semdec.data.batch import Batch
from semdec.data.feeder import Feeder
from semdec.kernels import fast_kernels
from semdec.models.head import Head
from semdec.models.infonce import InfoNCE
from semdec.models.joint import JointModel
from semdec.world import World


def learning_rate(step: int, steps: int, train: TrainConfig) -> float:
    """Warm up, hold, and decay linearly over the last fifth. Steps count from 1, and none has a rate of 0."""
    return train.lr * min(step / max(1, train.warmup_steps), 1, (steps + 1 - step) / (steps // 5 + 1))


def accumulate_gradient(
    model: JointModel,
    head: Head,
    batch: Batch,
    train: TrainConfig,
    feeder: Feeder,
    backward: Callable[[Tensor], None],
    world: World,
) -> dict[str, Tensor]:
    """Give `backward` this rank's parts of the loss. Returns the whole batch's `loss`, and its terms unweighted.

    InfoNCE needs every embedding of the batch before any backward pass can start (GradCache). So all micro-batches but
    the last first run without a graph, for their embeddings alone, and later again in full.
    """
    infonce = InfoNCE(batch, model.aligner.config.embed_dim, world) if model.aligner else None
    *earlier, last = range(len(batch.micro_batches))
    embedded_first, in_full = (earlier, [last, *earlier]) if infonce else ([], [*earlier, last])
    fed = feeder.feed([batch.micro_batches[index] for index in (*embedded_first, *in_full)])
    weights, totals = {"ce": 1.0, "infonce": train.infonce_weight}, dict[str, Tensor]()

    if infonce:
        for index in embedded_first:
            micro = next(fed)
            with torch.no_grad(), fast_kernels():
                infonce.note(index, model.embeddings(micro))

    for index, micro in zip(in_full, fed, strict=True):
        with fast_kernels():
            token_losses, pairs = model(micro, head)
        terms = {name: losses.sum() * (micro.weight / batch.tokens) for name, losses in token_losses.items()}
        if infonce:
            if index == last:
                infonce.note(index, pairs)
                infonce.solve()
            terms["infonce"] = infonce.term(index, pairs)
        backward(_weighted(terms, weights))
        totals = {name: term.detach() + totals.get(name, 0) for name, term in terms.items()}

    totals = dict(zip(totals, world.sum(torch.stack([*totals.values()])), strict=True))
    return {"loss": _weighted(totals, weights), **totals}


def _weighted(terms: dict[str, Tensor], weights: dict[str, float]) -> Tensor:
    return torch.stack([weights[name] * term for name, term in terms.items()]).sum()
