"""A build's settings. Each field is a flag; its docstring is the flag's help.

A build resumes only with the same rows and the same settings, but for those marked `MAY_CHANGE`.
"""

import os
from dataclasses import dataclass, field
from typing import Literal

from semdec.errors import SemdecError, check_text
from semdec.inputs.columns import Columns
from semdec.inputs.in_memory import InMemory
from semdec.settings.run import DEFAULT_SHARDS, check_range
from semdec.settings.schema import ADDED, MAY_CHANGE
from semdec.shards.manifest import NOUNS, Features, MediaKind

DEFAULT_ENCODER = "ukung/semantic-lite-2"
DEFAULT_MEDIA_ENCODERS = {"audio": "openai/whisper-tiny", "image": "facebook/dinov2-small"}
DEFAULT_VAL_FRACTION = 0.02


@dataclass(frozen=True)
class BuildConfig:
    out: str = field(default=DEFAULT_SHARDS, metadata=MAY_CHANGE)
    """The folder to write, or a URL such as s3://bucket/shards."""
    encoder: str | None = None
    """A Hugging Face model's id or folder. By default ukung/semantic-lite-2, for sound openai/whisper-tiny, and for
    pictures facebook/dinov2-small."""
    vocabulary: str | None = field(default=None, metadata=ADDED)
    """The model whose tokenizer and table the decoder writes with. By default the encoder, if it can write the
    targets, and otherwise distilbert/distilgpt2."""
    features: Features | None = None
    """What to store: Data A and B (the default), Data A alone, or none, so that the encoder runs in training."""
    b_dtype: Literal["fp16", "int8"] | None = None
    """How Data B is stored. By default fp16, or fp32 if yours need it; int8 takes little over half the space."""
    pooling: Literal["mean", "cls", "last"] | None = None
    """How Data B becomes Data A. By default as sentence-transformers does, or mean."""
    layer: int | None = field(default=None, metadata=ADDED)
    """Take Data B from this hidden state: 0 is the embeddings, and -1 the last layer. Data A does not change."""
    prefix: str | None = field(default=None, metadata=ADDED)
    """Text to put before every problem, here and wherever the model is used, such as 'query: ' for e5."""
    language: str | None = field(default=None, metadata=ADDED)
    """The problems' language, such as deu_Latn, for a tokenizer that marks it as NLLB's and mBART's do."""
    columns: Columns = field(default_factory=Columns, metadata=MAY_CHANGE)
    val: str | InMemory | None = field(default=None, metadata=MAY_CHANGE)
    """A source of validation rows."""
    val_fraction: float | None = field(default=None, metadata=MAY_CHANGE)
    """Without --val, the share of problems to hold out. By default 0.02."""
    like: str | None = None
    """Take the encoder, tokenizers and limits from this shard set or model, so that the new set suits it."""
    max_source_tokens: int | None = None
    """Cut problems to this length, and drop clips with more frames. By default the encoder's limit, or 2048."""
    max_target_tokens: int | None = None
    """Cut targets to this length, thinking first. It sizes the decoder's positions. By default 2048."""
    overlong: Literal["cut", "drop"] = "cut"
    """What becomes of a row past either limit. It is counted both ways."""
    shard_megabytes: float = 512
    """The size to aim at for a tar, which is also the most that an interruption can cost."""
    overwrite: bool = field(default=False, metadata=MAY_CHANGE)
    """Replace the shard set in --out."""
    workers: int = field(default=1, metadata=MAY_CHANGE)
    """How many processes share this build. launch/prep.sbatch sets it."""
    worker: int = field(default=0, metadata=MAY_CHANGE)
    """Which of them this one is, from 0."""

    def __post_init__(self) -> None:
        check_range(self, "", "max_source_tokens max_target_tokens", 3)
        check_text(self.prefix or "", "--prefix")
        check_range(self, "", "shard_megabytes", 0)
        check_range(self, "", "workers", 1)
        check_range(self, "", "worker", 0, self.workers)
        if self.overwrite and self.workers > 1:
            raise SemdecError("with --overwrite, workers would delete each other's work.", f"Remove {self.out} first.")
        if self.val_fraction != 1:
            check_range(self, "", "val_fraction", 0, 1)
        if self.like and os.path.realpath(self.like) == os.path.realpath(self.out):
            raise SemdecError(f"--like and --out are both {self.out}.", "Pass another --out.")
        if self.columns.has_features:
            self._check_own_features()
        if self.layer is not None and self.features == "a":
            raise SemdecError("--layer chooses Data B, which --features a does not store.", "Leave out --layer.")
        if self.val and self.val_fraction is not None:
            raise SemdecError("--val and --val_fraction both choose the validation rows.", "Pass one of them.")

    def check_suits(self, kind: MediaKind) -> None:
        """Whether the rows are of sound or pictures may show only once they are read."""
        unused: dict[str, object] = {"prefix": self.prefix, "language": self.language}
        unused |= {"max_source_tokens": self.max_source_tokens} if kind == "image" else {}
        if flag := next((name for name, value in unused.items() if value is not None), None):
            raise SemdecError(f"--{flag} has no effect on {NOUNS[kind]}.", "Leave it out.")
        if self.features == "none":
            raise SemdecError(
                f"--features none would run the encoder in training, and shards do not hold {NOUNS[kind]}.",
                "Leave it out. For a smaller set, pass --b_dtype int8 or --features a.",
            )

    def _check_own_features(self) -> None:
        columns = self.columns
        unused = {name: getattr(self, name) is not None for name in ("layer", "prefix", "language")}
        unused |= {
            "pooling": bool(self.pooling and (columns.data_a or columns.matrix)),
            "encoder": bool(self.encoder and self.vocabulary),
        }
        if flag := next((name for name, is_given in unused.items() if is_given), None):
            raise SemdecError(f"--{flag} has no effect on features of your own.", "Leave it out.")
        if columns.matrix and columns.data_b:
            raise SemdecError("a matrix gives Data A alone.", "For both, name a .npy file in each row's cells.")
        if self.features == "none" or (self.features == "ab" and not columns.data_b):
            raise SemdecError(f"--features {self.features} needs an encoder, and these are your own.", "Leave it out.")
