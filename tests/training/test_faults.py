"""Whatever goes wrong, all ranks end with the cause, and the run resumes to the curve that it would have had."""

import json
import random
import resource
import shutil
import signal
import time

import numpy as np
import pytest
import torch

from semdec.batches.order import Order
from semdec.models.joint import JointModel
from semdec.saved.checkpoint import checkpoint_path, checkpoint_steps, read_checkpoint
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split
from semdec.training import normalization
from tests.ranks import logged_steps, train_on, training, wait_until
from tests.support import DROPOUT, assert_same_curve, curve, metrics, refusal, slow, snapshot, train

ENDLESS = {"train.steps": 10**6, "train.save_every": 2}


def test_sudden_death_never_costs_the_run_or_changes_its_curve(shards, tmp_path):
    rng, killed = random.Random(0), tmp_path / "killed"
    settings = DROPOUT | ENDLESS | {"train.eval_every": 5}
    for is_training in (False, True, True):
        target = logged_steps(killed) + is_training
        with training(2, shards, killed, settings) as job:
            wait_until(lambda: logged_steps(killed) >= target or not job.running())  # noqa: B023
            time.sleep(rng.uniform(0, 0.4))
            assert all(process.is_alive() for process in job.processes), job.finish()

    settings["train.steps"] = (logged_steps(killed) + 5) * 4 // 3  # so that its decay is still ahead
    train_on(2, shards, killed, settings)
    whole = train_on(2, shards, tmp_path / "whole", settings)
    assert curve(killed) == curve(whole)
    assert (killed / "model/model.safetensors").read_bytes() == (whole / "model/model.safetensors").read_bytes()
    assert not list(killed.rglob("*.partial"))


@pytest.mark.parametrize(("victim", "number"), [(0, signal.SIGKILL), slow(2, signal.SIGKILL), slow(1, signal.SIGSTOP)])
def test_a_dead_or_frozen_rank_ends_the_others(shards, tmp_path, victim, number):
    with training(3, shards, tmp_path, ENDLESS, {"train.timeout": 8}) as job:
        wait_until(lambda: checkpoint_steps(tmp_path))
        job.signal(victim, number)
        wait_until(lambda: not any(p.is_alive() for rank, p in enumerate(job.processes) if rank != victim))
        job.processes[victim].kill()
        codes, logs = job.finish()
    del codes[victim], logs[victim]
    assert codes == [1, 1]
    assert all("lost contact with the other ranks" in log and "Traceback" not in log for log in logs)
    train(shards, tmp_path, {"train.steps": logged_steps(tmp_path) + 1})


@pytest.mark.parametrize("split", ["train", slow("val")])
def test_damage_that_one_rank_reads_stops_all_with_the_files_name(shards, tmp_path, split):
    copy = shutil.copytree(shards, tmp_path / "copy")
    for tar in (copy / split).glob("*.tar"):
        tar.write_bytes(bytes(tar.stat().st_size))
    with training(3, [shards, copy, shards], tmp_path / "run") as job:
        codes, logs = job.finish()
    assert codes == [1, 1, 1]
    assert all(f"{copy / split}/0000" in log and "is damaged" in log and "Traceback" not in log for log in logs), logs


def allow_only_small_files():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, 3_000_000))  # the model fits, and a checkpoint does not


def test_a_checkpoint_that_cannot_be_written_stops_all_and_spares_the_last_one(shards, run, tmp_path):
    out = shutil.copytree(run, tmp_path / "run")
    with training(
        2, shards, out, {"train.steps": 8, "train.keep_checkpoints": 1}, prepare=allow_only_small_files
    ) as job:
        codes, logs = job.finish()
    assert codes == [1, 1]
    assert all(f"File too large: '{checkpoint_path(out, 8)}'" in log for log in logs)
    assert snapshot(out / "checkpoints") == snapshot(run / "checkpoints")


def poison(steps):
    """Make the first pass of these steps give NaN, on rank 1 or on a lone rank."""
    passes = 0

    def hook(module, inputs, outputs):
        nonlocal passes
        if isinstance(module, JointModel) and module.training:
            passes += 1
            if passes in steps and torch.distributed.get_rank() == torch.distributed.get_world_size() - 1:
                return outputs._replace(token_losses={"ce": outputs.token_losses["ce"] * np.nan})

    return torch.nn.modules.module.register_module_forward_hook(hook)


def poison_step_3():
    poison({3})


def test_a_non_finite_step_on_one_rank_is_skipped_on_all_and_counted(shards, tmp_path):
    with training(2, shards, tmp_path / "two", {"train.save_every": 1}, prepare=poison_step_3) as job:
        assert job.finish()[0] == [0, 0]
    with poison({3}):
        train(shards, tmp_path / "one", {"train.save_every": 1, "train.keep_checkpoints": 9})

    assert [line["grad_norm"] is None for line in metrics(tmp_path / "two")] == [step == 3 for step in range(1, 7)]
    assert read_checkpoint(checkpoint_path(tmp_path / "two", 6))[0].progress.skipped == 1
    assert_same_curve(curve(tmp_path / "two"), curve(tmp_path / "one"))

    expected = curve(tmp_path / "one")  # Adam's count of updates is now one behind the step, also after a resume
    for step in (5, 6):
        checkpoint_path(tmp_path / "one", step).unlink()
    assert curve(train(shards, tmp_path / "one")) == expected


def test_non_finite_steps_with_a_good_one_among_them_do_not_end_the_job(shards, tmp_path):
    with poison({1, 2, 3, 4, 6, 7, 8, 9}):
        train(shards, tmp_path, {"train.steps": 10, "train.save_every": 5})
    assert checkpoint_steps(tmp_path) == [5, 10]
    assert read_checkpoint(checkpoint_path(tmp_path, 10))[0].progress.skipped == 8


@pytest.mark.parametrize("bf16", [False, True])
def test_a_run_of_non_finite_steps_ends_the_job_and_saves_none_of_them(shards, tmp_path, capsys, bf16):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}, "bf16": {"enabled": bf16}}))
    with poison(range(3, 99)):
        error = refusal(capsys, train, shards, tmp_path, ENDLESS, {"deepspeed": tmp_path / "ds.json"})
    assert "not finite in 5 steps in a row, up to step 7" in error
    assert checkpoint_steps(tmp_path) == [2]


def test_the_steps_before_a_damaged_sample_are_saved(shards, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(normalization, "_MEASURED_SAMPLES", 1)  # or the start would read all of so small a set
    copy = shutil.copytree(shards, tmp_path / "copy")
    split = Split(copy, Manifest.read(copy), "train")
    (entry,) = split.entries(Order(len(split), 0).batch_numbers(4, 7)[:1])
    with split.locate_sample(entry["number"]).local.open("r+b") as file:
        file.seek(entry["offset"])
        file.write(b"damage")
    assert "is damaged" in refusal(capsys, train, copy, tmp_path / "run")
    assert checkpoint_steps(tmp_path / "run") == [3]
