"""CUDA graphs: a function's kernels are captured once, and later calls replay them without running its Python code.

A replay reuses the memory addresses, shapes and Python numbers of the capture, so every value that changes between
calls must be in a tensor.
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


class _ThreadState(threading.local):
    """The graph capture that the current thread is in, if any."""

    capturing: "GraphRunner | None" = None
    """The `GraphRunner` that is capturing on this thread, if any."""


_thread_state = _ThreadState()


@dataclass(frozen=True)
class CapturedCall(Generic[T]):
    """A captured function call. Calling it replays the call, and returns the same output tensors with new values."""

    device: torch.device
    parts: list[Callable[[], Any]]
    """The `replay` method of each graph, in order, with the actions from `run_between_graphs` between them."""
    inputs: tuple[Any, ...]
    """The arguments of the captured call. To pass new values, copy them into these tensors."""
    result: T

    def __call__(self) -> T:
        with torch.cuda.device(self.device):
            for part in self.parts:
                part()
        return self.result


class GraphRunner:
    """A `GraphRunner` captures function calls as CUDA graphs, all on one stream and in one memory pool.

    Because the graphs use the same pool, replaying one may overwrite the results of another. A function must have run
    once before it is captured, because a capture cannot compile code or initialize a library.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        # One stream is required, because a backward pass runs on the stream of its forward pass, which may be in an
        # earlier graph. Also, freeing a graph frees its stream's cuBLAS workspace. The other graphs can keep using
        # that workspace only because it lies in their pool.
        self._stream = torch.cuda.Stream(device)
        self._captured_calls: dict[str, CapturedCall] = {}
        """The calls that `run` has captured, by the function's qualified name."""
        self._open_graph = ExitStack()
        """The context of the graph that is being captured. Closing it ends that graph."""
        self._current_parts: list[Callable[[], Any]] = []
        self._first_parts: list[Callable[[], Any]] = []
        """The first capture's graphs, which keep the pool alive. A pool that has lost all graphs cannot be reused."""
        self.has_failed = False
        """Whether a capture has failed, after which no other capture may be attempted."""

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Replay the function, capturing it first if this is its first call.

        Functions are identified by `__qualname__`, and must be replayed in the order in which they were captured.
        Tensor arguments are copied into the graph's inputs. Any other argument must be the same object in every call.
        """
        name = function.__qualname__
        if name not in self._captured_calls:
            graph_inputs = [arg.clone() if isinstance(arg, Tensor) else arg for arg in args]
            self._captured_calls[name] = self.capture(function, *graph_inputs)
        replay = self._captured_calls[name]
        for arg, graph_input in zip(args, replay.inputs, strict=True):
            if isinstance(graph_input, Tensor):
                graph_input.copy_(arg)
            else:
                assert arg is graph_input
        return replay()

    def capture(self, function: Callable[..., T], *args: Any) -> CapturedCall[T]:
        """Capture a call that reads these arguments directly, without copies. Nothing is computed until a replay."""
        self.has_failed = True  # stays set if the capture raises
        self._current_parts = []
        with self._capture_context(), self._open_graph:
            self._begin_graph()
            result = function(*args)
        self.has_failed = False
        if not self._first_parts:
            self._first_parts = self._current_parts
        return CapturedCall(self._device, self._current_parts, args, result)

    def insert_graph_break(self, action: Callable[[], Any]) -> None:
        """End the graph that is being captured and begin another. Every replay will run `action` between the two."""
        self._open_graph.close()
        self._current_parts.append(action)
        self._begin_graph()

    def _begin_graph(self) -> None:
        graph = torch.cuda.CUDAGraph()
        self._current_parts.append(graph.replay)
        # In the default error mode, the capture would fail if a data-loading thread pinned memory at the same time.
        self._open_graph.enter_context(
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        )

    @contextmanager
    def _capture_context(self) -> Iterator[None]:
        """Mark this thread as capturing, and pause garbage collection, since freeing an old graph breaks a capture."""
        gc_was_enabled = gc.isenabled()
        gc.disable()
        _thread_state.capturing = self
        try:
            # Restore the current stream on exit, which `torch.cuda.graph` does not do if the capture fails.
            with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.current_stream(self._device)):
                yield
        finally:
            _thread_state.capturing = None
            if gc_was_enabled:
                gc.enable()


def run_between_graphs(action: Callable[[], Any]) -> None:
    """Run an action that must stay outside CUDA graphs, such as a collective.

    Normally the action runs immediately. During a capture, the graph is split here, and every replay runs the action.
    """
    if _thread_state.capturing:
        _thread_state.capturing.insert_graph_break(action)
    else:
        action()
