"""The gradient of one global batch, the same however the batch is split over ranks and passes."""

import numpy as np
import torch
from torch import Tensor

from semdec.config import TrainConfig
from semdec.data.loader import Batch, MicroBatch
from semdec.data.packed import to_device
from semdec.models.head import Head
from semdec.models.infonce import infonce
from semdec.models.joint import JointModel
from semdec.training.engine import Engine
from semdec.world import World


def learning_rate(step: int, steps: int, train: TrainConfig) -> float:
    """Warm up, hold, and decay linearly over the last fifth. Steps count from 1, and none has a rate of 0."""
    return train.lr * min(step / max(1, train.warmup_steps), 1, (steps + 1 - step) / (steps // 5 + 1))


def accumulate_gradient(
    engine: Engine, model: JointModel, table: Tensor, batch: Batch, step: int, train: TrainConfig
) -> dict[str, Tensor]:
    """Leave the gradient of `ce + infonce_weight * infonce` in the engine, and return these losses.

    InfoNCE needs every embedding of the batch before any backward pass can start. So all passes but the last
    first run without a graph, for their embeddings alone, and later again in full with the same dropout.
    With one pass, nothing is computed twice.
    """
    world, last = engine.world, len(batch.passes) - 1
    compiled = table.is_cuda if train.compile is None else train.compile
    head = model.head(table, batch.local_tokens, compiled)

    def forward(index: int, head: Head | None) -> tuple[Tensor, Tensor]:
        _seed_dropout(world.device, train.seed, step, world.rank, index)
        return engine(batch.passes[index], head, embed=model.aligns)

    with torch.no_grad():
        embedded = [forward(index, None)[1] for index in range(last if model.aligns else 0)]
    nll, pairs = forward(last, head)
    losses = {"ce": torch.zeros((), device=world.device)}
    if model.aligns:
        losses["infonce"], pairs_grad = _global_infonce(batch, [*embedded, pairs.detach()], world)

    for index in (last, *range(last)):
        micro: MicroBatch = batch.passes[index]
        if index != last:
            nll, pairs = forward(index, head)
        ce = nll.sum() / batch.tokens
        # This product is not InfoNCE, but it has InfoNCE's gradient with respect to these rows.
        loss = ce + train.infonce_weight * (pairs * pairs_grad[micro.rows]).sum() if model.aligns else ce
        engine.backward(micro.weight * loss)
        losses["ce"] += micro.weight * ce.detach()

    world.sum(losses["ce"])
    return {"loss": losses["ce"] + train.infonce_weight * losses.get("infonce", 0), **losses}


def _global_infonce(batch: Batch, embedded: list[Tensor], world: World) -> tuple[Tensor, Tensor]:
    """The loss over the whole batch, and its gradient (B, 2, E) with respect to all embeddings, on every rank."""
    pairs = embedded[0].new_zeros(len(batch.entries), *embedded[0].shape[1:])
    for micro, rows in zip(batch.passes, embedded, strict=True):
        if micro.weight:
            pairs[micro.rows] = rows
    pairs = world.sum(pairs).requires_grad_()  # a gather that takes uneven shares: each row has one owner
    texts = (to_device(batch.entries[name].astype(np.int64), world.device) for name in ("problem", "solution"))
    loss = infonce(pairs[:, 0], pairs[:, 1], *texts)
    return loss.detach(), torch.autograd.grad(loss, pairs)[0]


def _seed_dropout(device: torch.device, *keys: int) -> None:
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(int(np.random.SeedSequence(keys).generate_state(1, np.uint64)[0]))
