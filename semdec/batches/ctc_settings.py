"""The automatic settings of a CTC head: whether a run has one, its size, and how long a small set trains."""

import math
from dataclasses import replace

import numpy as np

from semdec.batches.mixture import Mixture
from semdec.errors import SemdecError
from semdec.frozen.tokens import Tokenizers
from semdec.frozen.vocabulary import Vocabulary
from semdec.models.ctc import required_outputs
from semdec.settings.run import DEFAULT_EPOCHS, MAX_CTC_FACTOR, Config, ModelConfig, TrainConfig
from semdec.shards.manifest import Manifest

_DEFAULT_WEIGHT = 1.0
_MIN_POOLED_FRAMES_PER_BYTE = 3
_MAX_CHOSEN_STRIDE = 2

_MEASURED_SAMPLES = 256
_SAMPLES_PER_READ = 32
_FITTING_SHARE = 0.99
_USUAL_CLIP_SHARE = 0.95
_HEADROOM = 1.25  # a text needs more outputs than its mean rate where it is spoken or written fastest

_TARGET_STEPS = 1200
_MAX_EPOCHS = 30


def resolve_ctc(model: ModelConfig, train: TrainConfig, data: Mixture) -> tuple[ModelConfig, TrainConfig]:
    """Return the settings of a new run, with those of its CTC head chosen from the data. With no head they are None."""
    obstacle = _find_obstacle(model, data.manifest)
    weight = train.ctc_weight
    if weight == "auto":
        weight = _DEFAULT_WEIGHT if _has_frames(data.manifest) and not obstacle else None
    if not weight:
        return _without_ctc(model, train)
    if obstacle:
        raise SemdecError(f"--train.ctc_weight is {weight}, and {obstacle}.", "Pass --train.ctc_weight 0.")

    entries = data.train.entries(np.unique(data.pick_samples(min(_MEASURED_SAMPLES, len(data.train)))))
    required = _count_required_outputs(data, entries)
    if model.ctc_stride is None:
        stride = np.median(entries["source"] / required.clip(min=1)) // _MIN_POOLED_FRAMES_PER_BYTE
        model = replace(model, ctc_stride=int(np.clip(stride, 1, _MAX_CHOSEN_STRIDE)))
    if model.ctc_outputs is None:
        rate = np.quantile(required / model.memory_lengths(entries["source"]), _FITTING_SHARE)
        model = replace(model, ctc_outputs=min(max(1, math.ceil(_HEADROOM * rate)), MAX_CTC_FACTOR))
    if model.clip_frames is None and data.manifest.encoder.kind == "audio":
        model = replace(model, clip_frames=math.ceil(np.quantile(entries["source"], _USUAL_CLIP_SHARE)))
    if model.noise_gate is None and data.manifest.encoder.kind == "audio":
        model = replace(model, noise_gate=len(np.unique(entries["solution"])) > len(entries) / 2)
    if model.ordered is None:
        model = replace(model, ordered=True)
    return model, replace(train, ctc_weight=weight)


def restore_ctc(model: ModelConfig, train: TrainConfig, stored: Config) -> tuple[ModelConfig, TrainConfig]:
    """Return the settings of a resumed run, with the automatic ones of its CTC head copied from `stored`."""
    weight = stored.train.ctc_weight if train.ctc_weight == "auto" else train.ctc_weight
    if not weight:
        return _without_ctc(model, train)
    model = replace(
        model,
        ctc_stride=model.ctc_stride or stored.model.ctc_stride,
        ctc_outputs=model.ctc_outputs or stored.model.ctc_outputs,
        clip_frames=model.clip_frames or stored.model.clip_frames,
        noise_gate=stored.model.noise_gate if model.noise_gate is None else model.noise_gate,
    )
    return model, replace(train, ctc_weight=weight)


def choose_ctc_epochs(batch_size: int, epoch_size: int) -> int:
    """Return enough epochs for a CTC head to learn to spell, which takes a number of steps however small the set is."""
    return max(DEFAULT_EPOCHS, min(round(_TARGET_STEPS * batch_size / epoch_size), _MAX_EPOCHS))


def _without_ctc(model: ModelConfig, train: TrainConfig) -> tuple[ModelConfig, TrainConfig]:
    return replace(model, ctc_outputs=None, ctc_stride=None, clip_frames=None, noise_gate=None), replace(
        train, ctc_weight=None
    )


def _has_frames(manifest: Manifest) -> bool:
    """Return whether Data B is known to be a sequence in time or from left to right."""
    media = manifest.encoder.media
    return media is not None and (media.kind == "audio" or bool(media.columns))


def _find_obstacle(model: ModelConfig, manifest: Manifest) -> str | None:
    """Return why a CTC head cannot be trained, or None if it can."""
    if manifest.encoder.kind != "precomputed" and not _has_frames(manifest):
        return "the problems are not sound, lines of text (--grid columns) or frames of your own"
    if not model.uses_b:
        return f"--model.conditioning {model.conditioning} does not read Data B"
    if manifest.text.marker:
        return "the answers have thinking, which does not follow the frames"
    return None


def _count_required_outputs(data: Mixture, entries: np.ndarray) -> np.ndarray:
    """Return the fewest outputs that can spell each of these samples' texts."""
    vocabulary = Vocabulary(Tokenizers.of_shards(*data.sets[0]).main, data.manifest.text)
    required = []
    for start in range(0, len(entries), _SAMPLES_PER_READ):
        targets = data.train.read_targets(entries[start : start + _SAMPLES_PER_READ])
        required += [required_outputs(vocabulary.spell(target)) for target in targets]
    return np.array(required)
