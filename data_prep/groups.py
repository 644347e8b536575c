"""This module chooses which groups of rows, such as speakers or documents, are held out for validation."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from semdec.errors import SemdecError
from semdec.shards.samples import text_hash


def choose_held_out_groups(rows: Iterable[tuple[str, str | None]], val_fraction: float) -> list[str]:
    """Return the groups to hold out, so that they have about `val_fraction` of the rows.

    `rows` gives each row's group, and the row's split if that is already fixed. The groups with no fixed split are
    visited in the order of their hashes, and each is held out if that brings the fraction closer to `val_fraction`.
    If no group is held out by then, the smallest of them is.
    """
    sizes = Counter[str]()
    fixed_splits = defaultdict[str, set[str]](set)
    for group, split in rows:
        sizes[group] += 1
        if split:
            fixed_splits[group].add(split)
    for group, splits in fixed_splits.items():
        if len(splits) > 1:
            raise SemdecError(
                f"the group {group[:40]!r} has rows in both splits, as the files or the --like set divide them.",
                "Move its rows to one side. Or, to allow that, pass --columns.keep in place of --columns.group.",
            )

    held_out = [group for group, splits in fixed_splits.items() if splits == {"val"}]
    held_out_rows = sum(sizes[group] for group in held_out)
    total_rows = sizes.total()
    candidates = sorted(sizes.keys() - fixed_splits.keys(), key=text_hash)
    for group in candidates:
        gets_closer = held_out_rows + sizes[group] / 2 <= val_fraction * total_rows
        leaves_training_rows = held_out_rows + sizes[group] < total_rows
        if gets_closer and leaves_training_rows:
            held_out.append(group)
            held_out_rows += sizes[group]
    if held_out or not candidates:
        return held_out

    if len(sizes) == 1:
        raise SemdecError(
            f"all rows are of the group {candidates[0][:40]!r}.", "Leave out --columns.group, or name another."
        )
    return [min(candidates, key=lambda group: sizes[group])]
