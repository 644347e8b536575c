"""The settings that follow from the shard set. A run records them as they come out here."""

from dataclasses import replace

from semdec.batches.mixture import Mixture
from semdec.errors import SemdecError
from semdec.settings.run import Config, ModelConfig
from semdec.shards.manifest import Manifest

_TOKENS_PER_CHANNEL, _MEASURED_SAMPLES, _SMALLEST_BATCH, _FEWEST_STEPS_PER_EPOCH = 14, 256, 8, 100


def fitted(config: Config, data: Mixture) -> Config:
    config = replace(config, model=_fitted_model(config.model, data.manifest))
    if config.train.batch_size or not len(data.train):
        return config
    return replace(config, train=replace(config.train, batch_size=_batch_size(config.model, data)))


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
    return replace(model, spans=model.spans is not False if model.copies else None)


def _batch_size(model: ModelConfig, data: Mixture) -> int:
    """That of a step with a fixed number of tokens, whatever the task's lengths are.

    That number grows with the width, as Muon's own arithmetic does. A small set still gets many steps in an epoch.
    """
    entries = data.train.entries(data.spaced(_MEASURED_SAMPLES))
    by_tokens = round(_TOKENS_PER_CHANNEL * model.d_model / (entries["source"] + entries["target"]).mean())
    return max(_SMALLEST_BATCH, min(by_tokens, len(data.train) // _FEWEST_STEPS_PER_EPOCH))
