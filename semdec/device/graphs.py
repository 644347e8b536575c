"""CUDA graphs: a function's kernels are captured once, and later calls replay them without running its Python.

A replay has the addresses, the sizes and the Python numbers of the capture. So whatever changes must be in a tensor.
"""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

_thread = threading.local()
"""Its `capturing` is the `Graphs` that this thread is in a capture of."""


@dataclass(frozen=True)
class Replay(Generic[T]):
    """A captured call. It returns the same tensors each time, with new values."""

    device: torch.device
    parts: list[Callable[[], Any]]
    """Its graphs, and what is done between them."""
    inputs: tuple[Any, ...]
    result: T

    def __call__(self) -> T:
        with torch.cuda.device(self.device):
            for part in self.parts:
                part()
        return self.result


class Graphs:
    """Captures functions on one stream and into one pool of memory, so a replay may overwrite the others' results.

    A function must have run once before, because a capture cannot compile or start a library.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool, self._capture = device, torch.cuda.graph_pool_handle(), ExitStack()
        # A backward pass runs on the stream of its forward pass, which may be in an earlier graph. And freeing a graph
        # frees its stream's cuBLAS workspace, which only stays with the others because it is in their pool.
        self._stream = torch.cuda.Stream(device)
        self._known: dict[str, Replay] = {}
        self._parts: list[Callable[[], Any]] = []
        self._first: list[Callable[[], Any]] = []
        """The first capture's graphs. A pool ends with the last of its graphs, and could then take no other."""
        self.has_failed = False
        """Whether a capture has. Then no other may be tried."""

    def __call__(self, function: Callable[..., T], *args: Any) -> T:
        """Replay the function, which the first call captures. Each round must call them in the order of the first.

        A tensor among `args` is copied in. Any other must be the object of the first call.
        """
        if (name := function.__qualname__) not in self._known:
            self._known[name] = self.capture(function, *(x.clone() if isinstance(x, Tensor) else x for x in args))
        replay = self._known[name]
        for given, own in zip(args, replay.inputs, strict=True):
            if isinstance(own, Tensor):
                own.copy_(given)
            else:
                assert given is own
        return replay()

    def capture(self, function: Callable[..., T], *args: Any) -> Replay[T]:
        """Record a call with these very arguments. It computes nothing until it is replayed."""
        self.has_failed, self._parts = True, []
        with self._capturing(), self._capture:
            self._begin()
            result = function(*args)
        self.has_failed, self._first = False, self._first or self._parts
        return Replay(self._device, self._parts, args, result)

    @contextmanager
    def _capturing(self) -> Iterator[None]:
        """The collector is off, because freeing a stale graph would spoil the capture."""
        collects, _thread.capturing = gc.isenabled(), self
        gc.disable()
        try:
            # torch's own block leaves its stream current if the capture fails.
            with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.current_stream(self._device)):
                yield
        finally:
            _thread.capturing = None
            if collects:
                gc.enable()

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        self._parts.append(graph.replay)
        # By default, a capture would fail if a reading thread pinned memory meanwhile.
        self._capture.enter_context(
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        )


def run_between_graphs(action: Callable[[], Any]) -> None:
    """Do it now. During a capture, end the graph here, have each replay do it, and begin the next graph."""
    if graphs := getattr(_thread, "capturing", None):
        graphs._capture.close()
        graphs._parts.append(action)
        graphs._begin()
    else:
        action()
