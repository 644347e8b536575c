"""The `model/` folder: a trained model that opens without DeepSpeed and without the shards."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from semdec.checkpoint import checkpoint_path, read_checkpoint, saved_steps
from semdec.config import Config, from_dict
from semdec.data.manifest import EncoderInfo, TextFormat
from semdec.data.tokens import Tokenizers
from semdec.errors import SemdecError, check_format, summary
from semdec.files import write_atomically
from semdec.models.joint import JointModel

FORMAT_VERSION = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"


@dataclass(frozen=True)
class ModelInfo:
    config: Config
    encoder: EncoderInfo
    text: TextFormat
    fingerprint: str
    step: int


def write_model(
    folder: Path, info: ModelInfo, weights: dict[str, Tensor], gains: dict[str, float], tokenizers: Tokenizers
) -> None:
    """The gains are folded in, so that the decoder's weights also load into `SemanticConditionedDecoder`."""
    folder.mkdir(exist_ok=True)
    for name, content in tokenizers.files().items():
        write_atomically(folder / name, content)
    folded = weights | {name: weights[name] * gain for name, gain in gains.items()}
    write_atomically(folder / WEIGHTS, save(folded, {"format": "pt"}))
    write_atomically(folder / CONFIG, json.dumps({"format_version": FORMAT_VERSION, **asdict(info)}, indent=2))


def read_model(path: Path, best: bool, device: torch.device) -> tuple[JointModel, ModelInfo, Tokenizers]:
    """Open a run's folder or a model folder. With `best`, take the weights of the run's best checkpoint."""
    folder = path / "model" if (path / "model" / CONFIG).is_file() else path
    if not (folder / CONFIG).is_file():
        raise SemdecError(f"{path} holds no trained model.", "Name the --out folder of a run that has saved once.")
    try:
        values = json.loads((folder / CONFIG).read_bytes())
        check_format(values["format_version"], FORMAT_VERSION, folder)
        info = from_dict(ModelInfo, values)
        with torch.device("meta"):
            model = JointModel(info.config, info.encoder.shape, info.text.max_target_tokens)
        if not best:
            model.fold_gains()
        model.load_state_dict(_best_weights(folder.parent) if best else load_file(folder / WEIGHTS), assign=True)
    except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise SemdecError(
            f"{folder} is damaged, or is not a semdec model: {summary(error)}.",
            "Run its training command again, which rewrites it from the last checkpoint.",
        ) from error
    return model.to(device).eval(), info, Tokenizers.read(folder, info.text)


def _best_weights(run: Path) -> dict[str, Tensor]:
    steps = saved_steps(run)
    step = read_checkpoint(checkpoint_path(run, steps[-1]))[0].progress.best_step if steps else None
    if step not in steps:
        raise SemdecError(f"{run} has no checkpoint with a validation loss.", "Leave out --best.")
    return read_checkpoint(checkpoint_path(run, step))[1].weights
