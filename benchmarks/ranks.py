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

from benchmarks.measure import gib, in_turns, resident, spread
from benchmarks.workload import SIZES, running, write_shards
from semdec.batches.assignment import assign_batch
from semdec.batches.order import Order
from semdec.saved.checkpoint import MOMENTS, Header, Progress, State, checkpoint_path, write_checkpoint
from semdec.shards import storage
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split

TINY, PER_RANK, SAMPLES = SIZES["tiny"], 32, 10**9


def write_billion(folder, shards=100_000):
    (folder / "billion").mkdir()
    data = write_shards(TINY, folder / "billion", "GSM8K", 512, encode=False)
    np.save(data / "all.npy", np.resize(np.load(data / "train/000000.index.npy"), SAMPLES // shards))
    tars = {f"{number:06}.tar": SAMPLES // shards for number in range(1, shards + 1)}
    for tar in tars:
        os.symlink("000000.tar", f"{data}/train/{tar}")
        os.symlink("../all.npy", f"{data}/train/{tar[:-4]}.index.npy")
    replace(Manifest.read(data), shards={"train": tars, "val": {}}).write(data)
    return data


def leave_checkpoint(config, step):
    manifest, weights = Manifest.read(config.data), TINY.model(config).requires_grad_(False).weights()
    moments = {f"{key}/{name}": torch.zeros_like(x) for key in MOMENTS for name, x in weights.items()}
    header = replace(Header.of_new_run(config, manifest), progress=Progress(step))
    (Path(config.out) / "checkpoints").mkdir()
    write_checkpoint(checkpoint_path(Path(config.out), step), header, State(weights, moments))


def play(data, ranks, infonce_weight, resumes, steps):
    import torch.testing._internal.distributed.fake_pg

    os.environ.update(RANK="0", WORLD_SIZE=str(ranks), CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=torch.distributed.HashStore())
    with tempfile.TemporaryDirectory() as out, ExitStack() as cleanup:
        config = TINY.config(data, out, batch_size=PER_RANK * ranks, infonce_weight=infonce_weight)
        if resumes:
            leave_checkpoint(config, SAMPLES // config.train.batch_size * 3 // 2)
        cleanup.enter_context(patch.object(torch.distributed.ProcessGroup, "set_timeout"))  # the fake one has none
        reads, read = [], storage.Location.read_into
        cleanup.enter_context(
            patch.object(storage.Location, "read_into", lambda *args: reads.extend([0] * len(args[1])) or read(*args))
        )
        started = time.perf_counter()
        _, step = cleanup.enter_context(running(config, keeps_out=True))
        step()
        first, cpu = time.perf_counter() - started, time.process_time()
        step(steps - 1)
        cpu, memory = (time.process_time() - cpu) / (steps - 1), resident("VmHWM")
        return {"first": first, "cpu": cpu, "memory": memory, "reads": len(reads)}


def planning_seconds(data, ranks):
    """To find a rank's slice of the entries, and to plan the whole batch."""
    split, order = Split(data, Manifest.read(data), "train"), Order(SAMPLES, 0)
    plan = partial(assign_batch, split.entries(order.of_step(1, PER_RANK * ranks)), TINY.flops(TINY.config()), ranks)
    return np.median(repeat(lambda: (split.entries(order.of_step(2, PER_RANK)), plan()), number=1, repeat=9))


def rows(size, folder):
    data = write_billion(folder)
    cases = {
        (ranks, weight): (play, data, ranks, weight, bool(weight), 20) for weight in (0, 0.1) for ranks in (8, 64, 1024)
    }
    results = in_turns(cases)
    for (ranks, weight), found in results.items():
        cpu, fewest = (np.array([turn["cpu"] for turn in turns]) for turns in (found, results[8, weight]))
        yield {
            "Run": "With InfoNCE, resumed" if weight else "Decoder only",
            "Ranks": f"{ranks:,}",
            "To the end of the first step": f"{max(turn['first'] for turn in found):.1f} s",
            "CPU ms per step, all threads": spread(1000 * cpu, ".0f"),
            "Times 8 ranks'": spread(cpu / fewest, ".2f"),
            "Looking up and assigning": f"{1000 * planning_seconds(data, ranks):.1f} ms",
            "Peak memory": gib(max(turn["memory"] for turn in found)),
        }
