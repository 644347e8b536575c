"""Writing a worker's parts of a build. Threads overlap the stages, and the tokenizers use all cores."""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from typing import NamedTuple

import numpy as np

from data_prep.corpus import Corpus, row_hash
from data_prep.ledger import Ledger, Receipt, tar_name
from data_prep.preparer import Preparer
from data_prep.survey import Survey
from semdec.errors import SemdecError
from semdec.inputs.rows import Row
from semdec.shards.samples import Sample, ShardWriter, writing_shard
from semdec.terminal import progress_bar

# Rows are encoded in windows: long enough to find similar lengths in, and short enough to bound the memory.
_WINDOW_ROWS, _WINDOW_CHARACTERS, _WINDOW_FILES = 1024, 1 << 17, 32


def write_parts(
    ledger: Ledger, corpus: Corpus, found: Survey, preparer: Preparer, part_rows: int, mine: set[int]
) -> None:
    def checked(rows: Iterator[tuple[str, Row]], hashes: np.ndarray) -> Iterator[tuple[str, Row]]:
        for expected in hashes.tolist():
            if not (row := next(rows, None)) or row_hash(*row) != expected:
                raise SemdecError("the input changed while it was being read.", "Build again with --overwrite.")
            yield row

    at, total = min(mine, default=0) * part_rows, sum(min(part_rows, found.rows - part * part_rows) for part in mine)
    rows = corpus.rows_from(at, found.input_rows)
    with progress_bar("Writing", "rows", total) as bar:
        for part in sorted(mine):
            ledger.remove_partials(part)
            start, stop = part * part_rows, (part + 1) * part_rows
            its_rows, at = checked(islice(rows, start - at, None), found.hashes[start:stop]), stop
            receipt = _write_part(ledger, part, its_rows, preparer, bar.update)
            ledger.record(part, receipt)


def _write_part(
    ledger: Ledger, part: int, rows: Iterable[tuple[str, Row]], preparer: Preparer, advance: Callable[[int], object]
) -> Receipt:
    """Consecutive rows in, a tar for each split out. Windows are read, tokenized, encoded and written all at once."""
    counts, writers = Counter[str](), dict[str, ShardWriter]()

    def tokenize(window: _Window) -> _Window:
        return window._replace(samples=preparer.tokenized(window.rows, counts, window.splits))

    def encode(window: _Window) -> _Window:
        return window._replace(samples=preparer.with_features(window.rows, window.samples))

    with ExitStack() as tars:
        with ThreadPoolExecutor(1) as tokenizing, ThreadPoolExecutor(1) as encoding:
            for window in _ahead(encoding, encode, _ahead(tokenizing, tokenize, _windows(rows))):
                for split, sample in zip(window.splits, window.samples, strict=True):
                    if sample and split not in writers:
                        writers[split] = tars.enter_context(writing_shard(ledger.out / split, tar_name(part)))
                    if sample:
                        writers[split].add(sample)
                advance(len(window.rows))
        ledger.check_still_ours()
    return Receipt(dict(counts), {split: len(writer.entries) for split, writer in writers.items()})


class _Window(NamedTuple):
    splits: list[str]
    rows: list[Row]
    samples: list[Sample | None]


def _ahead(thread: Executor, work: Callable[[_Window], _Window], windows: Iterable[_Window]) -> Iterator[_Window]:
    """`map`, with the thread at work on the next window while the caller has this one."""
    started = deque[Future[_Window]]()
    for window in windows:
        started.append(thread.submit(work, window))
        if len(started) > 1:
            yield started.popleft().result()
    yield from (last.result() for last in started)


def _windows(rows: Iterable[tuple[str, Row]]) -> Iterator[_Window]:
    window, characters = _Window([], [], []), 0
    for split, row in rows:
        window.splits.append(split)
        window.rows.append(row)
        text = row.text
        characters += len(text.problem) + (len(text.thinking) + len(text.solution)) // 16
        characters += sum(own.size for own in row.features.arrays().values()) // 16 if row.features else 0
        characters += _WINDOW_CHARACTERS // _WINDOW_FILES if row.media else 0
        if len(window.rows) == _WINDOW_ROWS or characters >= _WINDOW_CHARACTERS:
            yield window
            window, characters = _Window([], [], []), 0
    if window.rows:
        yield window
