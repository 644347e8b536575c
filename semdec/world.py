"""The process group: finding the other ranks under any launcher, and the few collectives that semdec needs."""

import atexit
import json
import logging
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from semdec.errors import SemdecError, summary

T = TypeVar("T")


def local_device(index: int = 0) -> torch.device:
    return torch.device("cuda", index) if torch.cuda.is_available() else torch.device("cpu")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum over ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def max(self, value: int) -> int:
        if self.size == 1:
            return value
        tensor = torch.tensor(value, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return int(tensor)

    def share(self, value: T, owner: int) -> T:
        """The owner's value, on every rank. It travels as JSON, because torch's object collectives pickle."""
        if self.size == 1:
            return value
        payload = json.dumps(value).encode() if self.rank == owner else b""
        buffer = torch.tensor(list(payload.ljust(self.max(len(payload)))), dtype=torch.uint8, device=self.device)
        dist.broadcast(buffer, src=owner)
        return json.loads(bytes(buffer.tolist()))

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block without collectives that all ranks leave together: if it fails on one, all fail with its cause."""
        try:
            yield
        except (SemdecError, OSError) as error:
            self.share(summary(error), owner=self.max(self.rank))
            raise
        if (failed := self.max(-1)) >= 0:
            raise SemdecError(f"rank {failed} failed: {self.share('', owner=failed)}.")

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 while the others wait. All get its result, or all fail with its cause."""
        with self.together():
            result = action() if self.is_main else None
        return self.share(result, owner=0)  # type: ignore[return-value]


def rank_variables(env: Mapping[str, str]) -> dict[str, str]:
    """The variables of torch.distributed that the launcher left unset. `deepspeed` and `torchrun` set them all."""
    if "RANK" in env:
        return {"LOCAL_RANK": env.get("LOCAL_RANK", "0")}
    # Only srun's tasks have the step's variables. A lone process inside an allocation has just the job's.
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    tasks = env["SLURM_STEP_NUM_TASKS"]
    # A port of its own for each job, below the range that the kernel hands out.
    port = 20000 + (int(env["SLURM_JOB_ID"]) * 16 + int(env["SLURM_STEP_ID"])) % 9000
    hostnames = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
    return {
        "RANK": env["SLURM_PROCID"],
        "WORLD_SIZE": tasks,
        "LOCAL_RANK": env["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": str(int(tasks) // int(env["SLURM_STEP_NUM_NODES"])),
        "MASTER_ADDR": env.get("MASTER_ADDR") or subprocess.check_output(hostnames, text=True).split()[0],
        "MASTER_PORT": env.get("MASTER_PORT", str(port)),
    }


def find_world() -> World:
    """This process's place in the job, from its environment. Nothing is connected yet."""
    env = os.environ
    env.update(rank_variables(env))
    if torch.cuda.is_available():
        # Slurm may show each task only its own GPU. DeepSpeed picks its device by this variable too.
        env["LOCAL_RANK"] = str(int(env["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(int(env["LOCAL_RANK"]))
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new shape, and ours keep changing
    # Sharp attention gives denormal gradients, which slow a CPU's products. Threads started later inherit this.
    torch.set_flush_denormal(True)
    if "OMP_NUM_THREADS" not in env:
        neighbours = int(env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1)
        torch.set_num_threads(max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) // neighbours)))
    world = World(int(env["RANK"]), int(env["WORLD_SIZE"]), local_device(int(env["LOCAL_RANK"])))
    if not world.is_main:
        logging.getLogger("semdec").setLevel(logging.ERROR)
    return world


@contextmanager
def connected(world: World, timeout: float) -> Iterator[None]:
    """Join the process group, and turn a collective that fails inside the block into a short error."""
    try:
        if not dist.is_initialized():
            dist.init_process_group(
                "nccl" if world.device.type == "cuda" else "gloo",
                store=dist.HashStore() if world.size == 1 else None,  # a lone process needs no port
                rank=world.rank,
                device_id=world.device if world.device.type == "cuda" else None,
                world_size=world.size,
                timeout=timedelta(seconds=timeout),
            )
        yield
        dist.barrier()  # so that no rank closes a connection that another still reads
        atexit.unregister(dist.destroy_process_group)
        atexit.register(dist.destroy_process_group)
    except RuntimeError as error:
        if "Duplicate GPU" in str(error):  # NCCL's words
            raise SemdecError("a node has more ranks than GPUs.", "Start one rank for each GPU.") from error
        # gloo raises plain RuntimeErrors, which name its source files.
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        raise SemdecError(
            f"rank {world.rank} lost contact with the other ranks: {summary(error)}.",
            f"One of them failed, a link is down, or one took over the timeout of {timeout:g} seconds. "
            "Look for another rank's error, then run the same command again to resume.",
        ) from error
