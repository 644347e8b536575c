import json
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from semdec.batches.reader import BatchReader
from semdec.cluster.world import World
from semdec.saved.checkpoint import checkpoint_path
from semdec.settings.run import Config
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split
from semdec.training.infonce import InfoNCE, infonce_flops, slot_text_hashes
from tests.counting import Products
from tests.support import MODERN, metrics, refusal, semdec, snapshot, train, train_flags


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
    assert found["communication_seconds"] == 0


def test_more_nodes_compute_sooner_and_a_slower_link_costs_only_communication(shards, capsys):
    """`tests/cluster/test_plan.py` checks the bytes against a real link's."""
    batch = {"train.batch_size": 400, "train.micro_tokens": 10**6}
    one = plan(capsys, shards, batch)
    fast, slow = (plan(capsys, shards, batch, {"cluster.nodes": 4, "cluster.network_gbps": n}) for n in (100, 0.1))
    assert slow["compute_seconds"] == fast["compute_seconds"] == pytest.approx(one["compute_seconds"] / 4, rel=0.05)
    # An Ethernet frame carries 1,448 bytes of a TCP stream, and takes 1,538 on the wire.
    bits_on_the_wire = 8 * 1538 * slow["sent_bytes_per_step"] / 1448
    assert slow["communication_seconds"] == pytest.approx(bits_on_the_wire / 0.1e9, rel=0.005)
    for four in (fast, slow):
        assert four["scaling_efficiency"] == pytest.approx(four["tokens_per_s"] / (4 * one["tokens_per_s"]))
    assert slow["scaling_efficiency"] < fast["scaling_efficiency"] < 1


@pytest.mark.slow
def test_the_plan_has_the_arithmetic_and_the_micro_batches_of_the_real_step(shards, tmp_path, capsys):
    base = {"train.steps": 1, "train.batch_size": 72, "train.infonce_weight": 0, "model.d_model": 128}

    def planned_and_counted(change):
        with (
            Products.in_steps() as products,
            patch.object(torch.autograd, "grad", wraps=torch.autograd.grad) as backward,
        ):
            train(shards, tmp_path / str(change), base, change)
        found = plan(capsys, shards, base, change, {"cluster.precision": "fp32", "cluster.tflops": 1})
        assert found["passes"] == backward.call_count
        return np.array([found["compute_seconds"] * 0.75e12, products.flops])  # it assumes 75% of the peak

    usual = planned_and_counted({})
    assert usual[1] < usual[0] < 1.15 * usual[1]  # the rest is attention
    for change in (
        {"train.sampled_rows": 50},
        {"model.head": "untied"},
        MODERN | {"model.d_model": 192},
        {"train.infonce_weight": 1, "train.micro_tokens": 900, "y_encoder.hidden_dim": 96},
    ):
        planned, counted = planned_and_counted(change) - usual
        assert planned == pytest.approx(counted, rel=0.1), change


def test_sampled_rows_and_bf16_need_less_memory(shards, capsys):
    exact, sampled = (plan(capsys, shards, {"train.sampled_rows": rows}) for rows in (0, 100))
    fp32 = plan(capsys, shards, {"train.precision": "fp32"})
    assert fp32 == plan(capsys, shards, {"cluster.precision": "fp32"})
    assert fp32["memory_bytes"] > exact["memory_bytes"] > sampled["memory_bytes"]


def test_the_plan_counts_infonces_arithmetic_as_torch_does(shards):
    split, world = Split(shards, Manifest.read(shards), "train"), World(0, 1, torch.device("cpu"))
    infonce = InfoNCE(
        torch.from_numpy(
            slot_text_hashes(
                BatchReader(split, Config().model, Config().aligner, Config().train, world).read(
                    split.entries(np.arange(30))
                )
            )
        ),
        20,
        world,
    )
    with FlopCounterMode(display=False) as counter:
        infonce.compute_loss(lambda function: function)
    assert infonce_flops(30, 30, 20) == counter.get_total_flops()


def test_the_plan_is_marked_as_an_estimate_and_refuses_what_training_would(shards, capsys):
    assert "--train.batch_size 8 or more" in refusal(capsys, semdec, "plan", *train_flags(shards, "x"))
    semdec("plan", "--data", shards)
    assert capsys.readouterr().out.startswith("Estimates for 1 x 8 ranks")
