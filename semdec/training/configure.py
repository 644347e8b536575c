"""A run's settings, in layers: those of the run that it starts from, then presets and files, then flags."""

from collections.abc import Collection, Mapping
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from semdec.errors import SemdecError
from semdec.settings.flags import check_known, converted, flags_of, flattened, from_values
from semdec.settings.run import Config

PRESETS = "small", "base"


def layered(flags: Mapping[str, Any], others: Collection[str] = ()) -> dict[str, Any]:
    """These flags over the presets and files in their `config`, which may set a run's flags and these `others`."""
    values, known = dict[str, Any](), [*flags_of(Config), *others]
    for name in converted("config", list[str] | None, flags.get("config")) or ():
        own = {key: value for key, value in _read(name).items() if value is not None or key in known}
        if own.pop("trust_remote_code", False):
            raise SemdecError(f"{name} sets trust_remote_code, which no file may.", "Pass it as a flag.")
        check_known(own, known, f" in {name}")
        values |= own
    if "train.epochs" in flags:  # which a file's steps would beat
        values["train.steps"] = None
    return values | dict(flags)


def run_config(values: Mapping[str, Any]) -> Config:
    """With `init_from`, the model's settings default to that run's, and on a resume to the run's own."""
    if not (start := converted("init_from", str | None, values.get("init_from"))):
        return from_values(Config, values)

    from semdec.saved.checkpoint import newest_whole
    from semdec.saved.model_folder import ModelFolder

    own, _ = newest_whole(Path(converted("out", str, values.get("out", Config.out))))
    theirs = flattened(asdict(own.config if own else ModelFolder(Path(start)).info.config))
    kept = {name: x for name, x in theirs.items() if name.startswith(("model.", "y_encoder.", "train.infonce_weight"))}
    return from_values(Config, kept | dict(values))


def deepspeed_file(values: Mapping[str, Any]) -> Path | None:
    name = converted("deepspeed", str | None, values.get("deepspeed"))
    return Path(name) if name else None


def _read(name: str) -> dict[str, Any]:
    """A file may name the preset that it builds on, as `config: small`."""
    path = files("semdec.settings") / f"{name}.yaml" if name in PRESETS else Path(name).expanduser()
    try:
        values = flattened(yaml.safe_load(path.read_bytes()) or {})
    except (OSError, yaml.YAMLError, AttributeError, RecursionError) as error:
        cause = "it is not a YAML mapping" if isinstance(error, AttributeError) else " ".join(str(error).split())
        remedy = f"Pass a YAML file with the flags as nested keys, or a preset: {' or '.join(PRESETS)}."
        raise SemdecError(f"cannot read --config {name}: {cause}.", remedy) from error
    if (preset := values.pop("config", None)) not in (None, *PRESETS):
        raise SemdecError(f"{name} builds on {preset!r}, which is no preset.", "Pass each file as a --config.")
    return (_read(preset) if preset else {}) | values
