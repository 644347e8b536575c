"""This module opens a trained model from whatever a user names: a run, a model folder, a checkpoint or a hub id."""

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from semdec.batches.mixture import parse_mix_argument
from semdec.batches.mixture_fingerprint import MixtureFingerprint
from semdec.encoders.base import EncoderRecord
from semdec.errors import SemdecError, first_line, shell_quote
from semdec.frozen.compatibility import find_incompatibilities
from semdec.frozen.tokens import Tokenizers
from semdec.frozen.vocabulary import Vocabulary
from semdec.models.joint import JointModel
from semdec.models.scaling import NO_SCALING
from semdec.saved.checkpoint import (
    Header,
    checkpoint_path,
    checkpoint_steps,
    newest_intact_checkpoint,
    read_checkpoint,
    read_folded_weights,
)
from semdec.saved.model_files import (
    CONFIG_FILE,
    LOCAL_ENCODER,
    LOCAL_VOCABULARY,
    MODEL_FILES,
    WEIGHTS_FILE,
    ModelInfo,
    explain_damage,
    read_config_file,
    read_weights,
    try_read_model_info,
    write_model,
)
from semdec.saved.path_cache import recall_paths, shards_key
from semdec.settings.run import HUB_ID_PATTERN
from semdec.shards.manifest import MANIFEST, EncoderInfo, Manifest
from semdec.shards.storage import Location

LATEST_MODEL = "model"
"""The subfolder of a run that holds its final or most recent model."""
BEST_MODEL = "model-best"
"""The subfolder of a run that holds the model with the lowest validation loss."""
LOCK_FILE = ".semdec-lock"
"""The empty file that a run's first job creates in the run's folder, and that every job locks."""
SETTINGS_FILE = "config.yaml"
"""The file in a run's folder that has the settings of its latest job."""


