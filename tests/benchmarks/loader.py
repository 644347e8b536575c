"""The loader alone: stored features, a warm cache, batches of 64."""

from semdec.batches.order import Order
from semdec.batches.reader import Reader
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split
from semdec.world import World
from tests.benchmarks import measure
from tests.benchmarks.measure import DEVICE, clock, isolated
from tests.benchmarks.workload import write_shards


def run(size, data, steps):
    split = Split(data, Manifest.read(data), "train")
    reader = Reader(split, size.config(), World(0, 1, DEVICE))
    for _ in range(2):  # the first time warms the cache
        started = clock()
        numbers = (Order(len(split), 0).of_step(step, 64) for step in range(1, steps + 1))
        batches = reader.read_ahead((split.entries(some), None) for some in numbers)
        size = sum(int(batch.entries["size"].sum()) for batch in batches)
    return size / (clock() - started), measure.resident("VmHWM")


def rows(size, folder):
    steps = 256 // min(size.shrink, 16)
    for samples in (steps * 64 // 10, steps * 64):
        data = isolated(write_shards, size, folder, "GSM8K", samples, False)
        speed, memory = isolated(run, size, data, steps)
        yield {
            "Samples": f"{samples:,}",
            "On disk": measure.gib((data / "train/000000.tar").stat().st_size),
            "GB/s": f"{speed / 1e9:.2f}",
            "Peak memory of the process": measure.gib(memory),
        }
