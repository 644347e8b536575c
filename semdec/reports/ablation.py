"""`semdec ablate`: the runs of a grid of settings."""

import itertools
from pathlib import Path
from urllib.parse import quote

from semdec.batches.fitting import fitted
from semdec.batches.mixture import Mixture
from semdec.config import Config
from semdec.errors import SemdecError
from semdec.saved.checkpoint import newest_whole
from semdec.saved.model_folder import LATEST, info_if_whole
from semdec.schema import defining_settings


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
    data, run = Mixture(config), Path(config.out)
    if not (info := info_if_whole(run / LATEST)):
        return False
    if info.step == fitted(config, data).train.total_steps(data.epoch):
        return True
    header = newest_whole(run)[0] if config.train.patience else None
    return header is not None and header.progress.has_stalled(config.train) and bool(info.best)
