"""The loss and gradient of one global batch, which do not depend on how it is split over ranks and micro-batches.

A step is a sequence of stages, each of which is called through `ExecutionMode.run`. A stage takes everything that
changes between steps as tensors and never synchronizes with the device, so it can be replayed as a CUDA graph.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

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
from semdec.models.decoder import eval_mode
from semdec.models.dropout import MaskBank
from semdec.models.head import Head
from semdec.models.joint import JointModel
from semdec.settings.run import TrainConfig
from semdec.training.ctc_loss import CtcLoss
from semdec.training.execution_mode import EAGER, ExecutionMode
from semdec.training.flat_parameters import FlatParameters
from semdec.training.infonce import InfoNCE, slot_text_hashes
from semdec.training.sampled_softmax import NegativeSampler

CTC_LEFT_OUT = "ctc_left_out"
"""The name, among a step's losses, of the number of samples that the CTC loss has left out."""


@dataclass(frozen=True)
class _StepScalars:
    """A step's scalar inputs, packed into one fp64 vector so that they reach the device in a single copy."""

    vector: Tensor

    @staticmethod
    def pack(seed: int, step: int, global_tokens: int, sampler_offset: float) -> np.ndarray:
        return np.array([seed, step, global_tokens, sampler_offset], np.float64)

    def seed_and_step(self) -> Tensor:
        return self.vector[:2].long()

    def global_tokens(self) -> Tensor:
        return self.vector[2].float()

    def sampler_offset(self) -> Tensor:
        return self.vector[3]


@dataclass
class _StepState:
    """The values that the stages of one step pass to each other."""

    mode: ExecutionMode
    seed_and_step: Tensor
    """The run's seed and the step number, which together determine the dropout masks."""
    global_tokens: Tensor
    """The number of target tokens in the global batch, by which every per-token loss is divided."""
    head: Head
    """The output head, which is built once and used by all micro-batches."""
    infonce: InfoNCE | None
    losses: dict[str, Tensor] = field(default_factory=dict)
    """This rank's contribution to each loss, before weighting."""
    gradients: list[Tensor] = field(default_factory=list)
    """The gradient of the flat vector. If the head's output weights (`head.keys`) require a gradient, it follows."""
    fp32_gradients: list[Tensor] = field(default_factory=list)
    """The fp32 accumulators for `gradients`, used when there are several micro-batches."""


