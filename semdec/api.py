"""The Python functions that build, train and score. Each argument is a flag of the command, and None means unset."""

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
from semdec.errors import SemdecError, explain_system_errors
from semdec.inputs.in_memory import InMemoryInput
from semdec.reports import compare as comparing
from semdec.reports import scores
from semdec.reports.user_metrics import check_metrics
from semdec.settings.commands import CompareConfig, EvalConfig
from semdec.settings.flags import check_known_flags, convert_flag, flags_of, flatten_sections, from_flags
from semdec.settings.run import Config
from semdec.terminal import stderr_handler
from semdec.training import loop
from semdec.training.configure import build_run_config, deepspeed_file, merge_config_layers
from semdec.training.engine import end_process_group
from semdec.training.tracking import read_metrics

log = logging.getLogger("semdec")

PathOrUrl = str | os.PathLike[str]
Section = Mapping[str, Any]
"""The flags that share a prefix, as a dict: `train={"lr": 0.1}` stands for `--train.lr 0.1`."""

_CALL_LOCK = threading.Lock()  # only one call runs at a time, because a process has only one process group
_THREAD_STATE = threading.local()
_RANK_VARIABLES = "RANK", "LOCAL_RANK", "WORLD_SIZE"


def build(
    *sources: Any,
    out: PathOrUrl | None = None,
    encoder: PathOrUrl | None = None,
    vocabulary: PathOrUrl | None = None,
    features: Literal["ab", "a", "none"] | None = None,
    b_dtype: Literal["fp16", "int8"] | None = None,
    pooling: Literal["mean", "cls", "last"] | None = None,
    layer: int | Sequence[int] | str | None = None,
    grid: int | Literal["none", "columns"] | None = None,
    window: Literal["clip", "full"] | None = None,
    prefix: str | None = None,
    language: str | None = None,
    columns: Mapping[str, str | int | None] | None = None,
    root: PathOrUrl | None = None,
    split: Literal["train", "val", "test"] | None = None,
    keep_empty: bool = False,
    val: Any = None,
    val_fraction: float | None = None,
    like: PathOrUrl | None = None,
    max_source_tokens: int | None = None,
    max_target_tokens: int | None = None,
    overlong: Literal["cut", "drop"] | None = None,
    allow_identical_inputs: bool = False,
    shard_megabytes: float | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    worker: int | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any] | None:
    """Tokenize and encode rows of data and write them as shards, as `semdec-prep build` does.

    Each of `sources`, and `val`, is a path, a `datasets.Dataset`, a DataFrame or a list of dicts.

    Return what `semdec-prep inspect --json` prints, without its sample. Return None if other workers are unfinished.
    """
    if val is not None:
        val = _data_source(val, "argument val")
    values = _flag_values(locals(), BuildConfig)
    if not sources:
        raise SemdecError("there is nothing to build from.", "Give a path, a Dataset, a DataFrame or a list of dicts.")
    data_sources = [_data_source(source, f"argument {number}") for number, source in enumerate(sources, 1)]
    with _api_call():
        return building.build(data_sources, from_flags(BuildConfig, values), _parse_trust(trust_remote_code))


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
    """Train a decoder or resume its run, as `semdec train` does.

    Flags that share a prefix are given as a dict: `train(config="small", train={"steps": 100})`.
    On rank 0, `callback` is called with each new line of metrics.jsonl, and can end the run by returning True.
    An interrupt saves the run, and the same call then resumes it.

    Return a dict of the run's folder (`out`), its last `step` and `val_nll`, and its `metrics`, which are the lines of
    metrics.jsonl as dicts.
    """
    flags = _flag_values(locals(), Config, "config", "deepspeed")
    stop = StopRequest(signal.default_int_handler)
    with _api_call(), stop.listen(signal.SIGUSR1):
        values = merge_config_layers(flags, extra_flags=["deepspeed"])
        settings = build_run_config(values)
        stop_signal = loop.train(settings, deepspeed_file(values), _parse_trust(trust_remote_code), stop, callback)
        if stop_signal == signal.SIGINT:
            raise KeyboardInterrupt
        if stop_signal:
            raise SemdecError(f"{signal.Signals(stop_signal).name} stopped the run.", "The same call resumes it.")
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
    lm: PathOrUrl | None = None,
    max_new_tokens: int | None = None,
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
    """Score a run on the validation split, and return what `semdec eval --json` prints.

    Each function in `metrics` scores an answer against a reference. Its mean is returned under its name.
    """
    settings = from_flags(EvalConfig, _flag_values(locals(), EvalConfig))
    user_metrics = check_metrics(metrics or {})
    with _api_call():
        result = scores.evaluate(_run_path(run), settings, _parse_trust(trust_remote_code), user_metrics)
    return json.loads(json.dumps(result.as_dict()))  # the round trip turns NumPy's types into Python's


