"""A run's settings. Each field is a flag and a key of `--config`; its docstring is the flag's help.

A setting defines the run unless it is marked `MAY_CHANGE`. A run resumes only with the same ones, `ablate` varies
them, and `compare` tells runs apart by them.
"""

import math
import re
import reprlib
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from semdec.errors import SemdecError, counted
from semdec.schema import ADDED, MAY_CHANGE

N = TypeVar("N", int, float)
Conditioning = Literal["both", "a_only", "a_spread", "b_only", "none"]
Pooling = Literal["mean", "cls", "last", "sentence-transformers"]

DEFAULT_SHARDS = "data/shards"
HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
MAX_TARGET_TOKENS = 2048
SPREAD_TOKENS = 8
Y_VOCAB_SIZE = 8192
Y_MAX_TOKENS = 512
_TOO_WIDE, _TOO_DEEP = 2**24, 2**12
_MOST_BEAMS, _MOST_ANSWERS = 32, 4096
_COLDEST, _HOTTEST = 1e-45, 3.4e38  # the range of fp32


def check_range(section: object, prefix: str, names: str, low: float, below: float = math.inf) -> None:
    """Refuse any of the space-separated fields that is set and outside [low, below)."""
    for name in names.split():
        value = getattr(section, name)
        if value is not None and not low <= value < below:
            limit = f"at least {low}" + (f" and below {below}" if below < math.inf else "")
            raise SemdecError(f"--{prefix}{name} is {value}.", f"Pass a value of {limit}.")


def as_number(value: Any, kind: type[N], name: str) -> N:
    """A number from Python, NumPy or torch as one of Python's."""
    number = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(number, int | float) or (kind is int and number % 1):
        raise SemdecError(
            f"{name} is {reprlib.repr(value)}.", f"It must be {'an integer' if kind is int else 'a number'}."
        )
    return kind(number)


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
    dropout: float = 0.1
    """Dropout rate."""
    conditioning: Conditioning = "both"
    """What the decoder sees: Data A as a prefix, Data B as memory, both, or nothing. a_spread makes memory of A too."""
    head: Literal["tied", "untied", "copy"] = "tied"
    """Write through the frozen table, through a trained matrix, or through the table and by copying from Data B."""
    block: Literal["classic", "modern"] = "classic"
    """The layers of nn.TransformerDecoder, or pre-norm ones with a head that knows the frequent tokens."""

    def __post_init__(self) -> None:
        check_range(self, "model.", "d_model nhead dim_feedforward", 1, _TOO_WIDE)
        check_range(self, "model.", "num_decoder_layers", 1, _TOO_DEEP)
        check_range(self, "model.", "dropout", 0, 1)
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
    weight_decay: float = 0.01
    """Decoupled weight decay."""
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
class ClusterConfig:
    """The machines to plan for. The defaults are a guess at one node of H100s."""

    nodes: int = 1
    """Nodes."""
    gpus_per_node: int = 8
    """Ranks on each."""
    tflops: float = 650
    """TFLOP/s that one rank reaches on a large matrix product."""
    network_gbps: float = 400
    """Gbit/s that a node can send to the others."""
    link_gbps: float = 2400
    """Gbit/s that a GPU can send within its node."""
    precision: Literal["bf16", "fp32"] = "bf16"
    """What --train.precision auto comes to there: bf16 on a GPU that has it, fp32 otherwise."""

    def __post_init__(self) -> None:
        check_range(self, "cluster.", "nodes gpus_per_node", 1, 2**16)
        check_range(self, "cluster.", "tflops network_gbps link_gbps", 1e-6)

    @property
    def ranks(self) -> int:
        return self.nodes * self.gpus_per_node


@dataclass(frozen=True)
class Decoding:
    """How answers are written. These are arguments in Python too, so their errors name no flag."""

    max_new_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    beams: int = 1
    num_answers: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("temperature", "top_p"):
                object.__setattr__(self, name, as_number(value, float, name))
            elif name != "max_new_tokens" or value is not None:
                object.__setattr__(self, name, as_number(value, int, name))
        rules = {
            "max_new_tokens": (self.max_new_tokens is None or self.max_new_tokens >= 1, "at least 1"),
            "temperature": (
                self.temperature == 0 or _COLDEST <= self.temperature <= _HOTTEST,
                "at least 0, and fit in fp32",
            ),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "seed": (-(2**63) <= self.seed < 2**64, "an integer that fits in 64 bits"),
            "beams": (1 <= self.beams <= _MOST_BEAMS, f"from 1 to {_MOST_BEAMS}"),
            "num_answers": (1 <= self.num_answers <= _MOST_ANSWERS, f"from 1 to {_MOST_ANSWERS}"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise SemdecError(f"{name} is {getattr(self, name)}.", f"It must be {rule}.")
        if self.beams > 1 and self.temperature:
            raise SemdecError("beam search does not sample.", "Give either beams or a temperature.")
        if self.top_p < 1 and not self.temperature:
            raise SemdecError("top_p limits sampling, and there is no temperature.", "Give one, such as 1.")
        if self.num_answers > self.beams and not self.temperature:
            raise SemdecError(
                f"num_answers is {self.num_answers}, and beams is {self.beams}.",
                "Give a temperature to sample them, or at least as many beams.",
            )


@dataclass(frozen=True)
class Config:
    """Folders."""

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
