import json

import pytest

from semdec.saved.checkpoint import checkpoint_path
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
        5 * saved + (run / "model/model.safetensors").stat().st_size, rel=0.01
    )
    tokens = sum(line["tokens"] for line in metrics(run))
    assert found["tokens_per_s"] * found["step_seconds"] * found["steps"] == pytest.approx(tokens)
    assert (found["communication_seconds"], found["scaling_efficiency"]) == (0, pytest.approx(1))


def test_more_nodes_compute_sooner_and_a_slower_link_costs_in_proportion(shards, capsys):
    batch = {"train.batch_size": 400, "train.micro_tokens": 10**6}
    one = plan(capsys, shards, batch)
    fast, slow = (plan(capsys, shards, batch, {"cluster.nodes": 4, "cluster.network_gbps": n}) for n in (100, 10))
    assert fast["compute_seconds"] == pytest.approx(one["compute_seconds"] / 4, rel=0.05)
    assert slow["communication_seconds"] == pytest.approx(10 * fast["communication_seconds"])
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


def test_the_plan_is_marked_as_an_estimate_and_refuses_what_training_would(shards, capsys):
    assert "--train.batch_size 8 or more" in refusal(capsys, semdec, "plan", *train_flags(shards, "x"))
    semdec("plan", "--data", shards)
    assert capsys.readouterr().out.startswith("Estimates for 1 x 8 ranks")
