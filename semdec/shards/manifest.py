"""`manifest.json`, which says what a shard set holds and how it was made.

A build writes it last, so its presence marks a finished set. The field names below are its stored keys.
"""

import json
import math
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from xxhash import xxh3_64_hexdigest

from semdec.errors import SemdecError, check_format, first_line, shell_quote
from semdec.settings.run import Pooling
from semdec.settings.schema import ADDED, added_fields, from_record, to_record
from semdec.shards.samples import FEATURE_DTYPE, FP32_FEATURE_DTYPE
from semdec.shards.storage import Location, PathOrUrl

FORMAT_VERSION = 6
MANIFEST = "manifest.json"
EMBEDDING_FILE = "table.safetensors"
BUILD_STATE = ".semdec-build"
SPLITS = ("train", "val")

StoredFeatures = Literal["ab", "a", "none"]
"""Which features the shards hold: Data A and Data B, Data A alone, or none, so that training runs the encoder."""
BDtype = Literal["fp16", "fp32", "int8"]
MediaKind = Literal["audio", "image"]
InputKind = Literal["text", "audio", "image", "precomputed"]
"""What a problem is. "precomputed" means features that the user has computed elsewhere."""
NOUNS: dict[InputKind, str] = {
    "text": "text",
    "audio": "sound",
    "image": "pictures",
    "precomputed": "features of your own",
}
"""What messages call each kind of input."""


@dataclass(frozen=True)
class FeatureSpec:
    """The width and the scale of a set of vectors: Data A, Data B or the embedding matrix."""

    width: int
    gain: float
    """The power of two that scales the vectors' elements closest to an RMS of 1."""

    @property
    def typical_norm(self) -> float:
        return math.sqrt(self.width) / self.gain

    @staticmethod
    def of(width: int, rms: float) -> "FeatureSpec":
        # A power of two folds into a weight without rounding, and comes out the same on any device.
        return FeatureSpec(width, 2.0 ** -round(math.log2(rms)))


NO_DATA_B = FeatureSpec(width=0, gain=1.0)
"""The spec of Data B where the user has supplied Data A alone."""


@dataclass(frozen=True)
class EncoderShape:
    """The sizes and scales of all the frozen tensors that the decoder is given."""

    a: FeatureSpec
    b: FeatureSpec
    """The spec of Data B. Its width is 0 if the user has supplied Data A alone."""
    table: FeatureSpec
    """The spec of the embedding matrix."""
    table_rows: int
    """The number of embeddings in that matrix."""

    @property
    def head_gain(self) -> float:
        """The power of two that scales the embeddings closest to a norm of 1, which keeps the first logits small."""
        return self.table.gain / 2 ** round(math.log2(self.table.width) / 2)


@dataclass(frozen=True)
class VocabularyInfo:
    """The model that supplies the decoder's tokenizer and embedding matrix, when that model is not the encoder."""

    name: str
    revision: str
    has_source_ids: bool
    """Whether its token ids are the same as the encoder's, so that a copy head can copy the source directly."""
    spells: bool | None = field(default=None, metadata=ADDED)
    """True if each sample also stores its problem retokenized in this vocabulary, for a copy head."""


@dataclass(frozen=True)
class Resize:
    """The size to which a whole picture is resized, in place of the processor's own resizing and cropping."""

    width: int
    height: int
    patch_size: int | None
    """Set if the encoder takes any size. A picture then keeps its aspect ratio, and gets at most as many whole patches
    as `width` by `height` has. Otherwise every picture is stretched to exactly that size."""


@dataclass(frozen=True)
class MediaInfo:
    """How a recording or a picture is preprocessed for the encoder."""

    kind: MediaKind
    processor: dict[str, Any]
    """The settings of the encoder's feature extractor or image processor."""
    padded_to: int | None = field(default=None, metadata=ADDED)
    """The number of frames that Whisper pads each clip to, if that is less than its full window."""
    resize: Resize | None = field(default=None, metadata=ADDED)
    """How a picture is resized, or None if the processor does that, with any crop that its settings have."""
    drops_padding: bool | None = field(default=None, metadata=ADDED)
    """True if the patches with which the processor pads a picture are left out of the features."""
    padded_by: int | None = field(default=None, metadata=ADDED)
    """If set, Whisper pads each clip by at least this many frames, to a multiple of half as many, within its window."""
    grid: int | None = field(default=None, metadata=ADDED)
    """If set, a picture's patches are averaged into at most this number squared of cells, in its aspect ratio."""
    columns: bool | None = field(default=None, metadata=ADDED)
    """True if every picture gets the height of `resize`, and a vector of Data B is one column of its patches."""

    @property
    def grid_flag(self) -> int | str:
        """The value of `--grid` that gives this layout."""
        return "columns" if self.columns else self.grid or "none"


