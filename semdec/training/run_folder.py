"""This module locks a run's folder, tidies it, and chooses the checkpoint to resume from. Only rank 0 calls it."""

import fcntl
import logging
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path

import torch
import yaml
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from semdec.errors import SemdecError
from semdec.files import PARTIAL_FILE_GLOB, write_atomically
from semdec.models.scaling import is_feature_norm
from semdec.saved.checkpoint import (
    DamagedCheckpoint,
    Header,
    checkpoint_path,
    checkpoint_steps,
    newest_intact_checkpoint,
    read_folded_weights,
)
from semdec.saved.model_files import WEIGHTS_FILE, try_read_model_info
from semdec.saved.model_folder import BEST_MODEL, LATEST_MODEL, LOCK_FILE, SETTINGS_FILE
from semdec.saved.path_cache import remember_paths, shards_key
from semdec.settings.run import Config
from semdec.shards.manifest import Manifest
from semdec.shards.storage import Location
from semdec.training.resume_check import check_can_resume

log = logging.getLogger("semdec")


def claim_run_folder(config: Config, manifest: Manifest, steps: int, cleanup: ExitStack) -> int:
    """Lock the run's folder until `cleanup` closes, and return the step to resume from, or 0 for a new run."""
    run = Path(config.out)
    _check_no_foreign_files(run)
    (run / "checkpoints").mkdir(parents=True, exist_ok=True)
    _lock(run, cleanup)

    header, damaged_checkpoints = newest_intact_checkpoint(run)
    if header:
        check_can_resume(header, config, manifest, steps)
        for name in (LATEST_MODEL, BEST_MODEL):
            _back_up_if_irreplaceable(run / name, header)
    else:
        _check_no_trained_model(run)

    for path in damaged_checkpoints:
        path.rename(path.with_suffix(".damaged"))
    for path in (*run.glob(PARTIAL_FILE_GLOB), *run.glob(f"*/{PARTIAL_FILE_GLOB}")):
        path.unlink()
    write_atomically(run / SETTINGS_FILE, yaml.safe_dump(asdict(config), sort_keys=False))
    return header.progress.step if header else 0


def remember_input_paths(run: Path, manifest: Manifest, shard_folders: list[str]) -> None:
    """Record in the path cache where the run's shard sets and local pretrained models are on this machine."""
    absolute_folders = []
    for folder in shard_folders:
        local_path = Location(folder).local
        absolute_folders.append(str(local_path.absolute()) if local_path else folder)
    remember_paths(run, shards_key(shard_folders[0], manifest.fingerprint), absolute_folders)
    for pretrained in (manifest.encoder, manifest.encoder.vocabulary):
        if pretrained and Path(pretrained.name).is_absolute():
            remember_paths(run, pretrained.revision, [pretrained.name])


def _check_no_foreign_files(run: Path) -> None:
    """Raise if training would overwrite files that another program wrote."""
    is_semdec_run = (run / LOCK_FILE).exists() or checkpoint_steps(run)
    if not is_semdec_run and any(
        (run / name).exists() for name in (SETTINGS_FILE, "metrics.jsonl", LATEST_MODEL, BEST_MODEL)
    ):
        raise SemdecError(f"{run} holds files that a new run would overwrite.", "Pass another --out.")


def _check_no_trained_model(run: Path) -> None:
    model_folders = [f"{name}/" for name in (LATEST_MODEL, BEST_MODEL) if (run / name).exists()]
    if model_folders:
        raise SemdecError(
            f"{run} holds a trained model, and no checkpoint to resume it from.",
            f"Pass another --out, or move {' and '.join(model_folders)} away.",
        )


def _lock(run: Path, cleanup: ExitStack) -> None:
    # The kernel releases the lock when the process ends, even if it is killed.
    file = cleanup.enter_context((run / LOCK_FILE).open("a"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SemdecError(f"another job is training in {run}.", "Stop it, or pass another --out.") from None
    except OSError as error:  # Some file systems, such as Lustre, may be mounted without support for locks.
        log.warning(f"cannot lock {run} ({error.strerror}): see to it that no second job uses it.")


def _back_up_if_irreplaceable(folder: Path, resume_header: Header) -> None:
    """Rename a model folder if resuming would overwrite the only copy of its weights.

    Overwriting is safe if a checkpoint has the same weights, or if the run has already trained on from them.
    """
    run = folder.parent
    progress = resume_header.progress
    info = try_read_model_info(folder)
    try:
        weights = _without_feature_norms(load_file(folder / WEIGHTS_FILE))
    except (OSError, SafetensorError):
        return
    model_step = info.step if info else 0

    is_earlier_in_run = info is not None and info.run_id == resume_header.run_id and model_step < progress.step
    if is_earlier_in_run and not _checkpoint_weights(run, model_step):
        return  # The run has trained on from these weights, and has pruned their checkpoint.
    candidate_steps = [model_step, progress.step]
    if progress.best:
        candidate_steps.append(progress.best.step)
    if any(_are_same_weights(_checkpoint_weights(run, step), weights) for step in dict.fromkeys(candidate_steps)):
        return

    backup = folder.rename(_unused_backup_path(run, model_step))
    log.warning(f"no whole checkpoint has the weights in {folder.name}/. It is kept as {backup}.")


def _unused_backup_path(run: Path, step: int) -> Path:
    path = run / f"model-step-{step}"
    number = 1
    while path.exists():
        number += 1
        path = run / f"model-step-{step}-{number}"
    return path


def _checkpoint_weights(run: Path, step: int) -> dict[str, Tensor]:
    """Return a checkpoint's weights as a model folder stores them, or `{}` if the checkpoint is missing or damaged."""
    try:
        return _without_feature_norms(read_folded_weights(checkpoint_path(run, step)))
    except (DamagedCheckpoint, FileNotFoundError):
        return {}


def _without_feature_norms(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: weight for name, weight in weights.items() if not is_feature_norm(name)}


def _are_same_weights(first: dict[str, Tensor], second: dict[str, Tensor]) -> bool:
    """Compare two sets of weights up to the last bit, which `ScaleFactors.fold` may round differently elsewhere."""
    return first.keys() == second.keys() and all(
        first[name].shape == second[name].shape and torch.allclose(first[name], second[name], rtol=2e-7, atol=0)
        for name in first
    )
