"""This module implements `--init_from`, which starts a new run from the weights of a trained model."""

import logging
from collections.abc import Set
from dataclasses import replace
from pathlib import Path

import torch

from semdec.errors import SemdecError
from semdec.models.joint import JointModel
from semdec.models.scaling import NO_SCALING, is_feature_norm
from semdec.saved.checkpoint import Header
from semdec.saved.model_folder import ModelFolder
from semdec.settings.run import Config
from semdec.settings.schema import defining_settings
from semdec.shards.manifest import Manifest

log = logging.getLogger("semdec")

_DECODER_SIZES = {"model.d_model", "model.nhead", "model.num_decoder_layers", "model.dim_feedforward", "model.block"}
_Y_ENCODER_SIZES = {"y_encoder.hidden_dim", "y_encoder.embed_dim", "y_encoder.num_heads", "y_encoder.num_blocks"}
_CTC_OUTPUT_LAYER = "ctc_head.output.weight", "ctc_head.output.bias"
_POSITION_EMBEDDINGS = "pos_embed.weight"


def load_initial_weights(model: JointModel, path: str, header: Header, manifest: Manifest) -> None:
    """Copy into `model` every weight that it has in common with the trained model at `path`.

    `model` keeps its feature norms, which are already fitted to the new data. The copied weights are rescaled so that
    they compute the same function under those norms as they did in the trained model.
    """
    folder = ModelFolder(Path(path))
    # The text format is left out of the check, because the new data may have longer targets.
    folder.check_compatible(header.config.data, replace(manifest, text=folder.info.text))
    _check_same_sizes(folder.info.config, header.config, path)
    trained_model = folder.load(torch.device("cpu"))

    new_state = model.weights() | model.constants()
    new_feature_norms = {name: tensor for name, tensor in new_state.items() if is_feature_norm(name)}
    trained_state = NO_SCALING.fold(trained_model.weights() | trained_model.constants()) | new_feature_norms
    copied = {name: tensor.data for name, tensor in trained_state.items() if name in new_state}

    # Positions beyond the trained model's longest target keep their random embeddings.
    trained_positions = copied[_POSITION_EMBEDDINGS][: manifest.text.max_target_tokens]
    new_positions = new_state[_POSITION_EMBEDDINGS].data[len(trained_positions) :]
    copied[_POSITION_EMBEDDINGS] = torch.cat([trained_positions, new_positions])

    if (new_head := model.decoder.ctc_head) and (trained_head := trained_model.decoder.ctc_head):
        # If the new texts need another number of outputs per frame, each starts as the trained one at its time.
        nearest = (
            torch.arange(new_head.outputs_per_frame) * trained_head.outputs_per_frame // new_head.outputs_per_frame
        )
        for name in _CTC_OUTPUT_LAYER:
            copied[name] = copied[name].unflatten(0, (trained_head.outputs_per_frame, -1))[nearest].flatten(0, 1)

    model.load_weights(new_state | header.scale_factors.unfold(copied))
    differences = _describe_differences(trained_model.weights().keys(), model.weights().keys())
    log.info(f"Starting from {path} at its step {folder.info.step}{differences}.")


def _check_same_sizes(trained: Config, requested: Config, path: str) -> None:
    """Raise if the two configs give different shapes to a module that both models have."""
    size_flags = _DECODER_SIZES
    if trained.has_aligner and requested.has_aligner:
        size_flags = _DECODER_SIZES | _Y_ENCODER_SIZES
    trained_settings = defining_settings(trained)
    required_flags = [
        f"--{flag} {trained_settings[flag]}"
        for flag, value in defining_settings(requested).items()
        if flag in size_flags and value != trained_settings[flag]
    ]
    if required_flags:
        raise SemdecError(f"--init_from {path} has other sizes.", f"Pass {' '.join(required_flags)}.")


def _describe_differences(trained_names: Set[str], new_names: Set[str]) -> str:
    """Name the modules whose parameters only one of the two models has, as clauses for the log message."""
    description = ""
    if added := new_names - trained_names:
        description += f", with new {_list_modules(added)}"
    if dropped := trained_names - new_names:
        description += f", without its {_list_modules(dropped)}"
    return description


def _list_modules(parameter_names: Set[str]) -> str:
    return ", ".join(sorted({name.split(".")[0] for name in parameter_names}))
