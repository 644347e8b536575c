"""This module defines `Corpus`, which streams the rows of all a build's inputs and assigns each row to a split."""

import json
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest

from data_prep.config import DEFAULT_VAL_FRACTION, BuildConfig
from data_prep.groups import choose_held_out_groups
from data_prep.like import LikeTarget
from semdec.errors import SemdecError
from semdec.inputs.columns import Columns
from semdec.inputs.data_sources import Input, find_inputs, has_matrix, input_version, read_input
from semdec.inputs.in_memory import InMemoryInput
from semdec.inputs.pipes import spool_if_pipe
from semdec.inputs.rows import Row
from semdec.inputs.split_names import infer_split
from semdec.shards.samples import text_hash
from semdec.shards.split import isin_sorted

log = logging.getLogger("semdec")

MAX_ITEMS_LOGGED = 8
"""The maximum number of items that a log message lists."""


class _CorpusInput(NamedTuple):
    """A `_CorpusInput` is an input together with the fraction of its rows that go to validation."""

    data_input: Input
    val_fraction: float

    @property
    def fixed_split(self) -> str | None:
        """The split that all the input's rows go to, or None if they are divided between both splits."""
        if self.val_fraction == 0:
            return "train"
        return "val" if self.val_fraction == 1 else None


class _InputSelection(NamedTuple):
    """An `_InputSelection` says which inputs a build reads for training, reads for validation, and ignores."""

    train: list[Input]
    val: list[Input]
    ignored: list[Input]


