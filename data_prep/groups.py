"""Holding out whole groups of rows, such as speakers or documents."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from semdec.errors import SemdecError
from semdec.shards.samples import text_hash


def held_out_groups(rows: Iterable[tuple[str, str | None]], fraction: float) -> list[str]:
    """From each row's group, and its split if that is settled already.

    Groups are taken in the order of their hashes, wherever one brings the share of rows nearer to this fraction.
    """
    sizes, settled = Counter[str](), defaultdict[str, set[str]](set)
    for group, split in rows:
        sizes[group] += 1
        if split:
            settled[group].add(split)
    if mixed := next((group for group, splits in settled.items() if len(splits) > 1), None):
        raise SemdecError(
            f"the group {mixed[:40]!r} has rows in both splits, as the files or the --like set divide them.",
            "Move its rows to one side. Or, to allow that, pass --columns.keep in place of --columns.group.",
        )
    held = [group for group, splits in settled.items() if splits == {"val"}]
    free = sorted(sizes.keys() - settled.keys(), key=text_hash)
    total, count = sizes.total(), sum(sizes[group] for group in held)
    for group in free:
        if count + sizes[group] / 2 <= fraction * total and count + sizes[group] < total:
            held.append(group)
            count += sizes[group]
    if held or not free:
        return held
    if len(sizes) == 1:
        raise SemdecError(f"all rows are of the group {free[0][:40]!r}.", "Leave out --columns.group, or name another.")
    return [min(free, key=sizes.__getitem__)]
