"""The path cache remembers where a model's shards and its local encoder are on this machine.

A model folder is meant for sharing, so it has no absolute paths. They are stored in the run's folder, and also in the
user's cache folder, where copies of the model on the same machine find them.
"""

import json
import os
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from semdec.files import user_cache_dir, write_atomically

_MAX_EARLIER_PATHS = 32


def remember_paths(run: Path, key: str, paths: list[str]) -> None:
    """Store `paths` under `key`, ahead of the earlier paths that still exist."""
    for file in _cache_files(run, key):
        with suppress(OSError):  # The home folder may be read-only.
            file.parent.mkdir(parents=True, exist_ok=True)
            earlier_paths = [path for path in _read_paths(file) if path not in paths and os.path.exists(path)]
            write_atomically(file, json.dumps(paths + earlier_paths[:_MAX_EARLIER_PATHS]))


def recall_paths(run: Path, key: str) -> list[str]:
    """Return the paths stored under `key` in the run's folder and then in the user's cache, each newest first."""
    return [path for file in _cache_files(run, key) for path in _read_paths(file)]


def anonymize_path(path: str) -> str:
    """Reduce a URL, or a path that reveals the machine's folders, to its last component and a hash of the whole."""
    is_private = Path(path).is_absolute() or "://" in path or ".." in Path(path).parts
    if not is_private:
        return path
    return f"{Path(path).name}@{xxh3_64_hexdigest(path.encode())[:8]}"


def shards_key(data: str, fingerprint: str) -> str:
    """Return the cache key of a run's shard sets.

    The key includes the path, because shard sets with the same fingerprint may store different features.
    """
    return f"{anonymize_path(data)} {fingerprint}"


def _read_paths(file: Path) -> list[str]:
    with suppress(OSError, ValueError, TypeError):
        return [str(path) for path in json.loads(file.read_bytes())]
    return []


def _cache_files(run: Path, key: str) -> list[Path]:
    name = f"{xxh3_64_hexdigest(key.encode())}.json"
    return [run / ".places" / name, user_cache_dir() / "places" / name]
