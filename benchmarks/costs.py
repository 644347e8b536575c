"""What dropout, a save and a large batch cost, and `semdec plan`'s memory against a run's."""

from dataclasses import replace

import numpy as np
import torch

from benchmarks.measure import ON_GPU, clock, gib, isolated, peak_memory, reset_peak_memory
from benchmarks.workload import SIZES, running, write_shards
from semdec.reports.plan import estimate
from semdec.settings.commands import ClusterConfig


def time_call(action):
    started = clock()
    action()
    return clock() - started


def dropout_share(config):
    """Return dropout's share of a step's time. It uses the profiler, as step times are too noisy for a few percent."""
    from semdec.models.dropout import Masks

    Masks.__call__ = torch.profiler.record_function("dropout")(Masks.__call__)
    parts = {name: replace(getattr(config, name), dropout=0.1) for name in ("model", "y_encoder")}
    with running(replace(config, **parts, train=replace(config.train, compile=False, graphs=False))) as (_, step):
        step()
        with torch.profiler.profile() as profile:
            seconds = time_call(step) + time_call(step)
    (dropout_event,) = (event for event in profile.key_averages() if event.key == "dropout")
    # The backward pass repeats the multiplication but not the gather, so twice the forward's time is an upper bound.
    return 2e-6 * (dropout_event.device_time_total if ON_GPU else dropout_event.cpu_time_total) / seconds


def save_seconds(config):
    """Time a normal step, the blocking part of a save, a step during the save, and the save's background write."""
    with running(config) as (job, step):
        normal_step = np.median([time_call(step) for _ in range(3)])
        progress = step()
        blocking = time_call(lambda: job.saver.save(progress))
        overlapped_step = time_call(step)
        job.saver.wait()
        job.saver.save(progress)
        return normal_step, blocking, overlapped_step, time_call(job.saver.wait)


def memory(config, steps=2):
    """Return the peak memory of a few steps, not counting what the imported libraries use."""
    import deepspeed  # noqa: F401

    before = reset_peak_memory()
    with running(config) as (_, step):
        step(steps)
        return peak_memory() - before


def report(size, folder):
    data = isolated(write_shards, size, folder, "GSM8K", 64, False)
    config = size.config(data, steps=99, batch_size=8, infonce_weight=0.1, sampled_rows=size.shape.table_rows // 16)
    yield {"Measure": "Dropout's share of a sampled step", "Result": f"at most {isolated(dropout_share, config):.1%}"}
    normal_step, blocking, overlapped_step, writing = isolated(save_seconds, config)
    result = f"{blocking:.2f} s of waiting, {writing:.2f} s of writing; "
    result += f"the next step takes {overlapped_step:.2f} s for {normal_step:.2f}"
    yield {"Measure": "A save", "Result": result}

    for batch_size, weight in ((8, 0.1), (32, 0.1), (32, 0)):
        run = replace(config, train=replace(config.train, batch_size=batch_size, infonce_weight=weight, graphs=ON_GPU))
        planned = estimate(run, ClusterConfig(1, 1, precision="bf16" if ON_GPU else "fp32")).memory_bytes
        result = f"{gib(planned)} planned, {gib(isolated(memory, run))} measured"
        suffix = ", Y-Encoder" if weight else ""
        yield {"Measure": f"Memory, batch {batch_size}{suffix}", "Result": result}

    (folder / "short").mkdir()
    tiny = SIZES["tiny"]
    data = write_shards(tiny, folder / "short", "short", 16384, encode=False)
    peaks = []
    for batch_size in (1638, 16384):
        run = tiny.config(data, steps=1, batch_size=batch_size, infonce_weight=0.1, micro_tokens=4096)
        peaks.append(isolated(memory, replace(run, y_encoder=replace(run.y_encoder, embed_dim=1536)), 1))
    result = f"{gib(peaks[1] - peaks[0])} more"
    yield {"Measure": "InfoNCE of width 1,536 on one rank, batch 1,638 to 16,384", "Result": result}
