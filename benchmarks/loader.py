"""The loader alone, in one thread: stored features, a warm cache, batches of 96."""

import numpy as np

from benchmarks import measure
from benchmarks.measure import DEVICE, clock, isolated, median_and_range
from benchmarks.preset import T5_SMALL
from benchmarks.workload import reader_of, write_shards
from semdec.batches.order import Order
from semdec.cluster.world import World
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split

BATCH = 96


def run(size, data):
    """Read an epoch, and return the seconds per sample, the bytes per second and the process's peak memory."""
    split = Split(data, Manifest.read(data), "train")
    reader = reader_of(split, size.config(), World(0, 1, DEVICE))
    steps = len(split) // BATCH
    batches = np.split(Order(len(split), 0).sample_numbers(np.arange(steps * BATCH)), steps)
    for _ in range(2):  # the first time warms the cache
        started = clock()
        bytes_read = sum(int(reader.read(split.entries(numbers), step=1).entries["size"].sum()) for numbers in batches)
        seconds = clock() - started
    return seconds / steps / BATCH, bytes_read / seconds, measure.process_memory("VmHWM")


def report(size, folder):
    for case_size, profile, samples in ((T5_SMALL, "Multi30k", 20_000), (size, "GSM8K", 1000), (size, "GSM8K", 10_000)):
        case_folder = folder / f"loader-{profile}"
        case_folder.mkdir(exist_ok=True)
        data = isolated(write_shards, case_size, case_folder, profile, samples, False)
        seconds, speed, memory = np.transpose(measure.run_interleaved({"": (run, case_size, data)})[""])
        yield {
            "Samples": f"{samples:,} of {np.median(seconds * speed) / 1000:,.0f} KB",
            "Microseconds for each": median_and_range(1e6 * seconds, ".1f"),
            "GB/s": median_and_range(speed / 1e9, ".2f"),
            "Peak memory of the process": measure.gib(memory.max()),
        }
