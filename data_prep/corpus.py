"""The input as a whole: its rows in order, and which split each goes to."""

import json
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from data_prep.config import DEFAULT_VAL_FRACTION, BuildConfig
from data_prep.like import Like
from semdec.errors import SemdecError
from semdec.inputs.in_memory import InMemory
from semdec.inputs.pipes import spooled
from semdec.inputs.rows import Row
from semdec.inputs.sources import Input, find_inputs, has_matrix, read_input, version_of
from semdec.shards.samples import text_hash
from semdec.shards.split import among

log = logging.getLogger("semdec")

_SPLIT_WORDS = {"train": {"train", "training"}, "test": {"test"}, "val": {"val", "valid", "validation", "dev", "eval"}}
MOST_SHOWN = 8


class Corpus:
    """The rows that have a problem and a solution. Each reading streams them from the sources again."""

    def __init__(
        self, sources: Sequence[str | InMemory], config: BuildConfig, like: Like | None, cleanup: ExitStack
    ) -> None:
        def inputs(source: str | InMemory) -> list[Input]:
            return find_inputs(spooled(source, config.columns, cleanup)) if isinstance(source, str) else [source]

        fraction = DEFAULT_VAL_FRACTION if config.val_fraction is None else config.val_fraction
        train, val = [found for source in sources for found in inputs(source)], inputs(config.val) if config.val else []
        # A pattern such as *.jsonl takes in the validation file too. If there is no other, it was meant.
        held_out = set(map(_identity, val))
        train = [found for found in train if _identity(found) not in held_out] or train
        named = _by_split(train)
        self._left_out = []
        if fraction < 1 and (named["val"] or named["test"]) and (named["train"] or named[None]):
            if not named["train"]:
                raise SemdecError(
                    f"{_some(named['val'] + named['test'])} may be held-out data, and no file is named for training.",
                    "Name only the training files. To train on this one too, put `train` in its name.",
                )
            takes_val = not val and config.val_fraction is None
            self._left_out = named["test"] + ([] if takes_val else named["val"])
            val = named["val"] if takes_val else val
            held_out = {*named["val"], *named["test"]}
            train = [found for found in train if found not in held_out]
        self._val_shares = [*((found, 0 if val else fraction) for found in train), *((found, 1) for found in val)]
        matrices = [has_matrix(found) for found, _ in self._val_shares]
        if any(matrices) and not all(matrices) and not config.columns.data_a:
            raise SemdecError(
                "some sources have no matrix.", "Give each as MATRIX.npy+TEXTS, or name a --columns.data_a."
            )
        columns = replace(config.columns, among_others=len(matrices) > 1, matrix=any(matrices))
        self.columns = replace(config, columns=replace(columns, in_fp32=bool(like and like.encoder.dtype))).columns
        self.inherited = like.problems() if like and 0 < fraction < 1 else {}
        """The problems of each of its splits."""

    def __len__(self) -> int:
        """The number of inputs."""
        return len(self._val_shares)

    def identity(self) -> str:
        """Changes when an input's name or content does, or the way in which it is read."""
        facts = [asdict(self.columns), self._val_shares, [version_of(found) for found, _ in self._val_shares]]
        inherited = b"".join(problems.tobytes() for problems in self.inherited.values())
        return xxh3_64_hexdigest(json.dumps(facts, default=str).encode() + inherited)

    def announce(self) -> None:
        train, val = (
            [found for found, share in self._val_shares if (share == 1) == is_val] for is_val in (False, True)
        )
        lists = {"Reading": train, "Reading for validation": val, "Leaving out as held-out data": self._left_out}
        for label, inputs in lists.items():
            if inputs:
                log.info(f"{label}: {_some(inputs)}")
        named = _by_split(train)
        if suspects := named["val"] + named["test"]:  # which are then all that there is
            log.warning(f"{_some(suspects)} will be trained on.\nIf that is not meant, name only the training files.")

    def rows_of(self, number: int, counts: Counter[str]) -> Iterator[tuple[str, Row]]:
        """One input's rows, each with its split. `counts` learns of those that lose something or are left out."""
        found, val_share = self._val_shares[number]
        for row in read_input(found, self.columns):
            if row.note:
                counts[row.note] += 1
            if (row.features if self.columns.has_features else row.text.problem) and row.text.solution:
                split = "val" if val_share == 1 else self._split(row.problem_hash, val_share)
                if split == "val" and not val_share:  # other files are the validation split
                    counts["held_out"] += 1
                else:
                    yield split, row
            else:
                counts["skipped"] += 1

    def _split(self, problem: int, val_share: float) -> str:
        """The one that it has in the `--like` set. Or else its hash decides, so that repeats stay together."""
        for split, known in self.inherited.items():
            if among(np.array(problem, np.uint64), known):
                return split
        return "val" if problem < val_share * 2**64 else "train"

    def rows_from(self, start: int, input_rows: list[int]) -> Iterator[tuple[str, Row]]:
        """All rows from this one on. Given how many each input has, the inputs before it are not opened."""
        for number, rows in enumerate(input_rows):
            if start < rows:
                yield from islice(self.rows_of(number, Counter()), start, None)
            start = max(0, start - rows)


def row_hash(split: str, row: Row) -> int:
    own = [str(row.features.digest)] if row.features else []
    return text_hash("\0".join([split, row.text.problem, row.text.thinking, row.text.solution, *own]))


def _identity(found: Input) -> Input:
    return found.resolve() if isinstance(found, Path) else found


def _by_split(inputs: list[Input]) -> dict[str | None, list[Input]]:
    """By the split that each one's name tells, if any. Its folder tells only where the name does not."""
    named = defaultdict[str | None, list[Input]](list)
    for found in inputs:
        parts = (set(re.findall("[a-z]+", part)) for part in reversed(_own_name(found, inputs).split("/")))
        splits = (split for words in parts for split, its in _SPLIT_WORDS.items() if words & its)
        named["train" if isinstance(found, InMemory) else next(splits, None)].append(found)
    return named


def _own_name(found: Input, among: list[Input]) -> str:
    """With its folder, unless the first and the last input are in that too."""
    path = Path(str(found))
    is_shared = all(path.parent in Path(str(other)).parents for other in (among[0], among[-1]))
    return (path.name if is_shared else "/".join(path.parts[-2:])).lower()


def _some(inputs: list[Input]) -> str:
    more = f" and {len(inputs) - MOST_SHOWN:,} more" if len(inputs) > MOST_SHOWN else ""
    return ", ".join(map(str, inputs[:MOST_SHOWN])) + more
