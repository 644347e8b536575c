"""Saves run beside training, and a fault at any point of a save, a prune or a resume loses nothing."""

import json
import os
import random
import signal
import sys
import traceback
from collections import Counter
from functools import partial
from itertools import count, cycle
from pathlib import Path

import pytest
import torch

from semdec.files import write_atomically
from semdec.models.layers import DecoderLayer
from semdec.saved.checkpoint import checkpoint_path, checkpoint_steps, read_checkpoint
from semdec.saved.model_folder import ModelFolder
from tests.ranks import logged_steps, training, wait_until
from tests.support import DROPOUT, assert_same_curve, curve, metrics, slow, snapshot, train

SETTINGS = DROPOUT | {"train.steps": 10**6, "train.save_every": 1, "train.keep_checkpoints": 2, "train.eval_every": 3}
SETTINGS |= {"train.infonce_weight": 0, "train.batch_size": 2, "train.eval_samples": 2}
PHASES = {"_prune": "prune", "_write_checkpoint_and_models": "save", "start_job": "resume"}
FAULTS = [(kind, phase) for kind in ("kill", "short write", "full disk") for phase in ("save", "resume")]
FAULTS += [("kill", "prune")]  # which writes nothing


def watch(out, notice):
    """Call `notice(phase, path, writes)` before each thing that Python does to the run's files in one of the phases."""

    def hook(event, args):
        if event in ("open", "os.rename", "os.remove", "os.mkdir", "os.scandir") and str(args[0]).startswith(str(out)):
            names = [frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe())]
            if "hook" not in names[1:] and (phase := next(filter(None, map(PHASES.get, names)), None)):
                notice(phase, Path(args[0]), event == "open" and bool(args[2] & os.O_TRUNC))

    sys.addaudithook(hook)


def list_points(out, report):
    def notice(phase, path, writes):
        with report.open("a") as file:
            print(json.dumps([phase, writes]), file=file)

    watch(out, notice)


def inject(out, report, kind, wanted, number, share):
    """The fault comes at this point of the phase, where the points of a write's faults are the files that it writes."""
    points, written = [], []

    def notice(phase, path, writes):
        if written:  # the file is written now, and only a part of it stays
            os.truncate(written[0], int(share * written[0].stat().st_size))
            os.kill(os.getpid(), signal.SIGKILL)
        if phase != wanted or not (writes or kind == "kill"):
            return
        points.append(path)
        if len(points) == number:
            report.write_text(f"{phase} {path}")
            if kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif kind == "short write":
                written.append(path)
            else:
                path.unlink(missing_ok=True)
                path.symlink_to("/dev/full")

    watch(out, notice)


def assert_whole(out, before):
    steps = checkpoint_steps(out)
    assert (steps[-1] >= before, len(steps) >= 2) == (True, True)
    assert [read_checkpoint(checkpoint_path(out, step))[0] for step in steps][-1].progress.best.step in steps
    assert [line["step"] for line in metrics(out)][: steps[-1]] == list(range(1, steps[-1] + 1))
    for name in ("model", "model-best"):
        folder = ModelFolder(out / name)
        folder.load(torch.device("cpu"))
        assert folder.info.step <= steps[-1]


