"""This module reads recordings or pictures that have no texts, as a table with the columns `file_name` and `label`.

A file's label is the name of its folder.
"""

import logging
from collections.abc import Iterator
from pathlib import Path

from semdec.errors import SemdecError, pluralize
from semdec.inputs.columns import Columns
from semdec.inputs.rows import Row, read_rows
from semdec.inputs.split_names import HELD_OUT_SPLITS, infer_split, is_split_name
from semdec.inputs.transcripts import file_media
from semdec.terminal import list_some

log = logging.getLogger("semdec")


def read_label_folders(files: list[Path], root: Path, columns: Columns) -> Iterator[Row]:
    records = (
        (str(file), {"file_name": file_media(file, root, str(file)), "label": file.parent.name}) for file in files
    )
    return read_rows(records, columns, str(root))


def select_labelled_files(files: list[Path], root: Path) -> list[Path]:
    """Return the files whose folder is a label, or raise if the folders cannot be labels.

    A folder among labels is a label, whatever its name. Where the labels are inside a folder for training, the files
    that are in no label of some split are left out, such as a competition's unlabelled test files.
    """
    folders = {file.parent.relative_to(root) for file in files}
    split_folders = {folder for folder in folders if any(map(infer_split, folder.parent.parts))}
    if any(infer_split(name) == "train" for folder in split_folders for name in folder.parent.parts):
        labelled_files = [file for file in files if file.parent.relative_to(root) in split_folders]
        other_folders = sorted(folders - split_folders)
        for folder in other_folders:
            if infer_split(folder.name) == "train":
                raise no_labels_error(root, f"the files in {root / folder} are in no label's folder")
        if other_folders:
            count = pluralize(len(files) - len(labelled_files), "file")
            log.info(f"Leaving out {count} in no label of any split: {list_some([root / x for x in other_folders])}")
        files, folders = labelled_files, split_folders

    labels = {folder.name for folder in folders}
    if Path() in folders:
        loose_file = next(file for file in files if file.parent == root)
        raise no_labels_error(root, f"{loose_file} is in no label's folder")
    if len(labels) == 1:
        raise no_labels_error(root, f"all its files would have the label {labels.pop()!r}")
    split_names = {infer_split(label) for label in labels if is_split_name(label)}
    if all(map(infer_split, labels)) or ("train" in split_names and split_names & set(HELD_OUT_SPLITS)):
        raise no_labels_error(root, "its folders are named for splits, and not for labels")
    return files


def no_labels_error(root: Path, cause: str, other_remedy: str = "Or give each label a folder.") -> SemdecError:
    return SemdecError(
        f"{root} has no texts that can be read, and {cause}.",
        f"Write a metadata.csv there, with the columns file_name and text. {other_remedy}",
    )
