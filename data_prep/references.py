"""A problem with several references, such as a picture with five captions, has its features stored once.

That needs its rows to be adjacent. Rows of recordings and pictures are moved to make them so. Other rows keep their
order, and share features only where they are adjacent already.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from data_prep.job import BuildJob
from data_prep.scan import Scan
from semdec.inputs.rows import Row

_MAX_STORED_FRACTION = 0.8  # a set that would save less keeps one plain record for each sample


def stored_fraction(scan: Scan) -> float:
    """Return the fraction of the rows whose features a set stores if references share them."""
    keys = scan.problem_keys
    problems = len(np.unique(keys)) if scan.stats.has_files else 1 + np.count_nonzero(keys[1:] != keys[:-1])
    return int(problems) / len(keys)


def is_worth_sharing(scan: Scan) -> bool:
    return stored_fraction(scan) <= _MAX_STORED_FRACTION


class WritingOrder:
    """The order in which a build writes its rows."""

    def __init__(self, job: BuildJob, shares_features: bool) -> None:
        self._job = job
        self._first_rows: np.ndarray | None = None
        """For each row of the corpus, the number of the first row with its problem. None if no row is moved."""
        self.row_numbers = np.arange(job.scan.stats.rows)
        """The number in the corpus of each row that is written."""
        if shares_features and job.scan.stats.has_files:
            _, first_rows, problems = np.unique(job.scan.problem_keys, return_index=True, return_inverse=True)
            if (np.diff(first_rows[problems]) < 0).any():
                self._first_rows = first_rows[problems]
                self.row_numbers = np.argsort(self._first_rows, kind="stable")

    def iter_rows(self, start: int, stop: int) -> Iterator[tuple[str, Row]]:
        """Yield the rows from position `start` of this order, each with its split, at least up to position `stop`."""
        if self._first_rows is None:
            return self._job.iter_rows(start)
        numbers = self.row_numbers[start:stop]
        return self._iter_moved_rows(numbers, self._first_rows[numbers])

    def _iter_moved_rows(self, numbers: np.ndarray, first_rows: np.ndarray) -> Iterator[tuple[str, Row]]:
        """Collect the further references in one pass, and yield each after its problem's first row in a second."""
        references = {}
        for number, row in self._job.corpus.iter_numbered_rows(set(numbers[numbers != first_rows].tolist())):
            if row.media:  # it is left out because it may hold a whole file
                references[number] = replace(row, media=None), row.media.name

        numbered_rows = enumerate(self._job.iter_rows(int(first_rows[0])), int(first_rows[0]))
        position = 0
        for corpus_number, (split, first) in numbered_rows:
            while position < len(numbers) and first_rows[position] == corpus_number:
                if numbers[position] == corpus_number:
                    yield split, first
                elif first.media and numbers[position] in references:  # or else the input has changed
                    row, name = references.pop(numbers[position])
                    media = first.media if name == first.media.name else replace(first.media, name=name)
                    yield split, replace(row, media=media)
                position += 1
