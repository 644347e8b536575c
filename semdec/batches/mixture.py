"""A run trains on a mixture of shard sets: the main set from `--data`, and one more for each `--mix`."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from semdec.batches.order import MixedOrder, Order, Sampling, Shuffle, random_sample, skip_excluded
from semdec.errors import SemdecError, pluralize, shell_quote
from semdec.frozen.compatibility import find_incompatibilities
from semdec.frozen.tokens import Tokenizers
from semdec.settings.run import Config
from semdec.shards.index import INDEX
from semdec.shards.layer_view import choose_stored_layers, view_layers
from semdec.shards.manifest import Manifest
from semdec.shards.split import ShardSet, Split, isin_sorted

log = logging.getLogger("semdec")


class Mixture:
    """A `Mixture` presents a run's shard sets as one training split, with a weight for each set."""

    def __init__(self, data: str, mix: list[str] | None, has_aligner: bool, layers: int | str | None = None) -> None:
        """Open the main set `data`, and each set in `mix`, which is given as "FOLDER" or "FOLDER=WEIGHT".

        The sets are seen with only the layers that `layers` names, which is the value of `--model.layers`.
        """
        self.folders = [data]
        requested_weights: list[float | None] = [None]
        for argument in mix or ():
            folder, weight = parse_mix_argument(argument)
            self.folders.append(folder)
            requested_weights.append(weight)

        self.sets = [(folder, Manifest.read(folder)) for folder in self.folders]
        self._sizes = [sum(manifest.shards["train"].values()) for _, manifest in self.sets]
        self._starts = np.cumsum([0, *self._sizes])
        """The number of each set's first sample in `train`, followed by the total number of samples."""
        self.weights = _resolve_weights(self.folders, requested_weights, self._sizes)
        """The fraction of every batch that comes from each set."""

        _check_compatible(self.sets, has_aligner)
        b_layers = choose_stored_layers(self.sets[0][1].encoder, layers)
        self.sets = [(folder, view_layers(manifest, b_layers)) for folder, manifest in self.sets]
        self.manifest = _merge_manifests([manifest for _, manifest in self.sets], requested_weights)
        self.train = Split(data, self.manifest, "train", extra_sets=self.sets[1:])
        self._excluded = [np.empty(0, int) for _ in self.sets]

    @staticmethod
    def of(config: Config) -> "Mixture":
        return Mixture(config.data, config.mix, config.has_aligner, config.model.layers)

    @property
    def epoch_size(self) -> int:
        """The number of samples, from all sets together, that are drawn during one pass over the main set."""
        return round(self._sizes[0] / self.weights[0]) if self._sizes[0] else 0

    def find_validation_leaks(self) -> list[list[int]]:
        """Find the training samples whose problem another set holds out for validation.

        Return a list for each set, with the samples' numbers within that set.
        """
        numbers = _samples_with_problems(self.train, held_out_problems(self.sets))
        leaks = []
        for folder, (start, end) in zip(self.folders, pairwise(self._starts), strict=True):
            set_leaks = (numbers[(numbers >= start) & (numbers < end)] - start).tolist()
            if set_leaks and len(set_leaks) == end - start:
                raise SemdecError(f"all of {folder} is validation data of another set.", "Leave out one of them.")
            if set_leaks:
                log.info(
                    f"Not training on {pluralize(len(set_leaks), 'row')} of {folder} that another set validates on."
                )
            leaks.append(set_leaks)
        return leaks

    def exclude(self, numbers_per_set: list[list[int]]) -> None:
        """Exclude these samples from `order` and `pick_samples`. The weights and the epoch size do not change."""
        self._excluded = [np.array(numbers, int) for numbers in numbers_per_set]

    def order(self, seed: int, batch_size: int, shuffle: Shuffle = "feistel") -> Order | MixedOrder:
        """Return the order in which a run with this seed draws the samples of `train`."""
        orders = [
            Order(size, seed, shuffle, excluded) for size, excluded in zip(self._sizes, self._excluded, strict=True)
        ]
        return MixedOrder(orders, self.weights, batch_size) if len(orders) > 1 else orders[0]

    def pick_samples(self, count: int, sampling: Sampling = "random") -> np.ndarray:
        """Return the sorted numbers of `count` samples that stand for the data, divided among the sets by weight."""
        set_counts = np.diff(np.rint(count * self.weights.cumsum()).astype(int), prepend=0)
        numbers = []
        for i, set_count in enumerate(set_counts):
            available = self._sizes[i] - len(self._excluded[i])
            if sampling == "random":
                indices = np.sort(random_sample(available, set_count))
            else:
                indices = np.arange(set_count) * available // max(1, set_count)
            numbers.append(self._starts[i] + skip_excluded(indices, self._excluded[i]))
        return np.concatenate(numbers)