class Corpus:
    """A `Corpus` is the ordered sequence of a build's rows, each assigned to the "train" or the "val" split.

    It skips the rows that lack a problem or a solution. It holds no rows in memory: every pass reads the inputs again.
    """

    columns: Columns
    """The settings by which the inputs are read."""
    inherited_splits: dict[str, np.ndarray]
    """The sorted problem hashes of each split of the --like data set. A problem that is listed keeps that split."""
    val_groups: set[str] | None
    """The groups that go to validation, once `choose_val_groups` has run. This is None without --columns.group."""

    def __init__(
        self, sources: Sequence[str | InMemoryInput], config: BuildConfig, like: LikeTarget | None, cleanup: ExitStack
    ) -> None:
        self._val_fraction = DEFAULT_VAL_FRACTION if config.val_fraction is None else config.val_fraction
        selection = _select_inputs(sources, config, cleanup)
        # A part of each training input is held out only if there are no separate validation inputs.
        held_out_fraction = 0 if selection.val else self._val_fraction
        self._inputs = [_CorpusInput(data_input, held_out_fraction) for data_input in selection.train]
        self._inputs += [_CorpusInput(data_input, val_fraction=1) for data_input in selection.val]
        self._ignored_inputs = selection.ignored

        self.columns = _resolve_columns(selection.train + selection.val, config, like)
        self.inherited_splits = like.problems() if like and 0 < self._val_fraction < 1 else {}
        self.val_groups = None

    def __len__(self) -> int:
        """Return the number of inputs, not of rows."""
        return len(self._inputs)

    def cache_key(self) -> str:
        """Return a hash that changes with the inputs' names and content, and with how they are read and split."""
        versions = [input_version(corpus_input.data_input) for corpus_input in self._inputs]
        description = json.dumps([asdict(self.columns), self._inputs, versions], default=str)
        inherited_bytes = b"".join(problem_hashes.tobytes() for problem_hashes in self.inherited_splits.values())
        return xxh3_64_hexdigest(description.encode() + inherited_bytes)

    def log_inputs(self) -> None:
        """Log what each input is used for, and warn if a training input is named like held-out data."""
        train = [data_input for data_input, val_fraction in self._inputs if val_fraction != 1]
        val = [data_input for data_input, val_fraction in self._inputs if val_fraction == 1]
        if train:
            log.info(f"Reading: {_format_inputs(train)}")
        if val:
            log.info(f"Reading for validation: {_format_inputs(val)}")
        if self._ignored_inputs:
            log.info(f"Leaving out as held-out data: {_format_inputs(self._ignored_inputs)}")
        # Such an input is trained on only if all the inputs have such names. See `_apply_split_names`.
        by_split = _group_by_split_name(train)
        if named_held_out := by_split["val"] + by_split["test"]:
            log.warning(
                f"{_format_inputs(named_held_out)} will be trained on.\n"
                "If that is not meant, name only the training files."
            )

    def choose_val_groups(self) -> list[str] | None:
        """Choose, store and return the groups that go to validation. Without --columns.group, return None.

        This reads all the rows, because the choice depends on the size of each group.
        """
        if not self.columns.group:
            return None
        groups = choose_held_out_groups(self._iter_row_groups(), self._val_fraction)
        self.val_groups = set(groups)
        return groups

    def iter_input_rows(self, number: int, counts: Counter[str], start: int = 0) -> Iterator[tuple[str, Row]]:
        """Yield (split, row) for the input at index `number`, beginning with its row `start`.

        `counts` is updated for the rows that are skipped or need a mention in the build's summary. The media files of
        the rows before `start` are not opened, unless their hashes must be looked up in the --like data set.
        """
        corpus_input = self._inputs[number]
        rows = self._iter_complete_rows(corpus_input.data_input, counts)
        if corpus_input.fixed_split == "train":
            rows = self._skip_inherited_val_rows(rows, counts)
        for row in islice(rows, start, None):
            yield self._assign_split(row, corpus_input), row

    def iter_rows(self, start: int, input_rows: list[int]) -> Iterator[tuple[str, Row]]:
        """Yield (split, row) for all the inputs, beginning with row `start` of the corpus.

        `input_rows` gives the number of rows in each input, so the inputs that end before `start` are not opened.
        """
        for index, row_count in enumerate(input_rows):
            if start < row_count:
                yield from self.iter_input_rows(index, Counter(), start)
            start = max(0, start - row_count)

    def _iter_complete_rows(self, data_input: Input, counts: Counter[str]) -> Iterator[Row]:
        """Yield the rows of an input that have both a problem and a solution, and count the others as skipped."""
        for row in read_input(data_input, self.columns):
            if row.counter_name:
                counts[row.counter_name] += 1
            if row.has_problem(self.columns) and row.text.solution:
                yield row
            else:
                counts["skipped"] += 1

    def _skip_inherited_val_rows(self, rows: Iterator[Row], counts: Counter[str]) -> Iterator[Row]:
        """Skip the rows of a training-only input whose problem is in the --like data set's validation split.

        They must not be trained on, and they cannot go to validation either, because other inputs make up that split.
        """
        for row in rows:
            if self._inherited_split(row) == "val":
                counts["held_out"] += 1
            else:
                yield row

    def _iter_row_groups(self) -> Iterator[tuple[str, str | None]]:
        """Yield each row's group, and its split if its input or the --like data set already decides that."""
        for corpus_input in self._inputs:
            for row in self._iter_complete_rows(corpus_input.data_input, Counter()):
                if not row.group:
                    raise SemdecError(
                        f"{row.location} has no value in {self.columns.group!r}.", "Give each row its group."
                    )
                yield row.group, corpus_input.fixed_split or self._inherited_split(row)

    def _assign_split(self, row: Row, corpus_input: _CorpusInput) -> str:
        """Return a row's split. The first of these decides: its input, its group, the --like data set, its hash."""
        if fixed_split := corpus_input.fixed_split:
            return fixed_split
        if self.val_groups is not None:
            return "val" if row.group in self.val_groups else "train"
        if inherited_split := self._inherited_split(row):
            return inherited_split
        # Splitting by the problem's hash keeps all the rows with the same problem in one split.
        return "val" if row.problem_hash < corpus_input.val_fraction * 2**64 else "train"

    def _inherited_split(self, row: Row) -> str | None:
        """Return the split that has this row's problem in the --like data set, or None."""
        for split, problem_hashes in self.inherited_splits.items():
            if isin_sorted(np.array(row.problem_hash, np.uint64), problem_hashes):
                return split
        return None


def row_hash(split: str, row: Row) -> int:
    """Return a 64-bit hash of a row's split, its texts, and its media or precomputed features."""
    parts = [split, row.text.problem, row.text.thinking, row.text.solution]
    if row.non_text_problem:
        parts.append(str(row.non_text_problem.digest))
    return text_hash("\0".join(parts))


