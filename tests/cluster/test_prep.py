"""Building on a cluster."""

import subprocess

import pytest

from semdec.shards.manifest import Manifest
from tests.support import AS_SHARDS, build, make_rows, prep, refusal, write_jsonl

pytestmark = pytest.mark.cluster


@pytest.mark.parametrize("array", ["0-2", "1-7:2"])
def test_an_array_builds_the_set_of_one_process(slurm, source, encoder, shards, tmp_path, array):
    flags = "--encoder", encoder, "--trust_remote_code", *AS_SHARDS
    slurm.submit(f"--array={array}", "launch/prep.sbatch", source, "--out", tmp_path, *flags).wait()
    prep("verify", tmp_path)
    assert Manifest.read(tmp_path) == Manifest.read(shards)


def test_a_set_that_will_not_fit_is_refused_before_anything_is_written(encoder, tmp_path, capsys):
    source, disk = write_jsonl(tmp_path / "rows.jsonl", make_rows(1000)), tmp_path / "disk"
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "small", disk], check=True)
    try:
        assert "has room for 8" in refusal(capsys, build, source, disk / "a/b", encoder)
        assert not list(disk.iterdir())
        prep("verify", build(source, disk / "a/b", encoder, "--features=none"))
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
