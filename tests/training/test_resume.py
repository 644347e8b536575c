"""Running the same command again resumes a run, and a command that differs is refused."""

import json
import re
import shutil
from dataclasses import asdict

import pytest
import torch
from safetensors.torch import load_file

from semdec.saved.checkpoint import checkpoint_path, checkpoint_steps
from semdec.settings.run import Config, ModelConfig, TrainConfig
from semdec.settings.schema import defining_settings
from tests.oracle.step import plain_weights
from tests.ranks import logged_steps, training, wait_until
from tests.support import ROOT, build, curve, make_rows, metrics, refusal, snapshot, train, write_jsonl


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "run")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:5000])


def test_a_finished_run_is_left_as_it_is(shards, run, copy):
    train(shards, copy, {"train.save_every": 2})
    assert metrics(copy, "step") == metrics(run, "step")
    assert snapshot(copy / "checkpoints") == snapshot(run / "checkpoints")


def test_raising_the_steps_extends_a_run_on_the_new_schedule(shards, run, copy):
    train(shards, copy, {"train.steps": 10, "train.micro_tokens": 99, "train.read_threads": 1})
    assert curve(copy)[:7] == curve(run)
    assert [line["lr"] for line in metrics(copy)[5:]] == pytest.approx([0.0015, 0.003, 0.003, 0.002, 0.001])


def test_shards_may_move_or_lose_their_features(live_shards, copy):
    train(live_shards, copy, {"train.steps": 7, "trust_remote_code": True})
    assert logged_steps(copy) == 7


@pytest.mark.parametrize("damage", [flip_a_bit, cut_short, lambda path: path.write_bytes(b"")])
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(shards, run, copy, capsys, damage):
    damage(checkpoint_path(copy, 6))
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    train(shards, copy)

    log = capsys.readouterr().err
    assert f"warning: {checkpoint_path(copy, 6)} is damaged" in log
    assert "after step 4" in log
    assert curve(copy) == curve(run)
    assert snapshot(copy / "model")["model.safetensors"] == snapshot(run / "model")["model.safetensors"]


def test_a_run_with_no_intact_checkpoint_does_not_start_over(shards, copy, capsys):
    for step in checkpoint_steps(copy):
        flip_a_bit(checkpoint_path(copy, step))
    before = snapshot(copy)
    assert "is damaged" in refusal(capsys, train, shards, copy)
    assert snapshot(copy) == before


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"train.lr": 0.01}, "--train.lr 0.003 (not 0.01)"),
        ({"train.batch_size": 8, "train.seed": 1}, "--train.batch_size 7 (not 8), --train.seed 0 (not 1)"),
        ({"model.conditioning": "none"}, "--model.conditioning both"),
        ({"y_encoder.lr_multiplier": 1}, "--y_encoder.lr_multiplier 0.05"),
        ({"train.sampled_rows": 64}, "--train.sampled_rows 0 (not 64)"),
        ({"train.steps": 5}, "past the 5 steps"),
    ],
)
def test_other_settings_are_refused_by_name(shards, run, copy, capsys, change, expected):
    assert expected in refusal(capsys, train, shards, copy, change)
    assert snapshot(copy) == snapshot(run)


def test_the_settings_that_may_change_are_those_that_the_manual_lists():
    sentence = re.search(r"These settings may change: ([^.]*)", (ROOT / "docs/training.md").read_text())[1]
    documented = {f"train.{name}" for name in re.findall(r"`(\w+)`", sentence)}
    sections = {name: values for name, values in asdict(Config()).items() if isinstance(values, dict)}
    all_flags = {f"{section}.{name}" for section, values in sections.items() for name in values}
    model = ModelConfig(layers=1, spans=True, ordered=True, ctc_outputs=1, ctc_stride=1)
    defining_flags = defining_settings(Config(model=model, train=TrainConfig(ctc_weight=1))).keys()
    for_answers = {"model.pace", "model.longest_target", "model.clip_frames", "model.noise_gate"}
    assert all_flags - defining_flags == documented | for_answers | {"wandb.project"}


