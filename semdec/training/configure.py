"""A run's settings, in layers: presets, the run that it starts from, files, and flags."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from semdec.errors import SemdecError
from semdec.settings.flags import check_known, converted, flags_of, flattened, from_values
from semdec.settings.run import Config

PRESETS = "small", "base"
_INHERITED = "model.", "y_encoder.", "train.infonce_weight"
"""What `init_from` takes from the other run, in place of the defaults or a preset's."""
_SECTIONS = "train", "model", "y_encoder", "wandb", "cluster"


def layered(flags: Mapping[str, Any], others: Collection[str] = ()) -> dict[str, Any]:
    """These flags over the presets and files in their `config`, which may set a run's flags and these `others`."""
    layers = [
        layer for name in converted("config", list[str] | None, flags.get("config")) or () for layer in _read(name)
    ]
    starts_from_a_run = any(own.get("init_from") for own in (flags, *(own for _, own in layers)))
    values: dict[str, Any] = {}
    for name, own in layers:
        if converted("trust_remote_code", bool, own.pop("trust_remote_code", False)):
            raise SemdecError(f"{name} sets trust_remote_code, which no file may.", "Pass it as a flag.")
        check_known(own, [*flags_of(Config), *others], f" in {name}")
        gives_way = _INHERITED if starts_from_a_run and name in PRESETS else ()
        values |= {flag: value for flag, value in own.items() if value is None or not flag.startswith(gives_way)}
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
    theirs = own.config if own else ModelFolder(Path(start)).info.config
    kept = {name: x for name, x in flattened(asdict(theirs)).items() if name.startswith(_INHERITED)}
    if not own:  # new rows may have longer texts
        del kept["model.pace"]
    if theirs.model.copies and not own:  # one from before this setting has no spans
        kept["model.spans"] = theirs.model.has_match_features
    return from_values(Config, kept | dict(values))


def deepspeed_file(values: Mapping[str, Any]) -> Path | None:
    name = converted("deepspeed", str | None, values.get("deepspeed"))
    return Path(name) if name else None


def _read(name: str) -> list[tuple[str, dict[str, Any]]]:
    """Its name and its flags, after those of the preset that it may build on, as `config: small`."""
    path = files("semdec.settings") / f"{name}.yaml" if name in PRESETS else Path(name).expanduser()
    try:
        document = yaml.compose(path.read_bytes(), yaml.SafeLoader)
        pairs = list(_flags(document)) if document else []
    except (OSError, yaml.YAMLError, RecursionError) as error:
        remedy = f"Pass a YAML file with the flags as nested keys, or a preset: {' or '.join(PRESETS)}."
        raise SemdecError(f"cannot read --config {name}: {' '.join(str(error).split())}.", remedy) from error
    if twice := [flag for flag, times in Counter(flag for flag, _ in pairs).items() if times > 1]:
        raise SemdecError(f"{name} sets {twice[0]} twice.", "Remove one of them.")
    if (preset := (values := dict(pairs)).pop("config", None)) not in (None, *PRESETS):
        raise SemdecError(f"{name} builds on {preset!r}, which is no preset.", "Pass each file as a --config.")
    return [*(_read(preset) if preset else ()), (name, values)]


def _flags(node: yaml.Node, section: str = "") -> Iterator[tuple[str, Any]]:
    """As texts, like a command line's. YAML's own types would turn the folder 1.10 into 1.1."""
    if not isinstance(node, yaml.MappingNode):
        raise yaml.YAMLError(f"{section.rstrip('.') or 'it'} is not a YAML mapping")
    for key, value in node.value:
        name, is_section = f"{section}{_text(key)}", isinstance(value, yaml.MappingNode) and not section
        if is_section or name in _SECTIONS:
            yield from () if value.tag.endswith(":null") else _flags(value, f"{name}.")
        else:
            yield name, list(map(_text, value.value)) if isinstance(value, yaml.SequenceNode) else _text(value)


def _text(node: yaml.Node) -> str | None:
    if not isinstance(node, yaml.ScalarNode) or "python" in node.tag:
        raise yaml.YAMLError(f"line {node.start_mark.line + 1} has no plain value")
    return None if node.tag.endswith(":null") else node.value
