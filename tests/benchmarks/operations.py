"""The operations that Python dispatches in a default step of 8 samples, which is one rank's share on 8 GPUs."""

from collections import Counter
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from semdec.batches.feeder import Feeder
from semdec.batches.order import Order
from semdec.batches.reader import Reader
from semdec.config import Config, TrainConfig
from semdec.models.attention import Buckets, Spans
from semdec.models.joint import JointModel
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split
from semdec.training.step import Objective
from semdec.world import World
from tests.benchmarks.measure import isolated
from tests.benchmarks.workload import running, write_shards

_NO_KERNEL = "empty", "new_empty", "_unsafe_view", "_record_function", "lift_fresh"


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function] += 1
        return function(*args, **(kwargs or {}))

    def kernels(self):
        """Those that compute or copy. The rest make views or allocate."""
        return sum(n for op, n in self.counts.items() if not (op.is_view or op.__name__.startswith(_NO_KERNEL)))


def whole_step(config):
    """The second step of the real job."""
    with running(config) as (_, step):
        step()
        with Operations() as seen:
            step()
    return seen.counts.total(), seen.kernels()


def on_meta(config, pattern):
    """Feeding, forward and backward on the meta device. It has no values, so whatever would wait for a GPU raises."""
    train, manifest, meta = config.train, Manifest.read(config.data), torch.device("meta")
    split, world, shape = Split(config.data, manifest, "train"), World(0, 1, meta), manifest.encoder.shape
    entries = split.entries(Order(len(split), 0).of_step(2, train.batch_size))
    batch = Reader(split, config, world, pattern).read(entries, step=2)
    with meta:
        model = JointModel(config, shape, manifest.text.max_target_tokens).bfloat16()
        table, parameters = torch.empty(shape.table_rows, shape.table.width).bfloat16(), list(model.parameters())
    with Operations() as seen:
        objective = Objective(model, table, Feeder(meta, None), train, world)
        objective.accumulate_gradient(batch, lambda loss: torch.autograd.grad(loss, parameters))
    return seen


def rows(size, folder):
    # A CPU takes so small a table in one tile, as a GPU takes the whole one.
    (folder / "operations").mkdir()
    data = write_shards(replace(size, shrink=1, table_rows=1024), folder / "operations", "GSM8K", 64, encode=False)
    config = Config(str(data), train=TrainConfig(steps=3, batch_size=8, precision="bf16"))
    found = {"The whole step on this device, DeepSpeed included": isolated(whole_step, config)}
    for name, pattern in (("padded", Buckets), ("variable-length", Spans)):
        seen = on_meta(config, pattern)
        found[f"Forward and backward on `meta`, {name} attention"] = seen.counts.total(), seen.kernels()
    for name, (operations, kernels) in found.items():
        yield {"Part": name, "Operations": f"{operations:,}", "Of those, no views or allocations": f"{kernels:,}"}
