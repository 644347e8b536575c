"""`semdec plan` against real steps on two nodes with a throttled link. Needs root and iproute2."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
import yaml

from benchmarks.measure import isolated, matmul_rates
from benchmarks.workload import write_shards
from semdec.reports.plan import estimate
from semdec.settings.commands import ClusterConfig
from tests.cluster.network import ADDRESSES, NODES, Network
from tests.ranks import logged_steps, wait_until
from tests.support import ROOT, metrics

# Each case is (megabits per second, InfoNCE's weight, micro_tokens).
CASES = [(4000, 0.1, 16384), (400, 0.1, 16384), (400, 0.1, 550), (100, 0, 16384)]


def train_on_two_nodes(network, config):
    """Start one training process on each simulated node, and return the processes."""
    path = Path(f"{config.out}.yaml")
    path.write_text(yaml.safe_dump(asdict(config)))
    shared = ["WORLD_SIZE=2", f"MASTER_ADDR={ADDRESSES['node1']}", "MASTER_PORT=29500", "OMP_NUM_THREADS=1"]
    command = ["CUDA_VISIBLE_DEVICES=", sys.executable, "-m", "semdec", "train", "--config", path]
    lines = [network.on(node, "env", f"RANK={rank}", *shared, *command) for rank, node in enumerate(NODES)]
    return [subprocess.Popen(line, cwd=ROOT, stdout=sys.stderr) for line in lines]


def one_thread_rates():
    torch.set_num_threads(1)
    return matmul_rates("fp32")


def concurrent_matmul_rates():
    """Measure the matmul rates of two single-threaded processes that run at once, as the two ranks do."""
    with ThreadPoolExecutor(2) as pool:
        return np.concatenate(list(pool.map(isolated, [one_thread_rates] * 2)))


def report(size, folder):
    data = isolated(write_shards, size, folder, "GSM8K", 64, False)
    rates_after = concurrent_matmul_rates()
    with Network(folder) as network:
        for number, (megabits, infonce_weight, micro_tokens) in enumerate(CASES):
            out = folder / f"run-{number}"
            config = size.config(
                data, out, steps=9, batch_size=16, infonce_weight=infonce_weight, micro_tokens=micro_tokens
            )
            network.throttle(megabits)
            ranks = train_on_two_nodes(network, config)
            wait_until(lambda: logged_steps(out) >= 3, timeout=600, pause=0.5)  # noqa: B023
            for rank in ranks:
                rank.kill()
                rank.wait()
            step_seconds = np.mean([line["tokens"] / line["tokens_per_s"] for line in metrics(out)[1:]])
            rates_before, rates_after = rates_after, concurrent_matmul_rates()
            tflops = np.median([*rates_before, *rates_after]) / 1e12
            planned = estimate(config, ClusterConfig(2, 1, tflops, megabits / 1000, precision="fp32"))
            yield {
                "Link": f"{megabits:,} Mbit/s",
                "Run": ("Y-Encoder" if config.has_aligner else "decoder only")
                + f", {planned.passes:.1f} micro-batches",
                "Estimate": f"{planned.step_seconds:.1f} s, {planned.communication_seconds:.1f} of them on the link",
                "Real step": f"{step_seconds:.1f} s",
                "Error": f"{planned.step_seconds / step_seconds - 1:+.0%}",
            }
