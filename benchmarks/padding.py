"""Rows of padding in a GPU's micro-batches, as a share of all their rows, in 200 steps.

For shards of your own: `python -m benchmarks.padding SHARDS...`.
"""

import sys

import numpy as np
import torch

from benchmarks.workload import SIZES, preset, reader_of, write_shards
from semdec.batches.assignment import plan_micro_batches
from semdec.batches.auto_settings import resolve_config
from semdec.batches.lengths import sample_lengths
from semdec.batches.mixture import Mixture
from semdec.cluster.world import World


def padding(config, ranks, steps=200):
    """Return the share of padding, and the share of steps in which some rank needs an extra micro-batch."""
    data = Mixture.of(config)
    config = resolve_config(config, data)
    reader = reader_of(data.train, config, World(0, ranks, torch.device("cpu")))
    static_shapes = reader.measure_static_shapes(data.pick_samples)
    order = data.order(0, config.train.batch_size)
    real_tokens = 0
    micro_batch_counts = []  # (steps, ranks)
    for step in range(1, steps + 1):
        entries = reader.zero_unused_lengths(data.train.entries(order.batch_numbers(step, config.train.batch_size)))
        entries_by_rank = (entries[indices[indices >= 0]] for indices in reader.assign_to_ranks(entries))
        micro_batch_counts.append(
            [
                len(plan_micro_batches(rank_entries, config.train.micro_tokens, static_shapes).slots)
                for rank_entries in entries_by_rank
            ]
        )
        real_tokens += sample_lengths(entries).sum()
    is_used = sample_lengths(entries).any(0)  # A model may not use every kind of sequence.
    tokens_per_micro_batch = np.dot(static_shapes.tokens, is_used)
    padding_share = 1 - real_tokens / np.sum(micro_batch_counts) / tokens_per_micro_batch
    return padding_share, np.mean(np.max(micro_batch_counts, 1) > static_shapes.passes)


def report_shards(data):
    for name in ("small", "base", None):
        config = preset(name, data)
        config = resolve_config(config, Mixture.of(config))
        size = config.train.batch_size
        cases = {"1 rank": (1, size), "8 ranks": (8, size), "8 ranks, 8 times the batch": (8, 8 * size)}
        results = {case: padding(preset(name, data, batch_size=batch), ranks) for case, (ranks, batch) in cases.items()}
        cells = {case: f"{share:.0%}; {extra:.0%} of steps take more" for case, (share, extra) in results.items()}
        yield {"Model": name or "default", "Batch": size, **cells}


def report(size, folder):
    folder = folder / "padding"
    folder.mkdir()
    for profile in ("Multi30k", "GSM8K"):
        data = write_shards(SIZES["tiny"], folder, profile, 10_000, encode=False)
        yield from ({"Lengths": profile, **line} for line in report_shards(data))


if __name__ == "__main__":
    for shards in sys.argv[1:]:
        print(shards, *report_shards(shards), sep="\n")
