"""Rows from a folder of recordings or pictures, in the layouts of `datasets`' audiofolder and imagefolder."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from semdec.errors import SemdecError
from semdec.inputs.columns import Columns, split_named
from semdec.inputs.media import kind_of
from semdec.inputs.rows import Row, read_rows


@dataclass(frozen=True)
class MediaFolder:
    """One split's files. Their texts are in a table, or else are the names of their own folders."""

    path: Path
    table: Path | None = None
    """One that lies beside the splits' folders, and has the rows of them all."""

    def __str__(self) -> str:
        return str(self.path)

    def files(self) -> Iterator[Path]:
        """In order of name, and without hidden ones."""
        for folder, inner, names in os.walk(self.path, followlinks=True):
            inner[:] = sorted(name for name in inner if not name.startswith((".", "__")))
            yield from (Path(folder, name) for name in sorted(names) if kind_of(name) and not name.startswith("."))

    def owns(self, row: Row) -> bool:
        """Of the `table`'s rows. Those that are in no split's folder are the training split's."""
        top = os.path.normpath(row.media.name).partition(os.sep)[0] if row.media else ""
        is_in_a_split = split_named(top, whole=True) and self.path.with_name(top).is_dir()
        return top == self.path.name if is_in_a_split else split_named(self.path.name) == "train"


def media_folders(folder: Path, tables: list[Path]) -> list[MediaFolder]:
    """What stands for the folder, given the files with columns in it. Empty if those can be read as they are."""
    splits = sorted(inner for inner in folder.iterdir() if inner.is_dir() and split_named(inner.name, whole=True))
    if tables:
        has_all = tables == [folder / tables[0].name] and tables[0].stem.lower() == "metadata"
        parts = [MediaFolder(split, tables[0]) for split in splits] if has_all else []
        has_one_train = [split_named(split.name) for split in splits].count("train") == 1
        return [part for part in parts if any(part.files())] if has_one_train else []
    return [part for part in map(MediaFolder, splits or [folder]) if any(part.files())]


def read_labelled(folder: MediaFolder, columns: Columns) -> Iterator[Row]:
    """With the columns `file_name` and `label`."""

    def no_texts(cause: str) -> SemdecError:
        remedy = "Write a metadata.csv there, with the columns file_name and text. Or give each label a folder."
        return SemdecError(f"{folder} has no metadata.csv, and {cause}.", remedy)

    def records() -> Iterator[tuple[str, dict[str, str]]]:
        labelled = set[Path]()
        for file in folder.files():
            if columns.needs_solution and file.parent not in labelled:
                if file.parent == folder.path:
                    raise no_texts(f"{file} is in no label's folder")
                if notes := next(file.parent.glob("*.txt"), None):
                    raise no_texts(f"{notes} may hold texts, so that its folder's name is no label")
                labelled.add(file.parent)
            yield str(file), {"file_name": str(file.relative_to(folder.path)), "label": file.parent.name}
        if len({parent.name for parent in labelled}) == 1:
            raise no_texts(f"all its files would have the label {labelled.pop().name!r}")

    return read_rows(records(), columns, str(folder))
