"""The modern block with Muon, which is what the presets train."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from semdec.saved.checkpoint import checkpoint_path
from tests.oracle.step import plain_run
from tests.ranks import train_on
from tests.support import (
    DROPOUT,
    MODERN,
    SPANS,
    assert_same_curve,
    build,
    curve,
    flags,
    make_rows,
    metrics,
    refusal,
    semdec,
    slow,
    train,
    write_jsonl,
)
from tests.training.test_faults import poison

# Orthogonalizing magnifies rounding in a gradient's weakest directions.
TOLERANCE = 1e-3
FULL = MODERN | DROPOUT | SPANS | {"train.sampled_rows": 64, "train.steps": 8, "train.weight_decay": 0.3}


@pytest.fixture(scope="module")
def muon_run(tmp_path_factory, shards):
    return train(shards, tmp_path_factory.mktemp("muon"), FULL, {"train.save_every": 4})


@pytest.mark.parametrize("block", ["modern", slow("classic")])
def test_a_run_is_torchs_muon_and_adamw(shards, tmp_path, capsys, block):
    settings = {"train.steps": 12, "train.weight_decay": 0.3, "train.max_grad_norm": 0.5, "model.block": block}
    train(shards, tmp_path, MODERN, settings)
    assert ("--model.block modern" in capsys.readouterr().err) == (block == "classic")
    lines, model, _ = plain_run(tmp_path, shards)

    assert max(line["grad_norm"] for line in lines) > 0.5
    assert_same_curve(metrics(tmp_path), lines, TOLERANCE)
    saved = load_file(checkpoint_path(tmp_path, 12))
    for name in ("decoder.layers.0.self_attn.in_proj_weight", "decoder.layers.1.linear2.weight", "output_proj.weight"):
        torch.testing.assert_close(saved[name], model.get_parameter(name), rtol=0, atol=1e-4)


def test_three_ranks_with_dropout_give_the_curve_of_one(muon_run, shards, tmp_path):
    assert_same_curve(
        curve(train_on(3, shards, tmp_path, FULL, {"train.micro_tokens": 120})), curve(muon_run), TOLERANCE
    )


def test_a_resume_is_bit_exact_on_the_same_ranks_and_close_on_others(muon_run, shards, tmp_path):
    for ranks in (1, 2):
        out = shutil.copytree(muon_run, tmp_path / str(ranks))
        checkpoint_path(out, 8).unlink()
        train_on(ranks, shards, out, FULL)
    assert curve(tmp_path / "1") == curve(muon_run)
    assert_same_curve(curve(tmp_path / "2"), curve(muon_run), TOLERANCE)


def test_a_skipped_step_changes_nothing(shards, tmp_path):
    with poison({3}):
        train(shards, tmp_path, MODERN, {"train.steps": 3, "train.save_every": 1})
    torch.testing.assert_close(*(load_file(checkpoint_path(tmp_path, step)) for step in (2, 3)), rtol=0, atol=0)


def test_bf16_stays_close_to_fp32(muon_run, shards, tmp_path):
    train(shards, tmp_path, FULL, {"train.precision": "bf16"})
    assert [line["loss"] for line in metrics(tmp_path)] == pytest.approx([x["loss"] for x in metrics(muon_run)], 5e-2)


def test_a_start_from_another_run_counts_its_own_tokens_and_takes_its_settings(
    muon_run, shards, encoder, tmp_path, capsys
):
    new = build(write_jsonl(tmp_path / "new.jsonl", make_rows(9, seed=2)), tmp_path / "new", encoder, "--like", shards)
    start = {"init_from": muon_run, "train.steps": 1, "train.lr": 0}
    assert "Pass --model.block modern" in refusal(
        capsys, train, new, tmp_path / "classic", start, {"model.block": "classic"}
    )
    ours, theirs = tmp_path / "run", muon_run
    for _ in range(2):  # it also resumes
        semdec("train", *flags(start | {"data": new, "out": ours}))
    scratch = train(new, tmp_path / "scratch", FULL, {"train.steps": 1})
    ours, theirs, scratch = (load_file(run / "model/model.safetensors") for run in (ours, theirs, scratch))
    assert ours["prior.counts"].equal(scratch["prior.counts"])
    assert not ours["prior.counts"].equal(theirs["prior.counts"])
    for weights in (ours, theirs):  # from slots to tokens
        slots = 1 + weights.pop("prior.counts").argsort(descending=True, stable=True).argsort()
        weights["prior.correction.weight"] = weights["prior.correction.weight"][slots]
    torch.testing.assert_close(*({k: x for k, x in w.items() if "standard" not in k} for w in (ours, theirs)))


def test_a_start_from_another_run_takes_longer_targets(encoder, tmp_path):
    rows = write_jsonl(tmp_path / "rows.jsonl", make_rows(9))
    short = build(rows, tmp_path / "short", encoder, "--max_target_tokens=8")
    long = build(rows, tmp_path / "long", encoder, "--like", short, "--max_target_tokens=99")
    old = train(short, tmp_path / "old", {"train.steps": 1})
    new = train(long, tmp_path / "new", {"init_from": old, "train.steps": 1, "train.lr": 0})
    old, new = (load_file(run / "model/model.safetensors")["pos_embed.weight"] for run in (old, new))
    assert len(new) == 99
    assert new[:8].equal(old)
