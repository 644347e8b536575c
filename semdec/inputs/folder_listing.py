"""This module lists the files of a folder that may be part of a user's data."""

import os
from collections.abc import Iterator
from pathlib import Path

from semdec.shards.manifest import BUILD_STATE

_IGNORED_FOLDERS = "__MACOSX", "__pycache__"
_IGNORED_FILES = "dataset_info.json", "dataset_infos.json"


def list_files(folder: Path) -> list[Path]:
    """Return the files in a folder and its subfolders, sorted. Hidden files and shard sets are left out."""
    return sorted(_walk(folder, ancestors=()), key=lambda file: file.parts)


def is_listed(file: Path) -> bool:
    """Return whether `list_files` would give a file that a glob has matched."""
    return file.name not in _IGNORED_FILES and file.is_file() and not (file.parent / BUILD_STATE).exists()


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    real_folder = folder.resolve()
    if real_folder in ancestors or (folder / BUILD_STATE).exists():  # a link to a folder above it would never end
        return
    with os.scandir(folder) as entries:
        visible_entries = [entry for entry in entries if not entry.name.startswith(".")]
    for entry in visible_entries:
        if entry.is_dir():
            if entry.name not in _IGNORED_FOLDERS and os.access(entry.path, os.R_OK | os.X_OK):
                yield from _walk(folder / entry.name, (*ancestors, real_folder))
        elif entry.name not in _IGNORED_FILES:
            yield folder / entry.name
