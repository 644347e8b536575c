"""This module checks that a command continues the run in its `--out` folder, with the same data and settings."""

import os

from semdec.batches.mixture_fingerprint import MixtureFingerprint
from semdec.errors import SemdecError, shell_quote
from semdec.saved.checkpoint import Header
from semdec.settings.run import Config
from semdec.settings.schema import defining_settings
from semdec.shards.manifest import Manifest

_OFF_IF_UNSET = {"model.spans": False, "model.ordered": False}
"""`defining_settings` omits these switches when they are None, which in a stored config means off."""
_DEEPEST_IF_UNSET = {"model.layers": "null"}
_NO_CTC_IF_UNSET = {"train.ctc_weight": 0}


def check_can_resume(header: Header, config: Config, manifest: Manifest, steps: int) -> None:
    """Raise unless a job with these settings, this data and this many steps can continue from the checkpoint."""
    _check_same_data(header, config, manifest)
    _check_same_settings(header.config, config)
    _check_same_gains(header, config, manifest)
    if header.progress.step > steps:
        raise SemdecError(
            f"{config.out} is at step {header.progress.step}, past the {steps} steps asked for.",
            "Raise --train.steps, or pass another --out for a new run.",
        )


def _check_same_data(header: Header, config: Config, manifest: Manifest) -> None:
    run = config.out
    stored = MixtureFingerprint.parse(header.fingerprint)
    requested = MixtureFingerprint.parse(manifest.fingerprint)
    if stored.main != requested.main:
        raise SemdecError(
            f"{run} was trained on other data: fingerprint {header.fingerprint[:12]}, "
            f"where --data {config.data} has {manifest.fingerprint[:12]}.",
            f"Pass its own shards (last seen in {header.config.data}), or another --out for a new run.",
        )
    if stored.mixed != requested.mixed:
        mix_flags = " ".join(f"--mix {shell_quote(argument)}" for argument in header.config.mix or [])
        raise SemdecError(
            f"{run} was trained on another mixture, last seen as {mix_flags or 'no --mix'}.",
            f"Pass the same sets and shares to resume it, or another --out and --init_from {shell_quote(run)}.",
        )


def _check_same_gains(header: Header, config: Config, manifest: Manifest) -> None:
    if header.shape != manifest.encoder.shape:
        raise SemdecError(
            f"the features in {config.data} have other gains than those that {config.out} was trained on.",
            f"Pass its own shards (last seen in {header.config.data}), or new ones built with --like them.",
        )


def _check_same_settings(stored: Config, requested: Config) -> None:
    """Raise if a setting that defines the run differs. Automatic settings were copied from `stored`, so they match."""
    stored_settings = _OFF_IF_UNSET | _DEEPEST_IF_UNSET | _NO_CTC_IF_UNSET | defining_settings(stored)
    requested_settings = _DEEPEST_IF_UNSET | _NO_CTC_IF_UNSET | defining_settings(requested)
    if _is_same_path(stored.init_from, requested.init_from):
        del requested_settings["init_from"]
    differences = [
        f"--{flag} {stored_settings[flag]} (not {value})"
        for flag, value in requested_settings.items()
        if value != stored_settings.get(flag, value)  # a head that the run lacks is reported by its weight
    ]
    if differences:
        raise SemdecError(
            f"{requested.out} was trained with {', '.join(differences)}.",
            "Pass the same settings to resume it, or another --out for a new run.",
        )


def _is_same_path(first: str | None, second: str | None) -> bool:
    if not first or not second:
        return False
    return os.path.realpath(first) == os.path.realpath(second)
