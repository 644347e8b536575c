"""The `model/` folder: a trained model that opens without DeepSpeed and without the shards."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from semdec.batches.mixture import folder_and_share
from semdec.encoders.base import EncoderRecord
from semdec.errors import SemdecError, check_format, quoted, summary
from semdec.files import write_atomically
from semdec.frozen.compatibility import differences
from semdec.frozen.tokens import TOKENIZER_FILES, Tokenizers
from semdec.frozen.vocabulary import Vocabulary
from semdec.models.joint import JointModel
from semdec.models.scaling import NO_SCALING, with_feature_norms
from semdec.saved.checkpoint import (
    Header,
    Validation,
    checkpoint_path,
    newest_whole,
    read_as_model,
    read_checkpoint,
    saved_steps,
    write_tensors,
)
from semdec.saved.model_card import model_card
from semdec.saved.path_cache import recall, shards_key, without_folders
from semdec.settings.run import HUB_ID, Config, WandbConfig
from semdec.settings.schema import ADDED, defining_settings, from_dict, stored
from semdec.shards.manifest import MANIFEST, EncoderInfo, Manifest, TextFormat
from semdec.shards.storage import Location

FORMAT_VERSION = 3
CONFIG, WEIGHTS = "config.json", "model.safetensors"
LATEST, BEST = "model", "model-best"
"""The two model folders in a run's."""


@dataclass(frozen=True)
class ModelInfo:
    config: Config
    encoder: EncoderInfo
    text: TextFormat
    fingerprint: str
    """Its shard set's. That of a mixture goes on after a "+"."""
    step: int
    run: str | None = field(default=None, metadata=ADDED)
    """Its `run_id`. The file of weights has it too, which tells that from any other."""
    best: bool | None = field(default=None, metadata=ADDED)
    """True if the step was chosen by its validation loss."""
    shards: str | None = field(default=None, metadata=ADDED)
    """Only in format 2: `config.data`, as an absolute path or a URL."""
    guarded: bool = False
    """As in a checkpoint's header."""

    def is_of(self, run: "Header | ModelInfo") -> bool:
        return (self.run or run_id(self)) == (getattr(run, "run", None) or run_id(run))


def run_id(run: Header | ModelInfo) -> str:
    """A hash of the data and the settings that define a run."""
    return xxh3_64_hexdigest(json.dumps([run.fingerprint, defining_settings(run.config)]).encode())


def write_model(
    folder: Path, info: ModelInfo, validation: Validation | None, weights: dict[str, Tensor], tokenizers: Tokenizers
) -> None:
    """The weights have their gains and standards folded in."""
    info = _for_sharing(info)
    version = {"model_type": "semdec", "format_version": FORMAT_VERSION}
    if not info.config.aligns:  # the Y-Encoder's tokens are words of the user's data
        tokenizers = Tokenizers(tokenizers.main, Tokenizer(BPE()), tokenizers.source)
    files: dict[str, bytes | str] = {
        **tokenizers.files(),
        "tokenizer_config.json": json.dumps(_tokenizer_config(tokenizers, info.text), indent=2),
        "README.md": model_card(info.config, info.encoder, info.fingerprint, info.step, validation),
        CONFIG: json.dumps(version | stored(info), indent=2),
    }
    folder.mkdir(exist_ok=True)
    write_tensors(folder / WEIGHTS, weights, {"format": "pt", "run": info.run or ""})
    for name, content in files.items():
        write_atomically(folder / name, content)


def _for_sharing(info: ModelInfo) -> ModelInfo:
    """Without what tells of the machine or its user. A local model is named by the place where a copy may lie."""
    config = info.config
    paths = {name: without_folders(path) for name in ("data", "out", "init_from") if (path := getattr(config, name))}
    mix = config.mix and list(map(without_folders, config.mix))
    encoder = _renamed(info.encoder, lambda role, name, _: f"./{role}" if Path(name).is_absolute() else name)
    return replace(info, config=replace(config, **paths, mix=mix, wandb=WandbConfig()), encoder=encoder)  # type: ignore[arg-type]


def _renamed(encoder: EncoderInfo, rename: Callable[[str, str, str], str]) -> EncoderInfo:
    """`rename` takes a model's role, its name and its revision."""
    if other := encoder.vocabulary:
        other = replace(other, name=rename("vocabulary", other.name, other.revision))
    return replace(encoder, name=rename("encoder", encoder.name, encoder.revision), vocabulary=other)