class ModelFolder:
    """A `ModelFolder` gives access to a trained model's settings, tokenizers and weights.

    `path` is a model folder, a run's folder, a checkpoint file or a hub id. With `best`, the weights are those with
    the lowest validation loss in the same run. The model is not built until `load` is called.
    """

    path: Path
    """The model folder that holds the tokenizers, and also the weights unless they come from a checkpoint."""
    info: ModelInfo

    def __init__(self, path: Path, best: bool = False, revision: str | None = None) -> None:
        # A path such as runs/typo looks like a hub id too, but must not download a stranger's model if runs/ exists.
        if HUB_ID_PATTERN.fullmatch(str(path)) and not path.parent.exists():
            path = _download_from_hub(path, revision)
        elif revision:
            raise SemdecError(f"{path} is no hub id, so it has no revisions.", "Leave out `revision`.")

        self._checkpoint: Path | None = None
        if path.is_file():
            self._open_checkpoint(path)
        else:
            self._open_folder(_find_model_folder(path, best))
            if best and not self.info.best:
                self._switch_to_best_weights(opened_as_run=self.path != path)
        self.info = replace(self.info, encoder=self._with_local_paths(self.info.encoder))
        self.tokenizers = Tokenizers.read(self.path, self.info.encoder)
        self.vocabulary = Vocabulary(self.tokenizers.main, self.info.text)

    def encoder_record(self, trust_remote_code: bool) -> EncoderRecord:
        return EncoderRecord(self.info.encoder, self.info.text, self.tokenizers, self.path, trust_remote_code)

    def load(self, device: torch.device) -> JointModel:
        """Read the weights, and return the model on `device`, frozen and in evaluation mode."""
        info = self.info
        with explain_damage(self.path):
            with torch.device("meta"):
                model = JointModel(
                    info.config.model, info.config.aligner, info.encoder.shape, info.text.max_target_tokens
                )
            model.load_weights(NO_SCALING.unfold(self._read_weights()))
        return model.to(device).eval().requires_grad_(False)

    def copy_to(self, destination: Path) -> None:
        """Write the model to a new model folder, even if it was opened from a checkpoint."""
        self.load(torch.device("cpu"))  # This raises if the weights are damaged.
        if self._checkpoint:
            header, _ = read_checkpoint(self._checkpoint)
            info = replace(self.info, step=header.progress.step, run=header.run_id)
            write_model(destination, info, header.progress.latest, self._read_weights(), self.tokenizers)
            return
        destination.mkdir()
        for name in MODEL_FILES:
            if (self.path / name).is_file():
                shutil.copyfile(self.path / name, destination / name)

    def check_compatible(self, data: str, manifest: Manifest) -> None:
        """Raise if the token ids or the features in the shard set `data` mean something else to this model."""
        info = self.info
        mismatches = find_incompatibilities(
            info.encoder, info.text, self.tokenizers, info.config.has_aligner, data, manifest
        )
        if mismatches:
            raise SemdecError(
                f"{data} was built with {' and '.join(mismatches)} than the model's shards.",
                f"Build it with `--like {shell_quote(self.path)}`.",
            )

    def find_shard_sets(self, search_object_stores: bool = True) -> dict[str, Manifest]:
        """Find the shard sets that the model was trained on, and return their manifests by path, `--data` first.

        A `--mix` set that is not found is left out. If the `--data` set is gone or was rebuilt with other content, the
        result is empty.
        """
        paths = [path for path in self.candidate_shard_paths() if search_object_stores or "://" not in path]
        return _match_shard_sets(self.info.fingerprint, paths)

    def find_local_shard_sets(self) -> dict[str, Manifest]:
        """Return the same as `find_shard_sets` if every set is on a local disk, and otherwise an empty dict."""
        return find_whole_mixture(self.info.fingerprint, self.candidate_shard_paths())

    def _open_folder(self, folder: Path) -> None:
        self.path = folder
        self.info, self._stored_shard_paths = read_config_file(folder)

    def _open_checkpoint(self, path: Path) -> None:
        """Take the weights and the settings from a checkpoint, and the rest from a model folder near it."""
        if path.name in (WEIGHTS_FILE, CONFIG_FILE):
            raise SemdecError(f"{path} is only a part of a model.", f"Name its folder, {path.parent}.")
        header, _ = read_checkpoint(path)
        self._open_folder(_find_model_near_checkpoint(path, header))
        self.info = replace(
            self.info,
            config=header.config,
            step=header.progress.step,
            best=None,
            ancestors=header.ancestors,
            search=header.progress.search,
            guarded=header.guarded,
        )
        self._checkpoint = path

    def _switch_to_best_weights(self, opened_as_run: bool) -> None:
        """Use the run's checkpoint with the lowest validation loss, or else its `model-best/` folder."""
        run = self.path.parent
        header, _ = newest_intact_checkpoint(run)
        if header and header.run_id == self.info.run_id:
            best = header.progress.best_with_latest_search
            if best and best.step in checkpoint_steps(run):
                self._checkpoint = checkpoint_path(run, best.step)
                self.info = replace(self.info, search=best.search)
                return

        best_info = try_read_model_info(run / BEST_MODEL)
        if not best_info or best_info.run_id != self.info.run_id:
            cause = f"{run} has no weights" if opened_as_run else f"{self.path} is not beside its run's weights"
            raise SemdecError(f"{cause} with a validation loss.", "Leave out --best.")
        self._open_folder(run / BEST_MODEL)

    def _read_weights(self) -> dict[str, Tensor]:
        if self._checkpoint:
            return read_folded_weights(self._checkpoint)
        return read_weights(self.path, self.info)

    def candidate_shard_paths(self) -> list[str]:
        """Return the paths and URLs at which the model's shard sets may be, in the order in which to try them."""
        config = self.info.config
        cached_paths = recall_paths(self.path.parent, shards_key(config.data, self.info.fingerprint))
        paths = [config.data, *cached_paths, *self._stored_shard_paths]
        for argument in config.mix or []:
            folder, _ = parse_mix_argument(argument)
            paths.append(folder)
        return paths

    def _with_local_paths(self, encoder: EncoderInfo) -> EncoderInfo:
        """Replace the names `LOCAL_ENCODER` and `LOCAL_VOCABULARY` with those models' paths on this machine."""
        if encoder.name == LOCAL_ENCODER:
            encoder = replace(encoder, name=self._find_local_model(LOCAL_ENCODER, encoder.revision))
        if encoder.vocabulary and encoder.vocabulary.name == LOCAL_VOCABULARY:
            vocabulary_path = self._find_local_model(LOCAL_VOCABULARY, encoder.vocabulary.revision)
            encoder = replace(encoder, vocabulary=replace(encoder.vocabulary, name=vocabulary_path))
        return encoder

    def _find_local_model(self, subfolder: str, revision: str) -> str:
        """Look up a pretrained model in the path cache, and fall back to a subfolder of the model folder."""
        cached_paths = recall_paths(self.path.parent, revision)
        for path in cached_paths:
            if os.path.isdir(path):
                return path
        if cached_paths:
            return cached_paths[0]  # The folder is gone, but an error message can say where it was.
        return str(self.path.resolve() / subfolder)