def test_other_data_is_refused(encoder, run, copy, tmp_path, capsys):
    other = build(write_jsonl(tmp_path / "other.jsonl", make_rows(48, seed=1)), tmp_path / "other", encoder)
    assert "trained on other data" in refusal(capsys, train, other, copy)
    assert snapshot(copy) == snapshot(run)


def test_another_programs_folder_is_refused(shards, tmp_path, capsys):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "config.yaml").write_text("mine")
    assert "would overwrite" in refusal(capsys, train, shards, tmp_path)
    assert snapshot(tmp_path) == {"config.yaml": b"mine"}


def test_the_same_samples_with_other_gains_are_refused(shards, copy, tmp_path, capsys):
    manifest = shutil.copytree(shards, tmp_path / "shards") / "manifest.json"
    values = json.loads(manifest.read_text())
    values["encoder"]["shape"]["b"]["gain"] *= 2
    manifest.write_text(json.dumps(values))
    assert "other gains" in refusal(capsys, train, manifest.parent, copy)


def test_the_last_checkpoints_and_the_best_one_are_kept(overfitted_run):
    best = min(metrics(overfitted_run, "val_nll"), key=lambda line: line["val_nll"])["step"]
    assert checkpoint_steps(overfitted_run) == [best, 11, 12]


def test_a_checkpoint_holds_fp32_weights_and_moments_and_nothing_frozen(run, shards):
    tensors = load_file(checkpoint_path(run, 6))
    embedding_matrix = load_file(shards / "table.safetensors")["table"]
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("standard_")}
    weights = {name for name in tensors if "/" not in name}
    assert set(tensors) - weights == {f"{moment}/{name}" for moment in ("exp_avg", "exp_avg_sq") for name in weights}
    assert all(tensor.dtype == torch.float32 and tensor.shape != embedding_matrix.shape for tensor in tensors.values())


def test_a_second_job_is_refused_while_the_first_lives_and_not_after_it_is_killed(shards, tmp_path, capsys):
    with training(1, shards, tmp_path, {"train.steps": 10**6}):
        wait_until(lambda: logged_steps(tmp_path))
        assert "another job is training" in refusal(capsys, train, shards, tmp_path)
    assert logged_steps(train(shards, tmp_path, {"train.steps": 2})) == 2


def test_a_run_starts_from_anothers_weights_on_new_data_and_resumes_without_it(shards, encoder, copy, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "new.jsonl", make_rows(20, seed=2))
    out = tmp_path / "tuned"
    start = {"init_from": copy, "train.lr": 0, "train.steps": 1, "model.head": "copy"}
    assert "--like" in refusal(capsys, train, build(rows, tmp_path / "unlike", encoder), out, start)
    new = build(rows, tmp_path / "new", encoder, "--like", shards)
    assert "Pass --model.nhead 4" in refusal(capsys, train, new, out, start, {"model.nhead": 2})

    original = plain_weights(copy / "model")
    tuned = plain_weights(train(new, out, start) / "model")
    assert "with new copy_head" in capsys.readouterr().err
    torch.testing.assert_close({name: tuned[name] for name in original}, original)
    shutil.rmtree(copy)
    assert logged_steps(train(new, out, start, {"train.steps": 2})) == 2


def test_a_start_from_another_run_names_the_weights_that_it_leaves_out(shards, run, tmp_path, capsys):
    train(shards, tmp_path, {"init_from": run, "train.steps": 1, "train.infonce_weight": 0, "model.head": "untied"})
    assert "with new lm_head, without its output_proj, predictor, y_encoder." in capsys.readouterr().err


def test_a_run_in_bf16_starts_from_the_unrounded_weights(shards, run, tmp_path):
    (tmp_path / "bf16.json").write_text('{"zero_optimization": {"stage": 2}, "bf16": {"enabled": true}}')
    start = {"init_from": run, "train.lr": 0, "train.steps": 1, "deepspeed": tmp_path / "bf16.json"}
    tuned = load_file(train(shards, tmp_path / "run", start) / "model/model.safetensors")
    torch.testing.assert_close(tuned, load_file(run / "model/model.safetensors"))
