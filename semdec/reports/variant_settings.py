"""A run's settings decide which variant it belongs to, and the settings that differ give each variant its name."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from semdec.reports.variants import TrainingLog, Variant
from semdec.saved.model_files import ModelInfo
from semdec.saved.model_folder import BEST_MODEL
from semdec.settings.layers import ALL_LAYERS
from semdec.settings.schema import defining_settings
from semdec.shards.manifest import EncoderInfo
from semdec.training.optimizer import learning_rate, warmup_steps

# The label of a run that followed its learning-rate schedule from start to end.
_COMPLETE_SCHEDULE = "straight"

# Each key is a setting that usually changes together with the listed settings. It is left out of the variants' names
# unless it distinguishes variants that the listed settings do not.
_IMPLIED_BY = {
    "data": ("encoder", "layer", "pooling", "prefix", "vocabulary", "padded_to", "grid"),
    "model.layers": ("layer",),
    "model.ordered": ("encoder", "model.conditioning"),
    "model.ctc_outputs": ("train.ctc_weight", "data"),
    "model.ctc_stride": ("train.ctc_weight", "data"),
    "model.spans": ("model.head",),
}


def run_settings(run: Path, info: ModelInfo, training_log: TrainingLog) -> dict[str, Any]:
    """Return all the settings that determine a run's model, including those of its data and its seed."""
    settings = _encoder_settings(info.encoder) | defining_settings(info.config)
    settings |= {"steps": info.step, "data": info.fingerprint, "schedule": _schedule_label(training_log, info)}

    # With best weights or early stopping, each seed ends at a different step. The seeds still form one variant, so
    # the step is replaced by the rule that chose it.
    train = info.config.train
    is_best_folder = run.name == BEST_MODEL
    if info.best or is_best_folder or (train.patience and _has_ended(training_log, info)):
        rule = f"patience-{train.patience}" if train.patience and not is_best_folder else "best"
        length = train.steps or f"{train.epochs:g}-epochs"
        settings |= {"steps": f"{rule}-of-{length}", "schedule": _COMPLETE_SCHEDULE}
    return settings


def _encoder_settings(encoder: EncoderInfo) -> dict[str, Any]:
    """Return the build settings that affect the model. The label "own" means that semdec did not choose the value."""
    media = encoder.media
    padded_frames = media and ("clip" if media.padded_by else media.padded_to)
    return {
        "encoder": encoder.name or "own",
        "layer": _layer_label(encoder),
        "pooling": encoder.pooling or "own",
        "prefix": repr(encoder.prefix or ""),
        "vocabulary": encoder.vocabulary_name,
        "padded_to": padded_frames or "own",
        "grid": media.grid_flag if media else "none",
    }


def _layer_label(encoder: EncoderInfo) -> str:
    """Return a label such as "4", "4+8+last", or "all" for every layer from the embeddings on."""
    if encoder.layers and len(encoder.layers.numbers) == encoder.layers.depth + 1:
        return ALL_LAYERS
    return "+".join("last" if layer is None else str(layer) for layer in encoder.b_layers)


def _schedule_label(training_log: TrainingLog, info: ModelInfo) -> str:
    """Return a label that says whether the run followed its learning-rate schedule, is unfinished, or was extended.

    The logged rates are compared with those of a run that was configured to end at the model's step from the start.
    """
    train = info.config.train
    warmup = warmup_steps(train, info.step, info.caps_warmup)
    rates = [(line["step"], line["lr"]) for line in training_log if line["step"] <= info.step and "lr" in line]
    deviating_steps = [step for step, lr in rates if lr != learning_rate(step, info.step, warmup, train)]
    if not deviating_steps:
        return _COMPLETE_SCHEDULE
    if deviating_steps[-1] == info.step:
        return "unfinished"
    return f"extended-after-{deviating_steps[-1]}"


def _has_ended(training_log: TrainingLog, info: ModelInfo) -> bool:
    """Return whether the run has reached its configured length or has stopped early."""
    train = info.config.train
    if info.step == train.steps:
        return True
    # If the length was given in epochs, a fully decayed learning rate shows that the run reached it.
    if not train.steps and training_log and _schedule_label(training_log, info) == _COMPLETE_SCHEDULE:
        return True

    val_losses = [line["val_nll"] for line in training_log if line["step"] <= info.step and line.get("val_nll")]
    if not val_losses:
        return False
    validations_since_best = len(val_losses) - 1 - int(np.argmin(val_losses))
    return validations_since_best >= (train.patience or math.inf)


def name_variants(variants: list[Variant]) -> None:
    """Name each variant after the settings that differ between the variants, as in "model.head=copy layer=4"."""
    differing = _differing_settings(variants)

    # A shard set is shown by its folder, plus its fingerprint if different sets were built in the same folder.
    folders = {variant.data_folders for variant in variants}
    builds = {(variant.data_folders, variant.settings["data"]) for variant in variants}
    needs_fingerprint = len(builds) > len(folders)

    for variant in variants:
        labels = variant.settings | {"data": variant.data_folders}
        if needs_fingerprint:
            labels["data"] += f"@{variant.settings['data'][:8]}"
        # A pretrained model is shown by the last part of its path or hub id, if that is unambiguous.
        for setting in ("encoder", "vocabulary"):
            short_names = {Path(other.settings[setting]).name for other in variants}
            if len(short_names) == _count_combinations(variants, setting):
                labels[setting] = Path(labels[setting]).name
        variant.name = " ".join(f"{setting}={labels.get(setting)}" for setting in differing) or "all runs"


def _differing_settings(variants: list[Variant]) -> list[str]:
    """Return the settings that differ between the variants, except those that are implied by other settings."""
    implied = {
        setting
        for setting, causes in _IMPLIED_BY.items()
        if _count_combinations(variants, *causes, setting) == _count_combinations(variants, *causes)
    }
    if all(variant.settings["vocabulary"] == variant.settings["encoder"] for variant in variants):
        implied.add("vocabulary")
    all_settings = dict.fromkeys(setting for variant in variants for setting in variant.settings)
    return [name for name in all_settings if _count_combinations(variants, name) > 1 and name not in implied]


def _count_combinations(variants: list[Variant], *settings: str) -> int:
    """Count the unique combinations of values that the given settings have among the variants."""
    return len({tuple(variant.settings.get(setting) for setting in settings) for variant in variants})
