"""Steps of `--config small` and, on a GPU, of `base` and the default model."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import measure
from benchmarks.measure import DEVICE, ON_GPU, PRECISIONS, clock, spread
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
ROUTES = {"eager": {"compile": False, "graphs": False}, "compiled": {"compile": True}}
if ON_GPU:
    ROUTES = {"eager": ROUTES["eager"], "graphs": {"compile": False}, "compiled graphs": {}}


def run(config):
    """Seconds, the model's FLOPs, Muon's, the median of the logged MFU, and the seconds to start."""
    began = clock()
    with running(config) as (job, step):
        config, starting = job.config, clock() - began
        step(WARM_UP)
        started = clock()
        step(STEPS)
        seconds, muon = (
            clock() - started,
            STEPS * muon_flops(job.engine.flat, 1),
        )
        mfu = np.median([line.get("mfu") or np.nan for line in metrics(Path(job.config.out))[WARM_UP:]])
        if (job.mode.compiles, job.mode.replays) != (
            config.train.compile is not False,
            ON_GPU and config.train.graphs is not False,
        ):
            raise SystemExit(f"The step ran {job.mode}, which is not the way that was to be timed.")
    split, size = Split(config.data, manifest := Manifest.read(config.data), "train"), config.train.batch_size
    batches = (split.entries(Order(len(split), 0).of_step(WARM_UP + n + 1, size)) for n in range(STEPS))
    flops = Flops(config.model, config.aligner, config.train, manifest.encoder.shape)
    return seconds, sum(map(flops.of_step, batches)), muon, mfu, starting


def cases(size):
    """Random ids repeat nothing, so `base` is told to follow spans, as it does on GSM8K itself."""
    small = [("small", T5_SMALL, "Multi30k", batch, {}) for batch in ((96,) if ON_GPU else (10, 96))]
    return small + [("base", size, "GSM8K", 76, {"spans": True}), (None, size, "GSM8K", 64, {})] * ON_GPU


def rows(size, folder):
    for name, sizes, profile, batch, flags in cases(size):
        (place := folder / f"preset-{name}").mkdir(exist_ok=True)
        data = write_shards(sizes, place, profile, SAMPLES, encode=False)
        for precision in PRECISIONS:
            config = preset(name, data, steps=1000, batch_size=batch, precision=precision)
            config = replace(config, model=replace(config.model, **flags))
            calls = {mode: (run, replace(config, train=replace(config.train, **own))) for mode, own in ROUTES.items()}
            results = measure.in_turns(calls | {"peak": (measure.matmul_rates, precision)})
            peak, sheet = max(map(max, results.pop("peak"))), bf16_peak(DEVICE)
            for mode, found in results.items():
                seconds, flops, muon, mfu, starting = np.transpose(found)
                yield {
                    "Model": f"{name or 'default'}, batch {batch}, {precision}",
                    "Route": mode,
                    "ms per step": spread(1000 * seconds / STEPS, ".1f"),
                    "Peak GFLOP/s": f"{peak / 1e9:,.0f}",
                    "Share of peak": spread(flops / seconds / peak, ".0%"),
                    "With Muon's products": spread((flops + muon) / seconds / peak, ".0%"),
                    **(
                        {"MFU": spread(flops / seconds / sheet, ".0%"), "Median step's": spread(mfu, ".0%")}
                        if sheet
                        else {}
                    ),
                    "First start, and last": f"{starting[0]:.0f} s, {starting[-1]:.0f} s",
                }
