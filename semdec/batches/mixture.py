"""The shard sets that a run trains on, as one: `--data`, and each `--mix`."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from semdec.batches.order import MixedOrder, Order, Shuffle, skipping
from semdec.config import Config, TrainConfig
from semdec.errors import SemdecError, counted, quoted
from semdec.frozen.suiting import differences
from semdec.frozen.tokens import Tokenizers
from semdec.shards.manifest import Manifest
from semdec.shards.samples import ARRAYS, Sample
from semdec.shards.split import ENTRY, Split, among

log = logging.getLogger("semdec")


class Mixture:
    """Reads as a `Split` does. A sample's number counts through the training splits, one after another."""

    def __init__(self, config: Config) -> None:
        named = [(config.data, None), *map(folder_and_share, config.mix or ())]
        self.folders, given = [folder for folder, _ in named], [share for _, share in named]
        self.splits = [Split(folder, Manifest.read(folder), "train") for folder in self.folders]
        self._starts = np.cumsum([0, *map(len, self.splits)])
        self.shares = _shares(self.folders, given, list(map(len, self.splits)))
        self.manifest = _joined(self.folders, [split.manifest for split in self.splits], given, config.aligns)
        self._without = [np.empty(0, int) for _ in self.splits]
        self.b_dtypes = frozenset(split.manifest.b_dtype for split in self.splits)

    def __len__(self) -> int:
        return int(self._starts[-1])

    @property
    def epoch(self) -> int:
        """How many samples it takes to pass over `--data` once."""
        return round(len(self.splits[0]) / self.shares[0]) if len(self.splits[0]) else 0

    def held_out_elsewhere(self) -> list[list[int]]:
        """For each set, its training samples whose problem another set validates on and does not train on."""
        problems = problems_held_out(self.splits)
        found = [split.where(partial(_has_one_of, problems)).tolist() for split in self.splits]
        for folder, split, numbers in zip(self.folders, self.splits, found, strict=True):
            if numbers and len(numbers) == len(split):
                raise SemdecError(f"all of {folder} is validation data of another set.", "Leave out one of them.")
            if numbers:
                log.info(f"Not training on {counted(len(numbers), 'row')} of {folder} that another set validates on.")
        return found

    def leave_out(self, numbers: list[list[int]]) -> None:
        """From `order` and `spaced`. The sets' shares and the length of an epoch stay."""
        self._without = [np.array(some, int) for some in numbers]

    def order(self, train: TrainConfig, shuffle: Shuffle) -> Order | MixedOrder:
        pairs = zip(self.splits, self._without, strict=True)
        orders = [Order(len(split), train.seed, shuffle, without) for split, without in pairs]
        return MixedOrder(orders, self.shares, train.batch_size) if len(orders) > 1 else orders[0]

    def spaced(self, count: int) -> np.ndarray:
        """The numbers of this many samples, from each set by its share."""
        counts = np.diff(np.rint(count * self.shares.cumsum()).astype(int), prepend=0)
        parts = (
            start + skipping(np.arange(own) * (len(split) - len(without)) // max(1, own), without)
            for start, split, without, own in zip(self._starts, self.splits, self._without, counts, strict=False)
        )
        return np.concatenate(list(parts))

    def entries(self, numbers: np.ndarray) -> np.ndarray:
        if len(self.splits) == 1:
            return self.splits[0].entries(numbers)
        entries = np.empty(len(numbers), ENTRY)
        for split, start, rows in self._by_set(numbers):
            entries[rows] = split.entries(numbers[rows] - start)
        entries["number"] = numbers
        return entries

    def longest(self) -> np.ndarray:
        """Empty unless all the sets know theirs."""
        found = [split.longest() for split in self.splits if len(split)]
        return np.concatenate(found) if all(map(len, found)) else np.empty(0, ENTRY)

    def read_into(self, entries: np.ndarray, buffer: np.ndarray, starts: np.ndarray) -> np.ndarray:
        if len(self.splits) == 1:
            return self.splits[0].read_into(entries, buffer, starts)
        arrays = np.empty((len(entries), len(ARRAYS)), np.int64)
        for split, start, rows in self._by_set(entries["number"]):
            own = entries[rows]
            own["number"] -= start
            arrays[rows] = split.read_into(own, buffer, starts[rows])
        return arrays

    def fetch(self, entries: np.ndarray) -> list[Sample]:
        found: dict[int, Sample] = {}
        for split, start, rows in self._by_set(entries["number"]):
            own = entries[rows]
            own["number"] -= start
            found |= zip(rows.tolist(), split.fetch(own), strict=True)
        return [found[row] for row in range(len(entries))]

    def _by_set(self, numbers: np.ndarray) -> list[tuple[Split, int, np.ndarray]]:
        owners = np.searchsorted(self._starts, numbers, side="right") - 1
        return [(self.splits[at], self._starts[at], np.flatnonzero(owners == at)) for at in np.unique(owners)]


def problems_held_out(training: list[Split]) -> np.ndarray:
    """Those that a mixture of these leaves out: any set validates on them, and does not itself train on them."""
    found = [np.empty(0, "<u8")]
    for split in training if len(training) > 1 else ():
        problems = Split(split.home, split.manifest, "val").problems()
        repeated = split.entries(split.where(partial(_has_one_of, problems)))
        found.append(np.setdiff1d(problems, repeated["problem"]))
    return np.unique(np.concatenate(found))


def _has_one_of(problems: np.ndarray, index: np.ndarray) -> np.ndarray:
    return among(index["problem"], problems)


def folder_and_share(argument: str) -> tuple[str, float | None]:
    """A folder's own name may end in "=2020"."""
    argument = os.path.expanduser(argument)
    folder, _, share = argument.rpartition("=")
    try:
        return (folder, float(share)) if folder and not os.path.isdir(argument) else (argument, None)
    except ValueError:
        return argument, None


def _shares(folders: list[str], given: Sequence[float | None], sizes: list[int]) -> np.ndarray:
    """The sets without a share divide what is left by their sizes."""
    fixed = np.array([share or 0.0 for share in given])
    if not all(share is None or share > 0 for share in given) or fixed.sum() >= 1:
        raise SemdecError(
            f"--mix has the shares {', '.join(f'{share:g}' for share in given if share is not None)}.",
            "Each must be above 0, and their sum below 1: what is left is for --data.",
        )
    for folder, share, size in zip(folders, given, sizes, strict=True):
        if share and not size:
            raise SemdecError(f"{folder} has no training rows for its share.", "Leave out its share.")
    free = np.array(sizes) * (fixed == 0)
    return fixed + (1 - fixed.sum()) * free / max(1, free.sum())


def _joined(folders: list[str], manifests: list[Manifest], given: Sequence[float | None], aligns: bool) -> Manifest:
    """The first set's manifest, with a fingerprint that names them all. The others must suit its models."""
    first = manifests[0]
    if len(manifests) == 1:
        return first
    tokenizers, fingerprint = Tokenizers.of_shards(folders[0], first), first.fingerprint
    for folder, other, share in zip(folders[1:], manifests[1:], given[1:], strict=True):
        found = differences(first.encoder, first.text, tokenizers, aligns, folder, other)
        found += ["another type of features"] * (other.encoder.dtype != first.encoder.dtype)
        if found := found + ["other --features"] * (other.features != first.features):
            raise SemdecError(
                f"--mix {folder} was built with {' and '.join(found)} than --data {folders[0]}.",
                f"Build it with `--like {quoted(folders[0])}`.",
            )
        fingerprint += f"+{other.fingerprint[:16]}" + (f"={share}" if share else "")
    marker = next((manifest.text.marker for manifest in manifests if manifest.text.marker), None)
    return replace(first, fingerprint=fingerprint, text=replace(first.text, marker=marker))
