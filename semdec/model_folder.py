"""The `model/` folder: a trained model that opens without DeepSpeed and without the shards."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from semdec.checkpoint import checkpoint_path, read_checkpoint, saved_steps
from semdec.config import Config, from_dict
from semdec.data.manifest import EncoderInfo, Manifest, TextFormat
from semdec.data.tokens import Tokenizers
from semdec.errors import SemdecError, check_format, summary
from semdec.files import write_atomically
from semdec.models.joint import JointModel

log = logging.getLogger("semdec")

FORMAT_VERSION = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"
_SIZES = "model.d_model", "model.nhead", "model.num_decoder_layers", "model.dim_feedforward"
_Y_SIZES = "y_encoder.hidden_dim", "y_encoder.embed_dim", "y_encoder.num_heads", "y_encoder.num_blocks"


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


def start_from(path: str, model: JointModel, config: Config, manifest: Manifest) -> None:
    """Give a new run's model the weights of another. Parts that the other lacks keep their random ones."""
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


def _best_weights(run: Path) -> dict[str, Tensor]:
    steps = saved_steps(run)
    step = read_checkpoint(checkpoint_path(run, steps[-1]))[0].progress.best_step if steps else None
    if step not in steps:
        raise SemdecError(f"{run} has no checkpoint with a validation loss.", "Leave out --best.")
    return read_checkpoint(checkpoint_path(run, step))[1].weights
