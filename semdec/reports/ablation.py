"""`semdec ablate`: the runs of a grid of settings."""

import itertools
from pathlib import Path
from urllib.parse import quote

from semdec.batches.fitting import fitted
from semdec.config import Config
from semdec.errors import SemdecError
from semdec.saved.model_folder import LATEST, info_if_whole
from semdec.schema import defining_settings
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split


def variations(vary: list[str]) -> dict[str, list[str]]:
    """Each run's folder name and its own flags, from `SETTING=VALUE,VALUE` arguments."""
    choices = {}
    for argument in vary:
        setting, _, values = argument.partition("=")
        if setting not in defining_settings(Config()) or not values or setting in choices:
            raise SemdecError(
                f"--vary {argument} does not name a new setting that defines a run, with its values.",
                "Write it like --vary model.conditioning=both,none --vary train.seed=0,1,2.",
            )
        choices[setting] = [f"{setting}={value}" for value in values.split(",")]
    return {quote(",".join(run), "=,"): [f"--{flag}" for flag in run] for run in itertools.product(*choices.values())}


def is_finished(config: Config) -> bool:
    split = Split(config.data, Manifest.read(config.data), "train")
    steps = fitted(config, split).train.total_steps(len(split))
    info = info_if_whole(Path(config.out) / LATEST)
    return info is not None and info.step == steps
