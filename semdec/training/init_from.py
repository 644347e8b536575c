"""`--init_from`: a new run that starts from the weights of another."""

import logging
from pathlib import Path

import torch

from semdec.config import Config
from semdec.data.manifest import Manifest
from semdec.errors import SemdecError
from semdec.models.joint import JointModel
from semdec.saved.model_folder import check_suits, read_model

log = logging.getLogger("semdec")

_SIZES = "model.d_model", "model.nhead", "model.num_decoder_layers", "model.dim_feedforward"
_Y_SIZES = "y_encoder.hidden_dim", "y_encoder.embed_dim", "y_encoder.num_heads", "y_encoder.num_blocks"


def start_from(path: str, model: JointModel, config: Config, manifest: Manifest) -> None:
    """Parts of `model` that the other run lacks keep their random ones."""
    theirs, info, tokenizers = read_model(Path(path), best=False, device=torch.device("cpu"))
    check_suits(config.data, manifest, info, tokenizers)
    then, now = info.config.defining_settings(), config.defining_settings()
    sizes = [flag for flag in now if flag in _SIZES or (flag in _Y_SIZES and config.aligns and info.config.aligns)]
    if changed := [f"--{flag} {then[flag]}" for flag in sizes if then[flag] != now[flag]]:
        raise SemdecError(f"--init_from {path} has other sizes.", f"Pass {' '.join(changed)}.")
    weights, gains = theirs.state_dict(), model.gains()
    weights["pos_embed.weight"] = weights["pos_embed.weight"][: manifest.text.max_target_tokens]
    unfolded = {name: weight / gains.get(name, 1) for name, weight in weights.items()}
    fresh = {name.split(".")[0] for name in model.load_state_dict(unfolded, strict=False).missing_keys}
    log.info(
        f"Starting from {path} at its step {info.step}" + (f", with new {', '.join(sorted(fresh))}." if fresh else ".")
    )
