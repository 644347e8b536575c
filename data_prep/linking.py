"""Shard sets on one disk share their embedding matrix through hard links, because it can outweigh all their samples.

Each set still has the file under its own name, so it stays whole when it is copied, or when the others are deleted.
No build changes a file in place.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from semdec.files import atomic_replace
from semdec.shards.manifest import BUILD_STATE
from semdec.shards.storage import Location


def nearby_sets(out: str, like: str | None) -> Iterator[Path]:
    """Yield the local folders that may have the same embedding matrix: the `--like` set, and the sets beside `out`."""
    if like and (like_folder := Location(like).local):
        yield like_folder
    if out_folder := Location(out).local:
        with suppress(OSError):
            yield from (state.parent for state in out_folder.absolute().parent.glob(f"*/{BUILD_STATE}"))


def link_to_copy(path: Path, content: bytes, folders: Iterable[Path]) -> bool:
    """Make `path` a hard link to a file of this user with its name and this content. Return whether one was found."""
    for folder in folders:
        with suppress(OSError):  # the folder may lack the file, or be on another file system
            copy = (folder / path.name).resolve()
            status = copy.stat()
            if (status.st_size, status.st_uid) == (len(content), os.getuid()) and copy.read_bytes() == content:
                with atomic_replace(path) as partial:
                    partial.hardlink_to(copy)
                return True
    return False
