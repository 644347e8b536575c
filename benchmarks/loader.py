"""The loader alone, in one thread: stored features, a warm cache, batches of 96."""

import numpy as np

from benchmarks import measure
from benchmarks.measure import DEVICE, clock, isolated, spread
from benchmarks.preset import T5_SMALL
from benchmarks.workload import reader_of, write_shards
from semdec.batches.order import Order
from semdec.cluster.world import World
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split

BATCH = 96


def run(size, data):
    split = Split(data, Manifest.read(data), "train")
    reader, steps = reader_of(split, size.config(), World(0, 1, DEVICE)), len(split) // BATCH
    batches = np.split(Order(len(split), 0).at(np.arange(steps * BATCH)), steps)
    for _ in range(2):  # the first time warms the cache
        started = clock()
        read = sum(int(reader.read(split.entries(some), step=1).entries["size"].sum()) for some in batches)
        seconds = clock() - started
    return seconds / steps / BATCH, read / seconds, measure.resident("VmHWM")


def rows(size, folder):
    for sizes, profile, samples in ((T5_SMALL, "Multi30k", 20_000), (size, "GSM8K", 1000), (size, "GSM8K", 10_000)):
        (own := folder / f"loader-{profile}").mkdir(exist_ok=True)
        data = isolated(write_shards, sizes, own, profile, samples, False)
        seconds, speed, memory = np.transpose(measure.in_turns({"": (run, sizes, data)})[""])
        yield {
            "Samples": f"{samples:,} of {np.median(seconds * speed) / 1000:,.0f} KB",
            "Microseconds for each": spread(1e6 * seconds, ".1f"),
            "GB/s": spread(speed / 1e9, ".2f"),
            "Peak memory of the process": measure.gib(memory.max()),
        }
