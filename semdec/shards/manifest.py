"""`manifest.json`: what a shard set holds and how it was made. It is written last, so it marks a finished set."""

import json
import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from xxhash import xxh3_64_hexdigest

from semdec.errors import SemdecError, check_format, quoted, summary
from semdec.settings.run import Pooling
from semdec.settings.schema import ADDED, additions, from_dict, stored
from semdec.shards.samples import FEATURE, WIDE_FEATURE
from semdec.shards.storage import Location, PathOrUrl

FORMAT_VERSION = 5
MANIFEST, EMBEDDING_FILE = "manifest.json", "table.safetensors"
BUILD_STATE = ".semdec-build"
SPLITS = ("train", "val")

Features = Literal["ab", "a", "none"]
BDtype = Literal["fp16", "fp32", "int8"]
MediaKind = Literal["audio", "image"]
NOUNS: dict[MediaKind | None, str] = {"audio": "sound", "image": "pictures", None: "text"}
"""What an encoder reads, for messages."""


@dataclass(frozen=True)
class FeatureSpec:
    """One of the encoder's three outputs, as the decoder needs to know it."""

    width: int
    gain: float
    """The power of two that brings its elements nearest to unit size."""

    @property
    def usual_length(self) -> float:
        return math.sqrt(self.width) / self.gain

    @staticmethod
    def of(width: int, rms: float) -> "FeatureSpec":
        # A power of two, so that it folds into a weight without rounding and is the same on any device.
        return FeatureSpec(width, 2.0 ** -round(math.log2(rms)))


@dataclass(frozen=True)
class EncoderShape:
    a: FeatureSpec
    b: FeatureSpec
    """Of width 0 where a user has brought Data A alone."""
    table: FeatureSpec
    table_rows: int

    def is_near(self, a: FeatureSpec, b: FeatureSpec) -> bool:
        """Whether these have about the scale of its own Data A and Data B."""
        return all(0.5 <= ours.gain / theirs.gain <= 2 for ours, theirs in ((self.a, a), (self.b, b)))

    @property
    def head_gain(self) -> float:
        """The power of two that brings the table's rows near a length of 1, so that the first logits are small."""
        return self.table.gain / 2 ** round(math.log2(self.table.width) / 2)


@dataclass(frozen=True)
class VocabularyInfo:
    """A model other than the encoder, whose tokenizer and table the decoder writes with."""

    name: str
    revision: str
    has_source_ids: bool
    """Whether its ids mean what the encoder's do, so that a head can copy them."""
    spells: bool | None = field(default=None, metadata=ADDED)
    """True if each problem has a spelling in its ids, which a head can copy."""


@dataclass(frozen=True)
class MediaInfo:
    """How a recording or a picture is prepared for the encoder."""

    kind: MediaKind
    processor: dict[str, Any]
    """The settings of the encoder's own feature extractor or image processor."""
    padded_to: int | None = field(default=None, metadata=ADDED)
    """The frames that Whisper pads each clip to, if those are fewer than its own."""


