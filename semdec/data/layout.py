"""Every index that the models need for a micro-batch. All follow from lengths, so a reading thread builds them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from semdec.config import Config, ModelConfig
from semdec.data.hashing import hashed
from semdec.data.packed import owners_of, positions_of, slots_of, starts_of

DROPOUT_KEYS = 1 << 16


@dataclass(frozen=True)
class Spans:
    """For variable-length attention: each sequence of queries sees its own sequence of keys, with no padding."""

    q_bounds: Tensor
    k_bounds: Tensor
    longest_q: int
    longest_k: int
    causal: bool

    @staticmethod
    def of(queries: np.ndarray, keys: np.ndarray, causal: bool = False) -> "Spans":
        q_bounds, k_bounds = (torch.from_numpy(np.append(0, n.cumsum()).astype(np.int32)) for n in (queries, keys))
        return Spans(q_bounds, k_bounds, int(queries.max()), int(keys.max()), causal)


@dataclass(frozen=True)
class Buckets:
    """The same for a kernel that takes padded batches. Sequences within a factor of two in length share one."""

    q_slots: Tensor
    """The packed row behind each slot of the padded batches, one batch after another."""
    k_slots: Tensor
    unpad: Tensor
    """The slot of each packed query."""
    q_shapes: tuple[tuple[int, ...], ...]
    k_shapes: tuple[tuple[int, ...], ...]
    masks: tuple[Tensor | None, ...]
    causal: bool

    @staticmethod
    def of(queries: np.ndarray, keys: np.ndarray, causal: bool = False) -> "Buckets":
        size_class, present = np.ceil(np.log2(np.maximum(queries, keys).clip(min=32))), queries > 0
        groups = [present & (size_class == size) for size in np.unique(size_class[present])]
        (q, q_real), (k, k_real) = (
            zip(*(slots_of(starts_of(lengths)[group], lengths[group]) for group in groups), strict=True)
            for lengths in (queries, keys)
        )
        rows, real = np.concatenate(q, None), np.flatnonzero(np.concatenate(q_real, None))
        return Buckets(
            q_slots=torch.from_numpy(rows),
            k_slots=torch.from_numpy(np.concatenate(k, None)),
            unpad=torch.from_numpy(real[rows[real].argsort()]),
            q_shapes=tuple(slots.shape for slots in q),
            k_shapes=tuple(slots.shape for slots in k),
            # Padding is on the right, where the causal mask already hides it.
            masks=tuple(None if causal or mask.all() else torch.from_numpy(mask[:, None, None]) for mask in k_real),
            causal=causal,
        )


Pattern = Spans | Buckets


@dataclass(frozen=True)
class DecoderLayout:
    positions: Tensor
    with_prefix: Tensor | None
    """Orders the target's rows, followed by the prefixes, so that each sequence starts with its prefix."""
    without_prefix: Tensor | None
    to_self: Pattern
    to_memory: Pattern
    to_copy: Buckets | None

    @staticmethod
    def of(model: ModelConfig, inputs: np.ndarray, memory: np.ndarray, pattern: type[Pattern]) -> "DecoderLayout":
        tokens = inputs + model.uses_a
        return DecoderLayout(
            positions=torch.from_numpy(positions_of(inputs)),
            with_prefix=_prefixed(inputs) if model.uses_a else None,
            without_prefix=torch.from_numpy(np.flatnonzero(positions_of(tokens))) if model.uses_a else None,
            to_self=pattern.of(tokens, tokens, causal=True),
            to_memory=pattern.of(tokens, memory),
            to_copy=Buckets.of(inputs, memory) if model.copies else None,
        )


@dataclass(frozen=True)
class YLayout:
    positions: Tensor
    owners: Tensor
    counts: Tensor
    """(B, 1): what divides each sequence's sum."""
    to_self: Pattern

    @staticmethod
    def of(lengths: np.ndarray, pattern: type[Pattern]) -> "YLayout":
        arrays = positions_of(lengths), owners_of(lengths), lengths.clip(min=1)[:, None].astype(np.float32)
        positions, owners, counts = map(torch.from_numpy, arrays)
        return YLayout(positions, owners, counts, pattern.of(lengths, lengths))


@dataclass(frozen=True)
class PredictorLayout:
    with_prefix: Tensor | None
    """As the decoder's, where the predictor sees both Data A and Data B."""
    to_features: Pattern

    @staticmethod
    def of(model: ModelConfig, source: np.ndarray, pattern: type[Pattern]) -> "PredictorLayout":
        to_features = pattern.of(np.ones_like(source), source * model.uses_b + model.uses_a)
        return PredictorLayout(_prefixed(source) if model.uses_a and model.uses_b else None, to_features)


@dataclass(frozen=True)
class Layout:
    decoder: DecoderLayout
    y_encoder: YLayout | None
    predictor: PredictorLayout | None

    @staticmethod
    def of(config: Config, source: np.ndarray, inputs: np.ndarray, y: np.ndarray, pattern: type[Pattern]) -> "Layout":
        model = config.model
        return Layout(
            DecoderLayout.of(model, inputs, source if model.uses_b else np.ones_like(source), pattern),
            YLayout.of(y, pattern) if config.aligns else None,
            PredictorLayout.of(model, source, pattern) if config.aligns else None,
        )


@dataclass(frozen=True)
class DropoutKeys:
    """What picks each token's masks: a hash of the seed, the step, its sample's place in the batch and its position."""

    decoder: Tensor
    memory: Tensor
    y: Tensor

    @staticmethod
    def of(
        config: Config, step: int, rows: np.ndarray, source: np.ndarray, inputs: np.ndarray, y: np.ndarray
    ) -> "DropoutKeys":
        def keys(part: int, lengths: np.ndarray) -> Tensor:
            samples = np.repeat(hashed(config.train.seed, step, part, rows), lengths)
            return torch.from_numpy((hashed(samples, positions_of(lengths)) % DROPOUT_KEYS).astype(np.int64))

        model = config.model
        memory = source if model.uses_b else np.ones_like(source)
        return DropoutKeys(keys(0, inputs + model.uses_a), keys(1, memory), keys(2, y))


def _prefixed(lengths: np.ndarray) -> Tensor:
    rows = lengths.sum()
    return torch.from_numpy(np.insert(np.arange(rows), starts_of(lengths), rows + np.arange(len(lengths))))
