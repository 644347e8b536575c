"""Builds that are interrupted, repeated, replaced or shared."""

import json
import os
import random
import shutil
import signal
import time
from contextlib import nullcontext
from pathlib import Path

import pytest

from semdec.shards.manifest import Manifest
from semdec.shards.storage import Location
from tests.oracle.step import read_split
from tests.ranks import Ranks, wait_until
from tests.support import AS_SHARDS, build, make_rows, prep, refusal, save_tiny_encoder, slow, snapshot, write_jsonl


def done_parts(out):
    return len(list(out.glob(".semdec-build/0*.json")))


@pytest.mark.parametrize("more", [[], slow(["--overwrite"])])
def test_a_build_killed_again_and_again_ends_as_an_undisturbed_one(encoder, shards, tmp_path, more):
    source, out, rng = write_jsonl(tmp_path / "rows.jsonl", make_rows(800)), tmp_path / "killed", random.Random(0)
    if more:
        shutil.rmtree(shutil.copytree(shards, out) / ".semdec-build")
    work = out / ".semdec-next" if more else out
    for _ in range(5):
        done = done_parts(work)
        with Ranks(1, "build", source, "--out", out, "--encoder", encoder, "--trust_remote_code", *AS_SHARDS, *more):
            wait_until(lambda: done_parts(work) > done)  # noqa: B023
            time.sleep(rng.uniform(0, 0.05))
        assert not (work / "manifest.json").exists()
    if more:
        prep("verify", out)
        assert Manifest.read(out) == Manifest.read(shards)
    written = {out / "train" / tar.name: tar.stat().st_mtime_ns for tar in sorted(work.glob("train/*.tar"))[:4]}

    prep("verify", build(source, out, encoder, *AS_SHARDS, *more))
    assert written == {tar: tar.stat().st_mtime_ns for tar in written}
    whole = build(source, tmp_path / "whole", encoder, *AS_SHARDS)
    assert Manifest.read(out) == Manifest.read(whole)
    assert snapshot(out / "train").keys() == snapshot(whole / "train").keys()


@pytest.mark.parametrize("workers", [2, slow(50)])
def test_workers_in_any_order_write_the_set_of_one(source, encoder, shards, tmp_path, workers):
    parts = done_parts(shards)
    for worker in [*range(min(workers, parts))[::-1], workers - 1]:
        build(source, tmp_path, encoder, *AS_SHARDS, f"--workers={workers}", f"--worker={worker}")
    assert snapshot(tmp_path) == snapshot(shards)


def test_workers_that_start_together_scan_once_and_open_only_their_own_inputs(encoder, shards, tmp_path):
    rows, out = make_rows(48), tmp_path / "out"
    files = [write_jsonl(tmp_path / f"{start:02}.jsonl", rows[start : start + 4]) for start in range(0, 48, 4)]
    flags = "--out", out, "--encoder", encoder, "--trust_remote_code", *AS_SHARDS, "--workers=3"
    with Ranks(3, "build", *files, *flags, own={n: [f"--worker={n}"] for n in range(3)}, prepare=name_inputs) as job:
        codes, logs = job.finish()
    assert codes == [0] * 3, logs
    assert sum("Another worker has read the input" in log for log in logs) == 2
    assert 3 * len(files) <= sum(log.count("opens an input") for log in logs) <= 3 * len(files) + 2  # peek, scan, write
    assert snapshot(out) == snapshot(shards)


def name_inputs():
    from semdec.inputs import data_sources

    read = data_sources.read_table
    data_sources.read_table = lambda *args: print("opens an input", flush=True) or read(*args)


