"""Writing a worker's parts. A part is a range of consecutive rows, and becomes one tar for each split.

Rows go through a pipeline in chunks: while one chunk is written, the next is encoded, and a third is tokenized and has
its files decoded.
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
from data_prep.plan import BuildPlan
from data_prep.references import WritingOrder
from data_prep.sample_maker import SampleMaker, TokenizedRow
from semdec.errors import SemdecError
from semdec.inputs.rows import Row
from semdec.shards.samples import Sample, ShardWriter, open_shard_writer
from semdec.terminal import progress_bar

In = TypeVar("In")
Out = TypeVar("Out")
SplitRow = tuple[str, Row]

# A chunk is long enough for the encoder to find problems of similar length in it, and short enough to bound the memory.
_MAX_CHUNK_ROWS = 1024
_MAX_CHUNK_COST = 1 << 17  # in characters of problem text
_PICTURE_COST = _MAX_CHUNK_COST // 32
_FRAME_COST = 4
_FRAMES_PER_SECOND = 50
_LAYERS_PER_CHUNK = 3  # with more layers than this, a chunk is that much shorter
_CHEAP_ITEMS_PER_COST = 16  # characters of an answer, or numbers of precomputed features


class _Chunk(NamedTuple):
    """Consecutive rows on their way through the pipeline."""

    num_rows: int
    """The number of input rows, including those that were left out."""
    kept: list[TokenizedRow]
    samples: list[Sample]


def write_parts(job: BuildJob, folder: BuildFolder, maker: SampleMaker, plan: BuildPlan, parts: list[int]) -> None:
    """Write these parts, which must be in ascending order, and mark each as done."""
    part_rows, shares_features = plan.part_rows, bool(plan.shares_features)
    order = WritingOrder(job, shares_features)
    row_numbers = {part: order.row_numbers[part * part_rows : (part + 1) * part_rows] for part in parts}
    mean_b_length = maker.encoder.estimate_b_length(job.scan.stats, drops_overlong=False) or 0
    next_row = parts[0] * part_rows
    rows = order.iter_rows(next_row, stop=(parts[-1] + 1) * part_rows)
    with progress_bar("Writing", "rows", sum(map(len, row_numbers.values()))) as bar:
        for part in parts:
            folder.remove_partial_files(part)
            rows_to_skip = part * part_rows - next_row  # those of parts that are done already
            next_row = (part + 1) * part_rows
            verified_rows = _verify_unchanged(islice(rows, rows_to_skip, None), job.scan.row_hashes[row_numbers[part]])
            input_log = InputLog(row_numbers[part])
            chunks = _chunks(verified_rows, len(maker.info.b_layers), mean_b_length)
            marker = _write_part(folder, part, chunks, maker, shares_features, input_log, bar.update)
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
    chunks: Iterable[list[SplitRow]],
    maker: SampleMaker,
    shares_features: bool,
    input_log: InputLog,
    report_progress: Callable[[int], object],
) -> DoneMarker:
    counts = Counter[str]()
    writers: dict[str, ShardWriter] = {}
    rows_done = 0

    def tokenize(split_rows: list[SplitRow]) -> _Chunk:
        splits, rows = zip(*split_rows, strict=True)
        return _Chunk(len(rows), maker.tokenize(splits, rows, counts), samples=[])

    def encode(chunk: _Chunk) -> _Chunk:
        return chunk._replace(samples=maker.make_samples(chunk.kept))

    with ExitStack() as open_tars:
        with ThreadPoolExecutor(1) as tokenizer_thread, ThreadPoolExecutor(1) as encoder_thread:
            tokenized_chunks = _map_one_ahead(tokenizer_thread, tokenize, chunks)
            for chunk in _map_one_ahead(encoder_thread, encode, tokenized_chunks):
                for row, sample in zip(chunk.kept, chunk.samples, strict=True):
                    input_log.add(rows_done + row.position, row.row, row.problem.input_hash)
                    if row.split not in writers:
                        shard = open_shard_writer(folder.path / row.split, tar_name(part), shares_features)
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


def _chunks(rows: Iterable[SplitRow], layers: int, mean_b_length: int) -> Iterator[list[SplitRow]]:
    """Group the rows. Consecutive rows of one problem stay together, so that it is decoded and encoded once."""
    max_cost = _MAX_CHUNK_COST * _LAYERS_PER_CHUNK // max(layers, _LAYERS_PER_CHUNK)
    chunk: list[SplitRow] = []
    cost = 0
    for split, row in rows:
        is_repeat = bool(chunk) and row.problem_hash == chunk[-1][1].problem_hash
        is_full = len(chunk) >= _MAX_CHUNK_ROWS or cost >= max_cost
        if is_full and (not is_repeat or len(chunk) >= 2 * _MAX_CHUNK_ROWS or cost >= 2 * max_cost):
            yield chunk
            chunk, cost, is_repeat = [], 0, False
        chunk.append((split, row))
        cost += _memory_cost(row, is_repeat, mean_b_length)
    if chunk:
        yield chunk


def _memory_cost(row: Row, is_repeat: bool, mean_b_length: int) -> int:
    """Estimate the memory that a row takes in the pipeline, in characters of problem text."""
    text = row.text
    cost = len(text.problem) + (len(text.thinking) + len(text.solution)) // _CHEAP_ITEMS_PER_COST
    if row.features:
        cost += sum(array.size for array in row.features.arrays().values()) // _CHEAP_ITEMS_PER_COST
    if row.media and not is_repeat:
        # Some encoders give as many frames for a short clip as for a long one.
        frames = max(round(_FRAMES_PER_SECOND * (1 + row.media.seconds)), mean_b_length)
        cost += _FRAME_COST * frames if row.kind == "audio" else _PICTURE_COST
    return cost