@dataclass(frozen=True)
class Objective:
    """An `Objective` computes the training loss of a batch and its gradient.

    The loss is the decoder's cross-entropy, plus a term for each of a CTC head and an aligner. "Embeddings" here are
    the aligner's outputs, two per sample, which InfoNCE compares across the global batch.
    """

    model: JointModel
    flat: FlatParameters
    """The layout of the flat vector that holds all of the model's parameters."""
    embedding_matrix: Tensor
    """The frozen token embeddings, from which the output head is built."""
    mask_bank: MaskBank
    """The precomputed random values from which dropout masks are taken."""
    prefetcher: Prefetcher
    train: TrainConfig
    world: World
    negative_sampler: NegativeSampler | None = None
    """The sampler of negatives for a sampled softmax, or None for the full softmax."""
    ctc: CtcLoss | None = None

    def compute_gradient(self, batch: Batch, mode: ExecutionMode = EAGER) -> tuple[Tensor, dict[str, Tensor]]:
        """Return this rank's flat gradient and the losses of the global batch. All ranks must call this.

        The gradient is multiplied by the world size, because DeepSpeed averages over ranks and we need the sum.
        The losses are the weighted total under "loss", and each unweighted term under its name.

        InfoNCE needs the embeddings of the whole batch before any backward pass can start. So, as in GradCache, all
        micro-batches but the first run twice: once for their embeddings alone, and later in full.
        """
        if not batch.static_shapes:  # the job has none, or this batch does not fit them
            mode = EAGER
        static_shapes = None if mode is EAGER else batch.static_shapes
        to_embed = batch.packed_batches[1:] if self.model.aligner else []
        micro_batches = self.prefetcher.feed([*to_embed, *batch.packed_batches], static_shapes)

        scalars, text_hashes = self._device_inputs(batch)
        state = mode.run(self._begin, mode, scalars, text_hashes, static_shapes or self._tokens_per_rank(batch))
        for _ in to_embed:
            mode.run(self._record_embeddings, state, next(micro_batches))
        micro_batches = self._with_ctc_targets(batch, micro_batches)
        mode.run(self._run_first_micro_batch, state, next(micro_batches))
        if len(batch.packed_batches) > 1:
            mode.run(self._start_accumulation, state)
            for packed in micro_batches:
                mode.run(self._accumulate_micro_batch, state, packed)
            mode.run(self._finish_accumulation, state)
        return mode.run(self._finish, state)

    def is_finite(self, batch: Batch) -> bool:
        """Return whether the weights, and the model's outputs on this batch, are finite on every rank."""
        tensors: list[Tensor] = list(self.model.parameters())
        with eval_mode(self.model), fast_kernels():
            scalars, text_hashes = self._device_inputs(batch)
            head = self._begin(EAGER, scalars, text_hashes, self._tokens_per_rank(batch)).head
            for packed in self.prefetcher.feed(batch.packed_batches):
                token_losses, *other_outputs = self.model(packed.unpack(), head)
                tensors.extend(token_losses.values())
                tensors.extend(output for output in other_outputs if output is not None)
        finite_here = torch.stack([tensor.isfinite().all() for tensor in tensors]).all()
        any_rank_failed = self.world.all_reduce_max(not finite_here)
        return not any_rank_failed

    def _with_ctc_targets(self, batch: Batch, micro_batches: Iterator[PackedBatch]) -> Iterator[PackedBatch]:
        """Yield each micro-batch on the device, once the CTC loss has read its texts from the copy on the host."""
        for host_batch, packed in zip(batch.packed_batches, micro_batches, strict=True):
            if self.ctc:
                self.ctc.prepare(host_batch)
            yield packed

    def _tokens_per_rank(self, batch: Batch) -> int:
        return batch.tokens // self.world.size

    def _device_inputs(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Copy the step's scalars to the device, and the hashes by which InfoNCE finds samples with the same text."""
        sampler_offset = self.negative_sampler.random_offset(batch.step) if self.negative_sampler else 0
        host_scalars = _StepScalars.pack(self.train.seed, batch.step, batch.tokens, sampler_offset)
        scalars = to_device(host_scalars, self.world.device)
        text_hashes = to_device(slot_text_hashes(batch), self.world.device) if self.model.aligner else None
        return scalars, text_hashes

    def _begin(
        self, mode: ExecutionMode, scalar_vector: Tensor, text_hashes: Tensor | None, size: int | StaticShapes
    ) -> _StepState:
        """Build the output head and the rest of the step's state.

        `size` tells the head roughly how many target tokens this rank will process. It is either that count or, since
        the non-tensor arguments of a CUDA graph cannot change, the job's static shapes.
        """
        if isinstance(size, StaticShapes):
            labels_per_micro_batch = size.tokens.labels
            rank_tokens = size.passes * labels_per_micro_batch
        else:
            rank_tokens = size

        scalars = _StepScalars(scalar_vector)
        candidates = self.negative_sampler.draw(scalars.sampler_offset()) if self.negative_sampler else None
        head = self.model.decoder.head(self.embedding_matrix, rank_tokens, candidates)
        infonce = None
        if self.model.aligner:
            assert text_hashes is not None
            infonce = InfoNCE(text_hashes, self.model.aligner.config.embed_dim, self.world)
        return _StepState(mode, scalars.seed_and_step(), scalars.global_tokens(), head, infonce)

    @torch.no_grad()
    def _record_embeddings(self, state: _StepState, packed: PackedBatch) -> None:
        """Compute a micro-batch's embeddings without gradients, and record them for InfoNCE."""
        assert state.infonce
        with fast_kernels(reroute_linear=state.mode is EAGER):
            embed = state.mode.compile(_micro_batch_embeddings)
            embeddings = embed(self.model, packed, self.mask_bank, state.seed_and_step)
        state.infonce.record_embeddings(packed.header_column("slot"), embeddings)

    def _run_first_micro_batch(self, state: _StepState, packed: PackedBatch) -> None:
        """Run the first forward and backward pass. Between the two, all embeddings are known, so compute InfoNCE."""
        losses, embeddings = self._forward(state, packed)
        reported_losses = dict(losses)
        if state.infonce:
            assert embeddings is not None
            state.infonce.record_embeddings(packed.header_column("slot"), embeddings)
            reported_losses["infonce"] = state.infonce.compute_loss(state.mode.compile)
        state.gradients = self._backward(state, packed, losses, embeddings)
        state.losses = {name: loss.detach().clone() for name, loss in reported_losses.items()}

    def _start_accumulation(self, state: _StepState) -> None:
        """Copy the gradients to fp32, because a sum in bf16 would lose small contributions."""
        state.fp32_gradients = [gradient.to(torch.float32, copy=True) for gradient in state.gradients]

    def _accumulate_micro_batch(self, state: _StepState, packed: PackedBatch) -> None:
        """Run another forward and backward pass, and add its gradients and losses to the totals."""
        losses, embeddings = self._forward(state, packed)
        gradients = self._backward(state, packed, losses, embeddings)
        for total, gradient in zip(state.fp32_gradients, gradients, strict=True):
            total.add_(gradient)
        for name, loss in losses.items():
            state.losses[name].add_(loss.detach())

    def _finish_accumulation(self, state: _StepState) -> None:
        """Cast the accumulated gradients back to the run's precision."""
        torch._foreach_copy_(state.gradients, state.fp32_gradients)  # one fused copy, which has no public name

    def _finish(self, state: _StepState) -> tuple[Tensor, dict[str, Tensor]]:
        """Backpropagate from `head.keys` to the parameters that they were built from, and sum the losses over ranks."""
        flat_gradient = state.gradients[0]
        if state.head.keys.requires_grad:
            keys_gradient = state.gradients[1]
            for parameter, gradient in state.head.parameter_gradients(keys_gradient).items():
                self.flat.view(flat_gradient, parameter).add_(gradient)

        totals = self.world.all_reduce_sum(torch.stack(list(state.losses.values())))
        losses = dict(zip(state.losses, totals, strict=True))
        return flat_gradient, {"loss": self._weighted_sum(losses), **losses}

    def _forward(self, state: _StepState, packed: PackedBatch) -> tuple[dict[str, Tensor], Tensor | None]:
        with fast_kernels(reroute_linear=state.mode is EAGER):
            forward = state.mode.compile(_micro_batch_forward)
            losses, embeddings, ctc_logits = forward(
                self.model, packed, self.mask_bank, state.seed_and_step, state.head, state.global_tokens
            )
        if self.ctc:
            assert ctc_logits is not None
            ctc_loss, num_left_out = self.ctc.compute(ctc_logits)
            losses = losses | {"ctc": ctc_loss / state.global_tokens, CTC_LEFT_OUT: num_left_out}
        return losses, embeddings

    def _backward(
        self, state: _StepState, packed: PackedBatch, losses: dict[str, Tensor], embeddings: Tensor | None
    ) -> list[Tensor]:
        """Return one micro-batch's gradients, in the order of `_StepState.gradients`."""
        if state.infonce:
            assert embeddings is not None
            losses = losses | {"infonce": state.infonce.surrogate_loss(packed.header_column("slot"), embeddings)}
        loss = self._weighted_sum(losses) * self.world.size

        parameters = self.flat.parameters
        if not state.head.keys.requires_grad:
            return [self.flat.join(torch.autograd.grad(loss, parameters))]
        *parameter_gradients, keys_gradient = torch.autograd.grad(loss, [*parameters, state.head.keys])
        return [self.flat.join(parameter_gradients), keys_gradient]

    def _weighted_sum(self, losses: dict[str, Tensor]) -> Tensor:
        weights = {"ce": 1.0, "infonce": self.train.infonce_weight, "ctc": float(self.train.ctc_weight or 0)}
        return torch.stack([weights[name] * loss for name, loss in losses.items() if name != CTC_LEFT_OUT]).sum()


def _micro_batch_forward(
    model: JointModel,
    packed: PackedBatch,
    mask_bank: MaskBank,
    seed_and_step: Tensor,
    head: Head,
    global_tokens: Tensor,
) -> tuple[dict[str, Tensor], Tensor | None, Tensor | None]:
    """Return the model's `Outputs`, with each per-token loss reduced to this micro-batch's contribution to it."""
    token_losses, embeddings, ctc_logits = model(packed.unpack(mask_bank, seed_and_step), head)
    return {name: losses.sum() / global_tokens for name, losses in token_losses.items()}, embeddings, ctc_logits


def _micro_batch_embeddings(
    model: JointModel, packed: PackedBatch, mask_bank: MaskBank, seed_and_step: Tensor
) -> Tensor:
    return model.embeddings(packed.unpack(mask_bank, seed_and_step))
