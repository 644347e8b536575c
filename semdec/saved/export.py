"""`semdec export`: a model folder with its encoder and its table inside, which opens with no network."""

import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save

from semdec.encoders.base import Outputs
from semdec.encoders.kinds import open_encoder
from semdec.errors import SemdecError
from semdec.frozen.hub import Pretrained
from semdec.frozen.pretrained_vocabulary import load_embedding_matrix
from semdec.frozen.revisions import adapter_of, mark_as_copy
from semdec.saved.model_folder import ModelFolder
from semdec.shards.manifest import EMBEDDING_FILE

# No pickled weights, and none of the checkpoints and logs that may lie in the folder of a model.
_FILES = "*.json", "*.safetensors", "*.py", "*.jinja", "*.model", "vocab*", "merges.txt", "README.md", "LICENSE*"
_MODULES = "[0-9]*_*/*.json", "[0-9]*_*/*.safetensors"  # of sentence-transformers


def export(model: ModelFolder, out: Path, trust_remote_code: bool) -> int:
    """The folder appears when it is whole. Returns its bytes."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise SemdecError(f"{out} exists.", "Name a folder that is new or empty.")
    info = model.info.encoder
    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{out.name}.", out.absolute().parent) as beside:
        model.copy_to(folder := Path(beside, "model"))
        if info.name:
            encoder = Pretrained.recorded(info, model.path, trust_remote_code)
            _check_stands_alone(encoder)
            open_encoder(
                model.encoder_record(trust_remote_code), Outputs(), torch.device("cpu")
            ).load()  # which fetches what it needs
            _copy(encoder.folder(), folder / "encoder")
            mark_as_copy(folder / "encoder", info.revision)
        if info.vocabulary:
            embedding_matrix = load_embedding_matrix(
                Pretrained.recorded(info.vocabulary, model.path, trust_remote_code)
            )
            (folder / "vocabulary").mkdir()
            (folder / "vocabulary" / EMBEDDING_FILE).write_bytes(save({"table": embedding_matrix.contiguous()}))
            mark_as_copy(folder / "vocabulary", info.vocabulary.revision)
        folder.replace(out)
    return sum(file.stat().st_size for file in out.rglob("*") if file.is_file())


def _check_stands_alone(encoder: Pretrained) -> None:
    if encoder.has_external_code or adapter_of(Path(encoder.name)):
        raise SemdecError(
            f"{encoder.name} takes code or weights from another model, so a copy of it would still need that one.",
            "Copy model/ together with HF_HOME, and set HF_HUB_OFFLINE=1 there.",
        )


def _copy(source: Path, target: Path) -> None:
    for file in {file for pattern in (*_FILES, *_MODULES) for file in source.glob(pattern) if file.is_file()}:
        (copy := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
