import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from xxhash import xxh3_64_intdigest

from semdec.training.configure import build_run_config, merge_config_layers
from semdec.training.measuring import mismatched_problem_indices
from tests.oracle.model import plain_model
from tests.oracle.step import plain_losses, plain_weights, read_split
from tests.support import HEADS, build, metrics, refusal, scores, semdec, slow, train


@pytest.mark.parametrize("head", [head if head == "copy" else slow(head) for head in HEADS])
def test_eval_gives_the_oracles_figures_from_the_saved_weights(shards, tmp_path, capsys, head):
    run = train(shards, tmp_path, {"model.head": head, "train.steps": 12})
    config = build_run_config(merge_config_layers({"config": run / "config.yaml"}))
    model = plain_model(config, json.loads((shards / "manifest.json").read_text())["encoder"]["shape"])
    model.load_state_dict(plain_weights(run / "model"))
    samples, table = read_split(shards, "val"), load_file(shards / "table.safetensors")["table"]
    others = mismatched_problem_indices(
        np.array([xxh3_64_intdigest(s["text.json"]["problem"].encode()) for s in samples], "u8")
    )
    swapped = [samples[j] | {"target.npy": s["target.npy"]} for s, j in zip(samples, others, strict=True)]

    result, (logged,) = scores(capsys, run), metrics(run, "val_nll")
    for key, rows in (("nll", samples), ("nll_shuffled", swapped)):
        assert result[key] == pytest.approx(plain_losses(model, rows, table)["ce"].item(), abs=5e-6)
        assert logged[f"val_{key}"] == pytest.approx(result[key], abs=5e-6)
    assert abs(result["nll"] - result["nll_shuffled"]) > 5e-5

    plain = plain_losses(model, samples, table)
    assert result["token_accuracy"] == pytest.approx(plain["accuracy"].item())
    solutions, (predicted, actual) = [s["text.json"]["solution"] for s in samples], plain["pairs"]
    nearest = [solutions[j] for j in (predicted @ actual.T).argmax(1)]
    assert result["recall_at_1"] == np.mean(np.array(nearest) == solutions)
    assert result["chance_at_1"] == 1 / len(set(solutions))


def test_the_samples_file_adds_up_to_the_figures_and_replaces_only_its_like(run, source, tmp_path, capsys):
    for _ in range(2):
        result = scores(capsys, run, "--samples", tmp_path / "samples.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "samples.jsonl").read_text().splitlines()]
    assert len(rows) == result["samples"]
    assert np.average([r["nll"] for r in rows], weights=[r["tokens"] for r in rows]) == pytest.approx(result["nll"])
    assert "holds something else" in refusal(capsys, semdec, "eval", run, "--samples", source)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=20))
def test_another_problem_is_never_the_same_one(problems):
    problems = np.array(problems)
    others = mismatched_problem_indices(problems)
    assert others is None if len(set(problems)) == 1 else (problems[others] != problems).all()


def test_the_unconditioned_model_does_not_care_about_the_problem_and_needs_no_encoder(live_shards, tmp_path, capsys):
    result = scores(capsys, train(live_shards, tmp_path, {"model.conditioning": "none"}))
    assert result["nll"] == pytest.approx(result["nll_shuffled"], rel=1e-6)


def test_eval_on_live_features_needs_the_trust_flag(run, live_shards, capsys):
    assert "--trust_remote_code" in refusal(capsys, semdec, "eval", run, "--data", live_shards)
    live = scores(capsys, run, "--data", live_shards, "--trust_remote_code")
    assert live == pytest.approx(scores(capsys, run), rel=1e-3, abs=1e-4)


def test_best_takes_the_checkpoint_with_the_lowest_validation_loss(overfitted_run, capsys):
    losses = [line["val_nll"] for line in metrics(overfitted_run, "val_nll")]
    assert min(losses) < losses[-1] - 0.01
    assert scores(capsys, overfitted_run, "--best")["nll"] == pytest.approx(min(losses), rel=1e-5)
    assert scores(capsys, overfitted_run)["nll"] == pytest.approx(losses[-1], rel=1e-5)


def test_shards_that_do_not_suit_the_model_are_refused(run, source, encoder, tmp_path, capsys):
    longer = build(source, tmp_path / "longer", encoder, "--max_target_tokens=4000")
    assert "--like" in refusal(capsys, semdec, "eval", run, "--data", longer)


def test_a_set_without_validation_rows_trains_and_eval_says_why_it_cannot(source, encoder, tmp_path, capsys):
    run = train(build(source, tmp_path / "shards", encoder, "--val_fraction=0"), tmp_path / "run")
    assert "--val_fraction" in refusal(capsys, semdec, "eval", run)
    assert "Leave out --best" in refusal(capsys, semdec, "generate", run, "fox", "--best")


def test_shards_built_again_with_another_split_are_not_taken_for_the_runs_own(source, encoder, tmp_path, capsys):
    run = train(build(source, tmp_path / "shards", encoder), tmp_path / "run", {"train.infonce_weight": 0})
    build(source, tmp_path / "shards", encoder, "--overwrite", "--val_fraction=0.5")
    assert "no longer where" in refusal(capsys, semdec, "eval", run)


def test_a_missing_or_damaged_model_is_refused(run, tmp_path, capsys):
    assert "holds no trained model" in refusal(capsys, semdec, "eval", tmp_path)
    copy = shutil.copytree(run / "model", tmp_path / "copy")
    (copy / "model.safetensors").write_bytes(b"")
    assert "is damaged" in refusal(capsys, semdec, "eval", copy)
