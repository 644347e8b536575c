"""The `Encoder` interface, through which a build, live training and a loaded model all turn problems into features.

An encoder works in two steps. `prepare` does the cheap work on the host, such as tokenizing, and reports each
problem's length. The caller then drops or batches problems as it sees fit, and `encode` computes Data A and Data B.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from semdec.encoders.stats import ProblemStats
from semdec.errors import SemdecError
from semdec.frozen.backbone import Backbone, FeatureBatch
from semdec.frozen.hub import Pretrained
from semdec.frozen.pretrained_vocabulary import PretrainedVocabulary
from semdec.frozen.tokens import Tokenizers
from semdec.inputs.rows import Row
from semdec.settings.run import Pooling
from semdec.shards.manifest import NOUNS, EncoderInfo, FeatureSpec, MediaInfo, StoredFeatures, TextFormat
from semdec.shards.storage import PathOrUrl

B = TypeVar("B", bound=Backbone | None)

DEFAULT_MAX_SOURCE_TOKENS = 2048
"""The limit on a problem's length when neither the user nor the model sets one."""
FP16_PROBE_SIZE = 32
"""The number of problems that it takes to decide whether a backbone may run in fp16."""

_LOADING_LOCK = threading.Lock()  # transformers changes global state while it loads a model


class PreparedProblem(NamedTuple):
    """A problem that has been checked and measured, and is ready to be encoded."""

    content: Any
    """The input that `encode` reads: token ids, a file, or precomputed features."""
    hash: int = 0
    """The problem's identity, which finds repeated problems and seeds sampled answers."""
    length: float = 0
    """The number of vectors in the problem's Data B. For a recording it is an estimate."""
    cache_key: Hashable = None
    """Problems with equal keys have equal features, so a build encodes only one of them."""
    token_ids: np.ndarray | None = None
    """The ids that the encoder reads. Only a text has them."""
    retokenized: np.ndarray | None = None
    """The problem in the decoder's vocabulary, if that is not the encoder's. See `Retokenizer`."""
    is_cut: bool = False
    """Whether the problem's end was cut off to fit the length limit."""
    lost_turns: bool = False
    """Whether a conversation's oldest turns were dropped to fit the length limit."""
    too_long: SemdecError | None = None
    """Set if the problem is past the limit and cannot be cut. A build drops the row, and a loaded model raises this."""

    @property
    def is_empty(self) -> bool:
        """Whether the tokenizer has left nothing of a text."""
        return self.token_ids is not None and not len(self.token_ids)


@dataclass(frozen=True)
class EncoderOptions:
    """The flags of a build that concern its encoder. A flag that was not given is None."""

    name: str | None
    pooling: Pooling | None
    layer: int | None
    prefix: str | None
    language: str | None
    max_source_tokens: int | None
    features: StoredFeatures | None
    trust_remote_code: bool


@dataclass(frozen=True)
class EncoderSetup:
    """The choices that `Encoder.configure` has made for a new shard set."""

    a: FeatureSpec
    b: FeatureSpec
    pooling: Pooling | None
    max_source_tokens: int
    pretrained: Pretrained | None = None
    backbone: Backbone | None = None
    """The model that was loaded to make these choices. The build goes on to use it."""
    prefix: str | None = None
    media: MediaInfo | None = None
    vocabulary: PretrainedVocabulary | None = None
    """The model's own vocabulary, if it has one."""
    why_no_vocabulary: str = ""
    """Otherwise, the reason that the build gives for using the default vocabulary."""


@dataclass(frozen=True)
class EncoderRecord:
    """An encoder as a shard set or a model folder records it."""

    info: EncoderInfo
    text: TextFormat
    tokenizers: Tokenizers
    folder: PathOrUrl
    """The shard set or model folder, which may also hold a copy of the pretrained model."""
    trust_remote_code: bool

    def find_pretrained(self) -> Pretrained:
        return Pretrained.recorded(self.info, self.folder, self.trust_remote_code)


