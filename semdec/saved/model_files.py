"""This module defines the format of a model folder, and reads and writes its files.

A model folder holds `config.json`, the weights, the tokenizers and a model card. It is meant for sharing, so it has no
absolute paths, and it loads without DeepSpeed and without the shards.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from torch import Tensor

from semdec.errors import SemdecError, check_format, first_line
from semdec.files import write_atomically
from semdec.frozen.tokens import TOKENIZER_FILES, Tokenizers
from semdec.saved.checkpoint import ValidationResult, compute_run_id
from semdec.saved.model_card import model_card
from semdec.saved.path_cache import anonymize_path
from semdec.saved.tensor_file import write_tensors
from semdec.saved.upgrade import upgrade_model_info, upgrade_model_weights
from semdec.settings.run import Config, WandbConfig
from semdec.settings.schema import ADDED, from_record, to_record
from semdec.settings.search_weights import SearchWeights
from semdec.shards.manifest import EncoderInfo, TextFormat

FORMAT_VERSION = 3
CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
MODEL_FILES = (CONFIG_FILE, WEIGHTS_FILE, *TOKENIZER_FILES, "tokenizer_config.json", "README.md")

# A pretrained model from a local folder is stored under one of these names in place of its absolute path. Each is also
# the subfolder in which `semdec export` puts a copy of that model.
LOCAL_ENCODER = "./encoder"
LOCAL_VOCABULARY = "./vocabulary"


@dataclass(frozen=True)
class ModelInfo:
    """A `ModelInfo` holds the contents of a model folder's `config.json`."""

    config: Config
    encoder: EncoderInfo
    text: TextFormat
    fingerprint: str
    """The fingerprint of the training data. See `MixtureFingerprint`."""
    step: int
    """The training step at which the weights were saved."""
    run: str | None = field(default=None, metadata=ADDED)
    """The id of the run that wrote the folder. The weights file has it too, so that a swapped file is detected."""
    best: bool | None = field(default=None, metadata=ADDED)
    """True if this step was chosen as the best in validation, and otherwise None."""
    ancestors: list[str] | None = field(default=None, metadata=ADDED)
    """The fingerprints of the data behind `--init_from`, or None if none were recorded. See `semdec.saved.lineage`."""
    search: SearchWeights | None = field(default=None, metadata=ADDED)
    """The weights that validation chose for a model with a CTC head."""
    guarded: bool = field(kw_only=True)
    """The stored switch behind both `caps_warmup` and `excludes_held_out`."""

    @property
    def caps_warmup(self) -> bool:
        """Whether the learning rate's warm-up was limited to a third of the run."""
        return self.guarded

    @property
    def excludes_held_out(self) -> bool:
        """Whether training on a mixture excluded the problems that any of its shard sets holds out for validation."""
        return self.guarded

    @property
    def search_weights(self) -> SearchWeights | None:
        """The joint search's weights, which are the defaults without validation, or None if the decoder answers."""
        weights = self.search or SearchWeights()
        return weights if self.config.model.has_ctc_head and weights.uses_ctc else None

    @property
    def run_id(self) -> str:
        """The id of the model's run, which is computed from the settings if the folder does not record it."""
        return self.run or compute_run_id(self.fingerprint, self.config)


class ModelConfigFile(NamedTuple):
    """The parsed contents of a model folder's `config.json`."""

    info: ModelInfo
    shard_paths: list[str]
    """The paths to search for the model's shards, besides `info.config.data` and the path cache."""


def write_model(
    folder: Path,
    info: ModelInfo,
    validation: ValidationResult | None,
    weights: dict[str, Tensor],
    tokenizers: Tokenizers,
) -> None:
    """Write a model folder. `weights` must have their scale factors and feature norms folded in."""
    info = replace(info, config=_anonymize_config(info.config), encoder=_anonymize_encoder(info.encoder))
    if not info.config.has_aligner:
        # The Y-Encoder's vocabulary consists of words from the user's data, so it is left out unless it is needed.
        tokenizers = Tokenizers(tokenizers.main, Tokenizer(BPE()), tokenizers.source)
    files: dict[str, bytes | str] = {
        **tokenizers.files(),
        "tokenizer_config.json": json.dumps(_tokenizer_config(tokenizers, info.text), indent=2),
        "README.md": model_card(info.config, info.encoder, info.fingerprint, info.step, validation),
        CONFIG_FILE: json.dumps(
            {"model_type": "semdec", "format_version": FORMAT_VERSION, **to_record(info)}, indent=2
        ),
    }
    folder.mkdir(exist_ok=True)
    write_tensors(folder / WEIGHTS_FILE, weights, {"format": "pt", "run": info.run or ""})
    for name, content in files.items():
        write_atomically(folder / name, content)


def read_config_file(folder: Path) -> ModelConfigFile:
    """Read the `config.json` of a model folder in any supported format."""
    with explain_damage(folder):
        values = json.loads((folder / CONFIG_FILE).read_bytes())
        check_format(values["format_version"], FORMAT_VERSION, folder)
        del values["format_version"]
        values.pop("model_type", None)
        upgraded = upgrade_model_info(values)
        return ModelConfigFile(from_record(ModelInfo, upgraded.values, folder / CONFIG_FILE), upgraded.shard_paths)


def try_read_model_info(folder: Path) -> ModelInfo | None:
    """Return a model folder's `ModelInfo`, or None if its `config.json` is missing or unreadable."""
    try:
        return read_config_file(folder).info
    except (OSError, SemdecError):
        return None


def read_weights(folder: Path, info: ModelInfo) -> dict[str, Tensor]:
    """Read the weights of a model folder in any supported format, and check that they belong to its run."""
    path = folder / WEIGHTS_FILE
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    if info.run is not None and info.run != metadata.get("run"):
        raise SemdecError(
            f"{path} is not the file that this model's run wrote.",
            "Run its training command again to restore it. To use a checkpoint, name that file itself.",
        )
    return upgrade_model_weights(load_file(path))


@contextmanager
def explain_damage(folder: Path) -> Iterator[None]:
    """Turn the errors that a damaged model folder causes into a `SemdecError`."""
    try:
        yield
    except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise SemdecError(
            f"{folder} is damaged, or is not a semdec model: {first_line(error)}.",
            "Run its training command again, which rewrites it from its checkpoint.",
        ) from error


def _anonymize_config(config: Config) -> Config:
    """Remove the paths and the wandb project, which reveal details of the machine or its user."""
    return replace(
        config,
        data=anonymize_path(config.data),
        out=anonymize_path(config.out),
        init_from=config.init_from and anonymize_path(config.init_from),
        mix=config.mix and [anonymize_path(argument) for argument in config.mix],
        wandb=WandbConfig(),
    )


def _anonymize_encoder(encoder: EncoderInfo) -> EncoderInfo:
    """Replace the absolute paths of local pretrained models with `LOCAL_ENCODER` and `LOCAL_VOCABULARY`."""
    if Path(encoder.name).is_absolute():
        encoder = replace(encoder, name=LOCAL_ENCODER)
    if encoder.vocabulary and Path(encoder.vocabulary.name).is_absolute():
        encoder = replace(encoder, vocabulary=replace(encoder.vocabulary, name=LOCAL_VOCABULARY))
    return encoder


def _tokenizer_config(tokenizers: Tokenizers, text: TextFormat) -> dict[str, object]:
    """Return the settings that `AutoTokenizer` needs beside `tokenizer.json`. semdec itself does not read them."""
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": tokenizers.main.id_to_token(text.bos_id),
        "eos_token": tokenizers.main.id_to_token(text.eos_id),
        "model_max_length": text.max_source_tokens,
    }
