"""The `model/` folder: a trained model that opens without DeepSpeed and without the shards."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from semdec.config import Config, from_dict
from semdec.data.manifest import EncoderInfo, Manifest, TextFormat
from semdec.data.tokens import Tokenizers
from semdec.errors import SemdecError, check_format, summary
from semdec.files import write_atomically
from semdec.models.joint import JointModel
from semdec.saved.checkpoint import (
    Header,
    State,
    Validation,
    checkpoint_path,
    newest_whole,
    read_checkpoint,
    saved_steps,
)
from semdec.saved.model_card import model_card
from semdec.saved.tensors import write_tensors

FORMAT_VERSION = 1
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
    folder: Path,
    info: ModelInfo,
    validation: Validation | None,
    weights: dict[str, Tensor],
    gains: dict[str, float],
    tokenizers: Tokenizers,
) -> None:
    """The gains are folded in, so that the weights are those of plain linear layers."""
    folded = weights | {name: weights[name] * gain for name, gain in gains.items()}
    files: dict[str, bytes | str] = {
        **tokenizers.files(),
        "tokenizer_config.json": json.dumps(_tokenizer_config(tokenizers), indent=2),
        "README.md": model_card(info.config, info.encoder, info.fingerprint, info.step, validation),
        CONFIG: json.dumps({"model_type": "semdec", "format_version": FORMAT_VERSION, **asdict(info)}, indent=2),
    }
    folder.mkdir(exist_ok=True)
    write_tensors(folder / WEIGHTS, folded, {"format": "pt"})
    for name, content in files.items():
        write_atomically(folder / name, content)


def _tokenizer_config(tokenizers: Tokenizers) -> dict[str, object]:
    """What `AutoTokenizer` needs beside tokenizer.json. semdec itself does not read it."""
    text, token = tokenizers.text, tokenizers.main.id_to_token
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": token(text.bos_id),
        "eos_token": token(text.eos_id),
        "model_max_length": text.max_source_tokens,
    }


def find_model(path: Path) -> Path:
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


def read_model(path: Path, best: bool, device: torch.device) -> tuple[JointModel, ModelInfo, Tokenizers]:
    """With `best`, take the weights of the run's best checkpoint."""
    folder = find_model(path)
    try:
        values = json.loads((folder / CONFIG).read_bytes())
        check_format(values["format_version"], FORMAT_VERSION, folder)
        info = from_dict(ModelInfo, values)
        with torch.device("meta"):
            model = JointModel(info.config, info.encoder.shape, info.text.max_target_tokens)
        if best:
            header, state = _best_checkpoint(folder.parent)
            model.set_head_gain(header.head_gain)
        else:
            model.fold_gains()
        model.load_state_dict(state.weights if best else load_file(folder / WEIGHTS), assign=True)
    except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise SemdecError(
            f"{folder} is damaged, or is not a semdec model: {summary(error)}.",
            "Run its training command again, which rewrites it from the last checkpoint.",
        ) from error
    return model.to(device).eval().requires_grad_(False), info, Tokenizers.read(folder, info.text)


def check_suits(data: str, manifest: Manifest, info: ModelInfo, tokenizers: Tokenizers) -> None:
    """Refuse shards whose ids or features mean something else to this model."""
    theirs = Tokenizers.of_shards(data, manifest)
    mismatches = {
        "another encoder": manifest.encoder.revision != info.encoder.revision,
        "another --pooling": manifest.encoder.pooling != info.encoder.pooling,
        "another tokenizer": theirs.main.get_vocab() != tokenizers.main.get_vocab(),
        "another BPE for the Y-Encoder": info.config.aligns and theirs.y.get_vocab() != tokenizers.y.get_vocab(),
        "a larger --max_target_tokens": manifest.text.max_target_tokens > info.text.max_target_tokens,
    }
    if found := [name for name, differs in mismatches.items() if differs]:
        raise SemdecError(
            f"{data} was built with {' and '.join(found)} than the model's shards.",
            f"Build it with `--like {info.config.data}`.",
        )


def _best_checkpoint(run: Path) -> tuple[Header, State]:
    header, _ = newest_whole(run)
    best = header.progress.best if header else None
    if not best or best.step not in saved_steps(run):
        raise SemdecError(f"{run} has no checkpoint with a validation loss.", "Leave out --best.")
    return read_checkpoint(checkpoint_path(run, best.step))
