"""The ranks of a job, and the collectives between them."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from semdec.device.graphs import run_between_graphs
from semdec.device.transfer import AsyncHostCopy, to_device
from semdec.errors import SemdecError, first_line

T = TypeVar("T")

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

    def broadcast_object(self, value: T, from_rank: int) -> T:
        """Return rank `from_rank`'s value on every rank. The value must be small and JSON-serializable.

        It is sent through the process group's key-value store, because torch's object collectives use pickle.
        """
        if self.size == 1:
            return value
        store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        if self.rank == from_rank:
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
