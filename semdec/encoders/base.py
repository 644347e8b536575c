"""The `Encoder` interface, which turns problems into features.

It has three callers: the shard build, inference, and training (if the shards store no features). Encoding takes two
steps. `prepare` tokenizes or measures each problem, so that the caller can drop or batch problems by their length.
`encode` then computes Data A and Data B.

The pretrained network inside an encoder is called its backbone.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from semdec.cluster.devices import local_device
from semdec.encoders.stats import ProblemStats
from semdec.errors import SemdecError
from semdec.frozen.backbone import Backbone, FeatureBatch
from semdec.frozen.hub import Pretrained
from semdec.frozen.layer_choice import ChosenLayers, select_default_layers, select_named_layers
from semdec.frozen.pretrained_vocabulary import PretrainedVocabulary
from semdec.frozen.tokens import Tokenizers
from semdec.inputs.rows import Row
from semdec.settings.run import Pooling
from semdec.shards.manifest import NOUNS, EncoderInfo, FeatureSpec, InputKind, MediaInfo, StoredFeatures, TextFormat
from semdec.shards.storage import PathOrUrl

BackboneT = TypeVar("BackboneT", bound=Backbone | None)

DEFAULT_MAX_SOURCE_TOKENS = 2048
"""The limit on a problem's length when neither the user nor the model sets one."""
PRECISION_PROBE_SIZE = 32
"""How many problems are encoded to test whether 16 bits are accurate enough for a backbone."""

_LOADING_LOCK = threading.Lock()  # transformers changes global state while it loads a model


class PreparedProblem(NamedTuple):
    """A problem that has been checked and measured, and is ready to be encoded."""

    content: Any
    """The input that `encode` reads: token ids, a file, or precomputed features."""
    hash: int = 0
    """A hash of the problem's content. Inference derives the problem's random seed from it."""
    length: float = 0
    """The number of vectors in the problem's Data B. For an audio clip it is estimated from the duration."""
    cache_key: Hashable = None
    """Problems with equal keys have equal features, so a build encodes only one of them."""
    token_ids: np.ndarray | None = None
    """The ids that the encoder reads. Only a text has them."""
    retokenized: np.ndarray | None = None
    """The problem in the decoder's vocabulary, if that is not the encoder's. See `Retokenizer`."""
    end_was_cut: bool = False
    """Whether the problem's end was cut off to fit the length limit."""
    turns_were_dropped: bool = False
    """Whether a conversation's oldest turns were dropped to fit the length limit."""
    too_long_error: SemdecError | None = None
    """Set if the problem exceeds the length limit and cannot be cut. A build drops the row, and inference raises."""
    input_hash: int | None = None
    """For a file that `Encoder.preload` has decoded, a hash that is equal where the backbone's inputs are."""
    bounds: tuple[float, float] | None = None
    """Where a file's Data B starts and ends: in seconds of its recording, or in pixels from a picture's left edge."""

    @property
    def extent(self) -> tuple[float, float]:
        """Where Data B starts and ends, in the units of `bounds` or else in vectors."""
        return self.bounds or (0, self.length)

    @property
    def is_cut(self) -> bool:
        return self.end_was_cut or self.turns_were_dropped

    def with_content_of(self, other: "PreparedProblem") -> "PreparedProblem":
        """Return this problem with the preloaded content of another that has the same `cache_key`."""
        return self if other.input_hash is None else self._replace(content=other.content, input_hash=other.input_hash)

    @property
    def is_empty(self) -> bool:
        """Whether the problem is a text that tokenizes to zero tokens."""
        return self.token_ids is not None and not len(self.token_ids)


