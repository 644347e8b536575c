"""This module fills in the automatic settings: those that the user left at None, or at 0 for the batch size.

A new run chooses them once, from its data and its length (`resolve_config`), and stores them in its checkpoints. A
resumed run loads them from there (`restore_config`).
"""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from semdec.batches.ctc_settings import choose_ctc_epochs, resolve_ctc, restore_ctc
from semdec.batches.lengths import count_tokens, sample_lengths
from semdec.batches.mixture import Mixture
from semdec.errors import SemdecError
from semdec.settings.run import DEFAULT_EPOCHS, Config, ModelConfig
from semdec.shards.layer_view import resolved_layer_choice
from semdec.shards.manifest import Manifest

_MEASURED_SAMPLES = 256
_SAMPLES_PER_READ = 32

_BATCH_TOKENS_PER_CHANNEL = 14
_MIN_BATCH_SIZE = 8
_MIN_STEPS_PER_EPOCH = 100

# Dropout and weight decay rise from their minimum at `_FEW_EPOCHS` to their maximum at `_MANY_EPOCHS`.
_FEW_EPOCHS, _MANY_EPOCHS = 2, 8
_MIN_DROPOUT, _MAX_DROPOUT = 0.0, 0.2
_MIN_WEIGHT_DECAY, _MAX_WEIGHT_DECAY = 0.05, 0.3

_MIN_COPYING_SHARE = 0.15
"""`spans` is on if more than this share of targets copy from their problem.

The share is 0.07 in Multi30k, and 0.99 in WebNLG and GSM8K.
"""


def resolve_config(config: Config, data: Mixture) -> Config:
    """Return the config of a new run, with every automatic setting chosen from the data and the run's length."""
    model = _adapt_to_shards(config.model, data.manifest)
    if model.spans is None and model.has_copy_head:
        model = replace(model, spans=_targets_copy_spans(data))
    if model.ordered is None and model.uses_b and data.manifest.encoder.media:
        model = replace(model, ordered=True)
    model = _with_longest_target(model, data)
    if not len(data.train):  # There is nothing to measure. `TrainConfig.total_steps` reports the error.
        return replace(config, model=model)

    model, train = resolve_ctc(model, config.train, data)
    if train.batch_size == 0:
        train = replace(train, batch_size=_choose_batch_size(model, data))
    if train.epochs is None:
        chosen = choose_ctc_epochs(train.batch_size, data.epoch_size) if model.has_ctc_head else DEFAULT_EPOCHS
        train = replace(train, epochs=chosen)
    epochs = train.total_steps(data.epoch_size) * train.batch_size / data.epoch_size
    if model.dropout is None:
        model = replace(model, dropout=_interpolate_by_epochs(epochs, _MIN_DROPOUT, _MAX_DROPOUT))
    if train.weight_decay is None:
        train = replace(train, weight_decay=_interpolate_by_epochs(epochs, _MIN_WEIGHT_DECAY, _MAX_WEIGHT_DECAY))
    return replace(config, model=model, train=train)


def restore_config(config: Config, data: Mixture, stored: Config) -> Config:
    """Return the config of a resumed run, with the automatic settings copied from its checkpoint's config, `stored`.

    The run thus keeps its values even where the choice would now be different, as after it is extended by more epochs.
    The exception is `longest_target`, which does not affect training and may change from job to job.
    """
    model = _adapt_to_shards(config.model, data.manifest)
    if model.spans is None and model.has_copy_head:
        model = replace(model, spans=stored.model.spans)
    if model.ordered is None and model.uses_b:
        model = replace(model, ordered=stored.model.ordered)
    if model.dropout is None:
        model = replace(model, dropout=stored.model.dropout)

    model, train = restore_ctc(model, config.train, stored)
    if train.batch_size == 0:
        train = replace(train, batch_size=stored.train.batch_size)
    if train.epochs is None:
        train = replace(train, epochs=stored.train.epochs)
    if train.weight_decay is None:
        train = replace(train, weight_decay=stored.train.weight_decay)
    # A pace that is stored without a longest target was measured. If the run's config.yaml repeats it, it is no choice.
    if data.manifest.encoder.media and stored.model.longest_target is None and model.pace == stored.model.pace:
        model = replace(model, pace=None)
    return replace(config, model=_with_longest_target(model, data), train=train)