def _select_inputs(
    data_sources: Sequence[str | InMemoryInput], config: BuildConfig, cleanup: ExitStack
) -> _InputSelection:
    """Find the inputs of the data sources and of --val, and decide what each one is used for."""
    train = _expand_data_sources(data_sources, config.columns, cleanup)
    val = _expand_data_sources([config.val], config.columns, cleanup) if config.val else []
    # A glob such as *.jsonl also matches the --val file. That file is trained on only if there is no other input.
    resolved_val = {_resolve_path(data_input) for data_input in val}
    train = [data_input for data_input in train if _resolve_path(data_input) not in resolved_val] or train
    return _apply_split_names(train, val, config.val_fraction)


def _expand_data_sources(
    data_sources: Sequence[str | InMemoryInput], columns: Columns, cleanup: ExitStack
) -> list[Input]:
    inputs: list[Input] = []
    for data_source in data_sources:
        if isinstance(data_source, str):
            inputs += find_inputs(spool_if_pipe(data_source, columns, cleanup))
        else:
            inputs.append(data_source)
    return inputs


def _resolve_path(data_input: Input) -> Input:
    return data_input.resolve() if isinstance(data_input, Path) else data_input


def _apply_split_names(train: list[Input], val: list[Input], val_fraction: float | None) -> _InputSelection:
    """Remove the inputs that are named like held-out data, such as dev.jsonl and test.jsonl, from `train`.

    Those named for validation become the validation inputs, unless --val or --val_fraction was passed. The rest are
    ignored. Nothing is removed if all the inputs have such names, or if all the rows go to validation anyway.
    """
    by_split = _group_by_split_name(train)
    held_out = by_split["val"] + by_split["test"]
    if val_fraction == 1 or not held_out or len(held_out) == len(train):
        return _InputSelection(train, val, ignored=[])
    if not by_split["train"]:
        raise SemdecError(
            f"{_format_inputs(held_out)} may be held-out data, and no file is named for training.",
            "Name only the training files. To train on this one too, put `train` in its name.",
        )
    held_out_set = set(held_out)
    train = [data_input for data_input in train if data_input not in held_out_set]
    if val or val_fraction is not None:
        return _InputSelection(train, val, ignored=by_split["test"] + by_split["val"])
    return _InputSelection(train, val=by_split["val"], ignored=by_split["test"])


def _group_by_split_name(inputs: list[Input]) -> dict[str | None, list[Input]]:
    """Group the inputs by the split that their names suggest: "train", "val", "test" or None."""
    by_split: dict[str | None, list[Input]] = {"train": [], "val": [], "test": [], None: []}
    for data_input in inputs:
        by_split[_suggested_split(data_input, inputs)].append(data_input)
    return by_split


def _suggested_split(data_input: Input, all_inputs: list[Input]) -> str | None:
    """Infer an input's split from its name, or else from its folder's name."""
    if isinstance(data_input, InMemoryInput):
        return "train"
    path = Path(str(data_input))
    if split := infer_split(path.name):
        return split
    # A folder that holds both the first and the last input does not tell the inputs apart, so its name is ignored.
    is_common_folder = all(path.parent in Path(str(other)).parents for other in (all_inputs[0], all_inputs[-1]))
    return None if is_common_folder else infer_split(path.parent.name)


def _resolve_columns(inputs: list[Input], config: BuildConfig, like: LikeTarget | None) -> Columns:
    """Return the --columns flags, completed with the settings that depend on the inputs and on --like."""
    matrix_count = sum(map(has_matrix, inputs))
    if 0 < matrix_count < len(inputs) and not config.columns.data_a:
        raise SemdecError("some sources have no matrix.", "Give each as MATRIX.npy+TEXTS, or name a --columns.data_a.")
    in_fp32 = bool(like and like.encoder.dtype)
    columns = replace(
        config.columns, has_several_inputs=len(inputs) > 1, has_matrix=matrix_count > 0, store_in_fp32=in_fp32
    )
    # Creating a `BuildConfig` validates it, which rejects the flags that conflict with a matrix.
    return replace(config, columns=columns).columns


def _format_inputs(inputs: list[Input]) -> str:
    """List the first few inputs for a message, followed by the number of others."""
    names = ", ".join(map(str, inputs[:MAX_ITEMS_LOGGED]))
    return f"{names} and {len(inputs) - MAX_ITEMS_LOGGED:,} more" if len(inputs) > MAX_ITEMS_LOGGED else names