def _tokenizer_config(tokenizers: Tokenizers, text: TextFormat) -> dict[str, object]:
    """What `AutoTokenizer` needs beside tokenizer.json. semdec itself does not read it."""
    token = tokenizers.main.id_to_token
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": token(text.bos_id),
        "eos_token": token(text.eos_id),
        "model_max_length": text.max_source_tokens,
    }


def read_info(folder: Path) -> ModelInfo:
    with _damage_explained(folder):
        values = json.loads((folder / CONFIG).read_bytes())
        check_format(values["format_version"], FORMAT_VERSION, folder)
        values = {key: value for key, value in values.items() if key not in ("model_type", "format_version")}
        return from_dict(ModelInfo, values, folder / CONFIG)


def info_if_whole(folder: Path) -> ModelInfo | None:
    try:
        return read_info(folder)
    except (OSError, SemdecError):
        return None


class ModelFolder:
    """Opened by its own path, its run's or a checkpoint's, or by a hub id. The weights are read only by `load`.

    With `best`, they are those of the same run that have its lowest validation loss.
    """

    def __init__(self, path: Path, best: bool = False, revision: str | None = None) -> None:
        if HUB_ID.fullmatch(str(path)) and not path.parent.exists():  # or a typo in runs/ would fetch a stranger's
            path = _fetched(path, revision)
        elif revision:
            raise SemdecError(f"{path} is no hub id, so it has no revisions.", "Leave out `revision`.")
        self._checkpoint = path if path.is_file() else None
        if self._checkpoint and path.name in (WEIGHTS, CONFIG):
            raise SemdecError(f"{path} is only a part of a model.", f"Name its folder, {path.parent}.")
        header = read_checkpoint(path)[0] if self._checkpoint else None
        self.path = _model_beside(path, header.fingerprint) if header else _model_in(path, best)
        self.info = read_info(self.path)
        if header:
            self.info = replace(
                self.info, config=header.config, step=header.progress.step, best=None, guarded=header.guarded
            )
        elif best and not self.info.best:
            self._take_best(is_run=self.path != path)
        self.info = replace(self.info, encoder=_renamed(self.info.encoder, self._located))
        self.tokenizers = Tokenizers.read(self.path, self.info.encoder)
        self.vocabulary = Vocabulary(self.tokenizers.main, self.info.text)

    def shard_sets_at_hand(self) -> dict[str, Manifest]:
        """This asks no object store, and is empty unless it finds them all."""
        with suppress(SemdecError, OSError):
            if len(sets := self.shard_sets(in_stores=False)) == len(self._fingerprints()):
                return sets
        return {}

    def shard_sets(self, in_stores: bool = True) -> dict[str, Manifest]:
        """Those that it was trained on, `--data` first. It is empty if that one is gone, or was built anew."""
        info, found = self.info, dict[str, tuple[str, Manifest]]()
        known = filter(
            None,
            [info.config.data, *recall(self.path.parent, shards_key(info.config.data, info.fingerprint)), info.shards],
        )
        mixed = (folder_and_share(argument)[0] for argument in info.config.mix or ())
        places = [place for place in (*known, *mixed) if in_stores or "://" not in place]
        manifests = ((place, Manifest.read(place)) for place in places if (Location(place) / MANIFEST).is_file())
        wanted = self._fingerprints()
        for place, manifest in manifests:
            found = {part: (place, manifest) for part in wanted if manifest.fingerprint.startswith(part)} | found
            if len(found) == len(wanted):
                break
        return dict(found[part] for part in wanted if part in found) if wanted[0] in found else {}

    def _fingerprints(self) -> list[str]:
        """The start of each set's."""
        return list(dict.fromkeys(part[:16] for part in self.info.fingerprint.split("+")))

    def _located(self, role: str, name: str, revision: str) -> str:
        if name != f"./{role}":
            return name
        places = recall(self.path.parent, revision)
        return next(filter(os.path.isdir, places), places[0] if places else str(self.path.resolve() / role))

    def encoder_record(self, trust_remote_code: bool) -> EncoderRecord:
        return EncoderRecord(self.info.encoder, self.info.text, self.tokenizers, self.path, trust_remote_code)

    def load(self, device: torch.device) -> JointModel:
        config, shape = self.info.config, self.info.encoder.shape
        with _damage_explained(self.path):
            with torch.device("meta"):
                model = JointModel(config.model, config.aligner, shape, self.info.text.max_target_tokens)
            model.load_weights(NO_SCALING.unfold(self._weights()))
        return model.to(device).eval().requires_grad_(False)

    def copy_to(self, folder: Path) -> None:
        """As a model folder, whatever it was opened from."""
        self.load(torch.device("cpu"))  # which finds damage
        if self._checkpoint:
            header = read_checkpoint(self._checkpoint)[0]
            info = replace(self.info, step=header.progress.step, run=run_id(header))
            write_model(folder, info, header.progress.latest, self._weights(), self.tokenizers)
            return
        folder.mkdir()
        for name in (CONFIG, WEIGHTS, *TOKENIZER_FILES, "tokenizer_config.json", "README.md"):
            if (self.path / name).is_file():
                shutil.copyfile(self.path / name, folder / name)

    def _weights(self) -> dict[str, Tensor]:
        if self._checkpoint:
            return read_as_model(self._checkpoint)
        with safe_open(self.path / WEIGHTS, "pt") as file:
            if self.info.run not in (None, (file.metadata() or {}).get("run")):
                raise SemdecError(
                    f"{self.path / WEIGHTS} is not the file that this model's run wrote.",
                    "Run its training command again to restore it. To use a checkpoint, name that file itself.",
                )
        return with_feature_norms(load_file(self.path / WEIGHTS))

    def _take_best(self, is_run: bool) -> None:
        run = self.path.parent
        newest, _ = newest_whole(run)
        best = newest.progress.best if newest and self.info.is_of(newest) else None
        if best and best.step in saved_steps(run):
            self._checkpoint = checkpoint_path(run, best.step)
        elif (info := info_if_whole(run / BEST)) and info.is_of(self.info):
            self.path, self.info = run / BEST, info
        else:
            cause = f"{run} has no weights" if is_run else f"{self.path} is not beside its run's weights"
            raise SemdecError(f"{cause} with a validation loss.", "Leave out --best.")

    def check_suits(self, data: str, manifest: Manifest) -> None:
        """Refuse shards whose ids or features mean something else to this model."""
        info = self.info
        if found := differences(info.encoder, info.text, self.tokenizers, info.config.aligns, data, manifest):
            raise SemdecError(
                f"{data} was built with {' and '.join(found)} than the model's shards.",
                f"Build it with `--like {quoted(self.path)}`.",
            )