def find_whole_mixture(fingerprint: str, paths: list[str]) -> dict[str, Manifest]:
    """Return the manifests, by path, of a mixture's shard sets if all are among these local paths, or else nothing."""
    with suppress(SemdecError, OSError):
        local_sets = _match_shard_sets(fingerprint, [path for path in paths if "://" not in path])
        if len(local_sets) == len(MixtureFingerprint.parse(fingerprint).prefixes()):
            return local_sets
    return {}


def _match_shard_sets(fingerprint: str, paths: list[str]) -> dict[str, Manifest]:
    """Return the manifests, by path, of a mixture's shard sets that are among `paths`, provided the main set is."""
    prefixes = MixtureFingerprint.parse(fingerprint).prefixes()
    matches: dict[str, tuple[str, Manifest]] = {}
    for path in paths:
        if not (Location(path) / MANIFEST).is_file():
            continue
        manifest = Manifest.read(path)
        for prefix in prefixes:
            if manifest.fingerprint.startswith(prefix):
                matches.setdefault(prefix, (path, manifest))
        if len(matches) == len(prefixes):
            break
    if prefixes[0] not in matches:
        return {}
    return dict(matches[prefix] for prefix in prefixes if prefix in matches)


def _download_from_hub(hub_id: Path, revision: str | None) -> Path:
    """Download a model folder from the Hugging Face hub, and return its path in the local cache."""
    from huggingface_hub import snapshot_download

    def download(patterns: list[str], revision: str | None) -> Path:
        try:
            return Path(snapshot_download(str(hub_id), revision=revision, allow_patterns=patterns))
        except Exception as error:  # The hub client and the network raise many unrelated types.
            raise SemdecError(
                f"{hub_id} is no folder here, and does not load from the hub: {first_line(error)}.",
                "Name the --out folder of a run that has saved once, or check the network and your hub login.",
            ) from error

    # Fetch the config first, to avoid downloading the weights of a model that is not semdec's.
    snapshot = download([CONFIG_FILE], revision)
    if not (snapshot / CONFIG_FILE).is_file() or b'"semdec"' not in (snapshot / CONFIG_FILE).read_bytes():
        raise SemdecError(f"{hub_id} on the hub is not a semdec model.", "Upload the files of a run's model/.")
    commit = snapshot.name
    return download(["*.json", WEIGHTS_FILE, "encoder/*", "vocabulary/*"], commit)


def _find_model_folder(path: Path, best: bool) -> Path:
    """Return the model folder in the run's folder `path`, or `path` itself if it is a model folder."""
    candidates = [path / LATEST_MODEL, path]
    if best:
        candidates.append(path / BEST_MODEL)
    for folder in candidates:
        if (folder / CONFIG_FILE).is_file():
            return folder
    if (path / BEST_MODEL / CONFIG_FILE).is_file():
        raise SemdecError(f"{path} has no {LATEST_MODEL}/.", f"Name {path / BEST_MODEL}.")
    raise SemdecError(f"{path} holds no trained model.", "Name the --out folder of a run that has saved once.")


def _find_model_near_checkpoint(checkpoint: Path, header: Header) -> Path:
    """Return a model folder near the checkpoint that was trained on the same data and layers.

    A checkpoint has no tokenizers and does not name its encoder. Any such model has both.
    """
    checkpoint_folder = checkpoint.absolute().parent
    run = checkpoint_folder.parent
    for folder in (run / LATEST_MODEL, run / BEST_MODEL, checkpoint_folder / LATEST_MODEL, checkpoint_folder):
        info = try_read_model_info(folder)
        if info and info.fingerprint == header.fingerprint and info.config.model.layers == header.config.model.layers:
            return folder
    raise SemdecError(
        f"{checkpoint} has no model of its run beside it, from which to take the encoder and the tokenizers.",
        f"Put it in its run's checkpoints/. If {LATEST_MODEL}/ is gone, run the training command again.",
    )
