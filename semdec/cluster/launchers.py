"""Translating each launcher's environment variables into the ones that `torch.distributed` reads."""

import logging
import os
import re
from collections.abc import Mapping

from semdec.errors import SemdecError

log = logging.getLogger("semdec")

_SINGLE_PROCESS = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}
_REQUIRED_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK")

# Each MPI implementation's names for torch's variables.
_OPEN_MPI_NAMES = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}
_MPICH_NAMES = {  # Intel MPI uses these too
    "RANK": "PMI_RANK",
    "WORLD_SIZE": "PMI_SIZE",
    "LOCAL_RANK": "MPI_LOCALRANKID",
    "LOCAL_WORLD_SIZE": "MPI_LOCALNRANKS",
}


def rank_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return RANK, WORLD_SIZE, LOCAL_RANK and any other `torch.distributed` variables that the launcher implies."""
    # MPI is tried before srun, because under Slurm, mpirun starts its daemons with srun.
    variables = _torchrun_variables(env) or _mpi_variables(env) or _srun_variables(env) or _SINGLE_PROCESS
    require_variables(variables, *_REQUIRED_VARIABLES)
    rank, world_size = variables["RANK"], variables["WORLD_SIZE"]
    if int(rank) >= int(world_size):
        raise SemdecError(f"RANK is {rank}, and WORLD_SIZE is {world_size}.", "Count ranks from 0.")
    return variables


def require_variables(env: Mapping[str, str], *names: str) -> None:
    """Raise unless each of these variables is set and, except for MASTER_ADDR, is a number."""
    remedy = "Set it for every rank, or launch with deepspeed, torchrun or srun."
    for name in names:
        if name not in env:
            raise SemdecError(f"this is rank {env['RANK']} of a job, and {name} is not set.", remedy)
        if name != "MASTER_ADDR" and not env[name].isdecimal():
            raise SemdecError(f"{name} is {env[name]!r}, which is no number.", remedy)


def _torchrun_variables(env: Mapping[str, str]) -> dict[str, str] | None:
    """Return the variables if they are already set under torch's names, as `torchrun` and `deepspeed` set them."""
    if "RANK" not in env:
        return None
    variables = {name: env[name] for name in (*_REQUIRED_VARIABLES, "LOCAL_WORLD_SIZE") if name in env}
    variables.setdefault("LOCAL_RANK", "0")
    return variables


def _mpi_variables(env: Mapping[str, str]) -> dict[str, str] | None:
    """Return the variables if `mpirun` started this process."""
    for mpi_names in (_OPEN_MPI_NAMES, _MPICH_NAMES):
        variables = {name: env[mpi_name] for name, mpi_name in mpi_names.items() if mpi_name in env}
        if not all(name in variables for name in _REQUIRED_VARIABLES):
            continue
        is_single_node = variables.get("LOCAL_WORLD_SIZE") == variables["WORLD_SIZE"]
        if is_single_node:
            variables["MASTER_ADDR"] = env.get("MASTER_ADDR") or "127.0.0.1"
        variables["MASTER_PORT"] = env.get("MASTER_PORT") or "29500"
        return variables
    return None


def _srun_variables(env: Mapping[str, str]) -> dict[str, str] | None:
    """Return the variables if this process is one of several tasks that `srun` started.

    Only srun's tasks have the SLURM_STEP_* variables. Any other process in an allocation has just the job's variables.
    """
    num_tasks = env.get("SLURM_STEP_NUM_TASKS", "1")
    if num_tasks == "1":
        return None
    if _is_in_interactive_shell(env):
        log.warning(
            f"this is an interactive shell, so it runs one rank of its {num_tasks} tasks. For all, use srun --overlap."
        )
        return None
    # Give each job step a different port, below the kernel's range of ephemeral ports.
    port = 20000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 9000
    return {
        "RANK": env["SLURM_PROCID"],
        "WORLD_SIZE": num_tasks,
        "LOCAL_RANK": env["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(int(num_tasks) // int(env["SLURM_STEP_NUM_NODES"])),
        "MASTER_ADDR": env.get("MASTER_ADDR") or _first_host(env["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": env.get("MASTER_PORT") or str(port),
    }


def _first_host(node_list: str) -> str:
    """Return the first host of a Slurm node list, such as "gpu07" for "gpu[07-09,12],cpu1"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _is_in_interactive_shell(env: Mapping[str, str]) -> bool:
    """Return whether this process was started from the shell of `srun --pty`, and only inherited its variables.

    The tasks of a further `srun` from that shell inherit SLURM_PTY_PORT too, but their stdin is not a terminal.
    """
    if "SLURM_PTY_PORT" not in env:
        return False
    task_pid = env.get("SLURM_TASK_PID")
    if not task_pid:
        return True
    if task_pid == str(os.getpid()):  # srun started this process directly
        return False
    return os.path.realpath(f"/proc/{task_pid}/fd/0").startswith("/dev/pts/")
