"""The loss of one global batch and its gradient, the same however the batch is split over ranks and micro-batches.

A step is a few functions of tensors alone, which never wait for the device. So each can be replayed as a CUDA graph.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from semdec.batches.packed_batch import PackedBatch
from semdec.batches.prefetcher import Prefetcher
from semdec.batches.reader import Batch
from semdec.batches.static_shapes import StaticShapes
from semdec.cluster.world import World
from semdec.device.kernels import fast_kernels
from semdec.device.transfer import to_device
from semdec.models.decoder import evaluating
from semdec.models.dropout import MaskBank
from semdec.models.head import Head
from semdec.models.joint import JointModel
from semdec.settings.run import TrainConfig
from semdec.training.execution_mode import EAGER, ExecutionMode
from semdec.training.flat_parameters import FlatParameters
from semdec.training.infonce import InfoNCE, texts_of
from semdec.training.sampled_softmax import NegativeSampler


@dataclass
class _Step:
    mode: ExecutionMode
    seed_and_step: Tensor
    tokens: Tensor
    """To predict, on all ranks."""
    head: Head
    infonce: InfoNCE | None
    losses: dict[str, Tensor] = field(default_factory=dict)
    gradients: list[Tensor] = field(default_factory=list)
    """Of the weights' vector and, if they have one, of the head's keys."""
    sums: list[Tensor] = field(default_factory=list)
    """The same in fp32, while further micro-batches add to them."""


@dataclass(frozen=True)
class Objective:
    model: JointModel
    flat: FlatParameters
    embedding_matrix: Tensor
    mask_bank: MaskBank
    prefetcher: Prefetcher
    train: TrainConfig
    world: World
    negative_sampler: NegativeSampler | None = None
    """Draws the rows of a sampled softmax."""

    def gradient(self, batch: Batch, mode: ExecutionMode = EAGER) -> tuple[Tensor, dict[str, Tensor]]:
        """This rank's part of the gradient, times the ranks, over which DeepSpeed averages. And the whole batch's
        `loss`, with its terms unweighted.

        InfoNCE needs every embedding of the batch before any backward pass can start (GradCache). So all micro-batches
        but the first are run for their embeddings alone, and later again in full.
        """
        mode = mode if batch.static_shapes else EAGER
        embedded = batch.packed_batches[1:] if self.model.aligner else []
        static_shapes = None if mode is EAGER else batch.static_shapes
        fed = self.prefetcher.feed([*embedded, *batch.packed_batches], static_shapes)
        step = mode.run(self._begin, mode, *self._inputs(batch), static_shapes or batch.tokens // self.world.size)
        for _ in embedded:
            mode.run(self._embed, step, next(fed))
        mode.run(self._first_pass, step, next(fed))
        if len(batch.packed_batches) > 1:
            mode.run(self._widen, step)
            for packed in fed:
                mode.run(self._further_pass, step, packed)
            mode.run(self._narrow, step)
        return mode.run(self._end, step)

    def is_finite(self, batch: Batch) -> bool:
        """Whether the weights, and all that they compute on this batch, are finite on every rank."""
        results = list[Tensor | None](self.model.parameters())
        with evaluating(self.model), fast_kernels():
            head = self._begin(EAGER, *self._inputs(batch), batch.tokens // self.world.size).head
            for packed in self.prefetcher.feed(batch.packed_batches):
                token_losses, pairs = self.model(packed.unpack(), head)
                results += [*token_losses.values(), pairs]
        finite = torch.stack([x.isfinite().all() for x in results if x is not None])
        return not self.world.all_reduce_max(not finite.all())

    def _inputs(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        shift = self.negative_sampler.shift(batch.step) if self.negative_sampler else 0
        numbers = to_device(np.array([self.train.seed, batch.step, batch.tokens, shift], float), self.world.device)
        texts = to_device(texts_of(batch), self.world.device) if self.model.aligner else None
        return numbers, texts

    def _begin(self, mode: ExecutionMode, numbers: Tensor, texts: Tensor | None, size: int | StaticShapes) -> _Step:
        tokens = size.passes * size.rows[1] if isinstance(size, StaticShapes) else size
        head = self.model.decoder.head(
            self.embedding_matrix, tokens, self.negative_sampler.draw(numbers[3]) if self.negative_sampler else None
        )
        aligner = self.model.aligner
        infonce = InfoNCE(texts, aligner.config.embed_dim, self.world) if aligner and texts is not None else None
        return _Step(mode, numbers[:2].long(), numbers[2].float(), head, infonce)

    @torch.no_grad()
    def _embed(self, step: _Step, packed: PackedBatch) -> None:
        assert step.infonce
        with fast_kernels(reroute=step.mode is EAGER):
            pairs = step.mode.compiled(_embeddings)(self.model, packed, self.mask_bank, step.seed_and_step)
        step.infonce.note(packed.column("slot"), pairs)

    def _first_pass(self, step: _Step, packed: PackedBatch) -> None:
        step.losses, pairs = self._forward(step, packed)
        terms = dict(step.losses)
        if step.infonce:
            step.infonce.note(packed.column("slot"), pairs)
            step.losses["infonce"] = step.infonce.solve(step.mode.compiled)
        step.gradients = self._backward(step, packed, terms, pairs)
        step.losses = {name: loss.detach().clone() for name, loss in step.losses.items()}

    def _widen(self, step: _Step) -> None:
        step.sums = [x.to(torch.float32, copy=True) for x in step.gradients]

    def _narrow(self, step: _Step) -> None:
        torch._foreach_copy_(step.gradients, step.sums)

    def _further_pass(self, step: _Step, packed: PackedBatch) -> None:
        terms, pairs = self._forward(step, packed)
        for total, part in zip(step.sums, self._backward(step, packed, terms, pairs), strict=True):
            total.add_(part)
        for name, term in terms.items():
            step.losses[name].add_(term.detach())

    def _forward(self, step: _Step, packed: PackedBatch) -> tuple[dict[str, Tensor], Any]:
        with fast_kernels(reroute=step.mode is EAGER):
            losses = step.mode.compiled(_losses)
            return losses(self.model, packed, self.mask_bank, step.seed_and_step, step.head, step.tokens)

    def _backward(self, step: _Step, packed: PackedBatch, terms: dict[str, Tensor], pairs: Tensor) -> list[Tensor]:
        if step.infonce:
            terms = terms | {"infonce": step.infonce.term(packed.column("slot"), pairs)}
        weights, keys = self.flat.parameters, [step.head.keys] * step.head.keys.requires_grad
        found = torch.autograd.grad(self._weighted(terms) * self.world.size, [*weights, *keys])
        return [self.flat.join(found[: len(weights)]), *found[len(weights) :]]

    def _end(self, step: _Step) -> tuple[Tensor, dict[str, Tensor]]:
        gradient, *of_keys = step.gradients
        for weight, part in step.head.gradients(*of_keys).items() if of_keys else ():
            self.flat.view(gradient, weight).add_(part)
        losses = dict(zip(step.losses, self.world.all_reduce_sum(torch.stack([*step.losses.values()])), strict=True))
        return gradient, {"loss": self._weighted(losses), **losses}

    def _weighted(self, terms: dict[str, Tensor]) -> Tensor:
        weights = {"ce": 1.0, "infonce": self.train.infonce_weight}
        return torch.stack([weights[name] * term for name, term in terms.items()]).sum()


def _losses(
    model: JointModel, packed: PackedBatch, mask_bank: MaskBank, seed_and_step: Tensor, head: Head, tokens: Tensor
) -> tuple[dict[str, Tensor], Tensor | None]:
    """From a micro-batch's bytes, its part of each mean over the batch's tokens, and its embeddings."""
    token_losses, pairs = model(packed.unpack(mask_bank, seed_and_step), head)
    return {name: losses.sum() / tokens for name, losses in token_losses.items()}, pairs


def _embeddings(model: JointModel, packed: PackedBatch, mask_bank: MaskBank, seed_and_step: Tensor) -> Tensor:
    return model.embeddings(packed.unpack(mask_bank, seed_and_step))
