"""This module decides which of a corpus's own splits each row belongs to, and what a build does with each split.

A corpus tells its splits by a column, by lists of files, or by a word such as "test" in an input's name or in the path
of a recording or picture. Rows for which nothing tells a split are trained on.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Literal, NamedTuple

from semdec.errors import SemdecError
from semdec.inputs.input import Input
from semdec.inputs.rows import Row
from semdec.inputs.split_names import HELD_OUT_SPLITS, infer_split, is_split_name
from semdec.terminal import list_some

Use = Literal["train", "val", "ignore"]
"""What a build does with a split. A part of the "train" rows is held out if no rows have the use "val"."""


class SplitHint(NamedTuple):
    """A `SplitHint` is all that a row itself says about its split."""

    stated: str | None = None
    """The split in the row's column, or that of a list which names its file."""
    folders: tuple[str, ...] = ()
    """The splits that the folders on the way to the row's file are named for, outermost first."""
    file_name: str | None = None
    """The split that the row's file is named for."""
    has_file: bool = False


class Subset(NamedTuple):
    """A `Subset` is the rows of one input that have the same hint. Most inputs are a single subset."""

    data_input: Input
    hint: SplitHint


def split_hint(row: Row, data_input: Input) -> SplitHint:
    if not row.media or not row.media.name:
        return SplitHint(row.split)
    file = row.media.content if isinstance(row.media.content, Path) else data_input.source_folder / row.media.name
    folders = _folders_below(file.parent, data_input.source_folder)
    if folders and folders[-1] == row.text.solution:  # the folder is a label, such as "train" beside "bus"
        folders = folders[:-1]
    if data_input.path == data_input.source_folder:  # the input is a whole folder, so it has no name of its own
        folders = (*_own_name(data_input.source_folder), *folders)
    return SplitHint(row.split, tuple(filter(None, map(infer_split, folders))), infer_split(file.stem), has_file=True)


def name_inputs(inputs: list[Input]) -> dict[Input, str | None]:
    """Return the split that each input is named for, by its own name or by the outermost folder that tells."""
    paths = {data_input: Path(os.path.abspath(data_input.path)) for data_input in inputs if data_input.path}
    # A folder that holds all the inputs does not tell them apart.
    common_folder = Path(os.path.commonpath([path.parent for path in paths.values()] or [Path("/")]))
    splits: dict[Input, str | None] = dict.fromkeys(inputs)
    named_splits = defaultdict[Path, set[str]](set)
    for path in paths.values():
        named_splits[path.parent].update(filter(None, [infer_split(path.name)]))
    for data_input, path in paths.items():
        if data_input.path == data_input.source_folder:  # see `split_hint`
            continue
        start = max(common_folder, Path(os.path.abspath(data_input.source_folder)).parent, key=lambda x: len(x.parts))
        by_folder = next(filter(None, map(infer_split, _folders_below(path.parent, start))), None)
        by_name = infer_split(path.name)
        # A folder such as "evaluation_setup" may hold the tables of all the splits.
        is_name_final = by_name in HELD_OUT_SPLITS or (len(named_splits[path.parent]) > 1 and by_folder != "test")
        splits[data_input] = (by_name if is_name_final else None) or by_folder or by_name
    source_names = {data_input.source_folder.name for data_input in inputs}
    if not any(splits.values()) and len(source_names) == 1 and is_split_name(name := source_names.pop()):
        return dict.fromkeys(inputs, infer_split(name))
    return splits


def names_are_final(input_splits: dict[Input, str | None], has_val_source: bool) -> bool:
    """Return whether the inputs' names divide the corpus, so that the paths of their files do not count.

    Karpathy's training table for COCO, for one, has pictures from the folder val2014.
    """
    splits = set(input_splits.values())
    is_divided = len(splits) > 1 and not splits.isdisjoint(HELD_OUT_SPLITS)
    return is_divided or (has_val_source and splits.isdisjoint(HELD_OUT_SPLITS))


