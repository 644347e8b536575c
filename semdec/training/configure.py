"""This module builds a run's `Config` from several layers of settings.

From the lowest priority to the highest, the layers are the defaults, the presets and `--config` files in the order
given, and the flags. With `--init_from`, the trained model's settings replace those of the defaults and the presets.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from semdec.errors import SemdecError
from semdec.settings.flags import check_known_flags, convert_flag, flags_of, flatten_sections, from_flags
from semdec.settings.run import Config

PRESETS = "small", "base"
_INHERITED_PREFIXES = "model.", "y_encoder.", "train.infonce_weight", "train.ctc_weight"
"""The flags with these prefixes default to the values of the model that `--init_from` names."""
_SECTIONS = "train", "model", "y_encoder", "wandb", "cluster"


class _ConfigFile(NamedTuple):
    """A preset or a `--config` file, with the flags that it sets."""

    name: str
    """The name of a preset, or the path of a YAML file."""
    values: dict[str, Any]
    """The file's settings by flag name, such as `train.lr`."""


def merge_config_layers(flags: Mapping[str, Any], extra_flags: Collection[str] = ()) -> dict[str, Any]:
    """Merge `flags` over the presets and YAML files that `flags["config"]` names, and return the values by flag name.

    A file may set any field of `Config`, and also the flags that are listed in `extra_flags`.
    """
    names = convert_flag("config", list[str] | None, flags.get("config")) or []
    config_files = [file for name in names for file in _read_with_preset(name)]
    has_init_from = flags.get("init_from") or any(file.values.get("init_from") for file in config_files)

    merged: dict[str, Any] = {}
    for name, values in config_files:
        if convert_flag("trust_remote_code", bool, values.pop("trust_remote_code", False)):
            raise SemdecError(f"{name} sets trust_remote_code, which no file may.", "Pass it as a flag.")
        check_known_flags(values, [*flags_of(Config), *extra_flags], f" in {name}")
        if has_init_from and name in PRESETS:
            # A preset's null still applies, so that an automatic setting such as dropout is chosen for the new run.
            values = {flag: value for flag, value in values.items() if value is None or not _is_inherited(flag)}
        merged |= values
    if "train.epochs" in flags:
        merged["train.steps"] = None  # Otherwise a file's `steps` would take precedence over the flag.
    return merged | dict(flags)


def build_run_config(values: Mapping[str, Any]) -> Config:
    """Build a `Config` from values by flag name. With `init_from`, the model's settings are inherited by default."""
    init_from = convert_flag("init_from", str | None, values.get("init_from"))
    if not init_from:
        return from_flags(Config, values)
    run = Path(convert_flag("out", str, values.get("out", Config.out)))
    return from_flags(Config, _inherited_settings(Path(init_from), run) | dict(values))


def deepspeed_file(values: Mapping[str, Any]) -> Path | None:
    name = convert_flag("deepspeed", str | None, values.get("deepspeed"))
    return Path(name) if name else None


def _inherited_settings(init_from: Path, run: Path) -> dict[str, Any]:
    """Return the settings, by flag name, that the run inherits from the model at `init_from`.

    Once the run has a checkpoint, they are loaded from there, so that resuming does not need that model.
    """
    # These modules import torch, which the command line loads only after it has parsed its arguments.
    from semdec.saved.checkpoint import newest_intact_checkpoint
    from semdec.saved.model_folder import ModelFolder

    header, _ = newest_intact_checkpoint(run)
    if header:
        return _inheritable_settings(header.config)

    trained = ModelFolder(init_from).info.config
    settings = _inheritable_settings(trained)
    if trained.model.has_copy_head:
        # A stored None means off, whereas passing None on would ask for an automatic choice.
        settings["model.spans"] = trained.model.has_match_features
    return settings


def _inheritable_settings(config: Config) -> dict[str, Any]:
    settings = {flag: value for flag, value in flatten_sections(asdict(config)).items() if _is_inherited(flag)}
    del settings["model.pace"]  # This limits an answer's length, and the run's data may have longer targets.
    for flag in ("model.ctc_outputs", "model.clip_frames", "model.noise_gate"):  # These follow from the run's data.
        del settings[flag]
    return settings


def _is_inherited(flag: str) -> bool:
    return flag.startswith(_INHERITED_PREFIXES)


def _read_with_preset(name: str) -> list[_ConfigFile]:
    """Read a preset or a YAML file. If it extends a preset, as with `config: small`, that preset comes first."""
    values = _read_yaml(name)
    preset = values.pop("config", None)
    if preset is None:
        return [_ConfigFile(name, values)]
    if preset not in PRESETS:
        raise SemdecError(f"{name} builds on {preset!r}, which is no preset.", "Pass each file as a --config.")
    return [*_read_with_preset(preset), _ConfigFile(name, values)]


def _read_yaml(name: str) -> dict[str, Any]:
    """Return the settings of a preset or a YAML file by flag name."""
    path = files("semdec.settings") / f"{name}.yaml" if name in PRESETS else Path(name).expanduser()
    try:
        document = yaml.compose(path.read_bytes(), yaml.SafeLoader)
        pairs = list(_flatten_mapping(document)) if document else []
    except (OSError, yaml.YAMLError, RecursionError) as error:
        message = " ".join(str(error).split())
        raise SemdecError(
            f"cannot read --config {name}: {message}.",
            f"Pass a YAML file with the flags as nested keys, or a preset: {' or '.join(PRESETS)}.",
        ) from error
    for flag, count in Counter(flag for flag, _ in pairs).items():
        if count > 1:
            raise SemdecError(f"{name} sets {flag} twice.", "Remove one of them.")
    return dict(pairs)


def _flatten_mapping(node: yaml.Node, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the flag name and the value of each setting in a YAML mapping.

    The values stay strings, as on a command line. YAML's types would turn a folder named 1.10 into the number 1.1.
    """
    if not isinstance(node, yaml.MappingNode):
        raise yaml.YAMLError(f"{prefix.rstrip('.') or 'it'} is not a YAML mapping")
    for key, value in node.value:
        name = f"{prefix}{_scalar_text(key)}"
        is_top_level_mapping = not prefix and isinstance(value, yaml.MappingNode)
        if is_top_level_mapping or name in _SECTIONS:
            if not _is_null(value):
                yield from _flatten_mapping(value, f"{name}.")
        elif isinstance(value, yaml.SequenceNode):
            yield name, [_scalar_text(item) for item in value.value]
        else:
            yield name, _scalar_text(value)


def _scalar_text(node: yaml.Node) -> str | None:
    if not isinstance(node, yaml.ScalarNode) or "python" in node.tag:
        raise yaml.YAMLError(f"line {node.start_mark.line + 1} has no plain value")
    return None if _is_null(node) else node.value


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")
