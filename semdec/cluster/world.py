"""The ranks of a job and the collectives between them, with the code that picks a rank's device and connects it."""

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
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from semdec.cluster.launchers import rank_variables, require_variables
from semdec.device.graphs import run_between_graphs
from semdec.device.transfer import AsyncHostCopy, to_device
from semdec.errors import SemdecError, first_line

log = logging.getLogger("semdec")
T = TypeVar("T")

_DEVICE_FOLDER = Path("/dev")
_all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in torch 2.13


@dataclass
class World:
    """A `World` holds this process's rank and device, and provides the collectives that semdec uses.

    Every rank must call the same methods in the same order. A world of size 1 needs no process group.
    `all_reduce_sum` and `all_gather` may be called while a CUDA graph is being captured.
    """

    rank: int
    size: int
    device: torch.device
    _communicates: bool = field(default=True, init=False)
    """This is False inside `without_communication`."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Overwrite the tensor with its sum over all ranks, and return it."""

        def communicate() -> None:
            if self._communicates:
                dist.all_reduce(tensor)

        if self.size > 1:
            run_between_graphs(communicate)
        return tensor

    def all_reduce_max(self, value: int) -> int:
        """Return the maximum of `value` over all ranks. For a bool, that is whether it is true on any rank."""
        return int(self.all_reduce_max_async(value).get()[0])

    def all_reduce_max_async(self, *values: int) -> AsyncHostCopy:
        """Start computing the maximum of each value over all ranks, without waiting for the GPU."""
        tensor = torch.tensor(values, dtype=torch.int32)
        if self.size > 1:
            tensor = to_device(tensor, self.device)
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return AsyncHostCopy(tensor)

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Return all ranks' tensors on rank 0, and an empty list on the other ranks. The shapes must be equal."""
        if self.size == 1:
            return [tensor]
        if not self.is_main:
            dist.gather(tensor, dst=0)
            return []
        tensors = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.gather(tensor, tensors, dst=0)
        return tensors

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Concatenate all ranks' tensors along the first dimension. The shapes must be equal."""
        if self.size == 1:
            return tensor
        gathered = tensor.new_empty(self.size * len(tensor), *tensor.shape[1:])

        def communicate() -> None:
            if self._communicates:
                _all_gather_single(gathered, tensor)
            else:
                gathered.view(self.size, *tensor.shape).copy_(tensor)

        run_between_graphs(communicate)
        return gathered

    def all_gather_array(self, array: np.ndarray) -> AsyncHostCopy:
        """Start an `all_gather` of a NumPy array, without waiting for the GPU."""
        if self.size == 1:
            return AsyncHostCopy(torch.from_numpy(array))
        return AsyncHostCopy(self.all_gather(to_device(array, self.device)))

    def all_gather_object(self, value: T) -> list[T]:
        """Return all ranks' JSON-serializable values. Unlike in `broadcast_object`, the values may be large."""
        encoded = json.dumps(value).encode()
        max_length = self.all_reduce_max(len(encoded))
        padded = np.frombuffer(encoded.ljust(max_length), np.uint8).copy()  # JSON ignores trailing spaces
        gathered = self.all_gather_array(padded).get().reshape(self.size, max_length)
        return [json.loads(rank_bytes.tobytes()) for rank_bytes in gathered]

    def broadcast_object(self, value: T, owner: int) -> T:
        """Return rank `from_rank`'s value on every rank. The value must be small and JSON-serializable.

        It is sent through the process group's key-value store, because torch's object collectives use pickle.
        """
        if self.size == 1:
            return value
        store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        if self.rank == owner:
            store.set("value", json.dumps(value))
            store.wait(["value"])  # `set` returns before the store has the value
        dist.barrier()
        value = json.loads(store.get("value"))
        dist.barrier()  # all ranks must read the value before it is overwritten, or the store's host process exits
        return value

    @contextmanager
    def fail_together(self) -> Iterator[None]:
        """Make all ranks raise if this block raises a `SemdecError` or `OSError` on any rank.

        Otherwise the other ranks would hang in their next collective. The block itself must contain no collectives.
        """
        # Both paths make the same collective calls: find the highest rank that failed, and broadcast its message.
        try:
            yield
        except (SemdecError, OSError) as error:
            failed_rank = self.all_reduce_max(self.rank)
            self.broadcast_object(first_line(error), failed_rank)
            raise
        failed_rank = self.all_reduce_max(-1)
        if failed_rank >= 0:
            message = self.broadcast_object("", failed_rank)
            raise SemdecError(f"rank {failed_rank} failed: {message}.")

    def run_on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and return its JSON-serializable result on every rank. If it fails, all raise."""
        with self.fail_together():
            result = action() if self.is_main else None
        return self.broadcast_object(result, 0)  # type: ignore[return-value]

    @contextmanager
    def without_communication(self) -> Iterator[None]:
        """Stop `all_reduce_sum` and `all_gather` from communicating, so that a rank can fail without blocking others.

        Inside the block, the sum leaves its tensor unchanged, and the gather repeats this rank's tensor. CUDA graphs
        that are captured inside the block do communicate when they are replayed outside it.
        """
        self._communicates = False
        try:
            yield
        finally:
            self._communicates = True


def has_gpu() -> bool:
    """Return whether torch can use a GPU."""
    # Ask CUDA itself. DeepSpeed's launcher selects NVML's check, which passes even if the driver is too old for torch.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "0"
    return torch.cuda.is_available()


def unusable_gpu_warning() -> str | None:
    """Return a warning with a remedy if there is a GPU that torch cannot use, unless it was hidden on purpose."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    if is_hidden or has_gpu() or not _has_gpu_hardware():
        return None
    build = f"is built for CUDA {torch.version.cuda}" if torch.version.cuda else "is built without CUDA"
    return (
        f"{socket.gethostname()} HAS A GPU THAT TORCH CANNOT USE, so this runs on the CPU. "
        f"torch {torch.__version__} {build}.\n"
        "Install a torch built for at most the CUDA version that nvidia-smi shows, or update the driver. "
        "To use the CPU on purpose, set CUDA_VISIBLE_DEVICES to an empty text."
    )