def held_out_problems(sets: Sequence[ShardSet]) -> np.ndarray:
    """Return the sorted hashes of the problems that a mixture of these sets must not train on.

    These are the problems that a set has in its validation split and not in its training split. A single set cannot
    train on such a problem, so the result is empty unless there are several sets.
    """
    held_out = [np.empty(0, INDEX["problem"])]
    if len(sets) > 1:
        for folder, manifest in sets:
            val_problems = Split(folder, manifest, "val").problem_hashes()
            train = Split(folder, manifest, "train")
            also_in_train = train.entries(_samples_with_problems(train, val_problems))["problem"]
            held_out.append(np.setdiff1d(val_problems, also_in_train))
    return np.unique(np.concatenate(held_out))


def parse_mix_argument(argument: str) -> tuple[str, float | None]:
    """Parse a `--mix` argument, which is "FOLDER" or "FOLDER=WEIGHT", into the folder and the weight or None."""
    argument = os.path.expanduser(argument)
    folder, _, weight = argument.rpartition("=")
    if not folder or os.path.isdir(argument):  # an existing folder may have a name such as "year=2020"
        return argument, None
    try:
        return folder, float(weight)
    except ValueError:
        return argument, None


def _samples_with_problems(split: Split, problem_hashes: np.ndarray) -> np.ndarray:
    """Return the numbers of the samples whose problem has one of these sorted hashes."""
    return split.find_samples(lambda index: isin_sorted(index["problem"], problem_hashes))


def _resolve_weights(folders: list[str], requested_weights: list[float | None], sizes: list[int]) -> np.ndarray:
    """Return a weight for every set. The sets with no requested weight divide the remainder in proportion to size."""
    given = [weight for weight in requested_weights if weight is not None]
    fixed_weights = np.array([weight or 0.0 for weight in requested_weights])
    if not all(weight > 0 for weight in given) or fixed_weights.sum() >= 1:
        raise SemdecError(
            f"--mix has the shares {', '.join(f'{weight:g}' for weight in given)}.",
            "Each must be above 0, and their sum below 1: what is left is for --data.",
        )
    for folder, weight, size in zip(folders, requested_weights, sizes, strict=True):
        if weight and not size:
            raise SemdecError(f"{folder} has no training rows for its share.", "Leave out its share.")
    unweighted_sizes = np.where(fixed_weights == 0, sizes, 0)
    remainder = 1 - fixed_weights.sum()
    return fixed_weights + remainder * unweighted_sizes / max(1, unweighted_sizes.sum())


def _check_compatible(sets: list[tuple[str, Manifest]], has_aligner: bool) -> None:
    """Raise an error if any set was built in a way that does not suit a model of the first set."""
    (main_folder, main), *other_sets = sets
    if not other_sets:
        return
    tokenizers = Tokenizers.of_shards(main_folder, main)
    for folder, other in other_sets:
        mismatches = find_incompatibilities(main.encoder, main.text, tokenizers, has_aligner, folder, other)
        if other.encoder.storage_dtype != main.encoder.storage_dtype:
            mismatches.append("another type of features")
        if other.features != main.features:
            mismatches.append("other --features")
        if mismatches:
            raise SemdecError(
                f"--mix {folder} was built with {' and '.join(mismatches)} than --data {main_folder}.",
                f"Build it with `--like {shell_quote(main_folder)}`.",
            )


def _merge_manifests(manifests: list[Manifest], requested_weights: list[float | None]) -> Manifest:
    """Return the first set's manifest, with a fingerprint that identifies all the sets and their requested weights.

    The marker that separates thinking from solution comes from the first set that has one.
    """
    main = manifests[0]
    if len(manifests) == 1:
        return main
    fingerprint = main.fingerprint
    for manifest, weight in zip(manifests[1:], requested_weights[1:], strict=True):
        fingerprint += f"+{manifest.fingerprint[:16]}"
        if weight:
            fingerprint += f"={weight}"
    marker = next((manifest.text.marker for manifest in manifests if manifest.text.marker), None)
    return replace(main, fingerprint=fingerprint, text=replace(main.text, marker=marker))
