"""A run's settings. Each field is a flag and a key of `--config`; its docstring is the flag's help.

A setting defines the run unless it is marked `MAY_CHANGE`. A run resumes only with the same ones, `ablate` varies
them, and `compare` tells runs apart by them.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from semdec.errors import SemdecError, counted
from semdec.settings.schema import ADDED, MAY_CHANGE

Conditioning = Literal["both", "a_only", "a_spread", "b_only", "none"]
Pooling = Literal["mean", "cls", "last", "sentence-transformers"]

DEFAULT_SHARDS = "data/shards"
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
MAX_TARGET_TOKENS = 2048
SPREAD_TOKENS = 8
FREE_TOKENS = 8  # of an answer, before its pace counts
Y_VOCAB_SIZE = 8192
Y_MAX_TOKENS = 512
_TOO_WIDE, _TOO_DEEP = 2**24, 2**12


def check_range(section: object, prefix: str, names: str, low: float, below: float = math.inf) -> None:
    """Refuse any of the space-separated fields that is set and outside [low, below)."""
    for name in names.split():
        value = getattr(section, name)
        if value is not None and not low <= value < below:
            limit = f"at least {low}" + (f" and below {below}" if below < math.inf else "")
            raise SemdecError(f"--{prefix}{name} is {value}.", f"Pass a value of {limit}.")


def _check_heads(section: object, prefix: str, width_name: str, heads_name: str) -> None:
    width, heads = getattr(section, width_name), getattr(section, heads_name)
    if width % heads:
        nearest = min((n for n in range(1, width + 1) if width % n == 0), key=lambda n: abs(n - heads))
        raise SemdecError(
            f"--{prefix}{heads_name} {heads} does not divide --{prefix}{width_name} {width}.",
            f"Pass --{prefix}{heads_name} {nearest}, or a width that is a multiple of {heads}.",
        )


@dataclass(frozen=True)
class ModelConfig:
    """The decoder."""

    d_model: int = 1024
    """Width."""
    nhead: int = 16
    """Attention heads."""
    num_decoder_layers: int = 1
    """Layers."""
    dim_feedforward: int = 1024
    """Width of the feed-forward layers."""
    dropout: float | None = 0.1
    """Dropout rate. null, as in the presets, chooses it from the number of epochs."""
    conditioning: Conditioning = "both"
    """What the decoder sees: Data A as a prefix, Data B as memory, both, or nothing. a_spread makes memory of A too."""
    head: Literal["tied", "untied", "copy"] = "tied"
    """Write through the frozen table, through a trained matrix, or through the table and by copying from Data B."""
    block: Literal["classic", "modern"] = "classic"
    """The layers of nn.TransformerDecoder, or pre-norm ones with a head that knows the frequent tokens."""
    spans: bool | None = field(default=None, metadata=ADDED)
    """Whether a copy head follows spans and knows what it has said. By default if targets repeat their problems."""
    ordered: bool | None = field(default=None, metadata=ADDED)
    """Whether to add its position to each row of Data B. By default for sound and pictures."""
    pace: float | None = field(default=None, metadata=ADDED | MAY_CHANGE)
    """End an answer after 8 tokens and this many for each row of the memory. For sound and pictures it is measured."""

    def __post_init__(self) -> None:
        check_range(self, "model.", "d_model nhead dim_feedforward", 1, _TOO_WIDE)
        check_range(self, "model.", "num_decoder_layers", 1, _TOO_DEEP)
        check_range(self, "model.", "dropout", 0, 1)
        check_range(self, "model.", "pace", 0, _TOO_WIDE)
        _check_heads(self, "model.", "d_model", "nhead")
        if self.is_modern and self.d_model // self.nhead % 2:
            raise SemdecError(
                f"a head has {self.d_model // self.nhead} channels, and --model.block modern rotates them in pairs.",
                f"Pass a --model.d_model that is a multiple of {2 * self.nhead}.",
            )

    @property
    def is_modern(self) -> bool:
        """Any block but the classic one has rotary positions, a last norm, a token prior, and dropout at its edges."""
        return self.block != "classic"

    @property
    def uses_a(self) -> bool:
        return self.conditioning in ("both", "a_only", "a_spread")

    @property
    def uses_b(self) -> bool:
        return self.conditioning in ("both", "b_only")

    @property
    def spreads_a(self) -> bool:
        return self.conditioning == "a_spread"

    @property
    def has_memory(self) -> bool:
        """Of the problem. If not, the memory is one learned constant."""
        return self.uses_b or self.spreads_a

    def memory_lengths(self, source: Any) -> Any:
        """For an array of the sources' lengths."""
        return source if self.uses_b else 0 * source + (SPREAD_TOKENS if self.spreads_a else 1)

    @property
    def copies(self) -> bool:
        return self.head == "copy" and self.uses_b

    @property
    def has_match_features(self) -> bool:
        return self.copies and bool(self.spans)

    @property
    def has_prior(self) -> bool:
        return self.is_modern and self.head != "untied"