def resolve_splits(
    subsets: Collection[Subset], input_splits: dict[Input, str | None], trust_names: bool
) -> dict[Subset, str | None]:
    """Return each subset's split, or None if nothing tells. With `trust_names`, an input's name overrules paths."""
    hints = [
        hint
        for data_input, hint in subsets
        if hint.has_file and not hint.stated and not (trust_names and input_splits[data_input])
    ]
    # A folder that holds all the files does not tell them apart, and a word in only some files' names is chance.
    all_folders = {hint.folders for hint in hints}
    shared_depths = dict.fromkeys(input_splits, _shared_depth(all_folders))
    folders_by_input = defaultdict[Input, set[tuple[str, ...]]](set)
    for data_input, hint in subsets:
        folders_by_input[data_input].add(hint.folders)
    for data_input, folders in folders_by_input.items():
        if all(len(words) > _shared_depth(folders) for words in folders):  # it has splits of its own
            shared_depths[data_input] = _shared_depth(folders)
    file_names_count = all(hint.file_name for hint in hints)
    inputs_with_stated_splits = {data_input for data_input, hint in subsets if hint.stated}

    def resolve(data_input: Input, hint: SplitHint) -> str | None:
        by_input = input_splits[data_input]
        if hint.stated or (trust_names and by_input):
            return hint.stated or by_input
        by_folder = hint.folders[shared_depths[data_input] :]
        by_file_name = hint.file_name if file_names_count else None
        by_shared_folder = hint.folders[-1:] if len(all_folders) == 1 else ()
        # If some rows state their split, a name that all the rows share says nothing about the others.
        by_shared_name = () if data_input in inputs_with_stated_splits else (by_input, *by_shared_folder)
        candidates = *by_folder, by_file_name, *by_shared_name
        return next(filter(None, candidates), None)

    return {subset: resolve(*subset) for subset in subsets}


def _shared_depth(all_folders: set[tuple[str, ...]]) -> int:
    """Return the length of the beginning that all these sequences share."""
    return len(list(takewhile(lambda words: len(set(words)) == 1, zip(*all_folders, strict=False))))


def choose_uses(
    splits: dict[Subset, str | None], only_split: str | None, val_fraction: float | None, has_val_source: bool
) -> dict[Subset, Use]:
    """Decide what becomes of each subset. `only_split` is the flag `--split`."""
    present = set(splits.values())
    meanings: dict[str | None, str] = {"development": "val" if "train" in present else "train"}
    has_val_split = "val" in {meanings.get(split, split) for split in present}
    meanings["eval"] = "test" if has_val_split or only_split == "test" else "val"
    splits = {subset: meanings.get(split, split) for subset, split in splits.items()}
    present = set(splits.values())
    if only_split:
        wanted = {only_split, None} if only_split == "train" else {only_split}
        if present.isdisjoint(wanted):
            raise SemdecError(f"nothing in the input is named for the split {only_split}.", "Leave out --split.")
        return {subset: "train" if split in wanted else "ignore" for subset, split in splits.items()}
    if val_fraction == 1 or len(present) == 1:
        return dict.fromkeys(splits, "train")

    # Rows with no split are for training if a column or a list holds out the others, or if they come from Python.
    rest_is_for_training = any(
        hint.stated or (not data_input.path and not hint.has_file) for data_input, hint in splits
    )
    if "train" not in present and not (None in present and rest_is_for_training):
        held_out = describe_subsets({subset: split for subset, split in splits.items() if split})
        raise SemdecError(
            f"{held_out} may be held-out data, and nothing is named for training.",
            "Name only the training files, or choose one with --split. To train on a file, put `train` in its name.\n"
            "If the folders of recordings or pictures are no splits, pass --columns.split ''.",
        )
    val_use: Use = "ignore" if has_val_source or val_fraction is not None else "val"
    uses: dict[str | None, Use] = {None: "train", "train": "train", "val": val_use, "test": "ignore"}
    return {subset: uses[split] for subset, split in splits.items()}


def describe_subsets(splits: dict[Subset, str | None], whole_inputs: Iterable[Input] = ()) -> str:
    """Name some subsets for a message. An input whose rows have no hints, or are all meant, is given just its name."""
    whole_inputs = set(whole_inputs)
    names = dict.fromkeys(
        f"the {split} rows of {data_input}"
        if split and hint != SplitHint() and data_input not in whole_inputs
        else str(data_input)
        for (data_input, hint), split in splits.items()
    )
    return list_some(list(names))


@lru_cache(maxsize=4096)
def _absolute_folders_below(folder: str, start: str) -> tuple[str, ...]:
    return tuple(name for name in Path(os.path.relpath(folder, start)).parts if name != "..")


def _folders_below(folder: Path, start: Path) -> tuple[str, ...]:
    """Return the names on the way to a folder, from the deepest folder that it shares with `start`."""
    return _absolute_folders_below(os.path.abspath(folder), os.path.abspath(start))


def _own_name(folder: Path) -> tuple[str, ...]:
    """Return a folder's name as the user wrote it, which is none for "." and ".."."""
    return () if folder.name in ("", "..") else (folder.name,)
