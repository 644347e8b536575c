"""The slowest rank's planned work over the mean, with 16 samples per rank, in 100 random steps."""

import numpy as np

from semdec.batches.assignment import assign
from semdec.batches.order import Order
from semdec.models.flops import sample_flops
from semdec.shards.samples import INDEX
from tests.benchmarks.workload import PROFILES, lengths


def excess(size, profile, ranks, steps=100):
    entries = np.zeros(100_000, INDEX)
    entries["source"], entries["target"] = lengths(profile, len(entries), np.random.default_rng(0))
    entries["y"] = np.minimum(512, entries["target"] * 3 // 4)
    costs = sample_flops(entries, size.config(infonce_weight=0.1), size.shape)
    batches = (costs[Order(len(costs), 0).of_step(step, 16 * ranks)] for step in range(1, steps + 1))
    return [np.append(batch, 0)[assign(batch, ranks)].sum(1).max() * ranks / batch.sum() - 1 for batch in batches]


def rows(size, folder):
    for profile in PROFILES:
        worst = {f"{ranks} ranks": f"+{max(excess(size, profile, ranks)):.1%}" for ranks in (8, 64, 256)}
        yield {"Worst step": profile, **worst}
