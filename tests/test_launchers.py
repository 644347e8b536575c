"""The same flags under each launcher that needs no root. `tests/cluster` has srun and a hostfile."""

import os
import subprocess
import sys

import pytest

from tests.ranks import free_port
from tests.support import BIN, ROOT, assert_same_curve, curve, train_flags

SCRIPT = ["launch/train.py", "--deepspeed", "ds_configs/zero2.json"]


@pytest.mark.parametrize(
    ("command", "ranks"),
    [
        ([BIN / "deepspeed", "--num_gpus=2", "--master_port={port}", *SCRIPT], "2 ranks"),
        ([BIN / "torchrun", "--nproc_per_node=2", "--master_port={port}", "-m", "semdec", "train"], "2 ranks"),
        ([sys.executable, *SCRIPT], "1 rank"),
    ],
    ids=["deepspeed", "torchrun", "python"],
)
def test_every_launcher_gives_the_same_run(run, shards, tmp_path, command, ranks):
    args = [str(word).replace("{port}", str(free_port())) for word in command] + train_flags(shards, tmp_path)
    result = subprocess.run(args, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert f"ZeRO-2 on {ranks}" in result.stderr
    assert_same_curve(curve(tmp_path), curve(run))


@pytest.mark.parametrize(("args", "status"), [([], 0), (["train", "--help"], 0), (["no-such-command"], 1)])
def test_a_crash_in_pythons_teardown_does_not_change_a_ranks_status_or_lose_its_output(args, status):
    script = "import os, semdec.cli; crash = type('Crash', (), {'__del__': os.abort})(); semdec.cli.main()"
    env = os.environ | {"WORLD_SIZE": "2", "PYTHONUNBUFFERED": ""}
    result = subprocess.run([sys.executable, "-c", script, *args], env=env, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, "usage:" in result.stdout) == (status, not status)
