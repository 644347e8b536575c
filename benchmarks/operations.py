"""What Python dispatches in a step of 64 samples in bf16, DeepSpeed included. On a CPU the graphs are imitated."""

from contextlib import ExitStack

from benchmarks.measure import ON_GPU, isolated
from benchmarks.workload import SIZES, preset, running, write_shards
from tests.as_on_a_gpu import as_on_a_gpu
from tests.counting import Operations


def launches(config):
    """Count the kernel launches and the CUDA graph replays in the second training step."""
    with ExitStack() as cleanup:
        if config.train.graphs and not ON_GPU:
            cleanup.enter_context(as_on_a_gpu())
        job, step = cleanup.enter_context(running(config))
        step()
        replays = []
        if job.mode.graphs:  # Replace each graph with a counter.
            for replay in job.mode.graphs._captured_calls.values():
                replay.parts[:] = [lambda: replays.append(1)] * len(replay.parts)
        with Operations() as counter:
            step()
    return counter.kernels(), len(replays)


def report(size, folder):
    folder = folder / "operations"
    folder.mkdir()
    data = write_shards(SIZES["tiny"], folder, "Multi30k", 256, encode=False)
    for name in ("small", "base", None):
        configs = (
            preset(name, data, steps=9, batch_size=64, precision="bf16", compile=False, graphs=graphs)
            for graphs in (False, True)
        )
        (eager, _), (outside_graphs, replays) = (isolated(launches, config) for config in configs)
        yield {
            "Model": name or "default",
            "Eager": f"{eager:,}",
            "With graphs": f"{outside_graphs} and {replays} replays",
        }
