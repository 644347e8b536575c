"""The gradient of one global batch, the same however the batch is split over ranks and passes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from semdec.config import Config, TrainConfig
from semdec.data.batch import Batch
from semdec.data.feeder import Feeder
from semdec.data.layout import Buckets, Pattern, Spans
from semdec.kernels import fast_kernels
from semdec.models.attention import spans_work
from semdec.models.head import Head, compiled_softmax_works
from semdec.models.infonce import InfoNCE
from semdec.models.joint import JointModel
from semdec.world import World

log = logging.getLogger("semdec")


@dataclass(frozen=True)
class FastPaths:
    """The fused and compiled paths that a run uses: those that suit its device, and give the right result on it."""

    pattern: type[Pattern]
    compiled: bool

    @staticmethod
    def check(config: Config, rows: int, like: Tensor, world: World) -> "FastPaths":
        """For a softmax over this many rows, on the device and in the precision of `like`. All ranks agree."""

        def everywhere(name: str, works: bool) -> bool:
            if (failed := world.max(-1 if works else world.rank)) >= 0 and works:
                log.warning(f"{name} does not work on rank {failed}. Using the plain one, which is slower.")
            return failed < 0

        model, y = config.model, config.y_encoder
        head_widths = {model.d_model // model.nhead, *[y.hidden_dim // y.num_heads] * config.aligns}
        spans = like.is_cuda and like.dtype == torch.bfloat16
        spans = spans and everywhere("Variable-length attention", spans_work(head_widths, like))
        compiled = like.is_cuda if config.train.compile is None else config.train.compile
        compiled = compiled and everywhere("The compiled softmax", compiled_softmax_works(rows, like))
        return FastPaths(Spans if spans else Buckets, compiled)


def learning_rate(step: int, steps: int, train: TrainConfig) -> float:
    """Warm up, hold, and decay linearly over the last fifth. Steps count from 1, and none has a rate of 0."""
    return train.lr * min(step / max(1, train.warmup_steps), 1, (steps + 1 - step) / (steps // 5 + 1))


def accumulate_gradient(
    model: JointModel,
    head: Head,
    batch: Batch,
    infonce_weight: float,
    feeder: Feeder,
    backward: Callable[[Tensor], None],
    world: World,
) -> dict[str, Tensor]:
    """Give `backward` this rank's parts of `ce + infonce_weight * infonce`, and return these losses of the whole batch.

    InfoNCE needs every embedding of the batch before any backward pass can start. So all passes but the last
    first run without a graph, for their embeddings alone, and later again in full. With one pass, nothing runs twice.
    """
    infonce = InfoNCE(batch, model.y_encoder.embed_dim, world) if model.aligns else None
    *earlier, last = range(len(batch.passes))
    embedded_first, in_full = (earlier, [last, *earlier]) if infonce else ([], [*earlier, last])
    fed = feeder.feed([batch.passes[index] for index in (*embedded_first, *in_full)])
    forward, losses = fast_kernels()(model.__call__), {"ce": torch.zeros((), device=world.device)}

    if infonce:
        with torch.no_grad():
            for index in embedded_first:
                infonce.note(index, forward(next(fed), None, embed=True)[1])

    for index, micro in zip(in_full, fed, strict=True):
        nll, pairs = forward(micro, head, embed=model.aligns)
        loss = ce = nll.sum() * (micro.weight / batch.tokens)
        if infonce:
            if index == last:
                infonce.note(index, pairs)
                losses["infonce"] = infonce.solve()
            loss = ce + infonce_weight * infonce.stand_in(index, pairs)
        backward(loss)
        losses["ce"] += ce.detach()

    losses = dict(zip(losses, world.sum(torch.stack([*losses.values()])), strict=True))
    return {"loss": losses["ce"] + infonce_weight * losses.get("infonce", 0), **losses}
