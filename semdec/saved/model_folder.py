"""The `model/` folder: a trained model that opens without DeepSpeed and without the shards."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from semdec.config import Config
from semdec.errors import SemdecError, check_format, summary
from semdec.files import write_atomically
from semdec.frozen.tokens import Tokenizers
from semdec.frozen.vocabulary import Vocabulary
from semdec.models.joint import JointModel
from semdec.saved.checkpoint import (
    Validation,
    checkpoint_path,
    newest_whole,
    read_checkpoint,
    saved_steps,
    write_tensors,
)
from semdec.saved.model_card import model_card
from semdec.schema import from_dict, stored
from semdec.shards.manifest import EncoderInfo, Manifest, TextFormat

FORMAT_VERSION = 2
CONFIG, WEIGHTS = "config.json", "model.safetensors"
LATEST, BEST = "model", "model-best"
"""The two model folders in a run's."""


@dataclass(frozen=True)
class ModelInfo:
    config: Config
    encoder: EncoderInfo
    text: TextFormat
    fingerprint: str
    step: int


def write_model(
    folder: Path, info: ModelInfo, validation: Validation | None, weights: dict[str, Tensor], tokenizers: Tokenizers
) -> None:
    """The weights have their gains folded in."""
    version = {"model_type": "semdec", "format_version": info.encoder.format_version}
    files: dict[str, bytes | str] = {
        **tokenizers.files(),
        "tokenizer_config.json": json.dumps(_tokenizer_config(tokenizers, info.text), indent=2),
        "README.md": model_card(info.config, info.encoder, info.fingerprint, info.step, validation),
        CONFIG: json.dumps(version | stored(info), indent=2),
    }
    folder.mkdir(exist_ok=True)
    write_tensors(folder / WEIGHTS, weights, {"format": "pt"})
    for name, content in files.items():
        write_atomically(folder / name, content)


def _tokenizer_config(tokenizers: Tokenizers, text: TextFormat) -> dict[str, object]:
    """What `AutoTokenizer` needs beside tokenizer.json. semdec itself does not read it."""
    token = tokenizers.main.id_to_token
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": token(text.bos_id),
        "eos_token": token(text.eos_id),
        "model_max_length": text.max_source_tokens,
    }


def _find_model(path: Path) -> Path:
    """The model folder of a run's folder, or `path` if it is one itself."""
    for folder in (path / LATEST, path):
        if (folder / CONFIG).is_file():
            return folder
    raise SemdecError(f"{path} holds no trained model.", "Name the --out folder of a run that has saved once.")


def model_step(folder: Path) -> int:
    """The step of its weights, or 0 if that cannot be read."""
    try:
        return int(json.loads((folder / CONFIG).read_bytes())["step"])
    except (OSError, ValueError, KeyError, TypeError):
        return 0


class ModelFolder:
    """Opened by its own path or its run's. The weights are read only by `load`."""

    def __init__(self, path: Path) -> None:
        self.path = _find_model(path)
        with self._damage_explained():
            values = json.loads((self.path / CONFIG).read_bytes())
            check_format(values["format_version"], FORMAT_VERSION, self.path)
            values = {key: value for key, value in values.items() if key not in ("model_type", "format_version")}
            self.info = from_dict(ModelInfo, values, self.path / CONFIG)
        self.tokenizers = Tokenizers.read(self.path)
        self.vocabulary = Vocabulary(self.tokenizers.main, self.info.text)

    def load(self, best: bool, device: torch.device) -> JointModel:
        """With `best`, take the weights of the run's best checkpoint."""
        with self._damage_explained():
            with torch.device("meta"):
                model = JointModel(self.info.config, self.info.encoder.shape, self.info.text.max_target_tokens)
            model.load_weights(_best_weights(self.path.parent) if best else load_file(self.path / WEIGHTS))
        return model.to(device).eval().requires_grad_(False)

    def check_suits(self, data: str, manifest: Manifest) -> None:
        """Refuse shards whose ids or features mean something else to this model."""
        info, ours, theirs = self.info, self.tokenizers, Tokenizers.of_shards(data, manifest)
        mismatches = {
            "another encoder": manifest.encoder.revision != info.encoder.revision,
            "another --pooling": manifest.encoder.pooling != info.encoder.pooling,
            "another --layer": manifest.encoder.layer != info.encoder.layer,
            "another --prefix": manifest.encoder.prefix != info.encoder.prefix,
            "another tokenizer": theirs.main.get_vocab() != ours.main.get_vocab(),
            "another BPE for the Y-Encoder": info.config.aligns and theirs.y.get_vocab() != ours.y.get_vocab(),
            "a larger --max_target_tokens": manifest.text.max_target_tokens > info.text.max_target_tokens,
        }
        if found := [name for name, differs in mismatches.items() if differs]:
            raise SemdecError(
                f"{data} was built with {' and '.join(found)} than the model's shards.",
                f"Build it with `--like {info.config.data}`.",
            )

    @contextmanager
    def _damage_explained(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
            raise SemdecError(
                f"{self.path} is damaged, or is not a semdec model: {summary(error)}.",
                "Run its training command again, which rewrites it from the last checkpoint.",
            ) from error


def _best_weights(run: Path) -> dict[str, Tensor]:
    newest, _ = newest_whole(run)
    best = newest.progress.best if newest else None
    if not best or best.step not in saved_steps(run):
        raise SemdecError(f"{run} has no checkpoint with a validation loss.", "Leave out --best.")
    header, state = read_checkpoint(checkpoint_path(run, best.step))
    return header.gains.fold(state.weights)
