"""The same flags under each launcher that needs no root. `tests/cluster` has srun and a hostfile."""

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
