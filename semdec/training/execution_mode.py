"""How a step runs: eagerly at its exact sizes, or at fixed ones, which it can compile and replay as CUDA graphs."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from semdec.device.graphs import Graphs
from semdec.files import user_cache
from semdec.settings.run import TrainConfig

T = TypeVar("T")


@dataclass(eq=False)
class ExecutionMode:
    """Any but `EAGER` has fixed sizes."""

    compiles: bool = False
    replays: bool = False
    graphs: Graphs | None = None
    """Once all has run without them."""
    _compiled: dict[Callable, Callable] = field(default_factory=dict)

    @staticmethod
    def asked(train: TrainConfig, device: torch.device) -> "ExecutionMode":
        if device.type == "cuda":
            return ExecutionMode(train.compile is not False, train.graphs is not False)
        return ExecutionMode(compiles=True) if train.compile else EAGER

    def compiled(self, function: Callable[..., T]) -> Callable[..., T]:
        if self.compiles and function not in self._compiled:
            self._compiled[function] = torch.compile(function, fullgraph=True, dynamic=False)
        return self._compiled.get(function, function)

    def run(self, function: Callable[..., T], *args: Any) -> T:
        return self.graphs(function, *args) if self.graphs else function(*args)

    def __str__(self) -> str:
        extras = " and ".join(["compiled code"] * self.compiles + ["CUDA graphs"] * self.replays)
        return "eagerly" if self is EAGER else f"with {extras or 'fixed sizes'}"


EAGER = ExecutionMode()


def keep_compiled_code() -> None:
    """In the user's cache folder, where a job that is requeued onto another node finds it. torch's is the node's own.

    A run's folder would not do: opening somebody else's must not run their code.
    """
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    folder = user_cache() / "compiled"
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default_cache_dir()) == default_cache_dir():
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError:
            return
        if os.access(folder, os.W_OK):
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
