"""This module defines `Corpus`, which streams the rows of all a build's inputs and assigns each row to a split."""

import json
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest

from data_prep.config import DEFAULT_VAL_FRACTION, BuildConfig
from data_prep.groups import choose_held_out_groups
from data_prep.held_out_rows import HeldOutRows
from data_prep.inherited_splits import InheritedSplits
from data_prep.like import LikeTarget
from data_prep.splits import (
    SplitHint,
    Subset,
    Use,
    choose_uses,
    describe_subsets,
    name_inputs,
    names_are_final,
    resolve_splits,
    split_hint,
)
from semdec.errors import SemdecError
from semdec.inputs.columns import Columns
from semdec.inputs.data_sources import InputFinder
from semdec.inputs.in_memory import InMemoryInput
from semdec.inputs.input import Input
from semdec.inputs.pipes import spool_if_pipe
from semdec.inputs.rows import Row
from semdec.inputs.split_names import HELD_OUT_SPLITS
from semdec.shards.samples import text_hash
from semdec.terminal import list_some

log = logging.getLogger("semdec")

MAX_ITEMS_LOGGED = 8
"""The maximum number of items that a log message lists."""
_ROWS_TO_PEEK = 100

HintCounts = list[list[tuple[SplitHint, int]]]
"""For each input, the hints that its rows have, each with its number of rows. It is empty if the rows have none."""


class _Selection(NamedTuple):
    """A `_Selection` is the rows of one input that a build uses in the same way."""

    data_input: Input
    val_fraction: float
    """The fraction of the rows that go to validation."""
    hints: frozenset[SplitHint] | None = None
    """The hints of the rows that are selected, or None for all rows."""
    counts_skipped: bool = True
    """Whether the input's incomplete rows are counted here. That holds for one selection of each input."""

    @property
    def fixed_split(self) -> str | None:
        """The split that all the rows go to, or None if they are divided between both splits."""
        if self.val_fraction == 0:
            return "train"
        return "val" if self.val_fraction == 1 else None


