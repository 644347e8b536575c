"""`semdec ablate`: a run for each combination of some settings' values."""

from itertools import product
from pathlib import Path
from urllib.parse import quote

from semdec.config import Config
from semdec.errors import SemdecError
from semdec.saved.model_folder import LATEST, model_step
from semdec.schema import defining_settings
from semdec.shards.manifest import Manifest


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
    return {quote(",".join(run), "=,"): [f"--{flag}" for flag in run] for run in product(*choices.values())}


def is_finished(config: Config) -> bool:
    steps = config.train.total_steps(sum(Manifest.read(config.data).shards["train"].values()))
    return model_step(Path(config.out) / LATEST) == steps
