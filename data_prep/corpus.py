"""The input as a whole: which rows go to which split, and a first read that finds bad input before any long work."""

from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_64_hexdigest

from data_prep.config import DEFAULT_VAL_FRACTION, BuildConfig
from data_prep.sources import read_source
from semdec.data.shards import Text, text_hash
from semdec.errors import SemdecError
from semdec.progress import progress

_BPE_CHARACTERS = 20_000_000
_EXAMPLES, _EXAMPLE_CHARACTERS = 256, 100_000

Row = tuple[str, Text]
"""With its split."""


class Corpus:
    """The rows that have a problem and a solution. Each iteration streams them from the sources again."""

    def __init__(self, sources: list[str], config: BuildConfig) -> None:
        fraction = DEFAULT_VAL_FRACTION if config.val_fraction is None else config.val_fraction
        self._val_shares = [(source, 0 if config.val else fraction) for source in sources]
        self._val_shares += [(config.val, 1)] if config.val else []
        self._columns, self._val = config.columns, config.val
        self.skipped = 0
        self.hashes = array("Q")
        """Of the rows that the latest iteration has given."""

    def __iter__(self) -> Iterator[Row]:
        self.skipped, self.hashes = 0, array("Q")
        return self._rows()

    def _rows(self) -> Iterator[Row]:
        for source, val_share in self._val_shares:
            for text in read_source(source, self._columns, but_not=None if val_share else self._val):
                if not (text.problem and text.solution):
                    self.skipped += 1
                    continue
                # A hash of the problem decides, so that repeats never straddle the splits.
                split = "val" if text_hash(text.problem) < val_share * 2**64 else "train"
                self.hashes.append(text_hash("\0".join([split, text.problem, text.thinking, text.solution])))
                yield split, text


@dataclass
class Survey:
    rows: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    hashes: array = field(default_factory=lambda: array("Q"))
    has_thinking: bool = False
    solutions: list[str] = field(default_factory=list)
    """The first of the training split, enough to train the Y-Encoder's BPE."""
    examples: list[Text] = field(default_factory=list)
    """A few hundred rows at even intervals, from which to estimate sizes."""

    @property
    def digest(self) -> str:
        return xxh3_64_hexdigest(self.hashes.tobytes())


def survey(corpus: Corpus) -> Survey:
    found, characters, interval = Survey(), 0, 1
    for split, text in progress("Reading", "rows", items=corpus):
        found.has_thinking |= bool(text.thinking)
        if split == "train" and characters < _BPE_CHARACTERS:
            found.solutions.append(text.solution)
            characters += len(text.solution)
        if found.rows % interval == 0:
            found.examples.append(Text(*(part[:_EXAMPLE_CHARACTERS] for part in vars(text).values())))
            if len(found.examples) == 2 * _EXAMPLES:
                found.examples, interval = found.examples[::2], 2 * interval
        found.rows += 1
    if not found.rows:
        raise SemdecError(
            f"none of the {corpus.skipped:,} rows has both a problem and a solution.",
            "Check --columns.problem and --columns.solution.",
        )
    found.hashes, in_order = corpus.hashes, np.sort(corpus.hashes)
    found.counts.update(skipped=corpus.skipped, repeated=int((in_order[1:] == in_order[:-1]).sum()))
    return found