@dataclass(frozen=True)
class StoredLayers:
    """The several layers that Data B has side by side."""

    numbers: list[int]
    """The indices of their hidden states, in ascending order. 0 is the embeddings."""
    depth: int
    """The number of the encoder's layers. As one of `numbers`, it stands for the model's output."""


@dataclass(frozen=True)
class EncoderInfo:
    """Everything that decides how a problem becomes Data A and Data B, and which vocabulary the decoder has."""

    name: str
    """A hub id, or the absolute path of a folder. It is empty for precomputed features."""
    revision: str
    """The exact version of the model's files: see `semdec.frozen.revisions`."""
    pooling: Pooling | None
    """How Data A is pooled, or None if the model or the user supplies Data A directly."""
    shape: EncoderShape
    layer: int | None = field(default=None, metadata=ADDED)
    """The index of the hidden state that is Data B, or None for the model's output or for several `layers`."""
    prefix: str | None = field(default=None, metadata=ADDED)
    """The text that the encoder reads before every problem."""
    vocabulary: VocabularyInfo | None = field(default=None, metadata=ADDED)
    dtype: Literal["fp32"] | None = field(default=None, metadata=ADDED)
    """Set if precomputed features are stored in fp32, because fp16 would lose their differences."""
    media: MediaInfo | None = field(default=None, metadata=ADDED)
    layers: StoredLayers | None = field(default=None, metadata=ADDED)
    pooled_layer: int | None = field(default=None, metadata=ADDED)
    """The index of the hidden state that Data A is pooled from, if that is not the model's output."""

    @property
    def b_layers(self) -> list[int | None]:
        """The hidden states that Data B has side by side, in equal widths. None stands for the model's output."""
        if not self.layers:
            return [self.layer]
        return [None if number == self.layers.depth else number for number in self.layers.numbers]

    @property
    def kind(self) -> InputKind:
        if self.media:
            return self.media.kind
        return "text" if self.name else "precomputed"

    @property
    def has_token_ids(self) -> bool:
        """Whether samples store their problem as token ids. Otherwise they store only a hash of it."""
        return self.kind == "text"

    @property
    def storage_dtype(self) -> np.dtype:
        """The floating-point type of the stored features."""
        return FP32_FEATURE_DTYPE if self.dtype else FEATURE_DTYPE

    @property
    def precomputed_widths(self) -> dict[str, int]:
        """The widths of the features that the user has supplied, under "data_a" and "data_b"."""
        if self.kind != "precomputed":
            return {}
        widths = {"data_a": 0 if self.pooling else self.shape.a.width, "data_b": self.shape.b.width}
        return {role: width for role, width in widths.items() if width}

    def has_similar_rms(self, a: FeatureSpec, b: FeatureSpec) -> bool:
        """Return whether the stored RMS of Data A and of Data B are both within a factor of two of the given ones."""
        return 0.5 <= self.shape.a.gain / a.gain <= 2 and 0.5 <= self.shape.b.gain / b.gain <= 2

    @property
    def retokenizes(self) -> bool:
        """Whether each sample also stores its problem in the decoder's vocabulary."""
        return bool(self.vocabulary and self.vocabulary.spells)

    @property
    def has_ids_to_copy(self) -> bool:
        """Whether the problems are available as ids of the decoder's vocabulary, as a copy head needs."""
        return not self.vocabulary or self.vocabulary.has_source_ids or self.retokenizes

    @property
    def vocabulary_name(self) -> str:
        return (self.vocabulary or self).name


