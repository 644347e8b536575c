"""What stands for a commit where a model is a folder: a hash of its files."""

import json
from collections.abc import Callable
from pathlib import Path

import xxhash

from semdec.errors import SemdecError, summary

ORIGIN = "origin.txt"
"""In an exported copy of a model: the hash of the copy, and the revision that it is a copy of."""


def adapter_of(folder: Path) -> Path | None:
    return path if folder.is_absolute() and (path := folder / "adapter_config.json").is_file() else None


def folder_revisions(folder: Path, commit_of: Callable[[str], str]) -> list[str]:
    """Each covers more than the one before, and a stored set may have any: the weights and the code, then an adapter's
    base, then the settings and modules of sentence-transformers. Last is that of a whole copy's original."""
    found = _of_weights(folder.absolute(), commit_of)
    if (folder / "modules.json").is_file():
        found.append(_hashed(folder, "*.json", "*.jinja", "[0-9]*_*/*.json", "[0-9]*_*/*.safetensors", first=found[-1]))
    origin = (folder / ORIGIN).read_text(errors="replace").split() if (folder / ORIGIN).is_file() else []
    return found + origin[1:2] if origin[:1] == found[-1:] else found


def mark_as_copy(folder: Path, revision: str) -> None:
    (folder / ORIGIN).write_text(f"{folder_revisions(folder, str)[-1]} {revision}\n")


def _of_weights(folder: Path, commit_of: Callable[[str], str]) -> list[str]:
    own = _hashed(folder, "*.safetensors", "*.py", "config.json")
    if not (adapter := adapter_of(folder)):
        return [own]
    try:
        base = json.loads(adapter.read_bytes())["base_model_name_or_path"]
    except (ValueError, KeyError, TypeError) as error:
        raise SemdecError(f"{adapter} names no base model: {summary(error)}.", "Save the adapter again.") from error
    if (folder / "config.json").exists():
        theirs = ""
    else:
        theirs = _of_weights(Path(base).absolute(), commit_of)[-1] if Path(base).is_dir() else commit_of(base)
    return [own, xxhash.xxh3_128_hexdigest(adapter.read_bytes() + (own + theirs).encode())]


def _hashed(folder: Path, *patterns: str, first: str = "") -> str:
    digest = xxhash.xxh3_128(first.encode())
    for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
        with path.open("rb") as file:
            while chunk := file.read(1 << 24):
                digest.update(chunk)
    return digest.hexdigest()
