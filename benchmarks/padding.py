"""Rows of padding in a GPU's micro-batches, as a share of all their rows, in 200 steps.

For shards of your own: `python -m benchmarks.padding SHARDS...`.
"""

import sys

import numpy as np
import torch

from benchmarks.workload import SIZES, preset, reader_of, write_shards
from semdec.batches.assignment import micro_batches
from semdec.batches.auto_settings import resolve_config
from semdec.batches.mixture import Mixture
from semdec.batches.static_shapes import lengths_of
from semdec.cluster.world import World


def padding(config, ranks, steps=200):
    """That share, and the share of steps in which some rank takes more micro-batches than usual."""
    config = resolve_config(config, data := Mixture(config.data, None, config.aligns))
    reader = reader_of(data.train, config, World(0, ranks, torch.device("cpu")))
    static_shapes, order, real, passes = (
        reader.measure_static_shapes(data.spaced),
        data.order(0, config.train.batch_size),
        0,
        [],
    )
    for step in range(1, steps + 1):
        entries = reader._as_used(data.train.entries(order.of_step(step, config.train.batch_size)))
        shares = (entries[share[share >= 0]] for share in reader._assigned(entries))
        passes.append([len(micro_batches(share, config.train.micro_tokens, static_shapes)[0]) for share in shares])
        real += lengths_of(entries).sum()
    room = np.dot(static_shapes.rows, lengths_of(entries).any(0))  # of the kinds of rows that this model has
    return 1 - real / np.sum(passes) / room, np.mean(np.max(passes, 1) > static_shapes.passes)


def rows_of(data):
    for name in ("small", "base", None):
        config = resolve_config(config := preset(name, data), Mixture(config.data, None, config.aligns))
        size = config.train.batch_size
        cases = {"1 rank": (1, size), "8 ranks": (8, size), "8 ranks, 8 times the batch": (8, 8 * size)}
        found = {case: padding(preset(name, data, batch_size=batch), ranks) for case, (ranks, batch) in cases.items()}
        cells = {case: f"{share:.0%}; {more:.0%} of steps take more" for case, (share, more) in found.items()}
        yield {"Model": name or "default", "Batch": size, **cells}


def rows(size, folder):
    (folder := folder / "padding").mkdir()
    for profile in ("Multi30k", "GSM8K"):
        data = write_shards(SIZES["tiny"], folder, profile, 10_000, encode=False)
        yield from ({"Lengths": profile, **row} for row in rows_of(data))


if __name__ == "__main__":
    for shards in sys.argv[1:]:
        print(shards, *rows_of(shards), sep="\n")