@dataclass(frozen=True)
class TextFormat:
    """The special ids and the length limits with which texts are tokenized."""

    bos_id: int
    eos_id: int
    marker: str | None
    """The text between the thinking and the solution, or None if no row has thinking."""
    max_source_tokens: int
    max_target_tokens: int
    """The limit on a target, including its BOS and EOS."""

    @property
    def max_retokenized_tokens(self) -> int:
        """The limit on a retokenized problem, which can be several times as long as the source.

        An encoder may have one token for a Chinese word of several bytes, and no token for an indent.
        """
        return 8 * self.max_source_tokens


@dataclass(frozen=True)
class Manifest:
    """The description of a finished shard set."""

    fingerprint: str
    """A hash of the set's content, by which a run recognizes its data."""
    encoder: EncoderInfo
    text: TextFormat
    features: StoredFeatures
    b_dtype: BDtype
    counts: dict[str, int]
    """How many rows were kept, skipped, cut and so on."""
    checksums: dict[str, str]
    """The checksums of the embedding matrix and the tokenizers, by file name."""
    shards: dict[str, dict[str, int]]
    """For each split, the names of its tars in order, with the number of samples in each."""
    kept: list[str] | None = field(default=None, metadata=ADDED)
    """The names of the extra columns that are stored with each sample (`--columns.keep`)."""
    group: str | None = field(default=None, metadata=ADDED)
    """The `--columns.group` by which rows were held out, so that `--like` holds out the same groups."""
    shares_features: bool | None = field(default=None, metadata=ADDED)
    """True if consecutive references of a problem share one copy of its features. See `ShardWriter`."""

    @property
    def stored_encoder(self) -> EncoderInfo:
        """The encoder of the features on disk. In a `LayerView`, `encoder` has only some of its layers."""
        return self.encoder

    @property
    def format_version(self) -> int:
        """The lowest format version that describes this set, so that as many releases as possible can open it."""
        media = self.encoder.media
        if self.shares_features or self.encoder.layers or self.encoder.pooled_layer is not None:
            return 6
        if media and (media.padded_by or media.grid or media.columns):
            return 6
        if self.encoder.media or self.kept:
            return 5
        if self.encoder.retokenizes:
            return 4
        if self.encoder.dtype or self.encoder.pooling == "sentence-transformers":
            return 3
        return 2 if self.features == "a" or added_fields(self.encoder) else 1

    def write(self, folder: PathOrUrl) -> None:
        values = {"format_version": self.format_version, **to_record(self)}
        (Location(folder) / MANIFEST).write_bytes(json.dumps(values, indent=2).encode())

    def read_file(self, folder: PathOrUrl, name: str) -> bytes:
        """Read the embedding matrix's or a tokenizer's file, and verify its checksum."""
        path = Location(folder) / name
        if not path.is_file():
            raise damage_error(folder, f"{path} is missing")
        content = path.read_bytes()
        if checksum(content) != self.checksums[name]:
            raise damage_error(path, "it does not match its checksum")
        return content

    @staticmethod
    def read(folder: PathOrUrl) -> "Manifest":
        path = Location(folder) / MANIFEST
        if not path.is_file():
            raise SemdecError(
                f"{folder} holds no finished shard set: it has no {MANIFEST}.",
                f"Build one with `semdec-prep build YOUR_FILE.jsonl --out {shell_quote(folder)}`, "
                "or name another folder.",
            )
        try:
            return from_record(Manifest, upgrade(json.loads(path.read_bytes()), path), path)
        except (ValueError, KeyError, TypeError) as error:
            raise damage_error(path, first_line(error)) from error


def upgrade(values: dict[str, Any], path: PathOrUrl) -> dict[str, Any]:
    """Turn a stored manifest of any supported format into the fields of today's `Manifest`.

    Formats 2 to 6 only added optional keys, so there is nothing to convert beyond checking the version.
    """
    check_format(values["format_version"], FORMAT_VERSION, path)
    return {key: value for key, value in values.items() if key != "format_version"}


def checksum(content: bytes) -> str:
    return xxh3_64_hexdigest(content)


def damage_error(path: PathOrUrl, how: str) -> SemdecError:
    """Return the error for a damaged file of a shard set."""
    remedy = "Copy the shard set again, or rebuild it with `semdec-prep build --overwrite`."
    return SemdecError(f"{path} is damaged: {how}.", remedy)
