"""The frozen encoder: Data A, Data B and the embedding table, from one backbone pass per batch."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.config import Pooling
from semdec.data.manifest import EncoderShape, Signal
from semdec.data.packed import Packed, slots_of, starts_of, to_device
from semdec.errors import SemdecError
from semdec.kernels import fast_kernels

_BATCH_SLOTS = {"cpu": 2048, "cuda": 32768}


class FrozenEncoder:
    """Not an `nn.Module`, so that no parent can train it, save it or switch on its dropout.

    A model with `backbone.embedding` has Semantic-Lite-2's interface: it returns Data A itself.
    For any other Hugging Face text model, Data A is Data B pooled and normalized.
    """

    def __init__(self, model: Any, pooling: Pooling | None = None) -> None:
        if getattr(model.config, "is_encoder_decoder", False):
            model = model.get_encoder()
        self.model = model.requires_grad_(False).eval()
        pools_itself = hasattr(getattr(model, "backbone", None), "embedding")
        self.pooling: Pooling | None = None if pools_itself else pooling or "mean"
        self._backbone = model.backbone if pools_itself else model
        self._embedding: nn.Embedding = model.backbone.embedding if pools_itself else model.get_input_embeddings()
        self._no_cache = {"use_cache": False} if _takes(self._backbone, "use_cache") else {}

    @property
    def table(self) -> Tensor:
        return self._embedding.weight

    @torch.no_grad()
    def padded(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Data A (B, A) and Data B (B, L, H) of a padded batch."""
        outputs = []
        with (
            fast_kernels(),
            self._backbone.register_forward_pre_hook(lambda _, a, kw: (a, kw | self._no_cache), with_kwargs=True),
            self._backbone.register_forward_hook(lambda _, __, output: outputs.append(output)),
        ):
            result = self.model(input_ids=input_ids, attention_mask=attention_mask)
        b = outputs[0].last_hidden_state
        a = F.normalize(self._pool(b.float(), attention_mask), dim=-1) if self.pooling else result
        return a, b

    def __call__(self, source: Packed) -> tuple[Tensor, Packed]:
        """Data A (B, A) and packed Data B in fp32, on the encoder's device, for ids on the host."""
        device, starts = self.table.device, starts_of(source.lengths)
        a_parts, b_parts, samples, rows = [], [], [], []
        for group in _similar_lengths(source.lengths, _BATCH_SLOTS[device.type]):
            slots, real = slots_of(starts[group], source.lengths[group])
            ids, mask = to_device(source.values[slots].long(), device), to_device(real.astype(int), device)
            try:
                a, b = self.padded(ids, mask)
            except torch.OutOfMemoryError as error:
                raise SemdecError(
                    f"the GPU ran out of memory in the encoder, on problems of up to {ids.shape[1]:,} tokens.",
                    "Build the shards with a lower --max_source_tokens. In training, first lower --train.micro_tokens.",
                ) from error
            a_parts.append(a)
            b_parts.append(b.flatten(0, 1)[to_device(np.flatnonzero(real), device)])
            samples.append(group)
            rows.append(slots[real])
        a = torch.cat(a_parts)[to_device(np.concatenate(samples).argsort(), device)]
        b = torch.cat(b_parts)[to_device(np.concatenate(rows).argsort(), device)]
        return a.float(), source.like(b.float())

    def probe(self, vocab_size: int) -> EncoderShape:
        """Measure the widths and sizes of the outputs, on ids spread over the vocabulary."""
        known = self.table[:vocab_size]
        ids = torch.linspace(0, len(known) - 1, 128, device=known.device).long().view(8, 16)
        a, b = self.padded(ids, torch.ones_like(ids))
        return EncoderShape(_measure(a), _measure(b), _measure(known[:: 1 + len(known) // 4096]), len(self.table))

    def _pool(self, b: Tensor, mask: Tensor) -> Tensor:
        if self.pooling == "mean":
            return b.masked_fill(mask[..., None] == 0, 0).sum(1) / mask.sum(1, keepdim=True)
        position = (mask.long() if self.pooling == "cls" else mask.cumsum(1)).argmax(1)  # the first of equal maxima
        return b[torch.arange(len(b), device=b.device), position]


def _takes(module: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(module.forward).parameters


def _measure(values: Tensor) -> Signal:
    # A power of two, so that it folds into a weight without rounding and is the same on any device.
    rms = float(values.float().square().mean().sqrt())
    return Signal(values.shape[-1], 2.0 ** -round(math.log2(rms)))


def _similar_lengths(lengths: np.ndarray, max_slots: int) -> Iterator[np.ndarray]:
    """Groups of sequences that, once padded, fill at most `max_slots` and are at most a quarter padding."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        longest = lengths[order[0]]
        group = order[: max(1, max_slots // longest)]
        full = np.cumsum(lengths[group]) >= 0.75 * longest * np.arange(1, len(group) + 1)
        yield group[full]
        order = order[full.sum() :]
