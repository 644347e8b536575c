"""Estimates of `semdec plan` for the default model on nodes of eight H100s. Nothing here is measured."""

from semdec.config import ClusterConfig
from semdec.reports.estimate import estimate
from tests.benchmarks.measure import gib
from tests.benchmarks.workload import write_shards


def rows(size, folder):
    data = write_shards(size, folder, "GSM8K", 2048, encode=False)
    for nodes, per_rank, gigabits in [
        (1, 8, 400),
        (1, 64, 400),
        (8, 64, 400),
        (8, 64, 3200),
        (64, 8, 400),
        (64, 64, 3200),
    ]:
        config = size.config(data, steps=8, batch_size=8 * nodes * per_rank, infonce_weight=0.1)
        found = estimate(config, ClusterConfig(nodes, network_gbps=gigabits))
        yield {
            "GPUs": 8 * nodes,
            "Batch": f"{config.train.batch_size:,}",
            "Gbit/s per node": f"{gigabits:,}" * (nodes > 1),
            "Computing": f"{1000 * found.compute_seconds:.0f} ms",
            "Assigning": f"{1000 * found.host_seconds:.0f} ms",
            "Communicating": f"{1000 * found.communication_seconds:.0f} ms",
            "Efficiency": f"{found.scaling_efficiency:.0%}",
            "Reading": f"{found.read_bytes_per_s / 1e9:.0f} GB/s",
            "Memory per GPU": gib(found.memory_bytes),
        }