def _fetched(name: Path, revision: str | None) -> Path:
    """A model on the hub. Its settings come first, so that no other kind of model is downloaded whole."""
    from huggingface_hub import snapshot_download

    def download(*patterns: str, commit: str | None) -> Path:
        try:
            return Path(snapshot_download(str(name), revision=commit, allow_patterns=list(patterns)))
        except Exception as error:  # the hub and the network each raise their own
            raise SemdecError(
                f"{name} is no folder here, and does not load from the hub: {summary(error)}.",
                "Name the --out folder of a run that has saved once, or check the network and your hub login.",
            ) from error

    folder = download(CONFIG, commit=revision)
    if not (folder / CONFIG).is_file() or b'"semdec"' not in (folder / CONFIG).read_bytes():
        raise SemdecError(f"{name} on the hub is not a semdec model.", "Upload the files of a run's model/.")
    return download("*.json", WEIGHTS, "encoder/*", "vocabulary/*", commit=folder.name)


def _model_in(path: Path, best: bool) -> Path:
    """The model folder of a run's folder, or `path` if it is one itself."""
    for folder in (path / LATEST, path, *[path / BEST] * best):
        if (folder / CONFIG).is_file():
            return folder
    if (path / BEST / CONFIG).is_file():
        raise SemdecError(f"{path} has no {LATEST}/.", f"Name {path / BEST}.")
    raise SemdecError(f"{path} holds no trained model.", "Name the --out folder of a run that has saved once.")


def _model_beside(checkpoint: Path, fingerprint: str) -> Path:
    """A checkpoint has no tokenizer and names no encoder. Any model of the same data has both."""
    here = checkpoint.absolute().parent
    for folder in (here.parent / LATEST, here.parent / BEST, here / LATEST, here):
        if (info := info_if_whole(folder)) and info.fingerprint == fingerprint:
            return folder
    raise SemdecError(
        f"{checkpoint} has no model of its run beside it, from which to take the encoder and the tokenizers.",
        f"Put it in its run's checkpoints/. If {LATEST}/ is gone, run the training command again.",
    )


@contextmanager
def _damage_explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
        raise SemdecError(
            f"{folder} is damaged, or is not a semdec model: {summary(error)}.",
            "Run its training command again, which rewrites it from its checkpoint.",
        ) from error
