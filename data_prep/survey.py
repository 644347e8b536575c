"""A first read of the whole input, which finds bad rows before any long work. The workers of a build share one."""

import fcntl
import json
import logging
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import numpy as np
from xxhash import xxh3_64_hexdigest

from data_prep.corpus import MOST_SHOWN, Corpus, row_hash
from semdec.errors import SemdecError
from semdec.inputs.rows import Row, Usage
from semdec.progress_bar import progress_bar
from semdec.shards.manifest import LEDGER
from semdec.shards.samples import Text
from semdec.shards.storage import Location

log = logging.getLogger("semdec")

_BPE_CHARACTERS = 20_000_000
_EXAMPLES, _EXAMPLE_CHARACTERS = 256, 100_000


@dataclass
class Survey:
    rows: int = 0
    input_rows: list[int] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    hashes: np.ndarray = field(default_factory=lambda: np.empty(0, "<u8"))
    """Of each row, to notice an input that changes."""
    digest: str = ""
    has_thinking: bool = False
    solutions: list[str] = field(default_factory=list)
    """The first of the training split, enough to train the Y-Encoder's BPE."""
    examples: list[Text] = field(default_factory=list)
    """A few hundred rows at even intervals, from which to estimate sizes."""
    features: dict[str, "Tally"] = field(default_factory=dict)
    """Of a user's own, by role."""


@dataclass
class Tally:
    """Of all rows' Data A, or their Data B."""

    width: int
    vectors: int = 0
    squares: float = 0.0
    squares_of_means: float = 0.0
    """Of each row's mean vector."""

    def add(self, array: np.ndarray, role: str, where: str) -> None:
        if array.shape[-1] != self.width:
            raise SemdecError(
                f"{where} has a {role} of width {array.shape[-1]:,}, and the rows before it have {self.width:,}.",
                "Make all rows' features with one model. Data B is (rows, width).",
            )
        self.vectors += array.size // self.width
        self.squares += float(np.square(array).sum())
        self.squares_of_means += float(np.square(np.atleast_2d(array).mean(0)).sum())

    @property
    def rms(self) -> float:
        return (self.squares / (self.vectors * self.width)) ** 0.5


def survey(corpus: Corpus) -> Survey:
    found, characters, interval = Survey(input_rows=[0] * len(corpus)), 0, 1
    hashes, problems, usages = array("Q"), {"train": array("Q"), "val": array("Q")}, set[Usage]()
    corpus.announce()
    for number, split, row in progress_bar("Reading", "rows", items=_numbered_rows(corpus, found.counts)):
        text = row.text
        hashes.append(row_hash(split, row))
        problems[split].append(row.problem_hash)
        if row.usage and row.usage not in usages:
            usages.add(row.usage)
            if len(usages) <= MOST_SHOWN:
                _show(row)
        for role, own in row.features.arrays().items() if row.features else ():
            found.features.setdefault(role, Tally(own.shape[-1])).add(own, role, row.where)
        found.has_thinking |= bool(text.thinking)
        if split == "train" and characters < _BPE_CHARACTERS:
            found.solutions.append(text.solution)
            characters += len(text.solution)
        if found.rows % interval == 0:
            found.examples.append(Text(*(part[:_EXAMPLE_CHARACTERS] for part in vars(text).values())))
            if len(found.examples) == 2 * _EXAMPLES:
                found.examples, interval = found.examples[::2], 2 * interval
        found.rows += 1
        found.input_rows[number] += 1
    if not found.rows:
        raise SemdecError(
            f"none of the {found.counts['skipped']:,} rows has both a problem and a solution.",
            f"Check --columns.{next(iter(corpus.columns.features), 'problem')} and --columns.solution.",
        )
    for role in ("problem", "solution", "messages"):
        if (name := getattr(corpus.columns, role)) and not any((role, name) in usage.used for usage in usages):
            raise SemdecError(
                f"no file was read by --columns.{role} {name!r}.", "Check that name, or leave out the flag."
            )
    found.hashes, found.digest, in_order = np.asarray(hashes), xxh3_64_hexdigest(hashes), np.sort(hashes)
    found.counts["repeated"] = int((in_order[1:] == in_order[:-1]).sum())
    found.counts["in_both_splits"] = int(np.isin(problems["val"], problems["train"], kind="sort").sum())
    return found


def shared_survey(corpus: Corpus, out: Location) -> Survey:
    """The one that another worker has left in the build's folder, or else a new one, which is left there.

    Where files can be locked, workers that start together wait for the first.
    """
    name = out / LEDGER / f"survey-{corpus.identity()}"
    facts_file, hashes_file = Location(f"{name}.json"), Location(f"{name}.hashes")
    with ExitStack() as cleanup:
        if name.local:
            name.local.parent.mkdir(parents=True, exist_ok=True)
            lock = cleanup.enter_context(name.local.open("a"))
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
        if not facts_file.is_file():
            found = survey(corpus)
            hashes_file.write_bytes(found.hashes.tobytes())
            facts_file.write_bytes(json.dumps(vars(found) | {"hashes": None}, default=vars).encode())
            return found
    log.info("Another worker has read the input.")
    found = Survey(**json.loads(facts_file.read_bytes()))
    found.counts, found.examples = Counter(found.counts), [Text(**text) for text in found.examples]  # type: ignore[arg-type]
    found.features = {role: Tally(**tally) for role, tally in found.features.items()}  # type: ignore[arg-type]
    local = hashes_file.local
    found.hashes = np.memmap(local, "<u8", "r") if local else np.frombuffer(hashes_file.read_bytes(), "<u8")
    return found


def remove_surveys(out: Location) -> None:
    for name in (out / LEDGER).sizes():
        if name.startswith("survey-"):
            (out / LEDGER / name).unlink()


def _numbered_rows(corpus: Corpus, counts: Counter[str]) -> Iterator[tuple[int, str, Row]]:
    return ((number, *row) for number in range(len(corpus)) for row in corpus.rows_of(number, counts))


def _show(row: Row) -> None:
    """Quoted, so that line breaks show and escape codes stay text."""
    assert row.usage
    lines = ["Columns: " + ", ".join(f"{role} = {choice!r}" for role, choice in row.usage.used)]
    if row.usage.unused:
        lines.append(f"Text columns left unused: {', '.join(map(repr, row.usage.unused[:20]))}")
    lines.append(f"First row ({row.where}):")
    for role, text in vars(row.text).items():
        if text:
            lines.append(f"  {role:<10}{text[:200]!r}{'…' if len(text) > 200 else ''}")
    if row.features:
        lines += [f"  {role:<10}an array of {own.shape}" for role, own in row.features.arrays().items()]
        lines += ["The decoder is given the features, and not the problem's text."] * bool(row.text.problem)
    log.info("\n".join(lines))
