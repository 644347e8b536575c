"""The commands as functions, for a notebook or a script. Their keyword arguments are the flags."""

import gc
import json
import logging
import os
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from semdec import cli
from semdec.console import Parser, machine_errors_explained, stderr_handler
from semdec.errors import SemdecError
from semdec.stopping import StopRequest
from semdec.training.engine import end_process_group
from semdec.training.tracking import read_metrics

log = logging.getLogger("semdec")

_ONE_AT_A_TIME = threading.Lock()  # a process has one process group
_RANK_VARIABLES = "RANK", "LOCAL_RANK", "WORLD_SIZE"


def train(**flags: Any) -> dict[str, Any]:
    """`semdec train`. A section's flags are a dict: `train(config="small", train={"steps": 100})`.

    Returns the run's `out`, its last `step` and `val_nll`, and its `metrics`, a dict for each line of metrics.jsonl.
    An interrupt saves the run, and the same call resumes it.
    """
    with as_a_call():
        stop = StopRequest(second_interrupt=signal.default_int_handler)
        config, stopped_by = cli.run_training(Parser(prog="semdec train"), as_arguments(flags), stop)
        if stopped_by == signal.SIGINT:
            raise KeyboardInterrupt
        if stopped_by:
            raise SemdecError(f"{signal.Signals(stopped_by).name} stopped the run.", "The same call resumes it.")
        metrics = list(read_metrics(Path(config.out)))
    latest = {name: value for line in metrics for name, value in line.items()}
    return {"out": config.out, "step": latest.get("step"), "val_nll": latest.get("val_nll"), "metrics": metrics}


def evaluate(run: str | Path, **flags: Any) -> dict[str, Any]:
    """`semdec eval`. Returns what its `--json` prints."""
    with as_a_call():
        scores, *_ = cli.run_evaluation(Parser(prog="semdec eval"), as_arguments(flags, run))
    return json.loads(json.dumps(scores.as_dict()))  # without NumPy's types


def as_arguments(flags: Mapping[str, Any], *paths: Any) -> list[str]:
    """A command line. None leaves a flag out, and a list repeats it."""
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise SemdecError(f"a {type(path).__name__} is no path.", "Save it to a file, and give its name alone.")
    return [*_flags(flags), *["--"] * bool(paths), *map(os.path.expanduser, paths)]


def _flags(values: Mapping[str, Any], section: str = "") -> Iterator[str]:
    for key, value in values.items():
        name = section + key
        if isinstance(value, Mapping):
            yield from _flags(value, f"{name}.")
        elif isinstance(value, bool) and "." not in name:  # a switch
            yield from [f"--{name}"] * value
        elif isinstance(value, list | tuple):
            if len(value) > 1 and name not in ("config", "mix"):
                raise SemdecError(f"{name} is a list.", "Give one value. Only `config` and `mix` take several.")
            yield from (f"--{name}={item}" for item in value)
        elif value is not None:
            yield f"--{name}={value}"


@contextmanager
def as_a_call() -> Iterator[None]:
    """Log as a command does, and leave the process as it was. A group of several ranks stays, for the next call."""
    with _ONE_AT_A_TIME, ExitStack() as cleanup, machine_errors_explained():
        cleanup.callback(log.setLevel, log.level)
        log.setLevel(log.level or logging.INFO)
        if not log.hasHandlers():
            log.addHandler(handler := stderr_handler())
            cleanup.callback(log.removeHandler, handler)
        for name in set(_RANK_VARIABLES) - os.environ.keys():  # or a child process would take itself for this rank
            cleanup.callback(os.environ.pop, name, None)
        cleanup.callback(torch.set_rng_state, torch.get_rng_state())
        cleanup.enter_context(torch.enable_grad())
        if not dist.is_initialized():
            cleanup.callback(_end_lone_group)
        cleanup.callback(gc.collect)  # DeepSpeed's engine is full of cycles
        yield


def _end_lone_group() -> None:
    if dist.is_initialized() and dist.get_world_size() == 1:
        end_process_group()
