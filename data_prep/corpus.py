"""The input as a whole: which rows go to which split, and a first read that finds bad input before any long work."""

import logging
import re
from array import array
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from data_prep.config import DEFAULT_VAL_FRACTION, BuildConfig
from semdec.data.shards import Text, text_hash
from semdec.errors import SemdecError
from semdec.inputs.rows import Row, Usage
from semdec.inputs.sources import find_inputs, read_input
from semdec.progress import progress

log = logging.getLogger("semdec")

_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")
_MOST_SHOWN = 8
_BPE_CHARACTERS = 20_000_000
_EXAMPLES, _EXAMPLE_CHARACTERS = 256, 100_000


class Corpus:
    """The rows that have a problem and a solution. Each iteration streams them from the sources again."""

    def __init__(self, sources: list[str], config: BuildConfig) -> None:
        fraction = DEFAULT_VAL_FRACTION if config.val_fraction is None else config.val_fraction
        train = [found for source in sources for found in find_inputs(source)]
        val = find_inputs(config.val) if config.val else []
        # A pattern such as *.jsonl takes in the validation file too. If there is no other, it was meant.
        held_out = set(map(_identity, val))
        train = [found for found in train if _identity(found) not in held_out] or train
        self._val_shares = [*((found, 0 if val else fraction) for found in train), *((found, 1) for found in val)]
        self.columns = replace(config.columns, among_others=len(self._val_shares) > 1)
        self.counts = Counter[str]()
        self.hashes = array("Q")
        """Of the rows that the latest iteration has given."""

    def __iter__(self) -> Iterator[tuple[str, Row]]:
        """Each row with its split."""
        self.counts, self.hashes = Counter(), array("Q")
        return self._rows()

    def announce(self) -> None:
        train, val = (
            [found for found, share in self._val_shares if (share == 1) == is_val] for is_val in (False, True)
        )
        for label, inputs in (("Reading", train), ("Reading for validation", val)):
            if inputs:
                log.info(f"{label}: {_some(inputs)}")
        if suspects := [found for found in train if _HELD_OUT.search(_own_name(found, train))]:
            log.warning(f"{_some(suspects)} will be trained on.\nIf that is not meant, name only the training files.")

    def _rows(self) -> Iterator[tuple[str, Row]]:
        for found, val_share in self._val_shares:
            for row in read_input(found, self.columns):
                text = row.text
                if row.loss:
                    self.counts[row.loss] += 1
                if not (text.problem and text.solution):
                    self.counts["skipped"] += 1
                    continue
                # A hash of the problem decides, so that repeats never straddle the splits.
                split = "val" if text_hash(text.problem) < val_share * 2**64 else "train"
                self.hashes.append(text_hash("\0".join([split, text.problem, text.thinking, text.solution])))
                yield split, row


def _identity(found: Path | str) -> Path | str:
    return found.resolve() if isinstance(found, Path) else found


def _own_name(found: Path | str, among: list[Path | str]) -> str:
    """With its folder, unless the first and the last input are in that too."""
    path = Path(found)
    is_shared = all(path.parent in Path(other).parents for other in (among[0], among[-1]))
    return (path.name if is_shared else "/".join(path.parts[-2:])).lower()


def _some(inputs: list[Path | str]) -> str:
    more = f" and {len(inputs) - _MOST_SHOWN:,} more" * (len(inputs) > _MOST_SHOWN)
    return ", ".join(map(str, inputs[:_MOST_SHOWN])) + more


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
    problems, usages = {"train": array("Q"), "val": array("Q")}, set[Usage]()
    corpus.announce()
    for split, row in progress("Reading", "rows", items=corpus):
        text = row.text
        problems[split].append(text_hash(text.problem))
        if row.usage and row.usage not in usages:
            usages.add(row.usage)
            if len(usages) <= _MOST_SHOWN:
                _show(row)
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
            f"none of the {corpus.counts['skipped']:,} rows has both a problem and a solution.",
            "Check --columns.problem and --columns.solution.",
        )
    for role in ("problem", "solution", "messages"):
        if (name := getattr(corpus.columns, role)) and not any((role, name) in usage.used for usage in usages):
            raise SemdecError(
                f"no file was read by --columns.{role} {name!r}.", "Check that name, or leave out the flag."
            )
    found.hashes, in_order = corpus.hashes, np.sort(corpus.hashes)
    found.counts.update(corpus.counts, repeated=int((in_order[1:] == in_order[:-1]).sum()))
    found.counts["in_both_splits"] = int(np.isin(problems["val"], problems["train"]).sum())
    return found


def _show(row: Row) -> None:
    """Quoted, so that line breaks show and escape codes stay text."""
    assert row.usage
    lines = ["Columns: " + ", ".join(f"{role} = {choice!r}" for role, choice in row.usage.used)]
    lines += [f"Text columns left unused: {', '.join(map(repr, row.usage.unused[:20]))}"] * bool(row.usage.unused)
    texts = (f"  {role:<10}{text[:200]!r}{'…' * (len(text) > 200)}" for role, text in vars(row.text).items() if text)
    log.info("\n".join([*lines, f"First row ({row.where}):", *texts]))
