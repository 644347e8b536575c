"""Revisions, which identify the exact files of a pretrained model.

A hub model's revision is its commit. A local folder's revision is a hash of its files.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import xxhash

from semdec.errors import SemdecError, first_line

ORIGIN_FILE = "origin.txt"
"""The file in an exported copy of a model that holds the copy's hash and the revision of the original."""


class Revision(NamedTuple):
    """A parsed revision. Its stored form is its parts joined by "+"."""

    model: str
    """The commit or the hash of the model's files."""
    code_commits: tuple[str, ...] = ()
    """The commit of each other repository that the model takes remote code from, ordered by repository name."""

    @staticmethod
    def parse(text: str) -> "Revision":
        model, *code_commits = text.split("+")
        return Revision(model, tuple(code_commits))

    def __str__(self) -> str:
        return "+".join([self.model, *self.code_commits])


def peft_adapter_config(folder: Path) -> Path | None:
    """Return the adapter's configuration file if this is the absolute path of a PEFT adapter."""
    path = folder / "adapter_config.json"
    return path if folder.is_absolute() and path.is_file() else None


def folder_revisions(folder: Path, latest_commit: Callable[[str], str]) -> list[str]:
    """Return every revision that a shard set may have recorded for this folder. A new set records the last one.

    Each hash covers more than the one before: the weights and the code, then an adapter's base model, then the
    settings and modules of sentence-transformers. An unchanged exported copy also has the revision of its original.
    """
    revisions = _weight_revisions(folder.absolute(), latest_commit)
    if (folder / "modules.json").is_file():
        patterns = "*.json", "*.jinja", "[0-9]*_*/*.json", "[0-9]*_*/*.safetensors"
        revisions.append(_hash_files(folder, patterns, prefix=revisions[-1]))
    if (folder / ORIGIN_FILE).is_file():
        recorded = (folder / ORIGIN_FILE).read_text(errors="replace").split()
        if len(recorded) > 1 and recorded[0] == revisions[-1]:
            revisions.append(recorded[1])
    return revisions


def mark_as_copy(folder: Path, revision: str) -> None:
    """Record in an exported folder that it is a copy of the model with this revision."""
    copy_hash = folder_revisions(folder, latest_commit=str)[-1]
    (folder / ORIGIN_FILE).write_text(f"{copy_hash} {revision}\n")


def _weight_revisions(folder: Path, latest_commit: Callable[[str], str]) -> list[str]:
    weights_hash = _hash_files(folder, ("*.safetensors", "*.py", "config.json"))
    adapter = peft_adapter_config(folder)
    if not adapter:
        return [weights_hash]
    try:
        base = json.loads(adapter.read_bytes())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError) as error:
        raise SemdecError(f"{adapter} names no base model: {first_line(error)}.", "Save the adapter again.") from error
    if (folder / "config.json").exists():  # the base model is in this folder too
        base_revision = ""
    elif Path(base).is_dir():
        base_revision = _weight_revisions(Path(base).absolute(), latest_commit)[-1]
    else:
        base_revision = latest_commit(base)
    return [weights_hash, xxhash.xxh3_128_hexdigest(adapter.read_bytes() + (weights_hash + base_revision).encode())]


def _hash_files(folder: Path, patterns: tuple[str, ...], prefix: str = "") -> str:
    digest = xxhash.xxh3_128(prefix.encode())
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        with path.open("rb") as file:
            while chunk := file.read(1 << 24):
                digest.update(chunk)
    return digest.hexdigest()
