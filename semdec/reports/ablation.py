"""`semdec ablate` trains one run for each combination in a grid of settings."""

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
from semdec.saved.checkpoint import newest_intact_checkpoint
from semdec.saved.model_files import try_read_model_info
from semdec.saved.model_folder import LATEST_MODEL
from semdec.settings.run import Config
from semdec.settings.schema import defining_settings
from semdec.shards.layer_view import choose_stored_layers
from semdec.shards.manifest import Manifest
from semdec.training.configure import build_run_config
from semdec.training.loop import train

log = logging.getLogger("semdec")

_RUN_LENGTH_SETTINGS = {"train.steps", "train.epochs"}


def grid_configs(values: Mapping[str, Any], vary: list[str]) -> list[Config]:
    """Return a config for each point of the grid, with a separate run folder under `out`.

    `values` holds the settings that all runs share. Each item of `vary` has the form `SETTING=VALUE,VALUE`.
    """
    grid = _parse_grid(vary)
    base_values = dict(values)
    if "train.epochs" in grid:
        base_values["train.steps"] = None  # A number of steps would override the epochs.
    parent_folder = values.get("out", Config.out)

    configs = []
    for combination in itertools.product(*grid.values()):
        point = dict(zip(grid, combination, strict=True))
        folder_name = quote(",".join(f"{setting}={value}" for setting, value in point.items()), safe="=,")
        overrides = {setting: None if value == "null" else value for setting, value in point.items()}
        configs.append(build_run_config(base_values | overrides | {"out": f"{parent_folder}/{folder_name}"}))

    # Report a mistyped data folder or a layer that it lacks now, and not hours later when its run starts.
    for data_folder, layers in {(config.data, config.model.layers) for config in configs}:
        choose_stored_layers(Manifest.read(data_folder).encoder, layers)
    return configs


def _parse_grid(vary: list[str]) -> dict[str, list[str]]:
    """Parse the `--vary` arguments into the unique values of each setting."""
    allowed = {
        *defining_settings(Config()),
        *_RUN_LENGTH_SETTINGS,
        "data",
        "model.layers",
        "model.spans",
        "model.ordered",
        "model.ctc_outputs",
        "model.ctc_stride",
        "train.ctc_weight",
    }
    grid: dict[str, list[str]] = {}
    for argument in vary:
        setting, _, values = argument.partition("=")
        if setting not in allowed or not values or setting in grid:
            raise SemdecError(
                f"--vary {argument} does not name a new setting that defines a run, with its values.",
                "Write it like --vary model.conditioning=both,none --vary train.seed=0,1,2.",
            )
        grid[setting] = list(dict.fromkeys(values.split(",")))
    if _RUN_LENGTH_SETTINGS.issubset(grid):
        raise SemdecError("train.steps and train.epochs both set a run's length.", "Vary one of them.")
    return grid


def train_all(configs: list[Config], trust_remote_code: bool, stop: StopRequest) -> int:
    """Train or resume the runs in order. Return the number of the signal that stopped a run, or 0 if none did."""
    for config in configs:
        log.info(f"\n{config.out}")
        if stop_signal := train(config, None, trust_remote_code, stop):
            return stop_signal
        # DeepSpeed's engine has reference cycles, and the size of its tensors does not trigger Python's collector.
        gc.collect()
    return 0


def is_finished(config: Config) -> bool:
    """Return whether a run has saved its final model, either after its last step or after stopping early."""
    data = Mixture.of(config)
    run = Path(config.out)
    info = try_read_model_info(run / LATEST_MODEL)
    if not info:
        return False
    if info.step == resolve_config(config, data).train.total_steps(data.epoch_size):
        return True
    if not config.train.patience:
        return False
    header, _ = newest_intact_checkpoint(run)
    return header is not None and header.progress.should_stop_early(config.train) and bool(info.best)