@dataclass(frozen=True)
class EncoderOptions:
    """The flags of a build that concern its encoder. A flag that was not given is None."""

    name: str | None
    pooling: Pooling | None
    layer: int | str | None
    """The layers that Data B is taken from. See `LayerChoice`."""
    grid: int | str | None
    window: str | None
    prefix: str | None
    """A text to put before every problem, such as "query: "."""
    language: str | None
    max_source_tokens: int | None
    features_to_store: StoredFeatures | None
    """The value of `--features`: "ab" for Data A and Data B, "a" for Data A alone, or "none"."""
    trust_remote_code: bool

    def select_layers(self, backbone: Backbone, default_count: int, probe_inputs: list[Any]) -> ChosenLayers:
        """Make the backbone give the layers of `--layer`, or else up to `default_count` that suit it."""
        if self.layer is not None:
            return select_named_layers(backbone, self.layer)
        return select_default_layers(backbone, 1 if self.features_to_store == "a" else default_count, probe_inputs)

    def refuse(self, flags: Sequence[str], kind: InputKind) -> None:
        """Raise if any of these flags was given, because they mean nothing for this kind of input."""
        for flag in flags:
            if getattr(self, flag) is not None:
                raise SemdecError(f"--{flag} has no effect on {NOUNS[kind]}.", "Leave it out.")


@dataclass(frozen=True)
class EncoderSetup:
    """The choices that `Encoder.configure` has made for a new shard set."""

    a: FeatureSpec
    b: FeatureSpec
    pooling: Pooling | None
    """How Data A is pooled from Data B. It is None if the model or the rows supply Data A, so nothing is pooled."""
    max_source_tokens: int
    pretrained: Pretrained | None = None
    backbone: Backbone | None = None
    """The backbone that `configure` has loaded, so that the build does not have to load it again."""
    layers: ChosenLayers = ChosenLayers()  # noqa: RUF009 (it is immutable)
    prefix: str | None = None
    preprocessing: MediaInfo | None = None
    """How files are preprocessed for the backbone, if the problems are files."""
    vocabulary: PretrainedVocabulary | None = None
    """The pretrained model's tokenizer and embedding matrix, if it has them."""
    why_no_vocabulary: str = ""
    """If `vocabulary` is None, the explanation that is logged when the build falls back to the default vocabulary."""


@dataclass(frozen=True)
class EncoderRecord:
    """The saved description of an encoder, read from a shard set or from a trained model's folder."""

    info: EncoderInfo
    text_format: TextFormat
    tokenizers: Tokenizers
    folder: PathOrUrl
    """The folder that this was read from. It is searched for a copy of the backbone's files."""
    trust_remote_code: bool

    def find_pretrained(self) -> Pretrained:
        return Pretrained.recorded(self.info, self.folder, self.trust_remote_code)


class NeededOutputs(NamedTuple):
    """The outputs that the caller needs. An encoder may skip computing an output that is not needed."""

    data_a: bool = True
    data_b: bool = True
    retokenized: bool = True


class FeatureRules(NamedTuple):
    """The rules by which `TrainedModel.decode` checks, pools and cuts features.

    `decode` generates answers from features that the user provides. The build records the typical RMS of the features,
    and the trained model keeps it, so `decode` can warn if the user's features are on a very different scale. That
    warning is turned off where the RMS was measured on dummy inputs.
    """

    a_is_normalized: bool
    """Whether the encoder's Data A always has a norm of 1."""
    a_can_be_pooled: bool
    """Whether a missing Data A can be pooled from Data B."""
    checks_a_rms: bool
    """Whether `decode` warns if the user's Data A is far from the stored RMS."""
    checks_b_rms: bool
    """Whether `decode` warns if the user's Data B is far from the stored RMS."""
    cut_b_to: int | None
    """The number of vectors that Data B is cut to, if there is a limit."""


