import json

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from semdec.config import Config, ModelConfig, TrainConfig, YEncoderConfig
from semdec.data.layout import Spans
from semdec.data.manifest import Manifest
from semdec.data.shards import Split
from semdec.models.infonce import InfoNCE, infonce_flops
from semdec.reports.estimate import operations
from semdec.saved.checkpoint import checkpoint_path
from semdec.training.feeding import make_reader
from semdec.world import World
from tests.benchmarks.operations import on_meta
from tests.support import metrics, refusal, semdec, snapshot, train_flags


def plan(capsys, shards, *overrides):
    capsys.readouterr()
    semdec("plan", *train_flags(shards, "never/written", {"cluster.gpus_per_node": 1, "json": True}, *overrides))
    return json.loads(capsys.readouterr().out)["estimates"]


def test_the_plan_has_the_sizes_of_the_real_run(shards, run, capsys):
    found, saved = plan(capsys, shards), checkpoint_path(run, 6).stat().st_size
    assert found["parameters"] == pytest.approx(saved / 12, rel=0.01)
    assert found["shard_bytes"] == sum(map(len, snapshot(shards).values()))
    assert found["run_folder_bytes"] == pytest.approx(
        5 * saved + 2 * (run / "model/model.safetensors").stat().st_size, rel=0.01
    )
    tokens = sum(line["tokens"] for line in metrics(run))
    assert found["tokens_per_s"] * found["step_seconds"] * found["steps"] == pytest.approx(tokens)
    assert (found["communication_seconds"], found["scaling_efficiency"]) == (0, pytest.approx(1))


def test_more_nodes_compute_sooner_and_a_slower_link_costs_in_proportion(shards, capsys):
    batch = {"train.batch_size": 400, "train.micro_tokens": 10**6}
    one = plan(capsys, shards, batch)
    fast, slow = (plan(capsys, shards, batch, {"cluster.nodes": 4, "cluster.network_gbps": n}) for n in (100, 10))
    assert fast["compute_seconds"] == pytest.approx(one["compute_seconds"] / 4, rel=0.05)
    on_the_link = 8 * slow["sent_bytes_per_step"] * (1 / 10e9 - 1 / 100e9)
    assert slow["communication_seconds"] - fast["communication_seconds"] == pytest.approx(on_the_link, rel=0.1)
    assert slow["scaling_efficiency"] == pytest.approx(one["step_seconds"] / slow["step_seconds"] / 4)


def test_the_plan_knows_sampled_rows_and_precision(shards, capsys):
    exact, sampled = (plan(capsys, shards, {"train.sampled_rows": rows}) for rows in (0, 100))
    tokens = exact["tokens_per_s"] * exact["step_seconds"]
    saved = 2 * 300 * (tokens * (32 + 48) + 32 * 48)  # 300 rows fewer in the logits, their gradient and the fold
    assert exact["compute_seconds"] - sampled["compute_seconds"] == pytest.approx(saved / (650e12 * 0.75))
    assert sampled["memory_bytes"] < exact["memory_bytes"]
    fp32 = plan(capsys, shards, {"train.precision": "fp32"})
    assert fp32 == plan(capsys, shards, {"cluster.precision": "fp32"})
    assert fp32["memory_bytes"] > exact["memory_bytes"]


@pytest.mark.parametrize(
    ("layers", "blocks", "weight", "micro_tokens"), [(1, 6, 1, 9999), (4, 1, 0, 9999), (2, 2, 1, 300)]
)
def test_the_planned_launches_are_the_operations_that_a_step_dispatches(shards, layers, blocks, weight, micro_tokens):
    train = TrainConfig(batch_size=8, infonce_weight=weight, micro_tokens=micro_tokens)
    config = Config(
        str(shards), train=train, model=ModelConfig(32, 4, layers, 40), y_encoder=YEncoderConfig(16, 20, 2, blocks)
    )
    seen = on_meta(config, Spans).counts
    passes = seen[torch.ops.aten.softplus.default]  # the head's, once in each
    assert operations(config, passes) - operations(config, 0) == pytest.approx(seen.total(), rel=0.15)


def test_the_plan_counts_infonces_arithmetic_as_torch_does(shards):
    split, world = Split(shards, Manifest.read(shards), "train"), World(0, 1, torch.device("cpu"))
    infonce = InfoNCE(make_reader(split, Config(), world).read(split.entries(np.arange(30))), 20, world)
    with FlopCounterMode(display=False) as counter:
        infonce.solve()
    assert infonce_flops(30, 30, 20) == counter.get_total_flops()


def test_the_plan_is_marked_as_an_estimate_and_refuses_what_training_would(shards, capsys):
    assert "--train.batch_size 8 or more" in refusal(capsys, semdec, "plan", *train_flags(shards, "x"))
    semdec("plan", "--data", shards)
    assert capsys.readouterr().out.startswith("Estimates for 1 x 8 ranks")
