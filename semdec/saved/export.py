"""This module implements `semdec export`, which bundles a model with its pretrained parts for offline use."""

import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import save

from semdec.encoders.base import NeededOutputs
from semdec.encoders.kinds import open_encoder
from semdec.errors import SemdecError
from semdec.files import atomic_folder
from semdec.frozen.hub import Pretrained
from semdec.frozen.pretrained_vocabulary import load_embedding_matrix
from semdec.frozen.revisions import mark_as_copy, peft_adapter_config
from semdec.saved.model_files import CONFIG_FILE
from semdec.saved.model_folder import ModelFolder
from semdec.saved.trimming import trim_weights
from semdec.shards.manifest import EMBEDDING_FILE

# Only these files are copied from the encoder's folder. That excludes pickled weights, checkpoints and logs.
_ENCODER_FILE_PATTERNS = (
    "*.json",
    "*.safetensors",
    "*.py",
    "*.jinja",
    "*.model",
    "vocab*",
    "merges.txt",
    "README.md",
    "LICENSE*",
    # sentence-transformers keeps its modules in subfolders such as 1_Pooling/.
    "[0-9]*_*/*.json",
    "[0-9]*_*/*.safetensors",
)


def export(model: ModelFolder, out: Path, trust_remote_code: bool) -> dict[str, int]:
    """Write a self-contained copy of the model to the folder `out`, atomically, and return the bytes of its parts.

    The copy includes the frozen encoder and the embedding matrix, so it loads without a network.
    """
    info = model.info.encoder
    with atomic_folder(out) as folder:
        _remove_unlocked_staging(out)
        model.copy_to(folder)
        if info.name:  # precomputed features have no model to copy
            encoder = Pretrained.recorded(info, model.path, trust_remote_code)
            _check_self_contained(encoder)
            # Loading the encoder downloads any of its files that are not in the cache yet.
            record = model.encoder_record(trust_remote_code)
            backbone = open_encoder(record, NeededOutputs(), torch.device("cpu")).load_all_layers()
            _copy_encoder_files(encoder.folder(), folder / "encoder")
            trim_weights(folder / "encoder", backbone.model)
            mark_as_copy(folder / "encoder", info.revision)
        if info.vocabulary:
            vocabulary = Pretrained.recorded(info.vocabulary, model.path, trust_remote_code)
            embedding_matrix = load_embedding_matrix(vocabulary)
            (folder / "vocabulary").mkdir()
            (folder / "vocabulary" / EMBEDDING_FILE).write_bytes(save({"table": embedding_matrix.contiguous()}))
            mark_as_copy(folder / "vocabulary", info.vocabulary.revision)
    parts = {
        "trained weights and tokenizers": out.glob("*"),
        "encoder": (out / "encoder").rglob("*"),
        "embedding matrix": (out / "vocabulary").rglob("*"),
    }
    return {name: sum(file.stat().st_size for file in files if file.is_file()) for name, files in parts.items()}


def _remove_unlocked_staging(out: Path) -> None:
    """Remove the folders `.NAME.XXXXXXXX.partial`, with only a model in them, that an earlier release has left."""
    staging_name = re.compile(rf"\.{re.escape(out.name)}\.\w{{8}}\.partial")
    for config_file in list(out.absolute().parent.glob(f".*.partial/model/{CONFIG_FILE}")):
        staging = config_file.parents[1]
        if staging_name.fullmatch(staging.name) and len(list(staging.iterdir())) == 1:
            shutil.rmtree(staging, ignore_errors=True)


def _check_self_contained(encoder: Pretrained) -> None:
    """Raise if the encoder uses code from another repository, or is an adapter on another model's weights."""
    if encoder.has_external_code or peft_adapter_config(Path(encoder.name)):
        raise SemdecError(
            f"{encoder.name} takes code or weights from another model, so a copy of it would still need that one.",
            "Copy model/ together with HF_HOME, and set HF_HUB_OFFLINE=1 there.",
        )


def _copy_encoder_files(encoder_folder: Path, destination: Path) -> None:
    files = {path for pattern in _ENCODER_FILE_PATTERNS for path in encoder_folder.glob(pattern) if path.is_file()}
    for file in files:
        copy = destination / file.relative_to(encoder_folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
