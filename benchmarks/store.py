"""One rank's samples per second from S3, in batches of 64 small ones. Needs SeaweedFS's `weed` on the PATH."""

import os
import time
from contextlib import closing

import fsspec
import torch

from benchmarks.measure import clock, isolated
from benchmarks.workload import SIZES, reader_of, write_shards
from semdec.batches.order import Order
from semdec.batches.stream import BatchStream
from semdec.cluster.world import World
from semdec.shards import split as split_module
from semdec.shards.manifest import Manifest
from tests.cluster.proxy import proxy
from tests.cluster.s3 import S3Server

URL, STEPS = "s3://bucket/shards", 80
# Each case is (latency in seconds, share of each kind of fault, read_threads, whether the index is too large to cache).
CASES = [
    (0, 0, 4, False),
    (0.05, 0, 2, False),
    (0.05, 0, 4, False),
    (0.05, 0.005, 2, False),
    (0.05, 0, 4, True),
]


def rate(endpoint, threads, is_large):
    """Stream batches from the endpoint, and return the samples per second and the CPU seconds per sample."""
    os.environ["AWS_ENDPOINT_URL"] = endpoint
    if is_large:
        split_module._MAX_CACHED_RECORDS = 0
    split = split_module.Split(URL, Manifest.read(URL), "train")
    reader = reader_of(
        split, SIZES["tiny"].config(batch_size=64, read_threads=threads), World(0, 1, torch.device("cpu"))
    )
    started, cpu = clock(), time.process_time()
    with closing(BatchStream(reader, Order(len(split), 0), range(1, STEPS + 1), lead=0)) as stream:
        for _ in range(STEPS):
            stream.take()
            stream.prefetch(wait=True)
    return 64 * STEPS / (clock() - started), (time.process_time() - cpu) / (64 * STEPS)


def report(size, folder):
    (folder / "store").mkdir()
    data = write_shards(SIZES["tiny"], folder / "store", "GSM8K", 512, encode=False)
    with S3Server(folder / "store") as server:
        os.environ |= server.environment
        fsspec.filesystem("s3").mkdir("bucket")
        fsspec.filesystem("s3").put(f"{data}/", URL, recursive=True)
        for latency, faults, threads, is_large in CASES:
            with proxy(server.port, latency, faults) as endpoint:
                samples, cpu = isolated(rate, endpoint, threads, is_large)
                yield {
                    "Latency": f"{1000 * latency:.0f} ms",
                    "Throttled or dropped": f"{2 * faults:.0%}",
                    "Index": "read by record" if is_large else "held",
                    "`read_threads`": threads,
                    "Samples/s": f"{samples:,.0f}",
                    "The rank's CPU per sample": f"{1000 * cpu:.2f} ms",
                }
