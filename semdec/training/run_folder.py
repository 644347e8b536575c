"""Claiming a run's folder, and choosing the checkpoint to resume from. For rank 0 alone."""

import fcntl
import logging
import os
from contextlib import ExitStack
from dataclasses import asdict
from itertools import count
from pathlib import Path

import torch
import yaml
from safetensors import SafetensorError
from safetensors.torch import load_file

from semdec.errors import SemdecError, quoted
from semdec.files import PARTIAL, write_atomically
from semdec.saved.checkpoint import (
    DamagedCheckpoint,
    Header,
    checkpoint_path,
    newest_whole,
    read_as_model,
    saved_steps,
)
from semdec.saved.model_folder import BEST, LATEST, WEIGHTS, info_if_whole
from semdec.settings.run import Config
from semdec.settings.schema import defining_settings
from semdec.shards.manifest import Manifest

log = logging.getLogger("semdec")

_LOCK = ".semdec-lock"


def claim(config: Config, manifest: Manifest, steps: int, cleanup: ExitStack) -> int:
    """Hold the folder until `cleanup` ends, and return the step to resume from, or 0."""
    run = Path(config.out)
    ours = (run / _LOCK).exists() or saved_steps(run)
    if not ours and any((run / name).exists() for name in ("config.yaml", "metrics.jsonl", LATEST, BEST)):
        raise SemdecError(f"{run} holds files that a new run would overwrite.", "Pass another --out.")
    (run / "checkpoints").mkdir(parents=True, exist_ok=True)
    _lock(run, cleanup)
    header, damaged = newest_whole(run)
    if header:
        _check_same_run(header, config, manifest, steps)
        for name in (LATEST, BEST):
            _keep_if_only_copy(run / name, header)
    elif trained := [name for name in (LATEST, BEST) if (run / name).exists()]:
        raise SemdecError(
            f"{run} holds a trained model, and no checkpoint to resume it from.",
            f"Pass another --out, or move {' and '.join(f'{name}/' for name in trained)} away.",
        )
    for path in damaged:
        path.rename(path.with_suffix(".damaged"))
    for path in (*run.glob(PARTIAL), *run.glob(f"*/{PARTIAL}")):
        path.unlink()
    write_atomically(run / "config.yaml", yaml.safe_dump(asdict(config), sort_keys=False))
    return header.progress.step if header else 0


def _lock(run: Path, cleanup: ExitStack) -> None:
    # The kernel drops the lock with the process, however that ends.
    file = cleanup.enter_context((run / _LOCK).open("a"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SemdecError(f"another job is training in {run}.", "Stop it, or pass another --out.") from None
    except OSError as error:  # Lustre, for one, may be mounted without locks
        log.warning(f"cannot lock {run} ({error.strerror}): see to it that no second job uses it.")


def _keep_if_only_copy(folder: Path, newest: Header) -> None:
    """Move a model out of the run's way, unless a checkpoint has its weights or the run has gone on from them."""
    run, info, progress = folder.parent, info_if_whole(folder), newest.progress
    try:
        weights = _trained(load_file(folder / WEIGHTS))
    except (OSError, SafetensorError):
        return
    step = info.step if info else 0
    if info and info.is_of(newest) and step < progress.step and not _weights_at(run, step):
        return
    for saved in dict.fromkeys([step, progress.step, progress.best.step if progress.best else step]):
        theirs = _weights_at(run, saved)
        if theirs.keys() == weights.keys() and all(_is_same(theirs[name], weights[name]) for name in theirs):
            return
    names = (f"model-step-{step}" + f"-{number}" * (number > 1) for number in count(1))
    kept = folder.rename(next(run / name for name in names if not (run / name).exists()))
    log.warning(f"no whole checkpoint has the weights in {folder.name}/. It is kept as {kept}.")


def _is_same(x: torch.Tensor, y: torch.Tensor) -> bool:
    """But for the last digit, which folding on another machine may change."""
    return x.shape == y.shape and torch.allclose(x, y, rtol=2e-7, atol=0)


def _weights_at(run: Path, step: int) -> dict[str, torch.Tensor]:
    """There are none if the checkpoint is gone or damaged."""
    try:
        return _trained(read_as_model(checkpoint_path(run, step)))
    except (DamagedCheckpoint, FileNotFoundError):
        return {}


def _trained(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: weight for name, weight in weights.items() if not name.startswith("standard_")}


def _check_same_run(header: Header, config: Config, manifest: Manifest, steps: int) -> None:
    run = config.out
    (own, _, mixed), (given, _, mixed_now) = (of.fingerprint.partition("+") for of in (header, manifest))
    if own == given and mixed != mixed_now:
        flags = " ".join(f"--mix {quoted(argument)}" for argument in header.config.mix or ()) or "no --mix"
        raise SemdecError(
            f"{run} was trained on another mixture, last seen as {flags}.",
            f"Pass the same sets and shares to resume it, or another --out and --init_from {quoted(run)}.",
        )
    if own != given:
        raise SemdecError(
            f"{run} was trained on other data: fingerprint {header.fingerprint[:12]}, "
            f"where --data {config.data} has {manifest.fingerprint[:12]}.",
            f"Pass its own shards (last seen in {header.config.data}), or another --out for a new run.",
        )
    if header.shape != manifest.encoder.shape:
        raise SemdecError(
            f"the features in {config.data} have other gains than those that {run} was trained on.",
            f"Pass its own shards (last seen in {header.config.data}), or new ones built with --like them.",
        )
    then, now = defining_settings(header.config), defining_settings(config)
    if then["init_from"] and now["init_from"] and len({os.path.realpath(s["init_from"]) for s in (then, now)}) == 1:
        del now["init_from"]
    then = {"model.spans": False, "model.ordered": False} | then
    if changed := [f"--{flag} {then[flag]} (not {now[flag]})" for flag in now if then[flag] != now[flag]]:
        raise SemdecError(
            f"{run} was trained with {', '.join(changed)}.",
            "Pass the same settings to resume it, or another --out for a new run.",
        )
    if header.progress.step > steps:
        raise SemdecError(
            f"{run} is at step {header.progress.step}, past the {steps} steps asked for.",
            "Raise --train.steps, or pass another --out for a new run.",
        )
