"""The splits that a new set takes over from the shard sets of `--like`."""

from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_64

from semdec.inputs.columns import normalize_name
from semdec.inputs.rows import Row
from semdec.shards.manifest import SPLITS, Manifest
from semdec.shards.samples import text_hash
from semdec.shards.split import Split, isin_sorted


@dataclass(frozen=True)
class InheritedSplits:
    """`InheritedSplits` knows which problems and which groups earlier sets have trained on, and which they held out."""

    problems: dict[str, np.ndarray]
    """The sorted hashes of each split's problems."""
    groups: dict[str, np.ndarray]
    """The sorted hashes of the groups that are in just that split."""

    @staticmethod
    def of(shard_sets: dict[str, Manifest], group_column: str | None) -> "InheritedSplits | None":
        """Return None if there are no shard sets, as for a model from another machine."""
        if not shard_sets:
            return None
        problems, groups = {}, {}
        for name in SPLITS:
            splits = [Split(folder, manifest, name) for folder, manifest in shard_sets.items()]
            problems[name] = np.unique(np.concatenate([split.problem_hashes() for split in splits]))
            hashes = {text_hash(group) for split in splits for group in _read_groups(split, group_column)}
            groups[name] = np.array(sorted(hashes), np.uint64)
        in_both = np.intersect1d(groups["train"], groups["val"])
        return InheritedSplits(problems, {name: np.setdiff1d(hashes, in_both) for name, hashes in groups.items()})

    def split_of(self, row: Row) -> str | None:
        """Return the split that has this row's problem or else its group, or None if both are new."""
        return _find(row.problem_hash, self.problems) or (
            _find(text_hash(row.group), self.groups) if row.group else None
        )

    def digest(self) -> str:
        hasher = xxh3_64()
        for hashes in (*self.problems.values(), *self.groups.values()):
            hasher.update(hashes.tobytes() + b"\0")
        return hasher.hexdigest()


def _find(value: int, hashes_by_split: dict[str, np.ndarray]) -> str | None:
    for split, hashes in hashes_by_split.items():
        if isin_sorted(np.array(value, np.uint64), hashes):
            return split
    return None


def _read_groups(split: Split, group_column: str | None) -> set[str]:
    """Return the groups of a split's samples, as `Row.group` spells them.

    They are in the column that the set was grouped by. A set that does not record one may have kept `group_column`.
    """
    if not group_column:
        return set()
    choice = normalize_name(split.manifest.group or group_column)
    kept = split.manifest.kept or []
    names = [choice] if choice in kept else [normalize_name(name) for name in choice.split("+")]
    if not set(names) <= set(kept):
        return set()
    return {normalize_name("\n".join(values.get(name, "") for name in names)) for values in split.iter_kept()}