@dataclass(frozen=True)
class EncoderInfo:
    name: str
    """A hub id, or a folder's absolute path. Empty where the user has brought the features."""
    revision: str
    """The hub's commit, or a hash of the folder's files. The commits of code from other repositories follow a "+"."""
    pooling: Pooling | None
    """None where Data A is not pooled from Data B: the encoder makes it itself, or the user has brought it."""
    shape: EncoderShape
    layer: int | None = field(default=None, metadata=ADDED)
    """Which of the hidden states is Data B, from 0. None is the model's own output."""
    prefix: str | None = field(default=None, metadata=ADDED)
    """What the encoder reads before every problem."""
    vocabulary: VocabularyInfo | None = field(default=None, metadata=ADDED)
    dtype: Literal["fp32"] | None = field(default=None, metadata=ADDED)
    """Of a user's own features, if fp16 would lose their differences."""
    media: MediaInfo | None = field(default=None, metadata=ADDED)

    @property
    def kind(self) -> MediaKind | None:
        return self.media.kind if self.media else None

    @property
    def reads_text(self) -> bool:
        """If not, a sample's problem is a digest, and its source has no ids."""
        return not (self.is_own or self.media)

    @property
    def stored_as(self) -> np.dtype:
        return WIDE_FEATURE if self.dtype else FEATURE

    @property
    def is_own(self) -> bool:
        """Whether the features are the user's own, so that no encoder is known."""
        return not self.name

    @property
    def own_widths(self) -> dict[str, int]:
        """Of the features that the user has brought, by their columns' roles."""
        widths = {"data_a": 0 if self.pooling else self.shape.a.width, "data_b": self.shape.b.width}
        return {role: width for role, width in widths.items() if width and self.is_own}

    @property
    def spells(self) -> bool:
        return bool(self.vocabulary and self.vocabulary.spells)

    @property
    def has_ids_to_copy(self) -> bool:
        return not self.vocabulary or self.vocabulary.has_source_ids or self.spells

    @property
    def vocabulary_name(self) -> str:
        return (self.vocabulary or self).name


@dataclass(frozen=True)
class TextFormat:
    """How text becomes ids, beyond what the tokenizers say."""

    bos_id: int
    eos_id: int
    marker: str | None
    """Stands between thinking and solution. None if no row has thinking."""
    max_source_tokens: int
    max_target_tokens: int
    """BOS and EOS included."""

    @property
    def max_spelling_tokens(self) -> int:
        """An encoder may have one token for a Chinese word that takes several bytes, and none for an indent."""
        return 8 * self.max_source_tokens


@dataclass(frozen=True)
class Manifest:
    fingerprint: str
    encoder: EncoderInfo
    text: TextFormat
    features: Features
    b_dtype: BDtype
    counts: dict[str, int]
    checksums: dict[str, str]
    """Of the table and the tokenizers, by file name."""
    shards: dict[str, dict[str, int]]
    """For each split, the number of samples in each of its tars, by name and in order."""
    kept: list[str] | None = field(default=None, metadata=ADDED)
    """The user's other columns that its samples have."""

    @property
    def format_version(self) -> int:
        """The lowest whose readers would make the same features."""
        if self.encoder.media or self.kept:
            return 5
        if self.encoder.spells:
            return 4
        if self.encoder.dtype or self.encoder.pooling == "sentence-transformers":
            return 3
        return 2 if self.features == "a" or additions(self.encoder) else 1

    def write(self, folder: PathOrUrl) -> None:
        values = {"format_version": self.format_version, **stored(self)}
        (Location(folder) / MANIFEST).write_bytes(json.dumps(values, indent=2).encode())

    def read_file(self, folder: PathOrUrl, name: str) -> bytes:
        """The table or a tokenizer, checked."""
        path = Location(folder) / name
        if not path.is_file():
            raise damaged(folder, f"{path} is missing")
        if checksum(content := path.read_bytes()) != self.checksums[name]:
            raise damaged(path, "it does not match its checksum")
        return content

    @staticmethod
    def read(folder: PathOrUrl) -> "Manifest":
        path = Location(folder) / MANIFEST
        if not path.is_file():
            raise SemdecError(
                f"{folder} holds no finished shard set: it has no {MANIFEST}.",
                f"Build one with `semdec-prep build YOUR_FILE.jsonl --out {quoted(folder)}`, or name another folder.",
            )
        try:
            values = json.loads(path.read_bytes())
            check_format(values["format_version"], FORMAT_VERSION, path)
            del values["format_version"]
            return from_dict(Manifest, values, path)
        except (ValueError, KeyError, TypeError) as error:
            raise damaged(path, summary(error)) from error


def checksum(content: bytes) -> str:
    return xxh3_64_hexdigest(content)


def damaged(path: PathOrUrl, how: str) -> SemdecError:
    remedy = "Copy the shard set again, or rebuild it with `semdec-prep build --overwrite`."
    return SemdecError(f"{path} is damaged: {how}.", remedy)