def _has_gpu_hardware() -> bool:
    """Return whether this machine, or this Slurm allocation, has an NVIDIA GPU."""
    if "SLURM_JOB_ID" in os.environ:  # a job that was allocated no GPU still sees its node's device files
        return bool(os.environ.get("SLURM_GPUS_ON_NODE"))
    return any(_DEVICE_FOLDER.glob("nvidia[0-9]*"))


def local_device(index: int = 0) -> torch.device:
    """Return the GPU with this index after checking that it works, or the CPU if torch has no GPU."""
    if index == 0 and (warning := unusable_gpu_warning()):
        log.warning(warning)
    if not has_gpu():
        return torch.device("cpu")
    try:
        return torch.ones(1, device=torch.device("cuda", index)).device
    except RuntimeError as error:
        raise SemdecError(
            f"torch sees GPU {index} on {socket.gethostname()} and cannot run on it: {first_line(error)}.",
            "See in nvidia-smi that it is free. If it is an older card, install a torch built for an older CUDA.",
        ) from error


def find_world() -> World:
    """Return this process's `World` from the launcher's environment, and set up its device, threads and logging.

    This does not connect to the other ranks. `join_process_group` does.
    """
    os.environ.update(rank_variables(os.environ))
    if has_gpu():
        _select_gpu()
    _configure_cpu()
    device = local_device(int(os.environ["LOCAL_RANK"]))
    world = World(rank=int(os.environ["RANK"]), size=int(os.environ["WORLD_SIZE"]), device=device)
    if not world.is_main:
        log.setLevel(logging.ERROR)
    return world


def _select_gpu() -> None:
    """Make this rank's GPU the current one, and store its index in LOCAL_RANK, from which DeepSpeed picks a device."""
    # Slurm may show each task only one GPU, whose index is then 0 whatever the local rank is.
    index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    os.environ["LOCAL_RANK"] = str(index)
    if "OMPI_COMM_WORLD_LOCAL_RANK" in os.environ:  # DeepSpeed requires the two variables to be equal
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = str(index)
    torch.cuda.set_device(index)