@dataclass(frozen=True)
class YEncoderConfig:
    """The Y-Encoder, which embeds the solution for InfoNCE."""

    hidden_dim: int = 768
    """Width."""
    embed_dim: int = 1536
    """Width of the embedding that it shares with the predictor."""
    num_heads: int = 12
    """Attention heads."""
    num_blocks: int = 6
    """Layers."""
    dropout: float = 0.1
    """Dropout rate."""
    lr_multiplier: float = 0.05
    """Its learning rate, as a share of train.lr."""

    def __post_init__(self) -> None:
        check_range(self, "y_encoder.", "hidden_dim embed_dim num_heads", 1, _TOO_WIDE)
        check_range(self, "y_encoder.", "num_blocks", 1, _TOO_DEEP)
        check_range(self, "y_encoder.", "dropout", 0, 1)
        check_range(self, "y_encoder.", "lr_multiplier", 0)
        _check_heads(self, "y_encoder.", "hidden_dim", "num_heads")


@dataclass(frozen=True)
class TrainConfig:
    """Optimization, logging and saving."""

    steps: int | None = field(default=None, metadata=MAY_CHANGE)
    """Length of the run in optimizer steps. Beats epochs."""
    epochs: float = field(default=3, metadata=MAY_CHANGE)
    """Length of the run in passes over the training split."""
    batch_size: int = 64
    """Samples per step, over all ranks. 0 chooses it from the data's lengths and the model's width."""
    micro_tokens: int = field(default=16384, metadata=MAY_CHANGE)
    """Source plus target tokens in a micro-batch. Bounds memory, and does not change the result."""
    lr: float = 3e-4
    """Peak learning rate. It warms up, holds, and decays over the last fifth of the run (with Muon, nine tenths)."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """muon trains the decoder's matrices with Muon, and the rest with AdamW. It suits --model.block modern."""
    warmup_steps: int = 50
    """Steps of linear warm-up, which takes at most a third of the run."""
    weight_decay: float | None = 0.01
    """Decoupled weight decay. null, as in the presets, chooses it from the number of epochs."""
    max_grad_norm: float = 1.0
    """Clip the global gradient norm to this. 0 turns clipping off."""
    infonce_weight: float = 0.1
    """Weight of InfoNCE in the loss. With 0 there is no Y-Encoder and no predictor."""
    seed: int = 0
    """Seeds the initial weights, the order of samples and dropout."""
    sampled_rows: int = 0
    """Train with a sampled softmax over this many rows of the table. 0 is the exact loss, as in validation."""
    precision: Literal["auto", "fastest", "fp32", "bf16"] = field(default="auto", metadata=MAY_CHANGE)
    """What the models compute in. auto is bf16 where every rank has a GPU that can. fastest takes it on CPUs too."""
    log_every: int = field(default=1, metadata=MAY_CHANGE)
    """Steps between lines of metrics.jsonl."""
    eval_every: int = field(default=500, metadata=MAY_CHANGE)
    """Steps between validations, which also end the run. 0 leaves only that last one."""
    eval_samples: int = 512
    """Validation samples to use during training."""
    patience: int | None = field(default=None, metadata=ADDED | MAY_CHANGE)
    """End the run after this many validations in a row without a new lowest loss."""
    save_every: int = field(default=500, metadata=MAY_CHANGE)
    """Steps between checkpoints, which also end the run. 0 leaves only that last one."""
    keep_checkpoints: int = field(default=3, metadata=MAY_CHANGE)
    """How many recent checkpoints to keep beside the best one."""
    read_threads: int = field(default=2, metadata=MAY_CHANGE)
    """Threads per rank that read batches ahead."""
    compile: bool | None = field(default=None, metadata=MAY_CHANGE)
    """Compile the whole loss with torch.compile. By default on a GPU, and not on a CPU."""
    graphs: bool | None = field(default=None, metadata=ADDED | MAY_CHANGE)
    """Replay the gradient and the update as CUDA graphs. By default on a GPU. A CPU has none."""
    timeout: float = field(default=600, metadata=MAY_CHANGE)
    """Seconds that a rank waits for the others before it gives up."""

    def __post_init__(self) -> None:
        check_range(self, "train.", "steps micro_tokens log_every eval_samples keep_checkpoints", 1)
        check_range(self, "train.", "read_threads timeout patience", 1)
        check_range(self, "train.", "epochs lr warmup_steps weight_decay max_grad_norm infonce_weight", 0)
        check_range(self, "train.", "batch_size eval_every save_every sampled_rows", 0)
        check_range(self, "train.", "seed", 0, 2**32)
        if self.patience and not self.eval_every:
            raise SemdecError("--train.patience counts validations, and --train.eval_every is 0.", "Raise that.")

    @property
    def fixed_precision(self) -> str | None:
        """None if the hardware decides."""
        return self.precision if self.precision in ("fp32", "bf16") else None

    def head_rows(self, table_rows: int) -> int:
        """How many of them a step's softmax is over."""
        return min(self.sampled_rows or table_rows, table_rows)

    def check_ranks(self, ranks: int) -> None:
        if self.batch_size < ranks:
            raise SemdecError(
                f"--train.batch_size {self.batch_size} counts samples over all ranks, and there are {ranks} ranks.",
                f"Pass --train.batch_size {ranks} or more, or use fewer ranks.",
            )

    def check_patience(self, steps: int) -> None:
        if self.patience and (validations := (steps - 1) // self.eval_every) <= self.patience:
            every = (steps - 1) // (2 * self.patience + 2)
            raise SemdecError(
                f"--train.patience {self.patience} could never end this run: in its {counted(steps, 'step')}, "
                f"it has {counted(validations, 'validation')} before the last.",
                f"Pass --train.eval_every {every} or less." if every else "Leave it out, or train for longer.",
            )

    def total_steps(self, samples: int) -> int:
        if not samples:
            raise SemdecError("the shard set has no training rows.", "Build it with a smaller --val_fraction.")
        return self.steps or max(1, math.ceil(self.epochs * samples / self.batch_size))


@dataclass(frozen=True)
class WandbConfig:
    """Weights & Biases. Its own WANDB_* variables set the rest."""

    project: str | None = None
    """Log to this project. Without one, wandb is off."""


@dataclass(frozen=True)
class Config:
    data: str = field(default=DEFAULT_SHARDS, metadata=MAY_CHANGE)
    """The shard set from `semdec-prep build`: a folder, or a URL such as s3://bucket/shards."""
    out: str = field(default="runs/default", metadata=MAY_CHANGE)
    """The run's folder. If it holds a checkpoint, the run resumes."""
    init_from: str | None = None
    """Start from the weights of this run, model folder or hub id, with a new optimizer and schedule."""
    train: TrainConfig = field(default_factory=TrainConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    y_encoder: YEncoderConfig = field(default_factory=YEncoderConfig)
    wandb: WandbConfig = field(default_factory=WandbConfig, metadata=MAY_CHANGE)
    mix: list[str] | None = field(default=None, metadata=ADDED | MAY_CHANGE)
    """Another shard set to train on, as DIR or DIR=SHARE of each batch. Repeat it for more."""

    def __post_init__(self) -> None:
        if "://" in self.out:
            raise SemdecError(f"--out {self.out} is a URL, and only shards can be in a store.", "Pass a folder.")
        if self.train.sampled_rows and self.model.head == "untied":
            raise SemdecError(
                "--train.sampled_rows samples the frozen table, which --model.head untied does not write through.",
                "Pass --train.sampled_rows 0, or a tied or copy head.",
            )

    @property
    def aligns(self) -> bool:
        """Whether the run has a predictor, a Y-Encoder and InfoNCE."""
        return self.train.infonce_weight > 0 and self.model.conditioning != "none"

    @property
    def aligner(self) -> YEncoderConfig | None:
        """The Y-Encoder's settings, if the run has one."""
        return self.y_encoder if self.aligns else None