class Encoder(ABC, Generic[BackboneT]):
    """Turns one kind of problem into Data A and Data B. `semdec.encoders.kinds` chooses the subclass."""

    def __init__(
        self, record: EncoderRecord, needs: NeededOutputs, device: torch.device | None, backbone: BackboneT | None
    ) -> None:
        """If `backbone` is None, it is loaded on first use. A `device` of None selects a GPU if there is one."""
        self.record = record
        self.needs = needs
        self._device = device
        self._backbone = backbone

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the backbone. It may be remote code, which another process has to import for itself."""
        return vars(self) | {"_backbone": None}

    @property
    def device(self) -> torch.device:
        return self._device or local_device()

    @property
    def max_b_length(self) -> int:
        """The most vectors that a problem's Data B may have, whether they are tokens, audio frames or image patches."""
        return self.record.text_format.max_source_tokens  # this is the stored name for every kind of input

    # Encoding

    @abstractmethod
    def to_rows(self, problems: Any) -> list[Row]:
        """Validate the problems passed to `TrainedModel.generate`, and wrap them in rows."""

    @abstractmethod
    def prepare(self, rows: Sequence[Row]) -> list[PreparedProblem]:
        """Return one `PreparedProblem` for each row, cut to the length limit."""

    def preload(self, problems: Sequence[PreparedProblem]) -> list[PreparedProblem]:
        """Do the host's part of `encode` ahead of it, such as decoding files, so that it can run in another thread."""
        return list(problems)

    @abstractmethod
    def encode(self, problems: Sequence[PreparedProblem]) -> FeatureBatch:
        """Compute the problems' Data A and Data B. The vectors of Data B are concatenated, without padding."""

    @property
    @abstractmethod
    def feature_rules(self) -> FeatureRules: ...

    # The backbone

    @abstractmethod
    def _load_backbone(self) -> BackboneT:
        """Load the backbone that `self.record` describes."""

    def load_all_layers(self) -> BackboneT:
        """Load a new copy of the backbone, which keeps even the layers above those that the features need."""
        with _LOADING_LOCK:
            return self._load_backbone()

    def load(self) -> BackboneT:
        """Load the backbone if that has not happened yet, and return it."""
        with _LOADING_LOCK:
            if self._backbone is None:
                backbone = self._load_backbone()
                if isinstance(backbone, Backbone):
                    backbone.select_layers(self.record.info.b_layers, self.record.info.pooled_layer)
                    backbone.drop_unneeded_layers(self.needs.data_a)
                self._backbone = backbone
            return self._backbone

    @property
    def backbone(self) -> BackboneT:
        """The backbone, or None for an encoder that runs no network."""
        return self._backbone or self.load()

    # Building a shard set

    @classmethod
    @abstractmethod
    def configure(cls, options: EncoderOptions, stats: ProblemStats) -> EncoderSetup:
        """Choose the settings that the flags leave open, and measure the width and the RMS of Data A and Data B."""

    @abstractmethod
    def estimate_b_length(self, stats: ProblemStats, drops_overlong: bool) -> int | None:
        """Estimate how many vectors of Data B the build will store per input row, to predict the set's size on disk.

        If `drops_overlong` is set, a row that exceeds the length limit is dropped instead of cut, and counts as 0.
        Return None if there is one vector per token, because the build can then count the tokens itself.
        """

    @classmethod
    def check_options(cls, options: EncoderOptions) -> None:
        """Refuse flags that cannot work with this kind of input."""

    @classmethod
    def check_compatible(cls, info: EncoderInfo, stats: ProblemStats, like_path: str) -> None:
        """Raise if the new rows do not suit `info`, the encoder of the existing shard set that `--like` names."""
        if stats.kind != info.kind:
            raise SemdecError(
                f"--like {like_path} reads {NOUNS[info.kind]}, and these rows are {NOUNS[stats.kind]}.",
                "Give rows of the same kind, or leave out --like.",
            )

    def log_advice(self, stats: ProblemStats) -> None:
        """Before a build starts, tell the user about rows that it will drop."""

    def precision_probe_inputs(self, stats: ProblemStats, rows: Iterator[Row]) -> list[Any]:
        """Return about `PRECISION_PROBE_SIZE` real inputs for the backbone.

        A subclass takes them either from `stats.examples` or from the start of the iterator `rows`.
        """
        return []