def _configure_cpu() -> None:
    """Flush denormal numbers to zero, and divide the node's cores among its ranks."""
    # Peaked attention produces denormal gradients, which slow down CPU matmuls. Threads started later inherit this.
    torch.set_flush_denormal(True)
    if "OMP_NUM_THREADS" not in os.environ:
        cores_per_rank = (os.cpu_count() or 1) // _ranks_on_this_node()
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores_per_rank)))


def _ranks_on_this_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)


def is_rank_0() -> bool:
    """Return whether this process is rank 0, or is not in a process group at all."""
    return not dist.is_initialized() or dist.get_rank() == 0


@contextmanager
def join_process_group(world: World, timeout: float) -> Iterator[None]:
    """Join the process group, and turn a communication failure inside the block into a short `SemdecError`.

    `timeout` is in seconds. The group stays open until the process exits, so a later block reuses it.
    """
    try:
        if not dist.is_initialized():
            _init_process_group(world, timedelta(seconds=timeout))
        yield
        dist.barrier()  # so that no rank closes a connection that another is still reading from
        atexit.unregister(dist.destroy_process_group)  # an earlier block may have registered it already
        atexit.register(dist.destroy_process_group)
    except RuntimeError as error:
        # gloo raises plain RuntimeErrors, which can be recognized only by the C++ file paths in their messages.
        if isinstance(error, dist.DistError) or "gloo" in str(error):
            raise _explain_communication_error(error, world, timeout) from error
        raise


def _init_process_group(world: World, timeout: timedelta) -> None:
    store: dist.Store
    if world.size == 1:
        store = dist.HashStore()  # in memory, so that a single process needs no port
    else:
        require_variables(os.environ, "MASTER_ADDR", "MASTER_PORT")
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))

    on_gpu = world.device.type == "cuda"
    gpu_uuid = str(torch.cuda.get_device_properties(world.device).uuid) if on_gpu else None
    claim_device(store, world.rank, gpu_uuid)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=dist.PrefixStore("semdec", store),
        rank=world.rank,
        device_id=world.device if on_gpu else None,
        world_size=world.size,
        timeout=timeout,
    )


def claim_device(store: dist.Store, rank: int, gpu_uuid: str | None) -> None:
    """Register this rank's device in the store. Raise if only some ranks have a GPU, or if two have the same one.

    Without this check, NCCL would hang until the timeout in the first case, and fail with no reason in the second.
    """
    host = socket.gethostname()
    kind = "a GPU" if gpu_uuid else "no GPU"
    # `compare_set` writes the value only if the key is unset, and returns what the key then holds.
    first_kind = store.compare_set("semdec-kind", "", kind).decode()
    if first_kind != kind:
        raise SemdecError(
            f"rank {rank} on {host} has {kind} that torch can use, and another rank has {first_kind}.",
            "Run `semdec doctor` on each node alone, and leave out the one that differs.",
        )
    if gpu_uuid:
        first_rank = int(store.compare_set(f"semdec-gpu/{host}/{gpu_uuid}", "", str(rank)))
        if first_rank != rank:
            raise SemdecError(
                f"ranks {first_rank} and {rank} have the same GPU on {host}.", "Start one rank for each GPU."
            )


def _explain_communication_error(error: RuntimeError, world: World, timeout: float) -> SemdecError:
    """Return an error that gives the likely cause of a `torch.distributed` failure, and a remedy."""
    if "EADDRINUSE" in str(error):
        return SemdecError(
            f"port {os.environ['MASTER_PORT']} on {socket.gethostname()} is taken, perhaps by another job.",
            "Give the launcher another --master_port, or set MASTER_PORT.",
        )
    other_gpus_are_hidden = world.device.type == "cuda" and torch.cuda.device_count() == 1 and _ranks_on_this_node() > 1
    if other_gpus_are_hidden and re.search("invalid device ordinal|unhandled cuda error", str(error)):
        return SemdecError(
            f"NCCL failed on rank {world.rank}, which sees only its own GPU of its node's: {first_line(error)}.",
            "Let every task see them all: in Slurm, ask with --gres in place of --gpus-per-task or --gpu-bind.",
        )
    return SemdecError(
        f"rank {world.rank} lost contact with the other ranks: {first_line(error)}.",
        f"One of them failed, a link is down, or one took over the timeout of {timeout:g} seconds. "
        "Look for another rank's error, then run the same command again to resume.",
    )
