"""The process group: joining the other ranks, and the few collectives that semdec needs."""

import atexit
import json
import logging
import os
import re
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from semdec.cluster.launchers import rank_variables, require
from semdec.device.graphs import run_between_graphs
from semdec.device.transfer import AsyncHostCopy, to_device
from semdec.errors import SemdecError, summary

log = logging.getLogger("semdec")
T = TypeVar("T")

_GPU_FILES = Path("/dev")
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in torch 2.13


def has_gpu() -> bool:
    """By CUDA's own check. DeepSpeed's launcher asks for NVML's, which passes with a driver too old for this torch."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "0"
    return torch.cuda.is_available()


def unusable_gpu() -> str | None:
    """Cause and remedy, if the machine or the allocation has a GPU that torch cannot use and nobody has hidden."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1", "NoDevFiles") or has_gpu():
        return None
    # A SLURM job without GPUs still sees the files of its node's.
    if not (
        os.environ.get("SLURM_GPUS_ON_NODE") if "SLURM_JOB_ID" in os.environ else any(_GPU_FILES.glob("nvidia[0-9]*"))
    ):
        return None
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    return (
        f"{socket.gethostname()} HAS A GPU THAT TORCH CANNOT USE, so this runs on the CPU. "
        f"torch {torch.__version__} {build}.\n"
        "Install a torch built for at most the CUDA version that nvidia-smi shows, or update the driver. "
        "To use the CPU on purpose, set CUDA_VISIBLE_DEVICES to an empty text."
    )


def local_device(index: int = 0) -> torch.device:
    if not index and (trouble := unusable_gpu()):
        log.warning(trouble)
    if not has_gpu():
        return torch.device("cpu")
    try:
        return torch.ones(1, device=torch.device("cuda", index)).device
    except RuntimeError as error:
        raise SemdecError(
            f"torch sees GPU {index} on {socket.gethostname()} and cannot run on it: {summary(error)}.",
            "See in nvidia-smi that it is free. If it is an older card, install a torch built for an older CUDA.",
        ) from error


@dataclass
class World:
    rank: int
    size: int
    device: torch.device
    _is_alone: bool = field(default=False, init=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum over ranks, in place."""
        if self.size > 1:
            run_between_graphs(lambda: self._is_alone or dist.all_reduce(tensor))
        return tensor

    def all_reduce_max_async(self, *values: int) -> AsyncHostCopy:
        """Each value's maximum over ranks."""
        tensor = torch.tensor(values, dtype=torch.int32)
        if self.size > 1:
            dist.all_reduce(tensor := to_device(tensor, self.device), dist.ReduceOp.MAX)
        return AsyncHostCopy(tensor)

    def all_reduce_max(self, value: int) -> int:
        return int(self.all_reduce_max_async(value).get()[0])

    def all_gather_array(self, values: np.ndarray) -> AsyncHostCopy:
        """Every rank's array of one shape, end to end."""
        return AsyncHostCopy(
            self.all_gather(to_device(values, self.device)) if self.size > 1 else torch.from_numpy(values)
        )

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor of one shape, for rank 0. The others get none."""
        if self.size == 1:
            return [tensor]
        parts = [torch.empty_like(tensor) for _ in range(self.size)] if self.is_main else []
        dist.gather(tensor, parts or None, dst=0)
        return parts

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor of one shape, end to end."""
        if self.size == 1:
            return tensor
        gathered = tensor.new_empty(self.size * len(tensor), *tensor.shape[1:])
        run_between_graphs(partial(self._all_gather_into, gathered, tensor))
        return gathered

    def _all_gather_into(self, gathered: Tensor, tensor: Tensor) -> None:
        if self._is_alone:
            gathered.view(self.size, *tensor.shape).copy_(tensor)
        else:
            _all_gather(gathered, tensor)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """`sum` and `all_gather` send nothing inside this block, so a rank can fail there without stranding others."""
        self._is_alone = True
        try:
            yield
        finally:
            self._is_alone = False

    def broadcast_object(self, value: T, owner: int) -> T:
        """The owner's value, on every rank. As JSON through the store, because torch's object collectives pickle."""
        if self.size == 1:
            return value
        store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        if self.rank == owner:
            store.set("value", json.dumps(value))
            store.wait(["value"])  # `set` does not wait for the store's answer
        dist.barrier()
        value = json.loads(store.get("value"))
        dist.barrier()  # before it is replaced, or the rank that hosts the store exits
        return value

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, on every rank. They may be too large for the store."""
        text = json.dumps(value).encode()
        padded = np.frombuffer(text.ljust(self.all_reduce_max(len(text))), np.uint8).copy()
        return [json.loads(own.tobytes()) for own in self.all_gather_array(padded).get().reshape(self.size, -1)]

    @contextmanager
    def together(self) -> Iterator[None]:
        """A block without collectives that all ranks leave together: if it fails on one, all fail with its cause."""
        try:
            yield
        except (SemdecError, OSError) as error:
            self.broadcast_object(summary(error), owner=self.all_reduce_max(self.rank))
            raise
        if (failed := self.all_reduce_max(-1)) >= 0:
            raise SemdecError(f"rank {failed} failed: {self.broadcast_object('', owner=failed)}.")

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 while the others wait. All get its result, or all fail with its cause."""
        with self.together():
            result = action() if self.is_main else None
        return self.broadcast_object(result, owner=0)  # type: ignore[return-value]


def find_world() -> World:
    """This process's place in the job, from its environment. Nothing is connected yet."""
    env = os.environ
    env.update(rank_variables(env))
    if has_gpu():
        # Slurm may show each task only its own GPU. DeepSpeed picks its device by this variable too.
        env["LOCAL_RANK"] = str(int(env["LOCAL_RANK"]) % torch.cuda.device_count())
        if "OMPI_COMM_WORLD_LOCAL_RANK" in env:  # which DeepSpeed requires to be the same
            env["OMPI_COMM_WORLD_LOCAL_RANK"] = env["LOCAL_RANK"]
        torch.cuda.set_device(int(env["LOCAL_RANK"]))
    # Sharp attention gives denormal gradients, which slow a CPU's products. Threads started later inherit this.
    torch.set_flush_denormal(True)
    if "OMP_NUM_THREADS" not in env:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), (os.cpu_count() or 1) // _ranks_on_this_node())))
    world = World(int(env["RANK"]), int(env["WORLD_SIZE"]), local_device(int(env["LOCAL_RANK"])))
    if not world.is_main:
        log.setLevel(logging.ERROR)
    return world


