"""A run that diverges, or whose folder is damaged, loses nothing that was good and passes off nothing that is bad."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from semdec.saved.checkpoint import checkpoint_path, checkpoint_steps
from semdec.saved.model_folder import ModelFolder
from tests.ranks import training
from tests.support import build, curve, metrics, refusal, scores, semdec, snapshot, train


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


@pytest.mark.parametrize("steps", [1, 4])
def test_a_run_that_diverges_fails_and_saves_no_model_even_with_nothing_to_validate(
    shards, source, encoder, tmp_path, capsys, steps
):
    for data in (shards, build(source, tmp_path / "all", encoder, "--val_fraction=0")):
        out = tmp_path / f"run-{data.name}"
        assert "has diverged" in refusal(capsys, train, data, out, {"train.lr": 1e30, "train.steps": steps})
        assert (checkpoint_steps(out), (out / "model").exists()) == ([], False)


def test_diverged_weights_never_replace_good_ones(shards, tmp_path, capsys):
    settings = {"train.lr": 1e3, "train.steps": 200, "train.save_every": 1, "train.keep_checkpoints": 1}
    with training(2, shards, tmp_path, settings) as job:
        codes, logs = job.finish()
    assert codes == [1, 1]
    assert all("is untouched" in log for log in logs)
    assert len(checkpoint_steps(tmp_path)) == 1
    assert scores(capsys, tmp_path)["nll"] < float("inf")


def test_a_diverged_model_gets_no_scores_and_gives_no_answers(run, copy, tmp_path, capsys):
    weights = load_file(copy / "model/model.safetensors")
    mark = {"run": ModelFolder(copy).info.run}
    save_file(weights | {"proj_a.bias": weights["proj_a.bias"] * torch.nan}, copy / "model/model.safetensors", mark)
    assert f"{copy} has diverged" in refusal(capsys, semdec, "eval", copy, "--json")
    assert f"{copy} has diverged" in refusal(capsys, semdec, "compare", run, copy, "--out", tmp_path / "a.html")
    assert "diverged" in refusal(capsys, semdec, "generate", copy, "fox", "--trust_remote_code", "--temperature=1")


def test_a_model_newer_than_the_last_checkpoint_is_kept(shards, run, copy, capsys):
    checkpoint_path(copy, 6).unlink()
    train(shards, copy, {"train.steps": 5})
    assert f"kept as {copy / 'model-step-6'}" in capsys.readouterr().err
    assert snapshot(copy / "model-step-6") == snapshot(run / "model")


@pytest.mark.parametrize("damage", [b'{"step": 2, "lo', b"\0\xff\0", b"[]", b'{"step": 2, "ce": "x"}'])
def test_one_damaged_line_of_metrics_costs_only_that_line(shards, run, copy, tmp_path, capsys, damage):
    lines = (copy / "metrics.jsonl").read_bytes().split(b"\n")
    (copy / "metrics.jsonl").write_bytes(b"\n".join([lines[0], damage, *lines[2:]]))
    if damage == b"[]":
        semdec("compare", copy, "--out", tmp_path / "a.html")
        assert capsys.readouterr().err.count("line 2 is damaged") == 1
    train(shards, copy)
    assert "line 2 is damaged" in capsys.readouterr().err
    assert curve(copy) == curve(run)[:1] + curve(run)[2:]


@pytest.mark.slow
def test_an_extended_run_is_no_seed_of_a_straight_one(shards, copy, tmp_path, capsys):
    train(shards, copy, {"train.steps": 10})
    straight = [train(shards, tmp_path / str(seed), {"train.steps": 10, "train.seed": seed}) for seed in (1, 2)]
    capsys.readouterr()
    semdec("compare", *straight, copy, "--out", tmp_path / "a.html")
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()[1:3]]
    assert rows == [["schedule=straight", "2"], ["schedule=extended-after-6", "1"]]


def test_the_best_checkpoint_is_found_when_the_newest_is_damaged(overfitted_run, tmp_path, capsys):
    copy = shutil.copytree(overfitted_run, tmp_path / "run")
    checkpoint_path(copy, 12).write_bytes(b"")
    assert scores(capsys, copy, "--best")["nll"] == pytest.approx(
        min(line["val_nll"] for line in metrics(copy, "val_nll"))
    )