class Corpus:
    """A `Corpus` is the ordered sequence of a build's rows, each assigned to the "train" or the "val" split.

    It skips the rows that lack a problem or a solution. It holds no rows in memory: every pass reads the inputs again.
    `select` must be called before the first pass.
    """

    columns: Columns
    """The settings by which the inputs are read."""
    inherited_splits: InheritedSplits | None
    """The splits that the --like data set has given to its problems and its groups."""
    hint_counts: HintCounts
    """The argument of `select`."""
    left_out_rows: int
    """The number of rows that `select` has left out of inputs whose other rows are used."""
    val_groups: set[str] | None
    """The groups that go to validation, once `choose_val_groups` has run. This is None without --columns.group."""

    def __init__(
        self, sources: Sequence[str | InMemoryInput], config: BuildConfig, like: LikeTarget | None, cleanup: ExitStack
    ) -> None:
        self._config = config
        default_fraction = 1 if config.split in HELD_OUT_SPLITS and not config.val else DEFAULT_VAL_FRACTION
        self._val_fraction = default_fraction if config.val_fraction is None else config.val_fraction
        self._inputs, self._val_inputs = _find_inputs(sources, config, cleanup)
        self._input_splits = name_inputs(self._inputs)
        self._trusts_names = names_are_final(self._input_splits, has_val_source=bool(self._val_inputs))
        self._selections: list[_Selection] = []

        self.columns = _resolve_columns(self._inputs + self._val_inputs, config, like)
        self.inherited_splits = None
        if like and 0 < self._val_fraction < 1:
            if self.columns.group is None and (group := like.group_column()):
                log.info(f"Holding out by {group!r}, as {like.name} does. --columns.group '' turns that off.")
                self.columns = replace(self.columns, group=group)
            self.inherited_splits = InheritedSplits.of(like.shard_sets(), self.columns.group)
        self.val_groups = None
        identities = set(map(_identity, self._inputs))
        separate_val_inputs = [data_input for data_input in self._val_inputs if _identity(data_input) not in identities]
        self._held_out_rows = HeldOutRows(separate_val_inputs, self._input_splits, self.columns)

    def __len__(self) -> int:
        """Return the number of selections, not of rows."""
        return len(self._selections)

    def cache_key(self) -> str:
        """Return a hash that changes with the inputs' names and content, and with how they are read and split."""
        config = self._config
        inputs = [
            [(data_input.name, data_input.version()) for data_input in inputs]
            for inputs in (self._inputs, self._val_inputs)
        ]
        flags = [config.val_fraction, config.split, config.keep_empty, config.root]
        inherited = self.inherited_splits.digest() if self.inherited_splits else None
        return xxh3_64_hexdigest(json.dumps([asdict(self.columns), inputs, flags, inherited]).encode())

    # Choosing the rows

    def count_hints(self) -> HintCounts:
        """Read the inputs whose rows may tell their own splits, and return what they tell."""
        return [list(self._count_hints(data_input).items()) for data_input in self._inputs]

    def select(self, hint_counts: HintCounts) -> None:
        """Decide which rows are trained on, which are for validation and which are left out, and log that."""
        self.hint_counts = hint_counts
        self._inputs_without_hints = {
            data_input
            for data_input, counts in zip(self._inputs, hint_counts, strict=True)
            if not counts and self._may_have_hints(data_input)
        }
        row_counts = {
            Subset(data_input, hint): count
            for data_input, counts in zip(self._inputs, hint_counts, strict=True)
            for hint, count in counts or [(SplitHint(), 0)]
        }
        splits = resolve_splits(row_counts, self._input_splits, self._trusts_names)
        uses = choose_uses(splits, self._config.split, self._config.val_fraction, bool(self._val_inputs))
        hints_by_input: dict[Input, dict[Use, set[SplitHint]]] = {data_input: {} for data_input in self._inputs}
        for (data_input, hint), use in uses.items():
            hints_by_input[data_input].setdefault(use, set()).add(hint)

        # A part of the training rows is held out only if there are no separate validation rows.
        has_val_rows = self._val_inputs or "val" in uses.values()
        val_fractions: dict[Use, float] = {"train": 0 if has_val_rows else self._val_fraction, "val": 1}
        self._selections = []
        for use, val_fraction in val_fractions.items():
            for data_input, hints_by_use in hints_by_input.items():
                if use in hints_by_use:
                    hints = frozenset(hints_by_use[use]) if len(hints_by_use) > 1 else None
                    is_first = use == "train" or "train" not in hints_by_use
                    self._selections.append(_Selection(data_input, val_fraction, hints, is_first))
        self._selections += [_Selection(data_input, val_fraction=1) for data_input in self._val_inputs]

        whole_inputs = {data_input for data_input, hints_by_use in hints_by_input.items() if len(hints_by_use) == 1}
        left_out = [subset for subset, use in uses.items() if use == "ignore"]
        self.left_out_rows = sum(row_counts[subset] for subset in left_out if subset.data_input not in whole_inputs)
        self._log_uses(splits, uses, whole_inputs)

    def _may_have_hints(self, data_input: Input) -> bool:
        """An input that is held out by its name is not read for hints. A test file may well lack the solutions."""
        is_held_out_by_name = self._trusts_names and self._input_splits[data_input] in HELD_OUT_SPLITS
        return not is_held_out_by_name and self.columns.split != ""

    def _count_hints(self, data_input: Input) -> Counter[SplitHint]:
        if not self._may_have_hints(data_input):
            return Counter()
        counts = Counter[SplitHint]()
        may_have_hints = False
        for number, row in enumerate(data_input.read(self.columns), 1):
            may_have_hints |= bool(row.media or (row.column_usage and row.column_usage.has_split_column))
            if number == _ROWS_TO_PEEK and not may_have_hints:
                break
            if self._is_complete(row):
                counts[split_hint(row, data_input)] += 1
        return counts if may_have_hints else Counter()

    def _log_uses(self, splits: dict[Subset, str | None], uses: dict[Subset, Use], whole_inputs: set[Input]) -> None:
        def describe(*wanted_uses: Use) -> str:
            return describe_subsets(
                {subset: splits[subset] for subset in uses if uses[subset] in wanted_uses}, whole_inputs
            )

        trains = self._val_fraction < 1
        if trains:
            log.info(f"Reading: {describe('train')}")
        val_names = [describe("val") if trains else describe("train", "val"), list_some(self._val_inputs)]
        if any(val_names):
            log.info(f"Reading for validation: {', '.join(filter(None, val_names))}")
        if left_out := describe("ignore"):
            log.info(f"Leaving out{'' if self._config.split else ' as held-out data'}: {left_out}")
        # Rows with such a name are trained on only if there are no others.
        trained_splits = {split for subset, split in splits.items() if uses[subset] == "train"}
        if trains and not self._config.split and not trained_splits.isdisjoint(HELD_OUT_SPLITS):
            log.warning(
                f"{describe('train')} will be trained on, although named for a held-out split.\n"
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

    # Reading them

    def iter_input_rows(self, number: int, counts: Counter[str], start: int = 0) -> Iterator[tuple[str, Row]]:
        """Yield (split, row) for the selection at index `number`, beginning with its row `start`.

        `counts` is updated for the rows that are skipped or need a mention in the build's summary. The media files of
        the rows before `start` are not opened, unless their hashes must be looked up in the --like data set.
        """
        selection = self._selections[number]
        for row in islice(self._iter_selected_rows(selection, counts), start, None):
            yield self._assign_split(row, selection), row

    def iter_rows(self, start: int, input_rows: list[int]) -> Iterator[tuple[str, Row]]:
        """Yield (split, row) for all the selections, beginning with row `start` of the corpus.

        `input_rows` gives the number of rows in each, so the inputs that end before `start` are not opened.
        """
        for index, row_count in enumerate(input_rows):
            if start < row_count:
                yield from self.iter_input_rows(index, Counter(), start)
            start = max(0, start - row_count)

    def iter_rows_at(self, numbers: list[int]) -> Iterator[Row]:
        """Yield the rows that have these numbers in the corpus, in that order. The others are not assigned a split."""
        rows_by_number = dict(self.iter_numbered_rows(set(numbers)))
        yield from (rows_by_number[number] for number in numbers if number in rows_by_number)

    def iter_numbered_rows(self, numbers: set[int]) -> Iterator[tuple[int, Row]]:
        """Yield the rows that have these numbers, in the order of the corpus, each after its number."""
        rows = chain.from_iterable(self._iter_selected_rows(selection, Counter()) for selection in self._selections)
        return ((number, row) for number, row in enumerate(rows) if number in numbers)

    def _is_complete(self, row: Row) -> bool:
        """Return whether a row has a problem and a solution. With --keep_empty, a file needs no solution."""
        has_solution = bool(row.text.solution or (self._config.keep_empty and row.media))
        return has_solution and row.has_problem(self.columns)

    def _iter_selected_rows(self, selection: _Selection, counts: Counter[str]) -> Iterator[Row]:
        """Yield the complete rows of a selection, and count the others as skipped."""
        data_input = selection.data_input
        for row in data_input.read(self.columns):
            if not self._is_complete(row):
                if selection.counts_skipped:
                    counts.update(filter(None, ["skipped", row.counter_name, "no_text" if row.media else None]))
                continue
            if selection.hints is not None and split_hint(row, data_input) not in selection.hints:
                continue
            if selection.val_fraction < 1 and self._held_out_rows.contains(row, data_input):
                counts["other_splits"] += 1
                continue
            if row.split:
                self._check_split_was_seen(row, data_input)
            if row.counter_name:
                counts[row.counter_name] += 1
            # Such a row must not be trained on, and cannot go to validation either, as other inputs make up that split.
            if selection.fixed_split == "train" and self._inherited_split(row) == "val":
                counts["held_out"] += 1
            else:
                yield row

    def _check_split_was_seen(self, row: Row, data_input: Input) -> None:
        if data_input in self._inputs_without_hints:
            raise SemdecError(
                f"{row.location} has a split, and the first {_ROWS_TO_PEEK} rows have none.", "Give each row its split."
            )

    def _iter_row_groups(self) -> Iterator[tuple[str, str | None]]:
        """Yield each row's group, and its split if its input or the --like data set already decides that."""
        for selection in self._selections:
            for row in self._iter_selected_rows(selection, Counter()):
                if not row.group:
                    raise SemdecError(
                        f"{row.location} has no value in {self.columns.group!r}.", "Give each row its group."
                    )
                yield row.group, selection.fixed_split or self._inherited_split(row)

    def _assign_split(self, row: Row, selection: _Selection) -> str:
        """Return a row's split. The first of these decides: its input, its group, the --like data set, its hash."""
        if fixed_split := selection.fixed_split:
            return fixed_split
        if self.val_groups is not None:
            return "val" if row.group in self.val_groups else "train"
        if inherited_split := self._inherited_split(row):
            return inherited_split
        # Splitting by the problem's hash keeps all the rows with the same problem in one split.
        return "val" if row.problem_hash < selection.val_fraction * 2**64 else "train"

    def _inherited_split(self, row: Row) -> str | None:
        return self.inherited_splits.split_of(row) if self.inherited_splits else None


def row_hash(split: str, row: Row) -> int:
    """Return a 64-bit hash of a row's split, its texts, and its media or precomputed features."""
    parts = [split, row.text.problem, row.text.thinking, row.text.solution]
    if row.non_text_problem:
        parts.append(str(row.non_text_problem.digest))
    return text_hash("\0".join(parts))


def _find_inputs(
    data_sources: Sequence[str | InMemoryInput], config: BuildConfig, cleanup: ExitStack
) -> tuple[list[Input], list[Input]]:
    """Return the inputs of the data sources, and those of --val."""
    finder = InputFinder(config.columns, Path(config.root) if config.root else None)

    def find(data_source: str | InMemoryInput) -> list[Input]:
        if isinstance(data_source, str):
            data_source = spool_if_pipe(data_source, config.columns, cleanup)
        return finder.find(data_source)

    inputs = [data_input for data_source in data_sources for data_input in find(data_source)]
    val_inputs = find(config.val) if config.val else []
    # A glob such as *.jsonl also matches the --val file. That file is trained on only if there is no other input.
    val_identities = set(map(_identity, val_inputs))
    return [data_input for data_input in inputs if _identity(data_input) not in val_identities] or inputs, val_inputs


def _identity(data_input: Input) -> str:
    return os.path.realpath(data_input.name)


def _resolve_columns(inputs: list[Input], config: BuildConfig, like: LikeTarget | None) -> Columns:
    """Return the --columns flags, completed with the settings that depend on the inputs and on --like."""
    matrix_count = sum(data_input.has_matrix for data_input in inputs)
    if 0 < matrix_count < len(inputs) and not config.columns.data_a:
        raise SemdecError("some sources have no matrix.", "Give each as MATRIX.npy+TEXTS, or name a --columns.data_a.")
    in_fp32 = bool(like and like.encoder.dtype)
    columns = replace(
        config.columns, has_several_inputs=len(inputs) > 1, has_matrix=matrix_count > 0, store_in_fp32=in_fp32
    )
    # Creating a `BuildConfig` validates it, which rejects the flags that conflict with a matrix.
    return replace(config, columns=columns).columns
