"""The input as a whole: its rows in order, and which split each goes to."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from itertools import filterfalse, islice
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_hexdigest

from data_prep.config import DEFAULT_VAL_FRACTION, BuildConfig
from data_prep.groups import held_out_groups
from data_prep.reference import Reference
from semdec.errors import SemdecError
from semdec.inputs.columns import split_named
from semdec.inputs.data_sources import Input, find_inputs, has_matrix, read_input, version_of
from semdec.inputs.in_memory import InMemory
from semdec.inputs.pipes import spooled
from semdec.inputs.rows import Row
from semdec.shards.samples import text_hash
from semdec.shards.split import among

log = logging.getLogger("semdec")

MOST_SHOWN = 8


class Corpus:
    """The rows that have a problem and a solution. Each reading streams them from the sources again."""

    def __init__(
        self, sources: Sequence[str | InMemory], config: BuildConfig, like: Reference | None, cleanup: ExitStack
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
        self.val_groups: set[str] | None = None
        self._fraction = fraction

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

    def choose_groups(self) -> list[str] | None:
        """With --columns.group this reads all rows, since a group is held out by its size."""

        def settled(row: Row, val_share: float) -> tuple[str, str | None]:
            if not row.group:
                raise SemdecError(f"{row.where} has no value in {self.columns.group!r}.", "Give each row its group.")
            return row.group, {0: "train", 1: "val"}.get(val_share) or self._inherited_split(row)  # type: ignore[call-overload]

        if not self.columns.group:
            return None
        rows = (settled(row, share) for found, share in self._val_shares for row in self._whole(found, Counter()))
        self.val_groups = set(groups := held_out_groups(rows, self._fraction))
        return groups

    def rows_of(self, number: int, counts: Counter[str], start: int = 0) -> Iterator[tuple[str, Row]]:
        """One input's rows, each with its split. `counts` learns of those that lose something or are left out.

        The files of the rows before `start` are not opened, unless a --like set decides which of them count.
        """
        found, val_share = self._val_shares[number]

        def is_left_out(row: Row) -> bool:
            if is_held := not val_share and self._inherited_split(row) == "val":  # and other files are that split
                counts["held_out"] += 1
            return is_held

        for row in islice(filterfalse(is_left_out, self._whole(found, counts)), start, None):
            yield self._split(row, val_share), row

    def rows_from(self, start: int, input_rows: list[int]) -> Iterator[tuple[str, Row]]:
        """All rows from this one on. Given how many each input has, the inputs before it are not opened."""
        for number, rows in enumerate(input_rows):
            if start < rows:
                yield from self.rows_of(number, Counter(), start)
            start = max(0, start - rows)

    def _whole(self, found: Input, counts: Counter[str]) -> Iterator[Row]:
        for row in read_input(found, self.columns):
            if row.note:
                counts[row.note] += 1
            if row.has_problem(self.columns) and row.text.solution:
                yield row
            else:
                counts["skipped"] += 1

    def _split(self, row: Row, val_share: float) -> str:
        """Its group's, or the one that it has in the `--like` set. Or else its hash's, so repeats stay together."""
        if val_share in (0, 1):
            return "val" if val_share else "train"
        if self.val_groups is not None:
            return "val" if row.group in self.val_groups else "train"
        return self._inherited_split(row) or ("val" if row.problem_hash < val_share * 2**64 else "train")

    def _inherited_split(self, row: Row) -> str | None:
        splits = self.inherited.items()
        return next((split for split, known in splits if among(np.array(row.problem_hash, np.uint64), known)), None)


def row_hash(split: str, row: Row) -> int:
    own = [str(row.stand_in.digest)] if row.stand_in else []
    return text_hash("\0".join([split, row.text.problem, row.text.thinking, row.text.solution, *own]))


def _identity(found: Input) -> Input:
    return found.resolve() if isinstance(found, Path) else found


def _by_split(inputs: list[Input]) -> dict[str | None, list[Input]]:
    """By the split that each one's name tells, if any. Its folder tells only where the name does not."""
    named = defaultdict[str | None, list[Input]](list)
    for found in inputs:
        splits = filter(None, map(split_named, reversed(_own_name(found, inputs).split("/"))))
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
