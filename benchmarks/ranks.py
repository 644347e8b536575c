"""One rank of many, over a billion samples in 100,000 shards, with 32 samples for each rank.

The job is the real one, on torch's fake process group, which sends nothing. The models are tiny, so that a step is
nearly all the host's work. Every shard is a link to one tar and one index, so the disk is never waited for.
"""

import os
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from timeit import repeat
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.measure import gib, median_and_range, process_memory, run_interleaved
from benchmarks.workload import SIZES, running, write_shards
from semdec.batches.assignment import assign_batch
from semdec.batches.order import Order
from semdec.saved.checkpoint import MOMENT_NAMES, CheckpointTensors, Header, Progress, checkpoint_path, write_checkpoint
from semdec.shards import storage
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split

TINY, PER_RANK, SAMPLES = SIZES["tiny"], 32, 10**9


def write_billion_samples(folder, shards=100_000):
    """Write a shard set of a billion samples, in which all shards are symlinks to one tar and one index."""
    (folder / "billion").mkdir()
    data = write_shards(TINY, folder / "billion", "GSM8K", 512, encode=False)
    np.save(data / "all.npy", np.resize(np.load(data / "train/000000.index.npy"), SAMPLES // shards))
    tars = {f"{number:06}.tar": SAMPLES // shards for number in range(1, shards + 1)}
    for tar in tars:
        os.symlink("000000.tar", f"{data}/train/{tar}")
        os.symlink("../all.npy", f"{data}/train/{tar[:-4]}.index.npy")
    replace(Manifest.read(data), shards={"train": tars, "val": {}}).write(data)
    return data


def write_fake_checkpoint(config, step):
    """Write a checkpoint at the given step, from which a job can resume."""
    manifest = Manifest.read(config.data)
    weights = TINY.model(config).requires_grad_(False).weights()
    moments = {f"{key}/{name}": torch.zeros_like(x) for key in MOMENT_NAMES for name, x in weights.items()}
    header = replace(Header.for_new_run(config, manifest), progress=Progress(step))
    (Path(config.out) / "checkpoints").mkdir()
    write_checkpoint(checkpoint_path(Path(config.out), step), header, CheckpointTensors(weights, moments))


def simulate_rank_0(data, ranks, infonce_weight, resumes, steps):
    """Run rank 0 of a job with `ranks` ranks.

    Return the seconds until the end of its first step, its CPU seconds per later step, its peak memory, and its
    number of reads from storage.
    """
    import torch.testing._internal.distributed.fake_pg

    os.environ.update(RANK="0", WORLD_SIZE=str(ranks), CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=torch.distributed.HashStore())
    with tempfile.TemporaryDirectory() as out, ExitStack() as cleanup:
        config = TINY.config(data, out, batch_size=PER_RANK * ranks, infonce_weight=infonce_weight)
        if resumes:
            write_fake_checkpoint(config, SAMPLES // config.train.batch_size * 3 // 2)
        cleanup.enter_context(patch.object(torch.distributed.ProcessGroup, "set_timeout"))  # the fake one has none
        reads = []
        read_into = storage.Location.read_into

        def counting_read_into(location, ranges, *args):
            reads.append(len(ranges))
            return read_into(location, ranges, *args)

        cleanup.enter_context(patch.object(storage.Location, "read_into", counting_read_into))
        started = time.perf_counter()
        _, step = cleanup.enter_context(running(config, keeps_out=True))
        step()
        first_step_seconds = time.perf_counter() - started
        cpu_started = time.process_time()
        step(steps - 1)
        cpu_seconds = (time.process_time() - cpu_started) / (steps - 1)
        return {"first": first_step_seconds, "cpu": cpu_seconds, "memory": process_memory("VmHWM"), "reads": sum(reads)}


def planning_seconds(data, ranks):
    """Return the time to look up one rank's index entries and to assign the whole batch to ranks."""
    split = Split(data, Manifest.read(data), "train")
    order = Order(SAMPLES, 0)
    plan = partial(
        assign_batch, split.entries(order.batch_numbers(1, PER_RANK * ranks)), TINY.flops(TINY.config()), ranks
    )
    return np.median(repeat(lambda: (split.entries(order.batch_numbers(2, PER_RANK)), plan()), number=1, repeat=9))


def report(size, folder):
    data = write_billion_samples(folder)
    cases = {
        (ranks, weight): (simulate_rank_0, data, ranks, weight, bool(weight), 20)
        for weight in (0, 0.1)
        for ranks in (8, 64, 1024)
    }
    results = run_interleaved(cases)
    for (ranks, weight), rounds in results.items():
        cpu = np.array([result["cpu"] for result in rounds])
        cpu_with_8_ranks = np.array([result["cpu"] for result in results[8, weight]])
        yield {
            "Run": "With InfoNCE, resumed" if weight else "Decoder only",
            "Ranks": f"{ranks:,}",
            "To the end of the first step": f"{max(result['first'] for result in rounds):.1f} s",
            "CPU ms per step, all threads": median_and_range(1000 * cpu, ".0f"),
            "Times 8 ranks'": median_and_range(cpu / cpu_with_8_ranks, ".2f"),
            "Looking up and assigning": f"{1000 * planning_seconds(data, ranks):.1f} ms",
            "Peak memory": gib(max(result["memory"] for result in rounds)),
        }
