"""A build's first pass over its rows. It finds bad rows before any long work, and collects statistics."""

import json
import logging
import os
import random
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

from data_prep.corpus import MAX_ITEMS_LOGGED, Corpus, HintCounts, row_hash
from semdec.encoders.stats import ProblemStats, ProblemStatsAccumulator
from semdec.errors import SemdecError, pluralize
from semdec.inputs.parallel import map_on_all_cores
from semdec.inputs.rows import ColumnUsage, Row
from semdec.terminal import progress_bar

log = logging.getLogger("semdec")

_Y_TOKENIZER_CHARACTERS = 20_000_000

_InputRow = tuple[int, str, Row]
"""A row, after the index of its input and its split."""


@dataclass(frozen=True)
class Scan:
    """What the first pass has learned about the rows."""

    stats: ProblemStats
    rows_per_input: list[int]
    """The number of rows in each input file, so that a worker can skip the files before its first part."""
    counts: Counter[str]
    """How many rows were skipped, repeated and so on."""
    row_hashes: np.ndarray
    """The hash of each row, by which the second pass notices an input that has changed."""
    problem_keys: np.ndarray
    """A hash of each row's problem and split. Rows with the same key are references for one problem."""
    digest: str
    """A hash of all rows and their splits."""
    has_thinking: bool
    solutions: list[str]
    """The training split's solutions, or a random sample if they are long, to train the Y-Encoder's tokenizer on."""
    kept_columns: list[str]
    hint_counts: HintCounts
    """What the rows say about their own splits."""
    val_groups: list[str] | None
    """The values of `--columns.group` that are held out."""
    in_fp32: bool
    """Whether precomputed features are stored in fp32."""
    feature_files: dict[str, list[int]]
    """The `file_version` of each .npy file that a row refers to."""


def scan_corpus(corpus: Corpus, may_choose_fp32: bool) -> Scan:
    """Read all rows. With `may_choose_fp32`, precomputed features that fp16 would blur are switched to fp32."""
    corpus.select(corpus.count_hints())
    scan = _scan(corpus, shows_columns=True)
    if scan.val_groups:
        groups = ", ".join(repr(group[:40]) for group in scan.val_groups[:MAX_ITEMS_LOGGED])
        log.info(f"Holding out {pluralize(len(scan.val_groups), 'group')}: {groups}")

    needs_fp32 = any(features.needs_fp32 for features in scan.stats.features.values())
    if needs_fp32 and may_choose_fp32 and not scan.in_fp32:
        log.info("fp16 would lose the differences between these features, so they are stored in fp32.")
        # A row's hash, which decides its split, is that of its features as they are stored. So the scan starts again.
        corpus.columns = replace(corpus.columns, store_in_fp32=True)
        return _scan(corpus, shows_columns=False)
    return scan


def file_version(path: str) -> list[int]:
    """Return a file's size and modification time, or nothing if it cannot be read."""
    try:
        status = os.stat(path)
    except OSError:
        return []
    return [status.st_size, status.st_mtime_ns]


def _scan(corpus: Corpus, shows_columns: bool) -> Scan:
    val_groups = corpus.choose_val_groups()
    scanner = _Scanner(corpus, shows_columns)
    rows = (
        (input_index, split, row)
        for input_index in range(len(corpus))
        for split, row in corpus.iter_input_rows(input_index, scanner.counts)
    )
    for input_index, split, row in progress_bar("Reading", "rows", items=_check_files_ahead(rows)):
        scanner.add(input_index, split, row)
    return scanner.result(val_groups)


def _check_files_ahead(rows: Iterator[_InputRow]) -> Iterator[_InputRow]:
    """Yield the rows. If the first has a file, all cores check the coming rows' files, whose results are remembered."""
    first_rows = list(islice(rows, 1))
    has_files = any(row.media for _, _, row in first_rows)
    return map_on_all_cores(_check_file, chain(first_rows, rows)) if has_files else chain(first_rows, rows)


def _check_file(input_row: _InputRow) -> _InputRow:
    _, _, row = input_row
    if row.media:
        _ = row.media.seconds
    return input_row


class _TextSample:
    """A `_TextSample` keeps texts up to a number of characters. Past that, each has the same chance to be kept."""

    def __init__(self, characters: int) -> None:
        self._limit = characters
        self._random = random.Random(0)
        self._texts: list[str] = []
        self._ranks = array("d")
        self._characters = 0

    def add(self, text: str) -> None:
        self._texts.append(text)
        self._ranks.append(self._random.random())
        self._characters += len(text)
        if self._characters >= 2 * self._limit:
            self._keep_lowest_ranks()

    def result(self) -> list[str]:
        """Return the sample, in the order in which its texts were added."""
        self._keep_lowest_ranks()
        return self._texts

    def _keep_lowest_ranks(self) -> None:
        if self._characters <= self._limit:
            return
        by_rank = np.argsort(self._ranks)
        lengths = np.fromiter(map(len, self._texts), np.int64)
        count = np.searchsorted(lengths[by_rank].cumsum(), self._limit) + 1
        kept = np.sort(by_rank[:count]).tolist()
        self._texts = [self._texts[index] for index in kept]
        self._ranks = array("d", (self._ranks[index] for index in kept))
        self._characters = int(lengths[kept].sum())


