"""The settings that follow from the shard set and the run's length. A run records them as they come out here."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from semdec.batches.mixture import Mixture
from semdec.batches.static_shapes import lengths_of, tokens_of
from semdec.errors import SemdecError
from semdec.settings.run import FREE_TOKENS, Config, ModelConfig
from semdec.shards.manifest import Manifest

_TOKENS_PER_CHANNEL, _MEASURED_SAMPLES, _SMALLEST_BATCH, _FEWEST_STEPS_PER_EPOCH = 14, 256, 8, 100
_SAMPLES_PER_READ = 32
_FEW_EPOCHS, _MANY_EPOCHS = 2, 8
_REPEATING_SHARE = 0.15  # of the samples. Multi30k has 0.07, and WebNLG and GSM8K have 0.99
_DROPOUT, _WEIGHT_DECAY = (0.0, 0.2), (0.05, 0.3)  # for up to few epochs, and for many or more


def resolve_config(config: Config, data: Mixture, begun: Config | None = None) -> Config:
    """A run keeps what it has `begun` with, however far it is extended."""
    model, train = _fitted_model(config.model, data.manifest), config.train
    if model.copies and model.spans is None:
        model = replace(model, spans=begun.model.spans if begun else _repeats_problems(data))
    if model.ordered is None and model.uses_b:
        model = replace(model, ordered=begun.model.ordered if begun else bool(data.manifest.encoder.media) or None)
    if not len(data.train):
        return replace(config, model=model)
    if model.pace is None and data.manifest.encoder.media:
        model = replace(model, pace=_pace(model, data))
    train = replace(train, batch_size=train.batch_size or _batch_size(model, data))
    epochs = train.total_steps(data.epoch) * train.batch_size / data.epoch
    if model.dropout is None:
        model = replace(model, dropout=begun.model.dropout if begun else _for_epochs(epochs, *_DROPOUT))
    if train.weight_decay is None:
        train = replace(train, weight_decay=begun.train.weight_decay if begun else _for_epochs(epochs, *_WEIGHT_DECAY))
    return replace(config, model=model, train=train)


def _for_epochs(epochs: float, least: float, most: float) -> float:
    share = math.log(epochs / _FEW_EPOCHS) / math.log(_MANY_EPOCHS / _FEW_EPOCHS)
    return round(least + (most - least) * min(max(share, 0), 1), 2)


def _fitted_model(model: ModelConfig, manifest: Manifest) -> ModelConfig:
    """Where there is no Data B, Data A makes the memory. Where there are no ids to copy, the head is tied."""
    if manifest.features == "a" and model.conditioning == "b_only":
        raise SemdecError(
            "--model.conditioning b_only needs Data B, and the shard set has Data A alone.",
            "Leave out that flag, or build the set with Data B.",
        )
    if manifest.features == "a" and model.conditioning == "both":
        model = replace(model, conditioning="a_spread")
    if model.copies and not manifest.encoder.has_ids_to_copy:
        model = replace(model, head="tied")
    return replace(model, spans=model.spans if model.copies else None)


def _repeats_problems(data: Mixture) -> bool:
    """Whether enough targets have two tokens in a row of their own problem. If not, spans only cost time."""
    numbers, repeating = np.unique(data.spaced(min(_MEASURED_SAMPLES, len(data.train)))), 0
    for start in range(0, len(numbers), _SAMPLES_PER_READ):
        for sample in data.train.read(numbers[start : start + _SAMPLES_PER_READ]):
            problem = sample.source if sample.spelling is None else sample.spelling[:, 0]
            repeating += not set(pairwise(problem.tolist())).isdisjoint(pairwise(sample.target[1:-1].tolist()))
    return repeating > _REPEATING_SHARE * len(numbers)


def _pace(model: ModelConfig, data: Mixture) -> float:
    """One that leaves room for targets half as long again. A decoder that loops would otherwise write thousands of
    tokens about a clip of a second, and a few such answers would swamp an error rate."""
    entries = np.concatenate([data.train.entries(data.spaced(_MEASURED_SAMPLES)), data.train.longest()])
    paces = (1.5 * entries["target"] - FREE_TOKENS) / model.memory_lengths(entries["source"])
    return math.ceil(1000 * max(0, paces.max())) / 1000


def _batch_size(model: ModelConfig, data: Mixture) -> int:
    """That of a step with a fixed number of tokens, whatever the task's lengths are.

    That number grows with the width, as Muon's own arithmetic does. A small set still gets many steps in an epoch.
    """
    entries = data.train.entries(data.spaced(_MEASURED_SAMPLES))
    entries["spelling"] *= model.copies
    by_tokens = round(_TOKENS_PER_CHANNEL * model.d_model / (tokens_of(lengths_of(entries)) + 1).mean())
    return max(_SMALLEST_BATCH, min(by_tokens, len(data.train) // _FEWEST_STEPS_PER_EPOCH))
