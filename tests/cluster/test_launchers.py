"""The same flags under each launcher that needs no root. `tests/cluster` has srun and a hostfile."""

import os
import socket
import subprocess
import sys
from functools import partial

import pytest

from semdec.cluster.launchers import rank_variables
from semdec.errors import SemdecError
from tests.ranks import Ranks, free_port
from tests.support import BIN, ROOT, assert_same_curve, curve, refusal, semdec, train_flags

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
@pytest.mark.slow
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


SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2"}
SRUN |= {"SLURM_STEP_NODELIST": "gpu[07-09,12],cpu1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
OPEN_MPI = {f"OMPI_COMM_WORLD_{name}": n for name, n in {"RANK": "1", "SIZE": "2", "LOCAL_RANK": "1"}.items()}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (SRUN, ("0", "4", "gpu07")),
        (SRUN | {"SLURM_STEP_NODELIST": "a.b,r[1-2]n[3,4]"}, ("0", "4", "a.b")),
        (SRUN | {"SLURM_STEP_NODELIST": "r[1-2]n[3,4]"}, ("0", "4", "r1n3")),
        (SRUN | {"SLURM_PTY_PORT": "1"}, ("0", "1", None)),
        (SRUN | {"SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(os.getpid())}, ("0", "4", "gpu07")),
        (SRUN | OPEN_MPI | {"MASTER_ADDR": "first"}, ("1", "2", "first")),
        (OPEN_MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, ("1", "2", "127.0.0.1")),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}, ("1", "2", "127.0.0.1")),
    ],
)
def test_a_rank_finds_its_number_the_world_size_and_the_master(env, expected):
    assert tuple(map((env | rank_variables(env)).get, ("RANK", "WORLD_SIZE", "MASTER_ADDR"))) == expected


@pytest.mark.parametrize(
    ("env", "cause"),
    [
        ({"RANK": "0"}, "WORLD_SIZE is not set"),
        ({"RANK": "", "WORLD_SIZE": "1"}, "RANK is ''"),
        ({"RANK": "1", "WORLD_SIZE": "1"}, "from 0"),
    ],
)
def test_a_variable_that_is_missing_or_wrong_is_named(env, cause):
    with pytest.raises(SemdecError, match=cause):
        rank_variables(env)


def become_first_of_two_ranks(port):
    os.environ.update(WORLD_SIZE="2", MASTER_PORT=str(port))


def test_a_port_that_is_taken_is_named():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        with Ranks(1, "doctor", "--timeout=5", prepare=partial(become_first_of_two_ranks, port)) as job:
            (code,), (log,) = job.finish()
    assert code == 1
    assert f"port {port} on" in log


def test_a_file_that_cannot_be_written_is_refused_before_the_run_is_opened(capsys):
    assert "cannot write" in refusal(capsys, semdec, "eval", "no-such-run", "--samples", "/proc/a.jsonl")