class _Scanner:
    """Accumulates a `Scan` row by row. Its memory grows by 17 bytes for each row."""

    def __init__(self, corpus: Corpus, shows_columns: bool) -> None:
        self._columns = corpus.columns
        self._shows_columns = shows_columns
        self._hint_counts = corpus.hint_counts
        self.counts = Counter(other_splits=corpus.left_out_rows)
        self._rows_per_input = [0] * len(corpus)
        self._row_hashes = array("Q")
        self._problem_hashes = array("Q")
        self._is_val = array("B")
        self._usages: set[ColumnUsage] = set()
        self._stats = ProblemStatsAccumulator()
        self._has_thinking = False
        self._solutions = _TextSample(_Y_TOKENIZER_CHARACTERS)
        self._kept_columns: dict[str, None] = {}  # an ordered set
        self._kept_digest = xxh3_64()
        self._feature_files: dict[str, list[int]] = {}

    def add(self, input_index: int, split: str, row: Row) -> None:
        self._rows_per_input[input_index] += 1
        self._row_hashes.append(row_hash(split, row))
        self._problem_hashes.append(row.problem_hash)
        self._is_val.append(split == "val")
        if row.column_usage and row.column_usage not in self._usages:
            self._usages.add(row.column_usage)
            if self._shows_columns and len(self._usages) <= MAX_ITEMS_LOGGED:
                _log_columns(row)
        self._stats.add(row)
        if row.features:
            self._feature_files |= {path: file_version(path) for path in row.features.files}
        if row.metadata:
            self._kept_digest.update(json.dumps(row.metadata).encode())
            self._kept_columns |= dict.fromkeys(row.metadata)
        self._has_thinking |= bool(row.text.thinking)
        if split == "train":
            self._solutions.add(row.text.solution)

    def result(self, val_groups: list[str] | None) -> Scan:
        if not self._stats.rows:
            problem_role = next(iter(self._columns.features | self._columns.media), "problem")
            raise SemdecError(
                f"none of the {self.counts['skipped']:,} rows has both a problem and a solution.",
                f"Check --columns.{problem_role} and --columns.solution.",
            )
        self._check_column_flags_were_used()
        sorted_hashes = np.sort(self._row_hashes)
        problem_hashes, is_val = np.asarray(self._problem_hashes), np.asarray(self._is_val, bool)
        is_also_trained_on = np.isin(problem_hashes[is_val], problem_hashes[~is_val], kind="sort")
        self.counts["repeated"] = int((sorted_hashes[1:] == sorted_hashes[:-1]).sum())
        self.counts["in_both_splits"] = int(is_also_trained_on.sum())
        return Scan(
            stats=self._stats.result(),
            rows_per_input=self._rows_per_input,
            counts=self.counts,
            row_hashes=np.asarray(self._row_hashes),
            problem_keys=problem_hashes ^ is_val,
            digest=xxh3_64_hexdigest(self._row_hashes) + (self._kept_digest.hexdigest() if self._kept_columns else ""),
            has_thinking=self._has_thinking,
            solutions=self._solutions.result(),
            kept_columns=list(self._kept_columns),
            hint_counts=self._hint_counts,
            val_groups=val_groups,
            in_fp32=self._columns.store_in_fp32,
            feature_files=self._feature_files,
        )

    def _check_column_flags_were_used(self) -> None:
        """Refuse a `--columns` flag that no file was read by, which is likely a typo."""
        used = {role_and_column for usage in self._usages for role_and_column in usage.used}
        for role in ("problem", "solution", "messages", "audio", "image", "keep", "start", "split"):
            column = getattr(self._columns, role)
            if column and not used & {(role, column), (role, "file_name")}:
                raise SemdecError(
                    f"no file was read by --columns.{role} {column!r}.", "Check that name, or leave out the flag."
                )


def _log_columns(row: Row) -> None:
    """Show which columns a file is read by, and its first row. Texts are quoted, so escape codes stay harmless."""
    assert row.column_usage
    lines = ["Columns: " + ", ".join(f"{role} = {column!r}" for role, column in row.column_usage.used)]
    if row.column_usage.unused:
        lines.append(f"Text columns left unused: {', '.join(map(repr, row.column_usage.unused[:20]))}")
    lines.append(f"First row ({row.location}):")
    for role, text in vars(row.text).items():
        if text:
            lines.append(f"  {role:<10}{text[:200]!r}{'…' if len(text) > 200 else ''}")
    if row.features:
        lines += [f"  {role:<10}an array of {values.shape}" for role, values in row.features.arrays().items()]
    if row.media:
        lines.append(f"  {row.media.kind:<10}{row.media.label[:200]!r}")
    if row.non_text_problem and row.text.problem:
        lines.append("The decoder is given the features, and not the problem's text.")
    log.info("\n".join(lines))