def _adapt_to_shards(model: ModelConfig, manifest: Manifest) -> ModelConfig:
    """Spell out the model's layers, and replace the options that the shards cannot support.

    Without Data B, the decoder's memory is made from Data A. Without token ids to copy, a copy head becomes tied.
    """
    model = replace(model, layers=resolved_layer_choice(manifest))
    if manifest.features == "a" and model.conditioning == "b_only":
        raise SemdecError(
            "--model.conditioning b_only needs Data B, and the shard set has Data A alone.",
            "Leave out that flag, or build the set with Data B.",
        )
    if manifest.features == "a" and model.conditioning == "both":
        model = replace(model, conditioning="a_spread")
    if model.has_copy_head and not manifest.encoder.has_ids_to_copy:
        model = replace(model, head="tied")
    if not model.has_copy_head:
        model = replace(model, spans=None)
    return model


def _targets_copy_spans(data: Mixture) -> bool:
    """Return whether enough targets repeat a token bigram of their problem for `spans` to be worth its cost."""
    indices = np.unique(data.pick_samples(min(_MEASURED_SAMPLES, len(data.train))))
    num_copying = 0
    for start in range(0, len(indices), _SAMPLES_PER_READ):
        for sample in data.train.read(indices[start : start + _SAMPLES_PER_READ]):
            # If the encoder has another vocabulary than the decoder, use the ids of the retokenized source.
            source_ids = sample.source if sample.spelling is None else sample.spelling[:, 0]
            target_ids = sample.target[1:-1]  # Drop BOS and EOS.
            if set(pairwise(source_ids.tolist())) & set(pairwise(target_ids.tolist())):
                num_copying += 1
    return num_copying > _MIN_COPYING_SHARE * len(indices)


def _with_longest_target(model: ModelConfig, data: Mixture) -> ModelConfig:
    """For audio and images, raise `longest_target` to the length of the longest training target.

    It limits the length of an answer. Without a limit, a decoder that gets stuck in a loop would generate thousands of
    tokens for a one-second clip, and a few such answers would dominate an error rate. A set whose index is too large to
    hold in memory is not searched, and counts as having a target of the greatest length that it allows.
    """
    if not data.manifest.encoder.media:
        return model
    longest = max(data.train.longest_entries()["target"].tolist(), default=data.manifest.text.max_target_tokens)
    return replace(model, longest_target=max(longest, model.longest_target or 0))


def _choose_batch_size(model: ModelConfig, data: Mixture) -> int:
    """Return the batch size that gives a step a fixed number of tokens, however long the samples are.

    That number of tokens grows with the model's width, as does the cost of Muon's update. The batch size is capped so
    that a small data set still gets many steps per epoch.
    """
    entries = data.train.entries(data.pick_samples(_MEASURED_SAMPLES))
    if not model.has_copy_head:
        entries["spelling"] = 0  # Only a copy head reads the retokenized source.
    tokens_per_sample = (count_tokens(sample_lengths(entries)) + 1).mean()
    batch_size = round(_BATCH_TOKENS_PER_CHANNEL * model.d_model / tokens_per_sample)
    max_batch_size = len(data.train) // _MIN_STEPS_PER_EPOCH
    return max(_MIN_BATCH_SIZE, min(batch_size, max_batch_size))


def _interpolate_by_epochs(epochs: float, low: float, high: float) -> float:
    """Interpolate from `low` at `_FEW_EPOCHS` to `high` at `_MANY_EPOCHS`, linearly in the logarithm of `epochs`."""
    fraction = math.log(epochs / _FEW_EPOCHS) / math.log(_MANY_EPOCHS / _FEW_EPOCHS)
    fraction = min(max(fraction, 0), 1)
    return round(low + (high - low) * fraction, 2)
