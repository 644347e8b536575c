"""Builds that are interrupted, repeated, replaced or shared."""

import random
import shutil
import signal
import time

import pytest

from semdec.data.manifest import Manifest
from tests.oracle import read_split
from tests.ranks import Ranks, wait_until
from tests.support import AS_SHARDS, build, make_rows, prep, refusal, save_tiny_encoder, snapshot, write_jsonl


def receipts(out):
    return len(list(out.glob(".semdec-build/0*.json")))


@pytest.mark.parametrize("more", [[], ["--overwrite"]])
def test_a_build_killed_again_and_again_ends_as_an_undisturbed_one(encoder, shards, tmp_path, more):
    source, out, rng = write_jsonl(tmp_path / "rows.jsonl", make_rows(2000)), tmp_path / "killed", random.Random(0)
    if more:
        shutil.rmtree(shutil.copytree(shards, out) / ".semdec-build")
    for _ in range(5):
        done = receipts(out)
        with Ranks(1, "build", source, "--out", out, "--encoder", encoder, "--trust_remote_code", *AS_SHARDS, *more):
            wait_until(lambda: receipts(out) > done)  # noqa: B023
            time.sleep(rng.uniform(0, 0.05))
        assert not (out / "manifest.json").exists()
    written = {tar: tar.stat().st_mtime_ns for tar in sorted(out.glob("train/*.tar"))[:4]}

    prep("verify", build(source, out, encoder, *AS_SHARDS, *more))
    assert written == {tar: tar.stat().st_mtime_ns for tar in written}
    whole = build(source, tmp_path / "whole", encoder, *AS_SHARDS)
    assert Manifest.read(out) == Manifest.read(whole)
    assert snapshot(out / "train").keys() == snapshot(whole / "train").keys()


@pytest.mark.parametrize("workers", [2, 50])
def test_workers_in_any_order_write_the_set_of_one(source, encoder, shards, tmp_path, workers):
    parts = receipts(shards)
    for worker in [*range(min(workers, parts))[::-1], workers - 1]:
        build(source, tmp_path, encoder, *AS_SHARDS, f"--workers={workers}", f"--worker={worker}")
    assert snapshot(tmp_path) == snapshot(shards)


def test_an_unfinished_build_is_taken_up_only_with_its_own_rows_and_settings(source, encoder, shards, tmp_path, capsys):
    out, other = tmp_path / "out", write_jsonl(tmp_path / "other.jsonl", make_rows(48, seed=1))
    before = snapshot(build(source, out, encoder, *AS_SHARDS, "--workers=2"))
    assert "no finished shard set" in refusal(capsys, prep, "inspect", out)
    assert "other --b_dtype" in refusal(capsys, build, source, out, encoder, *AS_SHARDS, "--b_dtype=int8")
    assert "other input rows" in refusal(capsys, build, other, out, encoder, *AS_SHARDS)
    assert "Remove" in refusal(capsys, build, source, out, encoder, "--workers=2", "--overwrite")
    assert snapshot(out) == before
    assert snapshot(build(source, out, encoder, *AS_SHARDS)) == snapshot(shards)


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
        wait_until(lambda: receipts(out) > receipts(shards))
        job.signal(0, signal.SIGSTOP)
        shutil.rmtree(out)
        build(source, out, encoder, *AS_SHARDS)
        job.signal(0, signal.SIGCONT)
        assert job.finish()[0] == [1]
    prep("verify", out)
    assert Manifest.read(out) == Manifest.read(shards)