def compare(
    *runs: PathOrUrl | Sequence[PathOrUrl],
    data: PathOrUrl | Sequence[PathOrUrl] | None = None,
    best: bool = False,
    beams: int | None = None,
    lm: PathOrUrl | None = None,
    max_new_tokens: int | None = None,
    batch_size: int | None = None,
    out: PathOrUrl | None = None,
    trust_remote_code: bool = False,
) -> list[dict[str, Any]]:
    """Compare runs with the first one, as `semdec compare` does, and return a dict for each row of its table.

    The HTML report is written only if `out` is given.
    """
    values = _flag_values(locals(), CompareConfig)
    values.setdefault("out", None)  # the command's default would write report.html
    settings = from_flags(CompareConfig, values)
    paths: list[Path] = []
    for argument in runs:
        group = argument if isinstance(argument, list | tuple) else [argument]
        paths += [_run_path(run) for run in group]
    with _api_call():
        return comparing.compare(paths, settings, _parse_trust(trust_remote_code)).as_dicts()


def _flag_values(arguments: dict[str, Any], cls: type, *extra_flags: str) -> dict[str, Any]:
    """Return the arguments that are flags of the dataclass `cls` or are `extra_flags`, by flag name.

    An argument that is None is left out. An unknown key in a section's dict raises a `SemdecError`.
    """
    known = [*flags_of(cls), *extra_flags]
    argument_names = {flag.partition(".")[0] for flag in known}  # `train.lr` is inside the argument `train`
    flags = flatten_sections({name: arguments[name] for name in argument_names})
    values = {name: value for name, value in flags.items() if value is not None}
    check_known_flags(values, known)
    return values


def _data_source(argument: Any, name: str) -> str | InMemoryInput:
    """Return a path as text, and wrap anything else as rows in memory, which errors will call `name`."""
    if isinstance(argument, str | os.PathLike):
        return os.path.expanduser(argument)
    return InMemoryInput.wrap(argument, name)


def _run_path(run: Any) -> Path:
    if not isinstance(run, str | os.PathLike):
        raise SemdecError(f"a {type(run).__name__} is no run.", 'Give its folder, which `train` returns as ["out"].')
    return Path(run).expanduser()


def _parse_trust(trust_remote_code: Any) -> bool:
    """Convert `trust_remote_code` as a flag would be, because `bool("false")` is True."""
    return convert_flag("trust_remote_code", bool, trust_remote_code or False)


@contextmanager
def _api_call() -> Iterator[None]:
    """Run the block as a command would run, one call at a time, and then restore the state of the process."""
    if getattr(_THREAD_STATE, "in_call", False):  # waiting for the lock would deadlock
        raise SemdecError("a callback cannot build, train or score.", "Use `semdec.load`, or end the run first.")
    with _CALL_LOCK, _logging_to_stderr(), _preserving_process_state(), torch.enable_grad():
        _THREAD_STATE.in_call = True
        try:
            with explain_system_errors():
                yield
        finally:
            _THREAD_STATE.in_call = False


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    """Log at the INFO level to stderr within the block, unless the caller has set a level or a handler."""
    with ExitStack() as cleanup:
        cleanup.callback(log.setLevel, log.level)
        log.setLevel(log.level or logging.INFO)
        if not log.hasHandlers():
            handler = stderr_handler()
            log.addHandler(handler)
            cleanup.callback(log.removeHandler, handler)
        yield


@contextmanager
def _preserving_process_state() -> Iterator[None]:
    """Undo what the block does to the environment, torch's random state and the process group.

    A process group of several ranks is kept, for the next call.
    """
    with ExitStack() as cleanup:
        for name in _RANK_VARIABLES:
            if name not in os.environ:  # if it stayed set, a child process would take itself for this rank
                cleanup.callback(os.environ.pop, name, None)
        cleanup.callback(torch.set_rng_state, torch.get_rng_state())
        if not dist.is_initialized():
            cleanup.callback(_end_single_rank_group)
        cleanup.callback(gc.collect)  # DeepSpeed's engine has reference cycles, which keep its tensors alive
        yield


def _end_single_rank_group() -> None:
    if dist.is_initialized() and dist.get_world_size() == 1:
        end_process_group()
