"""The gradient of one global batch, the same however the batch is split over ranks and passes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from semdec.config import Config, TrainConfig
from semdec.data.batch import Batch, MicroBatch
from semdec.data.feeder import Feeder
from semdec.data.layout import Buckets, Pattern, Spans
from semdec.data.packed import to_device
from semdec.kernels import fast_kernels
from semdec.models.attention import spans_work
from semdec.models.head import Head, compiled_softmax_works
from semdec.models.infonce import infonce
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
    step: int,
    train: TrainConfig,
    feeder: Feeder,
    backward: Callable[[Tensor], None],
    world: World,
) -> dict[str, Tensor]:
    """Give `backward` this rank's parts of `ce + infonce_weight * infonce`, and return these losses of the whole batch.

    InfoNCE needs every embedding of the batch before any backward pass can start. So all passes but the last
    first run without a graph, for their embeddings alone, and later again in full with the same dropout (GradCache).
    With one pass, nothing is computed twice.
    """
    *earlier, last = range(len(batch.passes))
    embedded_first, in_full = (earlier, [last, *earlier]) if model.aligns else ([], [*earlier, last])
    fed = feeder.feed([batch.passes[index] for index in (*embedded_first, *in_full)])

    @fast_kernels()
    def forward(index: int, head: Head | None) -> tuple[MicroBatch, Tensor, Tensor]:
        micro = next(fed)
        _seed_dropout(world.device, train.seed, step, world.rank, index)
        nll, pairs = model(micro, head, embed=model.aligns)
        return micro, nll, pairs

    embedded, losses = [], {"ce": torch.zeros((), device=world.device)}
    with torch.no_grad():
        for index in embedded_first:
            micro, _, pairs = forward(index, None)
            embedded.append((micro.rows, micro.weight * pairs))

    for index in in_full:
        micro, nll, pairs = forward(index, head)
        loss = ce = nll.sum() * (micro.weight / batch.tokens)
        if model.aligns:
            if index == last:
                embedded.append((micro.rows, micro.weight * pairs.detach()))
                losses["infonce"], pairs_grad = _global_infonce(batch, embedded, world)
            # This product is not InfoNCE, but it has InfoNCE's gradient with respect to these rows.
            loss = ce + (micro.weight * train.infonce_weight) * (pairs * pairs_grad[micro.rows]).sum()
        backward(loss)
        losses["ce"] += ce.detach()

    world.sum(losses["ce"])
    return {"loss": losses["ce"] + train.infonce_weight * losses.get("infonce", 0), **losses}


def _global_infonce(batch: Batch, embedded: list[tuple[Tensor, Tensor]], world: World) -> tuple[Tensor, Tensor]:
    """The loss over the whole batch, and its gradient (B, 2, E) with respect to all embeddings, on every rank."""
    pairs = embedded[0][1].new_zeros(len(batch.entries), *embedded[0][1].shape[1:])
    for rows, values in embedded:
        pairs.index_add_(0, rows, values)
    pairs = world.sum(pairs).requires_grad_()  # a gather that takes uneven shares: each row has one owner
    texts = (to_device(batch.entries[name].astype(np.int64), world.device) for name in ("problem", "solution"))
    loss = infonce(pairs[:, 0], pairs[:, 1], *texts)
    return loss.detach(), torch.autograd.grad(loss, pairs)[0]


def _seed_dropout(device: torch.device, *keys: int) -> None:
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0]))
