"""`--init_from`: a new run that starts from the weights of another."""

import logging
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor

from semdec.config import Config
from semdec.data.manifest import Manifest
from semdec.errors import SemdecError
from semdec.saved.model_folder import ModelFolder
from semdec.schema import defining_settings

log = logging.getLogger("semdec")

_SIZES = "model.d_model", "model.nhead", "model.num_decoder_layers", "model.dim_feedforward"
_Y_SIZES = "y_encoder.hidden_dim", "y_encoder.embed_dim", "y_encoder.num_heads", "y_encoder.num_blocks"


def initial_weights(path: str, wanted: Collection[str], config: Config, manifest: Manifest) -> dict[str, Tensor]:
    """Those of the `wanted` weights that the other run has, with its gains folded in."""
    folder = ModelFolder(Path(path))
    folder.check_suits(config.data, manifest)
    info = folder.info
    then, now = defining_settings(info.config), defining_settings(config)
    sizes = [flag for flag in now if flag in _SIZES or (flag in _Y_SIZES and config.aligns and info.config.aligns)]
    if changed := [f"--{flag} {then[flag]}" for flag in sizes if then[flag] != now[flag]]:
        raise SemdecError(f"--init_from {path} has other sizes.", f"Pass {' '.join(changed)}.")
    theirs = folder.load(best=False, device=torch.device("cpu")).weights()
    weights = {name: weight.data for name, weight in theirs.items() if name in wanted}
    weights["pos_embed.weight"] = weights["pos_embed.weight"][: manifest.text.max_target_tokens]
    changes = {"with new": set(wanted) - theirs.keys(), "without its": theirs.keys() - set(wanted)}
    parts = {change: sorted({name.split(".")[0] for name in names}) for change, names in changes.items() if names}
    notes = "".join(f", {change} {', '.join(names)}" for change, names in parts.items())
    log.info(f"Starting from {path} at its step {info.step}{notes}.")
    return weights
