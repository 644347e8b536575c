"""A first read of the whole input, which finds bad rows before any long work. The workers of a build share one."""

import fcntl
import json
import logging
import math
import os
from array import array
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace

import numpy as np
from xxhash import xxh3_64, xxh3_64_hexdigest

from data_prep.corpus import MOST_SHOWN, Corpus, row_hash
from data_prep.tally import Summary, Tally
from semdec.errors import SemdecError, counted
from semdec.inputs.rows import Row, Usage
from semdec.shards.manifest import BUILD_STATE, NOUNS, MediaKind
from semdec.shards.samples import Text
from semdec.shards.storage import Location
from semdec.terminal import progress_bar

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
    features: dict[str, Summary] = field(default_factory=dict)
    """Of a user's own, by role."""
    in_fp32: bool = False
    files: dict[str, list[int]] = field(default_factory=dict)
    """The version of each .npy file that a cell names."""
    media: MediaKind | None = None
    clips: dict[str, int] = field(default_factory=dict)
    """How many rows have a recording of each length, in tenths of a second. A picture has 0."""
    kept: list[str] = field(default_factory=list)
    val_groups: list[str] | None = None


def survey(corpus: Corpus, may_widen: bool) -> Survey:
    """If it `may_widen` them, features that fp16 would blur are read again in fp32, since they name their rows."""
    corpus.announce()
    found = _read(corpus)
    if found.val_groups:
        shown = ", ".join(repr(group[:40]) for group in found.val_groups[:MOST_SHOWN])
        log.info(f"Holding out {counted(len(found.val_groups), 'group')}: {shown}")
    if may_widen and not found.in_fp32 and any(summary.blurs_in_fp16 for summary in found.features.values()):
        log.info("fp16 would lose the differences between these features, so they are stored in fp32.")
        corpus.columns = replace(corpus.columns, in_fp32=True)
        return _read(corpus, shows=False)
    return found


def _read(corpus: Corpus, shows: bool = True) -> Survey:
    found, characters, interval = Survey(input_rows=[0] * len(corpus), in_fp32=corpus.columns.in_fp32), 0, 1
    found.val_groups, tallies, kept = corpus.choose_groups(), dict[str, Tally](), xxh3_64()
    hashes, problems, usages = array("Q"), {"train": array("Q"), "val": array("Q")}, set[Usage]()
    for number, split, row in progress_bar("Reading", "rows", items=_numbered_rows(corpus, found.counts)):
        text = row.text
        hashes.append(row_hash(split, row))
        problems[split].append(row.problem_hash)
        if row.usage and row.usage not in usages:
            usages.add(row.usage)
            if shows and len(usages) <= MOST_SHOWN:
                _show(row)
        for role, own in row.features.arrays().items() if row.features else ():
            tallies.setdefault(role, Tally(role)).add(own, row.where)
        _add_media(found, row)
        if row.kept:
            kept.update(json.dumps(row.kept).encode())
            found.kept += [name for name in row.kept if name not in found.kept]
        found.files |= {name: _version(name) for name in row.features.files} if row.features else {}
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
            f"Check --columns.{next(iter(corpus.columns.features | corpus.columns.media), 'problem')} "
            "and --columns.solution.",
        )
    used = {pair for usage in usages for pair in usage.used}
    for role in ("problem", "solution", "messages", "audio", "image", "keep"):
        if (name := getattr(corpus.columns, role)) and not used & {(role, name), (role, "file_name")}:
            raise SemdecError(
                f"no file was read by --columns.{role} {name!r}.", "Check that name, or leave out the flag."
            )
    found.features = {role: tally.summary() for role, tally in tallies.items()}
    found.hashes, found.digest, in_order = np.asarray(hashes), xxh3_64_hexdigest(hashes), np.sort(hashes)
    found.digest += kept.hexdigest() if found.kept else ""
    found.counts["repeated"] = int((in_order[1:] == in_order[:-1]).sum())
    found.counts["in_both_splits"] = int(np.isin(problems["val"], problems["train"], kind="sort").sum())
    return found


def _add_media(found: Survey, row: Row) -> None:
    kind = row.media.kind if row.media else None
    if found.rows and kind != found.media:
        raise SemdecError(
            f"{row.where} is {NOUNS[kind]}, and the rows before it are {NOUNS[found.media]}.",
            "Build a set for each kind.",
        )
    found.media = kind
    if row.media:
        tenths = str(math.ceil(10 * row.media.seconds))
        found.clips[tenths] = found.clips.get(tenths, 0) + 1


def shared_survey(corpus: Corpus, may_widen: bool, out: Location) -> Survey:
    """The one that another worker has left in the build's folder, or else a new one, which is left there.

    Where files can be locked, workers that start together wait for the first.
    """
    name = out / BUILD_STATE / f"survey-{corpus.identity()}"
    facts_file, hashes_file = Location(f"{name}.json"), Location(f"{name}.hashes")
    with ExitStack() as cleanup:
        if name.local:
            name.local.parent.mkdir(parents=True, exist_ok=True)
            lock = cleanup.enter_context(name.local.open("a"))
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
        found = Survey(**json.loads(facts_file.read_bytes())) if facts_file.is_file() else None
        if not found or any(_version(name) != version for name, version in found.files.items()):
            found = survey(corpus, may_widen)
            hashes_file.write_bytes(found.hashes.tobytes())
            facts_file.write_bytes(json.dumps(vars(found) | {"hashes": None}, default=vars).encode())
            return found
    log.info("Another worker has read the input.")
    corpus.columns = replace(corpus.columns, in_fp32=found.in_fp32)
    corpus.val_groups = None if found.val_groups is None else set(found.val_groups)
    found.counts, found.examples = Counter(found.counts), [Text(**text) for text in found.examples]  # type: ignore[arg-type]
    found.features = {role: Summary(**summary) for role, summary in found.features.items()}  # type: ignore[arg-type]
    local = hashes_file.local
    found.hashes = np.memmap(local, "<u8", "r") if local else np.frombuffer(hashes_file.read_bytes(), "<u8")
    return found


def remove_surveys(out: Location) -> None:
    for name in (out / BUILD_STATE).sizes():
        if name.startswith("survey-"):
            (out / BUILD_STATE / name).unlink()


def _version(name: str) -> list[int]:
    with suppress(OSError):
        return [(stat := os.stat(name)).st_size, stat.st_mtime_ns]
    return []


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
    if row.media:
        lines.append(f"  {row.media.kind:<10}{row.media.name[:200]!r}")
    if row.stand_in and row.text.problem:
        lines.append("The decoder is given the features, and not the problem's text.")
    log.info("\n".join(lines))
