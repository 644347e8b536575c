"""How a training step runs: eagerly at its exact shapes, or at static shapes with `torch.compile` and CUDA graphs."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from semdec.device.graphs import GraphRunner
from semdec.files import user_cache_dir
from semdec.settings.run import TrainConfig

T = TypeVar("T")


@dataclass(eq=False)
class ExecutionMode:
    """An `ExecutionMode` decides whether a step's functions are compiled, and whether they are replayed as CUDA graphs.

    Every mode except the `EAGER` instance pads micro-batches to static shapes, even if both flags are off.
    """

    uses_compiler: bool = False
    uses_graphs: bool = False
    graphs: GraphRunner | None = None
    """The mode's CUDA graphs. The parity check sets this after one step has run without graphs, as a warm-up."""
    _compiled_functions: dict[Callable, Callable] = field(default_factory=dict)

    @staticmethod
    def from_config(train: TrainConfig, device: torch.device) -> "ExecutionMode":
        """Return the mode that the settings request. By default, a GPU uses both features and a CPU runs eagerly."""
        if device.type == "cuda":
            return ExecutionMode(uses_compiler=train.compile is not False, uses_graphs=train.graphs is not False)
        return ExecutionMode(uses_compiler=True) if train.compile else EAGER

    def compile(self, function: Callable[..., T]) -> Callable[..., T]:
        """Return the cached `torch.compile` of the function, or the function itself if this mode does not compile."""
        if not self.uses_compiler:
            return function
        if function not in self._compiled_functions:
            self._compiled_functions[function] = torch.compile(function, fullgraph=True, dynamic=False)
        return self._compiled_functions[function]

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Call the function, through a CUDA graph if this mode has graphs."""
        return self.graphs.run(function, *args) if self.graphs else function(*args)

    def __str__(self) -> str:
        """Describe the mode as a phrase that completes "a step runs ..."."""
        if self is EAGER:
            return "eagerly"
        features = []
        if self.uses_compiler:
            features.append("compiled code")
        if self.uses_graphs:
            features.append("CUDA graphs")
        return f"with {' and '.join(features) or 'static shapes'}"


EAGER = ExecutionMode()


def use_persistent_compile_cache() -> None:
    """Point Inductor's cache at the user's cache folder, unless the user chose another or the folder is not writable.

    The default cache is local to a node, so a job that is requeued onto another node would compile again. The cache
    cannot go in the run's folder, because opening someone else's run must not execute their code.
    """
    # torch has no public way to get this default, and writes it to the environment variable on first use.
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) != default_cache_dir():
        return
    folder = user_cache_dir() / "compiled"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return
    if os.access(folder, os.W_OK):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
