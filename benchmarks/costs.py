"""What dropout, a save and a large batch cost, and `semdec plan`'s memory against a run's."""

from dataclasses import replace

import numpy as np
import torch

from benchmarks.measure import ON_GPU, clock, gib, isolated, peak_memory, reset_peak_memory
from benchmarks.workload import SIZES, running, write_shards
from semdec.reports.plan import estimate
from semdec.settings.commands import ClusterConfig


def seconds_of(action):
    started = clock()
    action()
    return clock() - started


def dropout_share(config):
    """Of a step's time in kernels, by the profiler: timing whole steps is too noisy for a few percent."""
    from semdec.models.dropout import Masks

    Masks.__call__ = torch.profiler.record_function("dropout")(Masks.__call__)
    parts = {name: replace(getattr(config, name), dropout=0.1) for name in ("model", "y_encoder")}
    with running(replace(config, **parts, train=replace(config.train, compile=False, graphs=False))) as (_, step):
        step()
        with torch.profiler.profile() as profile:
            seconds = seconds_of(step) + seconds_of(step)
    (found,) = (event for event in profile.key_averages() if event.key == "dropout")
    # The backward pass repeats the product and not the gather, so twice the forward's time is an upper bound.
    return 2e-6 * (found.device_time_total if ON_GPU else found.cpu_time_total) / seconds


def save_seconds(config):
    """A usual step, the wait for a save, the step beside it, and the whole save if it is waited for."""
    with running(config) as (job, step):
        usual, progress = np.median([seconds_of(step) for _ in range(3)]), step()
        waited, beside = seconds_of(lambda: job.saver.save(progress)), seconds_of(step)
        job.saver.wait()
        job.saver.save(progress)
        return usual, waited, beside, seconds_of(job.saver.wait)


def memory(config, steps=2):
    """Past that of the libraries."""
    import deepspeed  # noqa: F401

    before = reset_peak_memory()
    with running(config) as (_, step):
        step(steps)
        return peak_memory() - before


def rows(size, folder):
    data = isolated(write_shards, size, folder, "GSM8K", 64, False)
    config = size.config(data, steps=99, batch_size=8, infonce_weight=0.1, sampled_rows=size.shape.table_rows // 16)
    yield {"Measure": "Dropout's share of a sampled step", "Result": f"at most {isolated(dropout_share, config):.1%}"}
    usual, waited, beside, rest = isolated(save_seconds, config)
    result = f"{waited:.2f} s of waiting, {rest:.2f} s of writing; the next step takes {beside:.2f} s for {usual:.2f}"
    yield {"Measure": "A save", "Result": result}

    for batch_size, weight in ((8, 0.1), (32, 0.1), (32, 0)):
        run = replace(config, train=replace(config.train, batch_size=batch_size, infonce_weight=weight, graphs=ON_GPU))
        planned = estimate(run, ClusterConfig(1, 1, precision="bf16" if ON_GPU else "fp32")).memory_bytes
        result = f"{gib(planned)} planned, {gib(isolated(memory, run))} measured"
        yield {"Measure": f"Memory, batch {batch_size}" + ", Y-Encoder" * bool(weight), "Result": result}

    (folder / "short").mkdir()
    tiny, data = SIZES["tiny"], write_shards(SIZES["tiny"], folder / "short", "short", 16384, encode=False)
    configs = (
        tiny.config(data, steps=1, batch_size=count, infonce_weight=0.1, micro_tokens=4096) for count in (1638, 16384)
    )
    few, many = (isolated(memory, replace(c, y_encoder=replace(c.y_encoder, embed_dim=1536)), 1) for c in configs)
    yield {"Measure": "InfoNCE of width 1,536 on one rank, batch 1,638 to 16,384", "Result": f"{gib(many - few)} more"}
