"""Setting up this process as a rank of its job, and connecting it to the other ranks."""

import atexit
import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from semdec.cluster.devices import has_gpu, local_device
from semdec.cluster.launchers import rank_variables, require_variables
from semdec.cluster.world import World
from semdec.errors import SemdecError, first_line

log = logging.getLogger("semdec")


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
