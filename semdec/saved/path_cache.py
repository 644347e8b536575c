"""Where a model's shards and its local encoder lie. A model folder is for sharing, so it has no absolute path.

Those are kept in the run's folder, and in the user's cache for copies of the model on this machine.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from semdec.files import user_cache, write_atomically

_MOST = 32


def remember(run: Path, key: str, places: list[str]) -> None:
    for file in _files(run, key):
        with suppress(OSError):  # a home folder may be read-only
            file.parent.mkdir(parents=True, exist_ok=True)
            earlier = [place for place in _read(file) if place not in places and os.path.exists(place)]
            write_atomically(file, json.dumps(places + earlier[:_MOST]))


def recall(run: Path, key: str) -> list[str]:
    """What the run and then the cache remember, the latest first."""
    return [place for file in _files(run, key) for place in _read(file)]


def without_folders(path: str) -> str:
    """A path that tells of the machine keeps its last name, and a hash that tells it from others."""
    is_private = Path(path).is_absolute() or "://" in path or ".." in Path(path).parts
    return f"{Path(path).name}@{xxh3_64_hexdigest(path.encode())[:8]}" if is_private else path


def shards_key(data: str, fingerprint: str) -> str:
    """Sets of one fingerprint may differ in what they store."""
    return f"{without_folders(data)} {fingerprint}"


def _read(file: Path) -> list[str]:
    with suppress(OSError, ValueError, TypeError):
        return list(map(str, json.loads(file.read_bytes())))
    return []


def _files(run: Path, key: str) -> list[Path]:
    name = f"{xxh3_64_hexdigest(key.encode())}.json"
    return [run / ".places" / name, user_cache() / "places" / name]
