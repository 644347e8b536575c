"""This module defines `Input`, which is one thing to read rows from, such as a file."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from semdec.inputs.columns import Columns
from semdec.inputs.rows import Row
from semdec.shards.samples import text_hash

Reader = Callable[[Columns], Iterator[Row]]


@dataclass(frozen=True, eq=False)
class Input:
    """An `Input` is a table, a pair of files, a folder of small files, a data set or rows in memory."""

    name: str
    """What messages call it."""
    read: Reader
    """A function that returns an iterator over the rows. A row may lack its problem or its solution."""
    version: Callable[[], object]
    """A function that returns a JSON value which changes when the content does, without reading that content."""
    path: Path | None = None
    """The file or the folder whose name may tell the input's split. Rows in memory have none."""
    source_folder: Path = Path()
    """The folder that the user named, or the one that holds what they named. No name above it tells a split."""
    has_matrix: bool = False
    """Whether the input is MATRIX.npy+TEXTS."""

    def __str__(self) -> str:
        return self.name


def files_version(files: Iterable[Path]) -> int:
    """Hash the names, sizes and modification times of those files that exist."""
    statuses = ((file, file.stat()) for file in files if file.exists())
    return text_hash(ascii([(str(file), status.st_size, status.st_mtime_ns) for file, status in statuses]))
