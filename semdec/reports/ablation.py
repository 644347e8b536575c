"""`semdec ablate`: the runs of a grid of settings."""

import gc
import itertools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

from semdec.batches.auto_settings import resolve_config
from semdec.batches.mixture import Mixture
from semdec.cluster.stopping import StopRequest
from semdec.errors import SemdecError
from semdec.saved.checkpoint import newest_whole
from semdec.saved.model_folder import LATEST, info_if_whole
from semdec.settings.run import Config
from semdec.settings.schema import defining_settings
from semdec.shards.manifest import Manifest
from semdec.training.configure import run_config
from semdec.training.loop import train

log = logging.getLogger("semdec")

_LENGTHS = {"train.steps", "train.epochs"}


def variations(values: Mapping[str, Any], vary: list[str]) -> list[Config]:
    """A run for each combination of these `SETTING=VALUE,VALUE`, in a folder of its own under `out`."""
    choices: dict[str, list[str]] = {}
    for argument in vary:
        setting, _, given = argument.partition("=")
        if (
            setting not in {*defining_settings(Config()), *_LENGTHS, "data", "model.spans", "model.ordered"}
            or not given
            or setting in choices
        ):
            raise SemdecError(
                f"--vary {argument} does not name a new setting that defines a run, with its values.",
                "Write it like --vary model.conditioning=both,none --vary train.seed=0,1,2.",
            )
        choices[setting] = list(dict.fromkeys(given.split(",")))
    if choices.keys() >= _LENGTHS:
        raise SemdecError("train.steps and train.epochs both set a run's length.", "Vary one of them.")
    shared, configs = {**values, **({"train.steps": None} if "train.epochs" in choices else {})}, []
    for combination in itertools.product(*choices.values()):
        own = dict(zip(choices, combination, strict=True))
        name = quote(",".join(f"{setting}={value}" for setting, value in own.items()), "=,")
        own = {setting: None if value == "null" else value for setting, value in own.items()}  # type: ignore[misc]
        configs.append(run_config(shared | own | {"out": f"{values.get('out', Config.out)}/{name}"}))
    for data in {config.data for config in configs}:  # or a mistyped one would show only after hours
        Manifest.read(data)
    return configs


def train_each(configs: list[Config], trust_remote_code: bool, stop: StopRequest) -> int:
    """Returns 0, or the signal that stopped one of them."""
    for config in configs:
        log.info(f"\n{config.out}")
        if stopped_by := train(config, None, trust_remote_code, stop):
            return stopped_by
        gc.collect()  # DeepSpeed's engine is full of cycles, and Python's own collections do not weigh tensors
    return 0


def is_finished(config: Config) -> bool:
    data, run = Mixture(config.data, config.mix, config.aligns), Path(config.out)
    if not (info := info_if_whole(run / LATEST)):
        return False
    if info.step == resolve_config(config, data).train.total_steps(data.epoch):
        return True
    header = newest_whole(run)[0] if config.train.patience else None
    return header is not None and header.progress.has_stalled(config.train) and bool(info.best)
