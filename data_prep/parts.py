"""Writing a worker's parts. A part is a range of consecutive rows, and becomes one tar for each split.

Rows go through a pipeline in chunks: while one chunk is written, the next is encoded and a third is tokenized.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np

from data_prep.corpus import row_hash
from data_prep.folder import BuildFolder, DoneMarker, tar_name
from data_prep.identical_inputs import InputLog
from data_prep.job import BuildJob
from data_prep.sample_maker import EncodedRow, SampleMaker, TokenizedRow
from semdec.errors import SemdecError
from semdec.inputs.rows import Row
from semdec.shards.samples import ShardWriter, open_shard_writer
from semdec.terminal import progress_bar

In = TypeVar("In")
Out = TypeVar("Out")
SplitRow = tuple[str, Row]

# A chunk is long enough for the encoder to find problems of similar length in it, and short enough to bound the memory.
_MAX_CHUNK_ROWS = 1024
_MAX_CHUNK_COST = 1 << 17  # in characters of problem text
_FILE_COST = _MAX_CHUNK_COST // 32
_CHEAP_ITEMS_PER_COST = 16  # characters of an answer, or numbers of precomputed features


class _Chunk(NamedTuple):
    """Consecutive rows on their way through the pipeline."""

    num_rows: int
    """The number of input rows, including those that were left out."""
    kept: list[TokenizedRow]
    encoded: list[EncodedRow]


def write_parts(job: BuildJob, folder: BuildFolder, maker: SampleMaker, part_rows: int, parts: list[int]) -> None:
    """Write these parts, which must be in ascending order, and mark each as done."""
    row_hashes = {part: job.scan.row_hashes[part * part_rows : (part + 1) * part_rows] for part in parts}
    next_row = parts[0] * part_rows
    rows = job.iter_rows(next_row)
    with progress_bar("Writing", "rows", sum(map(len, row_hashes.values()))) as bar:
        for part in parts:
            folder.remove_partial_files(part)
            rows_to_skip = part * part_rows - next_row  # those of parts that are done already
            next_row = (part + 1) * part_rows
            verified_rows = _verify_unchanged(islice(rows, rows_to_skip, None), row_hashes[part])
            input_log = InputLog(first_row=part * part_rows)
            marker = _write_part(folder, part, verified_rows, maker, input_log, bar.update)
            input_log.check_and_store(job, folder, part)
            folder.write_marker(part, marker)


def _verify_unchanged(rows: Iterator[SplitRow], expected_hashes: np.ndarray) -> Iterator[SplitRow]:
    """Yield one row for each hash, and fail if a row is not the one that the scan saw."""
    for expected in expected_hashes.tolist():
        split_row = next(rows, None)
        if not split_row or row_hash(*split_row) != expected:
            raise SemdecError("the input changed while it was being read.", "Build again with --overwrite.")
        yield split_row


def _write_part(
    folder: BuildFolder,
    part: int,
    rows: Iterable[SplitRow],
    maker: SampleMaker,
    input_log: InputLog,
    report_progress: Callable[[int], object],
) -> DoneMarker:
    counts = Counter[str]()
    writers: dict[str, ShardWriter] = {}
    rows_done = 0

    def tokenize(split_rows: list[SplitRow]) -> _Chunk:
        splits, rows = zip(*split_rows, strict=True)
        return _Chunk(len(rows), maker.tokenize(splits, rows, counts), encoded=[])

    def encode(chunk: _Chunk) -> _Chunk:
        return chunk._replace(encoded=maker.make_samples(chunk.kept))

    with ExitStack() as open_tars:
        with ThreadPoolExecutor(1) as tokenizer_thread, ThreadPoolExecutor(1) as encoder_thread:
            tokenized_chunks = _map_one_ahead(tokenizer_thread, tokenize, _chunks(rows))
            for chunk in _map_one_ahead(encoder_thread, encode, tokenized_chunks):
                for row, (sample, input_hash) in zip(chunk.kept, chunk.encoded, strict=True):
                    input_log.add(rows_done + row.position, row.row, input_hash)
                    if row.split not in writers:
                        shard = open_shard_writer(folder.path / row.split, tar_name(part))
                        writers[row.split] = open_tars.enter_context(shard)
                    writers[row.split].add(sample)
                rows_done += chunk.num_rows
                report_progress(chunk.num_rows)
        folder.check_plan_is_unchanged()  # before the tars get their final names
    return DoneMarker(dict(counts), {split: len(writer.records) for split, writer in writers.items()})


def _map_one_ahead(thread: Executor, function: Callable[[In], Out], items: Iterable[In]) -> Iterator[Out]:
    """Work like `map`, but compute the next result in `thread` while the caller uses the current one."""
    pending = deque[Future[Out]]()
    for item in items:
        pending.append(thread.submit(function, item))
        if len(pending) > 1:
            yield pending.popleft().result()
    for future in pending:
        yield future.result()


def _chunks(rows: Iterable[SplitRow]) -> Iterator[list[SplitRow]]:
    """Group the rows. Consecutive rows of one file stay together, so that it is decoded and encoded once."""
    chunk: list[SplitRow] = []
    cost = 0
    for split, row in rows:
        repeats_file = bool(chunk and row.media and row.problem_hash == chunk[-1][1].problem_hash)
        if len(chunk) == _MAX_CHUNK_ROWS or (cost >= _MAX_CHUNK_COST and not repeats_file):
            yield chunk
            chunk, cost = [], 0
        chunk.append((split, row))
        cost += _memory_cost(row, repeats_file)
    if chunk:
        yield chunk


def _memory_cost(row: Row, repeats_file: bool) -> int:
    """Estimate the memory that a row takes in the pipeline, in characters of problem text."""
    text = row.text
    cost = len(text.problem) + (len(text.thinking) + len(text.solution)) // _CHEAP_ITEMS_PER_COST
    if row.features:
        cost += sum(array.size for array in row.features.arrays().values()) // _CHEAP_ITEMS_PER_COST
    if row.media and not repeats_file:
        cost += _FILE_COST
    return cost
