"""The shard set or trained model that `--like` names, whose encoder, tokenizers and limits a new set copies."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from torch import Tensor

from data_prep.plan import BuildPlan
from semdec.frozen.hub import Pretrained
from semdec.frozen.pretrained_vocabulary import load_embedding_matrix
from semdec.frozen.tokens import Y_TOKENIZER_FILE, Tokenizers
from semdec.frozen.vocabulary import read_embedding_matrix
from semdec.saved.model_folder import ModelFolder
from semdec.shards.manifest import (
    BUILD_STATE,
    MANIFEST,
    BDtype,
    EncoderInfo,
    Manifest,
    StoredFeatures,
    TextFormat,
    checksum,
)
from semdec.shards.storage import Location, PathOrUrl


class LikeTarget(ABC):
    """A shard set or a trained model that a new set must suit."""

    name: str
    """The argument of `--like`."""
    folder: PathOrUrl
    encoder: EncoderInfo
    text: TextFormat
    features: StoredFeatures
    """The features that the new set stores unless a flag says otherwise."""
    b_dtype: BDtype | None

    @staticmethod
    def open(name: str) -> "LikeTarget":
        folder = Location(name).local
        is_shard_set = not folder or (folder / MANIFEST).exists() or (folder / BUILD_STATE).exists()
        return _ShardSetTarget(name) if is_shard_set else _ModelTarget(name)

    @property
    @abstractmethod
    def tokenizers(self) -> Tokenizers: ...

    @abstractmethod
    def encoder_to_record(self, trust_remote_code: bool) -> EncoderInfo:
        """Return the encoder as the new set records it."""

    @abstractmethod
    def embedding_matrix(self, trust_remote_code: bool) -> Tensor: ...

    @abstractmethod
    def shard_sets(self) -> dict[str, Manifest]:
        """Return the shard sets whose splits a new set follows. A model has none unless they can be found."""

    @property
    def has_y_tokenizer(self) -> bool:
        """A model without a Y-Encoder has only an empty placeholder."""
        return self.tokenizers.y.get_vocab_size() > 0

    def group_column(self) -> str | None:
        """Return the `--columns.group` that the shard sets were built with, if any."""
        return next((manifest.group for manifest in self.shard_sets().values() if manifest.group), None)

    def is_origin_of(self, plan: BuildPlan) -> bool:
        """Return whether the plan has the encoder and the tokenizers that this set or model has now."""
        files = self.tokenizers.files()
        if not self.has_y_tokenizer:
            del files[Y_TOKENIZER_FILE]
        same_tokenizers = all(plan.checksums.get(name) == checksum(content) for name, content in files.items())
        return same_tokenizers and _without_names(plan.encoder) == _without_names(self.encoder)


class _ShardSetTarget(LikeTarget):
    """An existing shard set that `--like` names."""

    def __init__(self, name: str) -> None:
        self._manifest = Manifest.read(name)
        self.name = self.folder = name
        self.encoder = self._manifest.encoder
        self.text = self._manifest.text
        self.features = self._manifest.features
        self.b_dtype = self._manifest.b_dtype

    @cached_property
    def tokenizers(self) -> Tokenizers:
        return Tokenizers.of_shards(self.folder, self._manifest)

    def encoder_to_record(self, trust_remote_code: bool) -> EncoderInfo:
        return self.encoder

    def embedding_matrix(self, trust_remote_code: bool) -> Tensor:
        return read_embedding_matrix(self.folder, self._manifest)

    def shard_sets(self) -> dict[str, Manifest]:
        return {self.name: self._manifest}


class _ModelTarget(LikeTarget):
    """A trained model that `--like` names."""

    def __init__(self, name: str) -> None:
        self._model = ModelFolder(Path(name))
        info = self._model.info
        self.name = name
        self.folder = self._model.path
        self.encoder = info.encoder
        self.text = info.text
        ignores_b = info.config.model.conditioning in ("a_only", "a_spread")
        self.features = "a" if ignores_b or not info.encoder.shape.b.width else "ab"
        self.b_dtype = None

    @property
    def tokenizers(self) -> Tokenizers:
        return self._model.tokenizers

    def encoder_to_record(self, trust_remote_code: bool) -> EncoderInfo:
        """A pretrained model that has been copied into the model's folder is recorded under that path."""
        info = self.encoder
        if info.name:
            info = replace(info, name=Pretrained.recorded(info, self.folder, trust_remote_code).name)
        if info.vocabulary:
            name = Pretrained.recorded(info.vocabulary, self.folder, trust_remote_code).name
            info = replace(info, vocabulary=replace(info.vocabulary, name=name))
        return info

    def embedding_matrix(self, trust_remote_code: bool) -> Tensor:
        owner = self.encoder.vocabulary or self.encoder
        return load_embedding_matrix(Pretrained.recorded(owner, self.folder, trust_remote_code))

    def shard_sets(self) -> dict[str, Manifest]:
        return self._model.find_local_shard_sets()


def _without_names(info: EncoderInfo) -> EncoderInfo:
    """Blank the models' names, which change when a folder moves. Their revisions still identify them."""
    return replace(info, name="", vocabulary=replace(info.vocabulary, name="") if info.vocabulary else None)