def is_rank_0() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def claim_device(store: dist.Store, rank: int, gpu: str | None) -> None:
    """Refuse a GPU, given by its UUID, that another rank has, and a job with GPUs on only some ranks.

    NCCL would fail on the first without saying why, and would wait for the timeout on the second.
    """
    host, kind = socket.gethostname(), "a GPU" if gpu else "no GPU"
    if (theirs := store.compare_set("semdec-kind", "", kind).decode()) != kind:
        raise SemdecError(
            f"rank {rank} on {host} has {kind} that torch can use, and another rank has {theirs}.",
            "Run `semdec doctor` on each node alone, and leave out the one that differs.",
        )
    if gpu and (owner := int(store.compare_set(f"semdec-gpu/{host}/{gpu}", "", str(rank)))) != rank:
        raise SemdecError(f"ranks {owner} and {rank} have the same GPU on {host}.", "Start one rank for each GPU.")


def _sees_only_its_own_gpu(world: World) -> bool:
    return world.device.type == "cuda" and torch.cuda.device_count() == 1 and _ranks_on_this_node() > 1


def _ranks_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


@contextmanager
def connected(world: World, timeout: float) -> Iterator[None]:
    """Join the process group, and turn a collective that fails inside the block into a short error."""
    try:
        if not dist.is_initialized():
            patience = timedelta(seconds=timeout)
            if world.size > 1:
                require(os.environ, "MASTER_ADDR", "MASTER_PORT")
            # A lone process needs no port.
            store = dist.HashStore() if world.size == 1 else next(dist.rendezvous("env://", timeout=patience))[0]
            on_gpu = world.device.type == "cuda"
            claim_device(
                store, world.rank, str(torch.cuda.get_device_properties(world.device).uuid) if on_gpu else None
            )
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=dist.PrefixStore("semdec", store),
                rank=world.rank,
                device_id=world.device if on_gpu else None,
                world_size=world.size,
                timeout=patience,
            )
        yield
        dist.barrier()  # so that no rank closes a connection that another still reads
        atexit.unregister(dist.destroy_process_group)
        atexit.register(dist.destroy_process_group)
    except RuntimeError as error:
        # gloo raises plain RuntimeErrors, which name its source files.
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        if "EADDRINUSE" in str(error):
            raise SemdecError(
                f"port {os.environ['MASTER_PORT']} on {socket.gethostname()} is taken, perhaps by another job.",
                "Give the launcher another --master_port, or set MASTER_PORT.",
            ) from error
        if _sees_only_its_own_gpu(world) and re.search("invalid device ordinal|unhandled cuda error", str(error)):
            raise SemdecError(
                f"NCCL failed on rank {world.rank}, which sees only its own GPU of its node's: {summary(error)}.",
                "Let every task see them all: in Slurm, ask with --gres in place of --gpus-per-task or --gpu-bind.",
            ) from error
        raise SemdecError(
            f"rank {world.rank} lost contact with the other ranks: {summary(error)}.",
            f"One of them failed, a link is down, or one took over the timeout of {timeout:g} seconds. "
            "Look for another rank's error, then run the same command again to resume.",
        ) from error
