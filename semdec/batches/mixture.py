"""The shard sets that a run trains on, which are `--data` and each `--mix`, and their shares of each batch."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from semdec.batches.order import MixedOrder, Order, Shuffle, skipping
from semdec.errors import SemdecError, counted, quoted
from semdec.frozen.compatibility import differences
from semdec.frozen.tokens import Tokenizers
from semdec.shards.manifest import Manifest
from semdec.shards.split import ShardSet, Split, among

log = logging.getLogger("semdec")


class Mixture:
    def __init__(self, data: str, mix: list[str] | None, aligns: bool) -> None:
        named = [(data, None), *map(folder_and_share, mix or ())]
        self.folders, given = [folder for folder, _ in named], [share for _, share in named]
        self.sets = [(folder, Manifest.read(folder)) for folder in self.folders]
        self._sizes = [sum(manifest.shards["train"].values()) for _, manifest in self.sets]
        self._starts = np.cumsum([0, *self._sizes])
        self.shares = _shares(self.folders, given, self._sizes)
        self.manifest = _joined(self.sets, given, aligns)
        self.train = Split(data, self.manifest, "train", more=self.sets[1:])
        self._without = [np.empty(0, int) for _ in self.sets]

    @property
    def epoch(self) -> int:
        """How many samples it takes to pass over `--data` once."""
        return round(self._sizes[0] / self.shares[0]) if self._sizes[0] else 0

    def held_out_elsewhere(self) -> list[list[int]]:
        """For each set, its training samples whose problem another set validates on and does not train on."""
        numbers = self.train.where(partial(_has_one_of, problems_held_out(self.sets)))
        found = [
            (numbers[(numbers >= start) & (numbers < end)] - start).tolist() for start, end in pairwise(self._starts)
        ]
        for folder, size, own in zip(self.folders, self._sizes, found, strict=True):
            if own and len(own) == size:
                raise SemdecError(f"all of {folder} is validation data of another set.", "Leave out one of them.")
            if own:
                log.info(f"Not training on {counted(len(own), 'row')} of {folder} that another set validates on.")
        return found

    def leave_out(self, numbers: list[list[int]]) -> None:
        """From `order` and `spaced`. The sets' shares and the length of an epoch stay."""
        self._without = [np.array(some, int) for some in numbers]

    def order(self, seed: int, batch_size: int, shuffle: Shuffle = "feistel") -> Order | MixedOrder:
        orders = [Order(size, seed, shuffle, without) for size, without in zip(self._sizes, self._without, strict=True)]
        return MixedOrder(orders, self.shares, batch_size) if len(orders) > 1 else orders[0]

    def spaced(self, count: int) -> np.ndarray:
        """The numbers of this many samples, from each set by its share."""
        counts = np.diff(np.rint(count * self.shares.cumsum()).astype(int), prepend=0)
        parts = (
            start + skipping(np.arange(own) * (size - len(without)) // max(1, own), without)
            for start, size, without, own in zip(self._starts, self._sizes, self._without, counts, strict=False)
        )
        return np.concatenate(list(parts))


def problems_held_out(sets: Sequence[ShardSet]) -> np.ndarray:
    """Those that a mixture of these leaves out: any set validates on them, and does not itself train on them."""
    found = [np.empty(0, "<u8")]
    for folder, manifest in sets if len(sets) > 1 else ():
        problems, train = Split(folder, manifest, "val").problems(), Split(folder, manifest, "train")
        found.append(np.setdiff1d(problems, train.entries(train.where(partial(_has_one_of, problems)))["problem"]))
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


def _joined(sets: list[tuple[str, Manifest]], given: Sequence[float | None], aligns: bool) -> Manifest:
    """The first set's manifest, with a fingerprint that names them all. The others must suit its models."""
    (data, first), *others = sets
    if not others:
        return first
    tokenizers, fingerprint = Tokenizers.of_shards(data, first), first.fingerprint
    for (folder, other), share in zip(others, given[1:], strict=True):
        found = differences(first.encoder, first.text, tokenizers, aligns, folder, other)
        found += ["another type of features"] * (other.encoder.dtype != first.encoder.dtype)
        if found := found + ["other --features"] * (other.features != first.features):
            raise SemdecError(
                f"--mix {folder} was built with {' and '.join(found)} than --data {data}.",
                f"Build it with `--like {quoted(data)}`.",
            )
        fingerprint += f"+{other.fingerprint[:16]}" + (f"={share}" if share else "")
    marker = next((manifest.text.marker for _, manifest in sets if manifest.text.marker), None)
    return replace(first, fingerprint=fingerprint, text=replace(first.text, marker=marker))
