"""This module reads a folder of recordings or pictures, organized as for `datasets`' audiofolder and imagefolder."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from semdec.errors import SemdecError
from semdec.inputs.columns import Columns
from semdec.inputs.media import media_kind
from semdec.inputs.rows import Record, Row, read_rows
from semdec.inputs.split_names import infer_split, is_split_name


@dataclass(frozen=True)
class MediaFolder:
    """A `MediaFolder` is a folder with the recordings or pictures of one split.

    Their solutions are in `metadata_file`. Without that file, each one's solution is the name of its parent folder.
    """

    path: Path
    metadata_file: Path | None = None
    """A table in the parent folder that has the rows of all the splits."""

    def __str__(self) -> str:
        return str(self.path)

    def iter_files(self) -> Iterator[Path]:
        """Yield the recordings and pictures in this folder and its subfolders, sorted, and skip hidden ones."""
        for folder, subfolders, file_names in os.walk(self.path, followlinks=True):
            subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__")))
            for name in sorted(file_names):
                if media_kind(name) and not name.startswith("."):
                    yield Path(folder, name)

    def contains(self, row: Row) -> bool:
        """Return whether a row of `metadata_file` belongs to this split.

        A row whose file is in none of the splits' folders belongs to the training split.
        """
        top_folder = os.path.normpath(row.media.name).partition(os.sep)[0] if row.media else ""
        if is_split_name(top_folder) and self.path.with_name(top_folder).is_dir():
            return top_folder == self.path.name
        return infer_split(self.path.name) == "train"


def find_media_folders(folder: Path, data_files: list[Path]) -> list[MediaFolder]:
    """Return a `MediaFolder` for each split of a folder, or [] if its `data_files` should be read directly instead.

    `data_files` are all the JSON, CSV and Parquet files in the folder and its subfolders.
    """
    split_folders = sorted(path for path in folder.iterdir() if path.is_dir() and is_split_name(path.name))
    if data_files:
        metadata_file = data_files[0]
        is_shared_metadata = data_files == [folder / metadata_file.name] and metadata_file.stem.lower() == "metadata"
        train_folders = [path for path in split_folders if infer_split(path.name) == "train"]
        if not is_shared_metadata or len(train_folders) != 1:
            return []
        candidates = [MediaFolder(path, metadata_file) for path in split_folders]
    else:
        candidates = [MediaFolder(path) for path in split_folders or [folder]]
    return [candidate for candidate in candidates if any(candidate.iter_files())]


def read_label_folders(folder: MediaFolder, columns: Columns) -> Iterator[Row]:
    """Read a folder that has no metadata file, as a table with the columns `file_name` and `label`."""
    return read_rows(_label_records(folder, columns), columns, str(folder))


def _label_records(folder: MediaFolder, columns: Columns) -> Iterator[Record]:
    label_folders: set[Path] = set()
    for file in folder.iter_files():
        if columns.needs_solution and file.parent not in label_folders:
            if file.parent == folder.path:
                raise _no_labels_error(folder, f"{file} is in no label's folder")
            if text_file := next(file.parent.glob("*.txt"), None):
                raise _no_labels_error(folder, f"{text_file} may hold texts, so that its folder's name is no label")
            label_folders.add(file.parent)
        yield str(file), {"file_name": str(file.relative_to(folder.path)), "label": file.parent.name}
    labels = {path.name for path in label_folders}
    if len(labels) == 1:
        raise _no_labels_error(folder, f"all its files would have the label {labels.pop()!r}")


def _no_labels_error(folder: MediaFolder, cause: str) -> SemdecError:
    return SemdecError(
        f"{folder} has no metadata.csv, and {cause}.",
        "Write a metadata.csv there, with the columns file_name and text. Or give each label a folder.",
    )
