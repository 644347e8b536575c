"""Steps of `--config small` and, on a GPU, of `base` and the default model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import measure
from benchmarks.measure import DEVICE, ON_GPU, PRECISIONS, clock, median_and_range
from benchmarks.workload import Size, preset, running, write_shards
from semdec.batches.order import Order
from semdec.models.flops import Flops, bf16_peak
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split
from semdec.training.muon import muon_flops
from tests.support import metrics

T5_SMALL = Size(4, 32128 * 4**2)
SAMPLES = 2000
WARM_UP, STEPS = (20, 200) if ON_GPU else (10, 30)
EXECUTION_MODES = {"eager": {"compile": False, "graphs": False}, "compiled": {"compile": True}}
if ON_GPU:
    EXECUTION_MODES = {"eager": EXECUTION_MODES["eager"], "graphs": {"compile": False}, "compiled graphs": {}}


def run(config):
    """Time `STEPS` steps. Return the seconds, the model's FLOPs, Muon's FLOPs, the median MFU and the start-up time."""
    launched = clock()
    with running(config) as (job, step):
        startup_seconds = clock() - launched
        config = job.config
        step(WARM_UP)
        started = clock()
        step(STEPS)
        seconds = clock() - started
        muon = STEPS * muon_flops(job.engine.flat, 1)
        mfu = np.median([line.get("mfu") or np.nan for line in metrics(Path(job.config.out))[WARM_UP:]])
        should_compile = config.train.compile is not False
        should_replay = ON_GPU and config.train.graphs is not False
        if job.mode.uses_compiler != should_compile or job.mode.replays != should_replay:
            raise SystemExit(f"The step ran {job.mode}, which is not the way that was to be timed.")
    manifest = Manifest.read(config.data)
    split = Split(config.data, manifest, "train")
    order = Order(len(split), 0)
    batches = (split.entries(order.batch_numbers(WARM_UP + i + 1, config.train.batch_size)) for i in range(STEPS))
    flops = Flops(config.model, config.aligner, config.train, manifest.encoder.shape)
    return seconds, sum(map(flops.step_flops, batches)), muon, mfu, startup_seconds


def cases(size):
    """Return (preset, size, length profile, batch size, model settings) for each case."""
    if not ON_GPU:
        return [("small", T5_SMALL, "Multi30k", batch_size, {}) for batch_size in (10, 96)]
    return [
        ("small", T5_SMALL, "Multi30k", 96, {}),
        # On the real GSM8K, `base` turns spans on by itself. Random ids have no repeats, so it must be told to.
        ("base", size, "GSM8K", 76, {"spans": True}),
        (None, size, "GSM8K", 64, {}),
    ]


def report(size, folder):
    for name, case_size, profile, batch, model_settings in cases(size):
        case_folder = folder / f"preset-{name}"
        case_folder.mkdir(exist_ok=True)
        data = write_shards(case_size, case_folder, profile, SAMPLES, encode=False)
        for precision in PRECISIONS:
            config = preset(name, data, steps=1000, batch_size=batch, precision=precision)
            config = replace(config, model=replace(config.model, **model_settings))
            calls = {
                mode: (run, replace(config, train=replace(config.train, **settings)))
                for mode, settings in EXECUTION_MODES.items()
            }
            results = measure.run_interleaved(calls | {"peak": (measure.matmul_rates, precision)})
            peak = max(map(max, results.pop("peak")))
            datasheet_peak = bf16_peak(DEVICE)
            for mode, rounds in results.items():
                seconds, flops, muon, mfu, startup_seconds = np.transpose(rounds)
                line = {
                    "Model": f"{name or 'default'}, batch {batch}, {precision}",
                    "Execution mode": mode,
                    "ms per step": median_and_range(1000 * seconds / STEPS, ".1f"),
                    "Peak GFLOP/s": f"{peak / 1e9:,.0f}",
                    "Share of peak": median_and_range(flops / seconds / peak, ".0%"),
                    "With Muon's products": median_and_range((flops + muon) / seconds / peak, ".0%"),
                }
                if datasheet_peak:
                    line["MFU"] = median_and_range(flops / seconds / datasheet_peak, ".0%")
                    line["Median step's"] = median_and_range(mfu, ".0%")
                line["First start, and last"] = f"{startup_seconds[0]:.0f} s, {startup_seconds[-1]:.0f} s"
                yield line
