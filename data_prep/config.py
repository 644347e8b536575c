"""The settings of `semdec-prep build`. Each field is a flag, and its docstring is the help.

A build resumes only with the same rows and the same settings, except for the settings that are marked `MAY_CHANGE`.
"""

import os
from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from semdec.errors import SemdecError, check_text
from semdec.inputs.columns import Columns
from semdec.inputs.in_memory import InMemoryInput
from semdec.settings.commands import check_worker_index
from semdec.settings.layers import LayerChoice
from semdec.settings.ranges import NonNegativeFloat, NonNegativeInt, PositiveInt
from semdec.settings.run import DEFAULT_SHARDS
from semdec.settings.schema import ADDED, MAY_CHANGE
from semdec.settings.validation import check_ranges
from semdec.shards.manifest import StoredFeatures

DEFAULT_VAL_FRACTION = 0.02

_Fraction = Annotated[NonNegativeFloat, Field(le=1)]
_TokenLimit = Annotated[int, Field(ge=3)]  # room for one token between two special ones


@dataclass(frozen=True)
class BuildConfig:
    """A `BuildConfig` holds all the settings of a build, which turns a user's rows into a shard set."""

    out: str = field(default=DEFAULT_SHARDS, metadata=MAY_CHANGE)
    """The folder to write, or a URL such as s3://bucket/shards."""
    encoder: str | None = None
    """A Hugging Face model's id or folder. The default is ukung/semantic-lite-2 for text, openai/whisper-tiny for
    sound, and facebook/dinov2-small for pictures."""
    vocabulary: str | None = field(default=None, metadata=ADDED)
    """The model whose tokenizer and embedding matrix the decoder uses. The default is the encoder if its tokenizer can
    reproduce the targets, and otherwise distilbert/distilgpt2."""
    features: StoredFeatures | None = None
    """The features to store: Data A and B (ab, the default), Data A alone (a), or none, in which case the encoder runs
    during training."""
    b_dtype: Literal["fp16", "int8"] | None = None
    """The type that Data B is stored in. The default is fp16, or fp32 for precomputed features that need it. int8 takes
    a little over half the space of fp16."""
    pooling: Literal["mean", "cls", "last"] | None = None
    """How the last layer is pooled into Data A. The default is a sentence-transformers model's way, or else mean."""
    layer: LayerChoice | None = field(default=None, metadata=ADDED)
    """The encoder's layers to store side by side as Data B: one, several as in 4,8,12, or all. 0 is the embeddings, and
    -1 the last. The default is the last and, for a small encoder, two earlier ones."""
    grid: PositiveInt | Literal["none", "columns"] | None = field(default=None, metadata=ADDED)
    """Average a picture's patches into about N by N cells, keep them all (none), or store a line of text as a sequence
    of columns. By default long, low pictures get columns, and others a grid of 8."""
    window: Literal["clip", "full"] | None = field(default=None, metadata=ADDED)
    """Whether Whisper pads a recording to about a second past the clip, which is the default and far quicker, or to the
    full 30 seconds that it was trained with."""
    prefix: str | None = field(default=None, metadata=ADDED)
    """A text to put before every problem, in this build and wherever the model is used, such as 'query: ' for e5."""
    language: str | None = field(default=None, metadata=ADDED)
    """The problems' language, such as deu_Latn, for a tokenizer that adds a language token, as in NLLB and mBART."""
    columns: Columns = field(default_factory=Columns, metadata=MAY_CHANGE)
    root: str | None = field(default=None, metadata=MAY_CHANGE)
    """The folder under which the rows' recordings or pictures are looked for. The default is the source's folder."""
    split: Literal["train", "val", "test"] | None = field(default=None, metadata=MAY_CHANGE)
    """Read only this split of the corpus. With val or test, all its rows go to validation, for `semdec eval`."""
    keep_empty: bool = field(default=False, metadata=MAY_CHANGE)
    """Keep a recording or a picture whose text is empty, as silence to learn and to score."""
    val: str | InMemoryInput | None = field(default=None, metadata=MAY_CHANGE)
    """The data source to read validation rows from."""
    val_fraction: _Fraction | None = field(default=None, metadata=MAY_CHANGE)
    """The fraction of problems to hold out for validation if there is no --val. The default is 0.02."""
    like: str | None = None
    """Take the encoder, tokenizers and length limits from this shard set or model, so that the new set is compatible
    with it."""
    max_source_tokens: _TokenLimit | None = None
    """Cut problems to this many tokens, and drop recordings with more frames than this. The default is the encoder's
    limit, or 2048."""
    max_target_tokens: _TokenLimit | None = None
    """Cut targets to this many tokens, shortening the thinking first. This is also the number of positions that the
    decoder has. The default is 2048."""
    overlong: Literal["cut", "drop"] = "cut"
    """What to do with a row that exceeds either length limit. The build's report counts such rows in both cases."""
    allow_identical_inputs: bool = field(default=False, metadata=MAY_CHANGE)
    """Keep different files that give the encoder the same input although their texts differ, such as a picture that was
    saved twice. By default they stop the build, because they may be blank or silent."""
    shard_megabytes: NonNegativeFloat = 512
    """The approximate size of each tar file. An interrupted build loses at most this much work."""
    overwrite: bool = field(default=False, metadata=MAY_CHANGE)
    """Replace the shard set in --out."""
    workers: PositiveInt = field(default=1, metadata=MAY_CHANGE)
    """The number of processes that the build is divided among. launch/prep.sbatch sets it."""
    worker: NonNegativeInt = field(default=0, metadata=MAY_CHANGE)
    """The index of this process among the workers, from 0."""

    def __post_init__(self) -> None:
        check_ranges(self)
        check_worker_index(self.worker, self.workers)
        check_text(self.prefix or "", "--prefix")
        if self.overwrite and self.workers > 1:
            raise SemdecError("with --overwrite, workers would delete each other's work.", f"Remove {self.out} first.")
        if self.like and os.path.realpath(self.like) == os.path.realpath(self.out):
            raise SemdecError(f"--like and --out are both {self.out}.", "Pass another --out.")
        if self.columns.has_features:
            self._check_precomputed_features()
        if self.layer is not None and self.features == "a":
            raise SemdecError("--layer chooses Data B, which --features a does not store.", "Leave out --layer.")
        if self.val and self.val_fraction is not None:
            raise SemdecError("--val and --val_fraction both choose the validation rows.", "Pass one of them.")

    def _check_precomputed_features(self) -> None:
        """Raise a `SemdecError` if a setting does not apply to features that the user supplies."""
        columns = self.columns
        given_but_unused = {
            "layer": self.layer is not None,
            "grid": self.grid is not None,
            "window": self.window is not None,
            "prefix": self.prefix is not None,
            "language": self.language is not None,
            "pooling": self.pooling and (columns.data_a or columns.has_matrix),  # Data A is supplied, so none is pooled
            "encoder": self.encoder and self.vocabulary,  # here the encoder would only supply the vocabulary
        }
        for flag, is_unused in given_but_unused.items():
            if is_unused:
                raise SemdecError(f"--{flag} has no effect on features of your own.", "Leave it out.")
        if columns.has_matrix and columns.data_b:
            raise SemdecError("a matrix gives Data A alone.", "For both, name a .npy file in each row's cells.")
        if self.features == "none" or (self.features == "ab" and not columns.data_b):
            raise SemdecError(f"--features {self.features} needs an encoder, and these are your own.", "Leave it out.")
