"""Building, training and scoring from Python. The arguments are the commands' flags, and None leaves one out."""

import gc
import json
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist

from data_prep import build as building
from data_prep.config import BuildConfig
from semdec.cluster.stopping import StopRequest
from semdec.errors import SemdecError, machine_errors_explained
from semdec.inputs.in_memory import InMemory
from semdec.reports import compare as comparing
from semdec.reports import scores
from semdec.settings.commands import CompareConfig, EvalConfig
from semdec.settings.flags import check_known, converted, flags_of, flattened, from_values
from semdec.settings.run import Config
from semdec.terminal import stderr_handler
from semdec.training import loop
from semdec.training.configure import deepspeed_file, layered, run_config
from semdec.training.engine import end_process_group
from semdec.training.tracking import read_metrics

log = logging.getLogger("semdec")

PathOrUrl = str | os.PathLike[str]
Section = Mapping[str, Any]

_ONE_AT_A_TIME = threading.Lock()  # a process has one process group
_IN_A_CALL = threading.local()
_RANK_VARIABLES = "RANK", "LOCAL_RANK", "WORLD_SIZE"


def build(
    *sources: Any,
    out: PathOrUrl | None = None,
    encoder: PathOrUrl | None = None,
    vocabulary: PathOrUrl | None = None,
    features: Literal["ab", "a", "none"] | None = None,
    b_dtype: Literal["fp16", "int8"] | None = None,
    pooling: Literal["mean", "cls", "last"] | None = None,
    layer: int | None = None,
    prefix: str | None = None,
    language: str | None = None,
    columns: Mapping[str, str | int | None] | None = None,
    val: Any = None,
    val_fraction: float | None = None,
    like: PathOrUrl | None = None,
    max_source_tokens: int | None = None,
    max_target_tokens: int | None = None,
    overlong: Literal["cut", "drop"] | None = None,
    shard_megabytes: float | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    worker: int | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any] | None:
    """`semdec-prep build`. A source, and `val`, is a path, a `datasets.Dataset`, a DataFrame or a list of dicts.

    Returns what `semdec-prep inspect --json` prints but its sample, or None if other workers have parts left.
    """
    values = _given(locals() | {"val": None if val is None else _source(val, "argument val")}, BuildConfig)
    if not sources:
        raise SemdecError("there is nothing to build from.", "Give a path, a Dataset, a DataFrame or a list of dicts.")
    found = [_source(source, f"argument {number}") for number, source in enumerate(sources, 1)]
    with _as_a_call():
        return building.build(found, from_values(BuildConfig, values), _trusts(trust_remote_code))


def train(
    *,
    config: PathOrUrl | Sequence[PathOrUrl] | None = None,
    data: PathOrUrl | None = None,
    out: PathOrUrl | None = None,
    init_from: PathOrUrl | None = None,
    mix: PathOrUrl | Sequence[PathOrUrl] | None = None,
    train: Section | None = None,
    model: Section | None = None,
    y_encoder: Section | None = None,
    wandb: Section | None = None,
    deepspeed: PathOrUrl | None = None,
    trust_remote_code: bool = False,
    callback: Callable[[dict[str, Any]], Any] | None = None,
) -> dict[str, Any]:
    """`semdec train`. A section's flags are a dict: `train(config="small", train={"steps": 100})`.

    `callback` gets each new line of metrics.jsonl, on rank 0, and ends the run by returning True.
    Returns the run's `out`, its last `step` and `val_nll`, and its `metrics`, a dict for each line of metrics.jsonl.
    An interrupt saves the run, and the same call resumes it.
    """
    given = _given(locals(), Config, "config", "deepspeed")
    with _as_a_call(), (stop := StopRequest(signal.default_int_handler)).on(signal.SIGUSR1):
        settings = run_config(values := layered(given, others=["deepspeed"]))
        stopped_by = loop.train(settings, deepspeed_file(values), _trusts(trust_remote_code), stop, callback)
        if stopped_by == signal.SIGINT:
            raise KeyboardInterrupt
        if stopped_by:
            raise SemdecError(f"{signal.Signals(stopped_by).name} stopped the run.", "The same call resumes it.")
        metrics = list(read_metrics(Path(settings.out)))
    latest = {name: value for line in metrics for name, value in line.items()}
    return {"out": settings.out, "step": latest.get("step"), "val_nll": latest.get("val_nll"), "metrics": metrics}


def evaluate(
    run: PathOrUrl,
    *,
    data: PathOrUrl | None = None,
    best: bool = False,
    exact_match: bool = False,
    beams: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    num_answers: int | None = None,
    batch_size: int | None = None,
    samples: PathOrUrl | None = None,
    by: str | None = None,
    metrics: Mapping[str, Callable[[str, str], float]] | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """`semdec eval`. Returns what its `--json` prints.

    Each of the `metrics` scores an answer against a reference, and its mean is returned under its name.
    """
    settings, own = from_values(EvalConfig, _given(locals(), EvalConfig)), scores.check_metrics(metrics or {})
    with _as_a_call():
        found = scores.evaluate(_path(run), settings, _trusts(trust_remote_code), own)
    return json.loads(json.dumps(found.as_dict()))  # without NumPy's types


def compare(
    *runs: PathOrUrl | Sequence[PathOrUrl],
    data: PathOrUrl | Sequence[PathOrUrl] | None = None,
    best: bool = False,
    beams: int | None = None,
    batch_size: int | None = None,
    out: PathOrUrl | None = None,
    trust_remote_code: bool = False,
) -> list[dict[str, Any]]:
    """`semdec compare`. Returns the figures of each row of its table, and writes its page only if given an `out`."""
    settings = from_values(CompareConfig, {"out": None} | _given(locals(), CompareConfig))
    paths = [_path(run) for some in runs for run in (some if isinstance(some, list | tuple) else [some])]
    with _as_a_call():
        return comparing.compare(paths, settings, _trusts(trust_remote_code)).as_dicts()


def _given(arguments: dict[str, Any], cls: type, *others: str) -> dict[str, Any]:
    """Those that are these settings and are not None, by their flags' names."""
    known = [*flags_of(cls), *others]
    own = {name: arguments[name] for name in {flag.partition(".")[0] for flag in known}}
    values = {name: value for name, value in flattened(own).items() if value is not None}
    check_known(values, known)
    return values


def _source(source: Any, name: str) -> str | InMemory:
    return os.path.expanduser(source) if isinstance(source, str | os.PathLike) else InMemory.of(source, name)


def _path(run: Any) -> Path:
    if not isinstance(run, str | os.PathLike):
        raise SemdecError(f"a {type(run).__name__} is no run.", 'Give its folder, which `train` returns as ["out"].')
    return Path(run).expanduser()


def _trusts(trust_remote_code: Any) -> bool:
    """The text "false" is true to Python."""
    return converted("trust_remote_code", bool, trust_remote_code or False)


@contextmanager
def _as_a_call() -> Iterator[None]:
    """Log as a command does, and leave the process as it was. A group of several ranks stays, for the next call."""
    if vars(_IN_A_CALL):
        raise SemdecError("a callback cannot build, train or score.", "Use `semdec.load`, or end the run first.")
    with _ONE_AT_A_TIME, ExitStack() as cleanup, machine_errors_explained():
        _IN_A_CALL.now = True
        cleanup.callback(vars(_IN_A_CALL).clear)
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
