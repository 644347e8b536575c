"""CUDA graphs: a function's kernels are captured once, and later calls replay them without running its Python.

A replay has the addresses, the sizes and the Python numbers of the capture. So whatever changes must be in a tensor.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Run = Callable[..., Any]
"""Takes a function and its arguments, and calls it or replays it."""


class Graphs:
    """Calls functions through graphs that share their memory. So each round must call them in the order of the first.

    A function must have run once before, because a capture cannot compile or start a library.
    """

    capturing: "Graphs | None" = None

    def __init__(self) -> None:
        self._pool, self._capture = torch.cuda.graph_pool_handle(), ExitStack()
        self._stream = torch.cuda.Stream()  # one, as a backward pass runs on its forward's, maybe in a later graph
        self._known: dict[str, tuple[list[Callable[[], Any]], list[Any], Any]] = {}
        self._parts: list[Callable[[], Any]] = []

    def __call__(self, function: Callable[..., T], *args: Any) -> T:
        """A tensor among `args` is copied in. Any other must be the object of the first call, and so is the result."""
        if (name := function.__qualname__) not in self._known:
            self._known[name] = self._captured(function, [x.clone() if isinstance(x, Tensor) else x for x in args])
        parts, inputs, result = self._known[name]
        for given, own in zip(args, inputs, strict=True):
            if isinstance(own, Tensor):
                own.copy_(given)
            else:
                assert given is own
        for part in parts:
            part()
        return result

    def _captured(self, function: Callable[..., Any], inputs: list[Any]) -> tuple[list[Any], list[Any], Any]:
        Graphs.capturing, self._parts = self, []
        with self._capture:
            try:
                self._begin()
                return self._parts, inputs, function(*inputs)
            finally:
                Graphs.capturing = None

    def _begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        self._parts.append(graph.replay)
        # By default, a capture would fail if a reading thread pinned memory meanwhile.
        self._capture.enter_context(
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        )


def outside_graphs(action: Callable[[], Any]) -> None:
    """Do it now. During a capture, end the graph here, have each replay do it, and begin the next graph."""
    if graphs := Graphs.capturing:
        graphs._capture.close()
        graphs._parts.append(action)
        graphs._begin()
    else:
        action()