class Outputs(NamedTuple):
    """The results that an encoder's caller uses. The encoder skips the work for the others."""

    data_a: bool = True
    data_b: bool = True
    retokenized: bool = True


class FeatureRules(NamedTuple):
    """How a loaded model checks and adjusts features that a caller passes to `decode` in place of problems."""

    a_is_normalized: bool
    """Whether the encoder's Data A always has a norm of 1."""
    a_can_be_pooled: bool
    """Whether a missing Data A can be pooled from Data B."""
    a_scale_is_known: bool
    """Whether the recorded scale of Data A holds for real problems. One that was measured on noise does not."""
    b_scale_is_known: bool
    """Whether the recorded scale of Data B holds for real problems."""
    max_b_length: int | None
    """The number of vectors that Data B is cut to, if there is a limit."""


class Encoder(ABC, Generic[B]):
    """Turns one kind of problem into Data A and Data B. `semdec.encoders.kinds` chooses the subclass."""

    def __init__(
        self, record: EncoderRecord, outputs: Outputs, device: torch.device, backbone: B | None = None
    ) -> None:
        """The backbone is loaded on first use, unless the caller passes one that is loaded already."""
        self.record = record
        self.outputs = outputs
        self.device = device
        self._backbone = backbone

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the backbone. It may be remote code, which another process has to import for itself."""
        return vars(self) | {"_backbone": None}

    # Encoding

    @abstractmethod
    def to_rows(self, problems: Any) -> list[Row]:
        """Check the `problems` argument of a loaded model's method, and convert it to rows."""

    @abstractmethod
    def prepare(self, rows: Sequence[Row]) -> list[PreparedProblem]:
        """Measure each row's problem, and cut it to the length limit."""

    @abstractmethod
    def encode(self, problems: Sequence[PreparedProblem]) -> FeatureBatch:
        """Compute the problems' Data A and Data B."""

    @property
    @abstractmethod
    def feature_rules(self) -> FeatureRules: ...

    # The pretrained model

    @abstractmethod
    def _load_backbone(self) -> B:
        """Load the model that the record names."""

    def load(self) -> B:
        """Load the pretrained model if that has not happened yet, and return it."""
        with _LOADING_LOCK:
            if self._backbone is None:
                backbone = self._load_backbone()
                if isinstance(backbone, Backbone) and self.record.info.layer is not None:
                    backbone.select_layer(self.record.info.layer)
                    if not self.outputs.data_a:
                        backbone.drop_layers_after_b()
                self._backbone = backbone
            return self._backbone

    @property
    def backbone(self) -> B:
        """The pretrained model, or None for an encoder that runs no model."""
        return self._backbone or self.load()

    # Building a shard set

    @classmethod
    @abstractmethod
    def configure(cls, options: EncoderOptions, stats: ProblemStats, device: torch.device) -> EncoderSetup:
        """Choose the settings that the flags leave open for a new shard set, and measure the features."""

    @abstractmethod
    def typical_problems(self, stats: ProblemStats, drops_overlong: bool) -> list[PreparedProblem]:
        """Return a problem for each of `stats.examples`, with lengths from which to estimate the set's size."""

    @classmethod
    def check_options(cls, options: EncoderOptions) -> None:
        """Refuse flags that cannot work with this kind of input."""

    @classmethod
    def check_accepts(cls, info: EncoderInfo, stats: ProblemStats, reference: str) -> None:
        """Refuse new rows that do not suit the encoder `info`, which `--like reference` has."""
        if stats.kind != info.kind:
            raise SemdecError(
                f"--like {reference} reads {NOUNS[info.kind]}, and these rows are {NOUNS[stats.kind]}.",
                "Give rows of its own kind, or leave out --like.",
            )

    def log_advice(self, stats: ProblemStats, limit_is_default: bool) -> None:
        """Before a build starts, tell the user about rows that it will drop, or about a faster setting."""

    def fp16_probe_inputs(self, stats: ProblemStats, rows: Iterator[Row]) -> list[Any]:
        """Return about `FP16_PROBE_SIZE` real inputs of the backbone, from the examples or from the first `rows`."""
        return []