@pytest.mark.parametrize("seed", [0, slow(1)])
def test_no_fault_in_a_save_a_prune_or_a_resume_costs_the_run_or_changes_it(shards, tmp_path, pytestconfig, seed):
    out, report, rng, landed = tmp_path / "run", tmp_path / "report", random.Random(seed), Counter()
    with training(1, shards, out, SETTINGS):
        wait_until(lambda: (out / "model-best/config.json").exists())
    with training(1, shards, out, SETTINGS, prepare=partial(list_points, out, report)) as job:
        wait_until(lambda: report.exists() and "save" in report.read_text())
        job.signal(0, signal.SIGTERM)
        job.finish()
    points = Counter(tuple(json.loads(line)) for line in report.read_text().splitlines())

    for _, (kind, phase) in zip(range(pytestconfig.getoption("faults")), cycle(FAULTS), strict=False):
        # A resume may have a few files less to clear away than the one that was counted.
        count = points[phase, True] + (points[phase, False] - 2 * (phase == "resume")) * (kind == "kill")
        before, fault = checkpoint_steps(out)[-1], (kind, phase, rng.randint(1, count), rng.random())
        report.unlink()
        with training(1, shards, out, SETTINGS, prepare=partial(inject, out, report, *fault)) as job:
            (code,), (log,) = job.finish()
        assert report.read_text().startswith(f"{phase} {out}"), fault
        assert (code, "No space left" in log) == ((1, True) if kind == "full disk" else (-signal.SIGKILL, False)), log
        assert_whole(out, before)
        landed[kind, phase] += 1
    print(landed, "up to step", logged_steps(out))

    ending = {"train.steps": (logged_steps(out) + 5) * 4 // 3, "train.save_every": 0}  # its decay is still ahead
    whole = train(shards, tmp_path / "whole", SETTINGS, ending)
    assert curve(train(shards, out, SETTINGS, ending)) == curve(whole)
    for name in ("model", "model-best"):
        assert snapshot(out / name)["model.safetensors"] == snapshot(whole / name)["model.safetensors"]
    assert not list(out.rglob("*.partial"))


def test_a_file_is_synced_whole_before_it_replaces_the_old_one(tmp_path, monkeypatch):
    """Only a power cut would show the difference."""
    path, synced = tmp_path / "file", []
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.pread(file, 9, 0), path.read_bytes())))
    write_atomically(path, "new")
    assert (synced, path.read_text()) == ([(b"new", b"old")], "new")


def hold_saves(out, gate):
    watch(out, lambda phase, *_: phase == "save" and wait_until(gate.exists))


def test_training_goes_on_while_a_save_is_written_and_a_signal_waits_for_it(shards, tmp_path):
    out, gate, settings = tmp_path / "run", tmp_path / "gate", {"train.steps": 10**6, "train.save_every": 10}
    with training(2, shards, out, settings, prepare=partial(hold_saves, out, gate)) as job:
        wait_until(lambda: logged_steps(out) >= 12)
        job.signal(1, signal.SIGTERM)
        job.processes[1].join(1)
        assert (checkpoint_steps(out), [process.is_alive() for process in job.processes]) == ([], [True, True])
        gate.touch()
        assert job.finish()[0] == [128 + signal.SIGTERM] * 2
    assert checkpoint_steps(out) == [10, logged_steps(out)]


@pytest.mark.slow
def test_a_failed_save_stops_all_ranks_long_before_the_next_one(shards, tmp_path):
    out, settings = tmp_path / "run", {"train.steps": 10**6, "train.save_every": 20, "train.batch_size": 2}
    with training(
        2, shards, out, settings, prepare=partial(inject, out, tmp_path / "report", "full disk", "save", 1, 0)
    ) as job:
        codes, logs = job.finish()
    assert (codes, checkpoint_steps(out)) == ([1, 1], [])
    assert all("No space left" in log for log in logs)
    assert logged_steps(out) < 40


def signal_in(module_is_training, passes):
    """Rank 1 gets SIGTERM in this one of the decoder's passes, counted in training or outside it."""
    seen = count(1)

    def hook(module, _):
        is_counted = isinstance(module, DecoderLayer) and module.training == module_is_training
        if is_counted and next(seen) == passes and os.environ["RANK"] == "1":
            signal.raise_signal(signal.SIGTERM)

    torch.nn.modules.module.register_module_forward_pre_hook(hook)


@pytest.mark.parametrize("when", [slow((True, 3)), (False, 1)], ids=["before it", "during it"])
@pytest.mark.parametrize("steps", [slow(3), 6])
def test_a_signal_saves_without_a_due_validation_and_the_resumed_run_makes_up_for_it(shards, tmp_path, steps, when):
    out, settings = tmp_path / "run", {"train.steps": steps, "train.eval_every": 3, "model.num_decoder_layers": 1}
    with training(2, shards, out, settings, prepare=partial(signal_in, *when)) as job:
        assert job.finish()[0] == [128 + signal.SIGTERM] * 2
    assert (checkpoint_steps(out), metrics(out, "val_nll")) == ([3], [])

    with (out / "metrics.jsonl").open("a") as file:  # as if a later job had validated, and died before its save
        file.write('{"step": 3, "val_nll": 1.0}\n')
    whole = train(shards, tmp_path / "whole", settings)
    assert_same_curve(curve(train(shards, out, settings)), curve(whole))
    assert read_checkpoint(checkpoint_path(out, 3))[0].progress.best.step == 3
    assert ModelFolder(out / "model-best").info.step == ModelFolder(whole / "model-best").info.step
