"""What each launcher's environment says of this process's place in its job."""

import logging
import os
import re
from collections.abc import Mapping

from semdec.errors import SemdecError

log = logging.getLogger("semdec")

_ALONE = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}
_OURS = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
_MPI = [  # the same four from Open MPI's mpirun, and from MPICH's and Intel's
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
]


def rank_variables(env: Mapping[str, str]) -> dict[str, str]:
    """The variables of torch.distributed. `deepspeed` and `torchrun` set them all, and other launchers their own."""
    found = _given(env) or _from_mpi(env) or _from_srun(env) or _ALONE
    require(found, *_ALONE)
    if int(found["RANK"]) >= int(found["WORLD_SIZE"]):
        raise SemdecError(f"RANK is {found['RANK']}, and WORLD_SIZE is {found['WORLD_SIZE']}.", "Count ranks from 0.")
    return found


def require(env: Mapping[str, str], *names: str) -> None:
    remedy = "Set it for every rank, or launch with deepspeed, torchrun or srun."
    for name in names:
        if name not in env:
            raise SemdecError(f"this is rank {env['RANK']} of a job, and {name} is not set.", remedy)
        if name != "MASTER_ADDR" and not env[name].isdecimal():
            raise SemdecError(f"{name} is {env[name]!r}, which is no number.", remedy)


def _given(env: Mapping[str, str]) -> dict[str, str] | None:
    if "RANK" not in env:
        return None
    return {"LOCAL_RANK": "0"} | {name: env[name] for name in _OURS if name in env}


def _from_mpi(env: Mapping[str, str]) -> dict[str, str] | None:
    """Before srun's, because under Slurm mpirun starts its own helpers with srun."""
    if not (theirs := next((names for names in _MPI if all(name in env for name in names[:3])), None)):
        return None
    found = {ours: env[name] for ours, name in zip(_OURS, theirs, strict=True) if name in env}
    if found.get("LOCAL_WORLD_SIZE") == found["WORLD_SIZE"]:
        found["MASTER_ADDR"] = env.get("MASTER_ADDR") or "127.0.0.1"
    return found | {"MASTER_PORT": env.get("MASTER_PORT") or "29500"}


def _from_srun(env: Mapping[str, str]) -> dict[str, str] | None:
    """Only srun's tasks have the step's variables. A lone process inside an allocation has just the job's."""
    if (tasks := env.get("SLURM_STEP_NUM_TASKS", "1")) == "1":
        return None
    if _is_in_interactive_shell(env):
        log.warning(
            f"this is an interactive shell, so it runs one rank of its {tasks} tasks. For all, use srun --overlap."
        )
        return None
    # A port of its own for each job, below the range that the kernel hands out.
    port = 20000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 9000
    first_host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", env["SLURM_STEP_NODELIST"]).split(",")[0]  # of gpu[07-09,12],cpu1
    return {
        "RANK": env["SLURM_PROCID"],
        "WORLD_SIZE": tasks,
        "LOCAL_RANK": env["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(int(tasks) // int(env["SLURM_STEP_NUM_NODES"])),
        "MASTER_ADDR": env.get("MASTER_ADDR") or first_host,
        "MASTER_PORT": env.get("MASTER_PORT") or str(port),
    }


def _is_in_interactive_shell(env: Mapping[str, str]) -> bool:
    """The shell of `srun --pty` is a task with a terminal. Tasks that are started from it inherit its variables."""
    if "SLURM_PTY_PORT" not in env or (task := env.get("SLURM_TASK_PID")) == str(os.getpid()):
        return False
    return not task or os.path.realpath(f"/proc/{task}/fd/0").startswith("/dev/pts/")