def test_a_shared_scan_is_not_used_for_an_input_that_has_changed(source, encoder, tmp_path, capsys):
    mine, out = shutil.copy(source, tmp_path / "rows.jsonl"), tmp_path / "out"
    build(mine, out, encoder, *AS_SHARDS, "--workers=2")
    before, second = mine.stat(), (*AS_SHARDS, "--workers=2", "--worker=1")
    mine.write_text(mine.read_text().replace("Task 46", "Task 64"))
    assert "in its input rows" in refusal(capsys, build, mine, out, encoder, *second)
    os.utime(mine, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "the input changed" in refusal(capsys, build, mine, out, encoder, *second)


def test_an_unfinished_build_is_taken_up_only_with_its_own_rows_and_settings(source, encoder, shards, tmp_path, capsys):
    out, other = tmp_path / "out", write_jsonl(tmp_path / "other.jsonl", make_rows(48, seed=1))
    before = snapshot(build(source, out, encoder, *AS_SHARDS, "--workers=2"))
    assert "no finished shard set" in refusal(capsys, prep, "inspect", out)
    assert "in its --b_dtype" in refusal(capsys, build, source, out, encoder, *AS_SHARDS, "--b_dtype=int8")
    assert "in its input rows" in refusal(capsys, build, other, out, encoder, *AS_SHARDS)
    assert "Remove" in refusal(capsys, build, source, out, encoder, "--workers=2", "--overwrite")
    assert snapshot(out) == before
    assert snapshot(build(source, out, encoder, *AS_SHARDS)) == snapshot(shards)


def test_a_resumed_build_loads_its_plan_and_chooses_nothing_again(source, encoder, shards, tmp_path, monkeypatch):
    build(source, tmp_path, encoder, *AS_SHARDS, "--workers=2")
    monkeypatch.setattr("data_prep.build.make_plan", None)
    assert snapshot(build(source, tmp_path, encoder, *AS_SHARDS)) == snapshot(shards)


def as_version_0_4(plan):
    old_keys = "request", "encoder", "checksums", "part_rows"
    plan.write_text(json.dumps({key: value for key, value in json.loads(plan.read_text()).items() if key in old_keys}))


@pytest.mark.parametrize(
    ("name", "change", "keeps_parts"),
    [
        (".semdec-build/plan.json", as_version_0_4, True),
        ("table.safetensors", Path.unlink, True),
        ("y_tokenizer.json", lambda file: file.write_text("{"), True),
        (".semdec-build/plan.json", Path.unlink, False),
        (".semdec-build/plan.json", lambda file: file.write_text("{}"), False),
        (".semdec-build/plan.json", lambda file: file.write_text("[1"), False),
    ],
)
def test_a_build_whose_plan_is_old_or_incomplete_ends_as_an_undisturbed_one(
    source, encoder, shards, tmp_path, capsys, name, change, keeps_parts
):
    build(source, tmp_path, encoder, *AS_SHARDS, "--workers=2")
    change(tmp_path / name)
    assert snapshot(build(source, tmp_path, encoder, *AS_SHARDS)) == snapshot(shards)
    assert ("Resuming" in capsys.readouterr().err) == keeps_parts


def test_a_finished_set_is_not_taken_for_a_copy_of_a_like_set_that_was_rebuilt(
    source, shards, encoder, tmp_path, capsys
):
    command = "build", source, "--like", shutil.copytree(shards, tmp_path / "like"), "--out", tmp_path / "out"
    command += "--trust_remote_code", "--val_fraction=0"
    prep(*command)
    prep(*command)
    assert "built already" in capsys.readouterr().err
    other_rows = write_jsonl(tmp_path / "other.jsonl", [{"problem": "a", "solution": "zebra zebra"}])
    build(other_rows, tmp_path / "like", encoder, "--overwrite")
    assert "holds another shard set" in refusal(capsys, prep, *command)


def test_the_same_command_leaves_a_finished_set_alone(source, encoder, shards, tmp_path, capsys):
    out = shutil.copytree(shards, tmp_path / "out")
    times = [path.stat().st_mtime_ns for path in out.rglob("*")]
    build(source, out, encoder, *AS_SHARDS)
    assert "built already" in capsys.readouterr().err
    assert times == [path.stat().st_mtime_ns for path in out.rglob("*")]


def test_overwriting_leaves_nothing_of_the_old_set(encoder, shards, tmp_path):
    out = shutil.copytree(shards, tmp_path / "out")
    build(write_jsonl(tmp_path / "new.jsonl", make_rows(3)), out, encoder, "--overwrite", "--val_fraction=0")
    assert [len(read_split(out, split)) for split in ("train", "val")] == [3, 0]


@pytest.mark.parametrize("first", [["--workers=2"], []], ids=["unfinished", "finished"])
@pytest.mark.parametrize("then", [AS_SHARDS, ["--overwrite", "--b_dtype=int8"]], ids=["resumed", "overwritten"])
def test_a_build_removes_only_files_that_it_wrote(source, encoder, tmp_path, first, then):
    mine = dict.fromkeys(["train/mine.tar", "train/000900.tar", "val/a.index.npy", "train/.a.partial", "notes"], b"x")
    build(source, tmp_path, encoder, *AS_SHARDS, *first)
    for name, content in mine.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    prep("verify", build(source, tmp_path, encoder, *then))
    found, listed = snapshot(tmp_path), Manifest.read(tmp_path).shards
    assert mine.items() <= found.items()
    assert {name for name in found.keys() - mine if name.endswith(".tar")} == {
        f"{s}/{t}" for s in listed for t in listed[s]
    }


def test_a_users_tar_with_a_name_that_the_build_needs_is_not_replaced(source, encoder, tmp_path, capsys):
    build(source, tmp_path, encoder, *AS_SHARDS, "--workers=2")
    (mine := tmp_path / f"train/{done_parts(tmp_path):06}.tar").write_text("mine")
    assert f"{mine} is not from this build" in refusal(capsys, build, source, tmp_path, encoder, *AS_SHARDS)
    assert mine.read_text() == "mine"


def test_a_crash_anywhere_in_the_swap_is_completed_by_the_next_build(encoder, shards, tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "new.jsonl", make_rows(5, seed=3))
    expected, calls = snapshot(build(source, tmp_path / "expected", encoder)), []

    def failing(action, at):
        def counted(*args):
            calls.append(action)
            if len(calls) == at:
                raise KeyboardInterrupt
            return action(*args)

        return counted

    def overwrite(at):
        calls.clear()
        out = shutil.copytree(shards, tmp_path / str(at))
        with monkeypatch.context() as patch, pytest.raises(SystemExit) if at else nullcontext():
            for name in ("unlink", "move_to"):
                patch.setattr(Location, name, failing(getattr(Location, name), at))
            build(source, out, encoder, "--overwrite")
        return out

    assert snapshot(overwrite(at=0)) == expected
    total = len(calls)
    for at in (1, 2, total // 2, *range(total - 9, total + 1)):
        assert snapshot(build(source, overwrite(at), encoder)) == expected


def test_a_second_build_into_a_folder_is_told_of_the_first(source, encoder, tmp_path, capsys):
    long, out = write_jsonl(tmp_path / "long.jsonl", make_rows(2000)), tmp_path / "out"
    with Ranks(1, "build", long, "--out", out, "--encoder", encoder, "--trust_remote_code", *AS_SHARDS) as job:
        wait_until(lambda: done_parts(out))
        job.signal(0, signal.SIGSTOP)
        for rows, more in ((long, AS_SHARDS), (source, ["--overwrite"])):
            assert "another build is writing" in refusal(capsys, build, rows, out, encoder, *more)


def test_a_lost_tar_is_written_again_and_overwrite_mends_a_damaged_manifest(source, encoder, shards, tmp_path):
    build(source, tmp_path, encoder, *AS_SHARDS, "--workers=2")
    (tmp_path / "train/000000.tar").unlink()
    assert snapshot(build(source, tmp_path, encoder, *AS_SHARDS)) == snapshot(shards)
    (tmp_path / "manifest.json").write_text("{")
    assert snapshot(build(source, tmp_path, encoder, *AS_SHARDS, "--overwrite")) == snapshot(shards)


def test_a_changed_encoder_is_not_taken_for_the_one_that_built_the_set(source, tmp_path, capsys):
    out = build(source, tmp_path / "out", save_tiny_encoder(tmp_path / "encoder"))
    assert "--overwrite" in refusal(capsys, build, source, out, save_tiny_encoder(tmp_path / "encoder", seed=1))


def test_a_worker_of_an_abandoned_build_adds_nothing_to_the_new_one(source, encoder, shards, tmp_path):
    old, out = write_jsonl(tmp_path / "old.jsonl", make_rows(2000, seed=1)), tmp_path / "out"
    with Ranks(1, "build", old, "--out", out, "--encoder", encoder, "--trust_remote_code", *AS_SHARDS) as job:
        wait_until(lambda: done_parts(out) > done_parts(shards))
        job.signal(0, signal.SIGSTOP)
        shutil.rmtree(out)
        build(source, out, encoder, *AS_SHARDS)
        job.signal(0, signal.SIGCONT)
        assert job.finish()[0] == [1]
    prep("verify", out)
    assert Manifest.read(out) == Manifest.read(shards)
