"""One part of a build: some consecutive rows in, a tar for each split out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from data_prep.ledger import Ledger, Receipt, tar_name
from data_prep.preparer import Preparer
from semdec.inputs.rows import Row
from semdec.shards.samples import Sample, ShardWriter, writing_shard

# Rows are encoded in windows: long enough to find similar lengths in, and short enough to bound the memory.
_WINDOW_ROWS, _WINDOW_CHARACTERS = 1024, 1 << 17


def write_part(
    ledger: Ledger, part: int, rows: Iterable[tuple[str, Row]], preparer: Preparer, advance: Callable[[int], object]
) -> Receipt:
    """A thread writes each window while the next one is encoded."""
    counts, writers = Counter[str](), dict[str, ShardWriter]()
    with ExitStack() as tars, ThreadPoolExecutor(1) as thread:

        def write(samples: list[tuple[str, Sample]]) -> None:
            for split, sample in samples:
                if split not in writers:
                    writers[split] = tars.enter_context(writing_shard(ledger.out / split, tar_name(part)))
                writers[split].add(sample)

        writing = thread.submit(write, [])
        for window in _windows(rows):
            samples = preparer.samples([row for _, row in window], counts)
            writing.result()
            writing = thread.submit(write, [(row[0], s) for row, s in zip(window, samples, strict=True) if s])
            advance(len(window))
        writing.result()
        ledger.check_still_ours()
    return Receipt(dict(counts), {split: len(writer.entries) for split, writer in writers.items()})


def _windows(rows: Iterable[tuple[str, Row]]) -> Iterator[list[tuple[str, Row]]]:
    window, characters = [], 0
    for split, row in rows:
        window.append((split, row))
        text = row.text
        characters += len(text.problem) + (len(text.thinking) + len(text.solution)) // 16
        if len(window) == _WINDOW_ROWS or characters >= _WINDOW_CHARACTERS:
            yield window
            window, characters = [], 0
    if window:
        yield window
