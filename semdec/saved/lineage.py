"""A model's lineage is the data that it has trained on, in its own run and in every run behind its `--init_from`.

A new run stores the fingerprints of its ancestors' data in its checkpoints and models, and leaves their paths in the
path cache. So it still knows them when an ancestor's folder has been moved, deleted or trained again.
"""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import yaml

from semdec.batches.mixture_fingerprint import MixtureFingerprint
from semdec.errors import SemdecError
from semdec.saved.model_folder import LOCK_FILE, SETTINGS_FILE, ModelFolder
from semdec.saved.path_cache import anonymize_path, recall_paths, remember_paths

_UNKNOWN = "unknown"
"""This stands for the data of an ancestor that cannot be traced. No shard set has it as its fingerprint."""


class Lineage(NamedTuple):
    """A `Lineage` lists the data that a model has trained on, and the places where that data may be."""

    fingerprints: list[str]
    """The fingerprint of each mixture. None of them has trained on a problem that one of its own sets holds out."""
    shard_paths: list[str]


def trace_lineage(model: ModelFolder) -> Lineage:
    """Return the lineage of a model, which includes the data of its own run."""
    fingerprints: list[str] = []
    shard_paths: list[str] = []
    visited = set()
    while True:
        info = model.info
        visited.add(model.path.resolve())
        if info.excludes_held_out:
            fingerprints.append(info.fingerprint)
        else:  # The run has trained on each set in full, as if there had been a run for each.
            fingerprints += MixtureFingerprint.parse(info.fingerprint).prefixes()
        shard_paths += model.candidate_shard_paths()
        if info.ancestors:
            fingerprints += info.ancestors
            shard_paths += recall_paths(model.path.parent, _cache_key(info.ancestors))
        if info.ancestors or not info.config.init_from:
            break
        parent = _open_unrecorded_parent(model, info.config.init_from)
        if not parent or parent.path.resolve() in visited:
            fingerprints.append(_UNKNOWN)
            break
        model = parent
    return Lineage(list(dict.fromkeys(fingerprints)), list(dict.fromkeys(shard_paths)))


def record_ancestors(run: Path, init_from: Path) -> list[str]:
    """Return the fingerprints of all that the model at `init_from` has trained on, and cache their paths for `run`."""
    lineage = trace_lineage(ModelFolder(init_from))
    remember_paths(run, _cache_key(lineage.fingerprints), lineage.shard_paths)
    return lineage.fingerprints


def _cache_key(ancestors: list[str]) -> str:
    return f"ancestors {' '.join(ancestors)}"


def _open_unrecorded_parent(model: ModelFolder, init_from: str) -> ModelFolder | None:
    """Open the parent of a model that records only its `--init_from` path, or return None if it is not there."""
    run = model.path.absolute().parent
    path = _working_folder(run, model.info.config.out) / _full_path(run, init_from)
    if not os.path.exists(path):
        return None
    with suppress(SemdecError, OSError):
        parent = ModelFolder(path)
        return None if _began_after(parent.path.parent, run) else parent
    return None


def _full_path(run: Path, init_from: str) -> str:
    """Return the path that a model folder has anonymized, if the run's settings still have it."""
    with suppress(OSError, yaml.YAMLError, KeyError, TypeError):
        path = yaml.safe_load((run / SETTINGS_FILE).read_bytes())["init_from"]
        if anonymize_path(path) == init_from:
            return path
    return init_from


def _working_folder(run: Path, out: str) -> Path:
    """Return the folder from which the relative path `out` leads to the run, or else the current folder."""
    out_parts = Path(out).parts
    is_in_place = run.parts[len(run.parts) - len(out_parts) :] == out_parts
    return Path(*run.parts[: len(run.parts) - len(out_parts)]).absolute() if is_in_place else Path.cwd()


def _began_after(run: Path, other_run: Path) -> bool:
    """Return whether a run is known to have begun after another, so that it cannot be that run's parent."""
    with suppress(OSError):
        return (run / LOCK_FILE).stat().st_mtime > (other_run / LOCK_FILE).stat().st_mtime
    return False
