"""What Python dispatches in a step of 64 samples in bf16, DeepSpeed included. On a CPU the graphs are imitated."""

from contextlib import ExitStack

from benchmarks.measure import ON_GPU, isolated
from benchmarks.workload import SIZES, preset, running, write_shards
from tests.as_on_a_gpu import as_on_a_gpu
from tests.counting import Operations


def launches(config):
    """Operations that compute or copy, and replays, in the second step."""
    with ExitStack() as cleanup:
        if config.train.graphs and not ON_GPU:
            cleanup.enter_context(as_on_a_gpu())
        job, step = cleanup.enter_context(running(config))
        step()
        for replay in job.mode.graphs._known.values() if job.mode.graphs else ():
            replay.parts[:] = [lambda: replays.append(1)] * len(replay.parts)
        replays = []
        with Operations() as seen:
            step()
    return seen.kernels(), len(replays)


def rows(size, folder):
    (folder := folder / "operations").mkdir()
    data = write_shards(SIZES["tiny"], folder, "Multi30k", 256, encode=False)
    for name in ("small", "base", None):
        configs = (
            preset(name, data, steps=9, batch_size=64, precision="bf16", compile=False, graphs=on)
            for on in (False, True)
        )
        (eager, _), (outside, replays) = (isolated(launches, config) for config in configs)
        yield {"Model": name or "default", "Eager": f"{eager:,}", "With graphs": f"{outside} and {replays} replays"}
