"""Steps of `--config small`, with t5-small's widths and sentences as long as Multi30k's."""

from unittest.mock import patch

import numpy as np
import yaml

from semdec.batches.order import Order
from semdec.config import Config
from semdec.models.flops import step_flops
from semdec.schema import from_flags
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split
from semdec.training.optimizer import ShardedOptimizer, muon_flops
from tests.benchmarks import measure
from tests.benchmarks.measure import PRECISIONS, clock, spread
from tests.benchmarks.workload import Size, running, write_shards
from tests.support import ROOT

T5_SMALL = Size(4, 32128 * 4**2)
BATCH, WARM_UP, STEPS = 96, 10, 30


def run(data, precision):
    """Seconds, those in the optimizer, the model's FLOPs and Muon's."""
    settings = yaml.safe_load((ROOT / "semdec/presets/small.yaml").read_text()) | {"data": str(data)}
    settings["train"] |= {"steps": 1000, "batch_size": BATCH, "precision": precision}
    config, optimizing, real_step = from_flags(Config, settings), [], ShardedOptimizer.step

    def timed_step(optimizer):
        started = clock()
        real_step(optimizer)
        optimizing.append(clock() - started)

    with patch.object(ShardedOptimizer, "step", timed_step), running(config) as (job, step):
        for number in range(WARM_UP + STEPS):
            if number == WARM_UP:
                started = clock()
            step()
        seconds, muon = clock() - started, STEPS * muon_flops(job.objective.model.parameter_groups(), 1)
    split = Split(data, Manifest.read(data), "train")
    batches = (split.entries(Order(len(split), 0).of_step(WARM_UP + n + 1, BATCH)) for n in range(STEPS))
    return seconds, sum(optimizing[WARM_UP:]), sum(step_flops(batch, config, T5_SMALL.shape) for batch in batches), muon


def rows(size, folder):
    (folder := folder / "preset").mkdir()
    data = write_shards(T5_SMALL, folder, "Multi30k", 10 * BATCH, encode=False)
    for precision in PRECISIONS:
        results = measure.in_turns({"step": (run, data, precision), "peak": (measure.matmul_rates, precision)})
        (seconds, optimizing, flops, muon), peak = np.transpose(results["step"]), max(map(max, results["peak"]))
        yield {
            "Precision": precision,
            "Seconds per step": spread(seconds / STEPS, ".3f"),
            "In the optimizer": spread(optimizing / seconds, ".0%"),
            "Peak GFLOP/s": f"{peak / 1e9:,.0f}",
            "Share of peak": spread(flops / seconds / peak, ".0%"),
            "With Muon's products": spread((flops + muon) / seconds / peak, ".0%"),
        }
