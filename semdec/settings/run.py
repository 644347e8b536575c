"""The settings of a training run. Each field is a flag and a key in a `--config` file, and its docstring is the help.

A setting defines the run unless it is marked `MAY_CHANGE`. A run resumes only if its defining settings are unchanged.
They are also the settings that `ablate` varies, and that `compare` tells runs apart by.
"""

import math
import re
from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from semdec.errors import SemdecError, pluralize
from semdec.settings.layers import LayerChoice
from semdec.settings.ranges import NonNegativeFloat, NonNegativeInt, PositiveInt, TimeoutSeconds
from semdec.settings.schema import ADDED, MAY_CHANGE
from semdec.settings.validation import check_ranges

Conditioning = Literal["both", "a_only", "a_spread", "b_only", "none"]
Pooling = Literal["mean", "cls", "last", "sentence-transformers"]

DEFAULT_SHARDS = "data/shards"
HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/[\w.-]+")
"""The pattern of a name on the Hugging Face hub: OWNER/NAME."""
MAX_TARGET_TOKENS = 2048
SPREAD_TOKENS = 8
"""The number of memory vectors that Data A is projected to under `--model.conditioning a_spread`."""
MAX_CTC_FACTOR = 16
"""The limit on `--model.ctc_outputs` and `--model.ctc_stride`."""
DEFAULT_EPOCHS = 3
Y_VOCAB_SIZE = 8192
Y_MAX_TOKENS = 512

# The upper bounds only catch typos, before they become huge allocations.
_Size = Annotated[PositiveInt, Field(lt=2**24)]
_Depth = Annotated[PositiveInt, Field(lt=2**12)]
_SmallFactor = Annotated[PositiveInt, Field(le=MAX_CTC_FACTOR)]
_LengthRatio = Annotated[NonNegativeFloat, Field(lt=2**24)]
_DropoutRate = Annotated[NonNegativeFloat, Field(lt=1)]


def _check_heads_divide_width(heads_flag: str, heads: int, width_flag: str, width: int) -> None:
    if width % heads:
        divisors = (number for number in range(1, width + 1) if width % number == 0)
        nearest = min(divisors, key=lambda divisor: abs(divisor - heads))
        raise SemdecError(
            f"{heads_flag} {heads} does not divide {width_flag} {width}.",
            f"Pass {heads_flag} {nearest}, or a width that is a multiple of {heads}.",
        )


@dataclass(frozen=True)
class ModelConfig:
    """The decoder's architecture. As in `nn.TransformerDecoder`, the "memory" is what cross-attention attends to."""

    d_model: _Size = 1024
    """The decoder's hidden size."""
    nhead: _Size = 16
    """The number of attention heads."""
    num_decoder_layers: _Depth = 1
    """The number of layers."""
    dim_feedforward: _Size = 1024
    """The inner width of the feed-forward layers."""
    dropout: _DropoutRate | None = 0.1
    """The dropout rate. With null, as in the presets, it is chosen from the number of epochs."""
    conditioning: Conditioning = "both"
    """What the decoder sees of the problem: Data A as a prefix token (a_only), Data B through cross-attention (b_only),
    both, or none. a_spread is a_only with cross-attention to 8 vectors that are projected from Data A."""
    head: Literal["tied", "untied", "copy"] = "tied"
    """The output layer. tied uses the frozen embedding matrix, and untied trains a separate matrix. copy is tied, and
    can also copy tokens from the problem by attending to Data B."""
    block: Literal["classic", "modern"] = "classic"
    """The kind of layer. classic is that of nn.TransformerDecoder. modern is pre-norm with rotary positions, and gives
    the output layer a prior from the token frequencies."""
    layers: LayerChoice | None = field(default=None, metadata=ADDED)
    """Which of the encoder's stored layers to train on, such as 4,8, or all as in the presets. The default is the
    deepest alone."""
    spans: bool | None = field(default=None, metadata=ADDED)
    """Whether a copy head sees where the answer so far matches the problem, which helps it to copy whole spans and
    not to repeat them. By default it is on if the targets repeat parts of their problems."""
    ordered: bool | None = field(default=None, metadata=ADDED)
    """Whether to add a positional encoding to Data B. By default it is added for sound and pictures."""
    ctc_outputs: _SmallFactor | None = field(default=None, metadata=ADDED)
    """The number of bytes that a CTC head can write for each of its frames. By default it is what the texts need."""
    ctc_stride: _SmallFactor | None = field(default=None, metadata=ADDED)
    """A model with a CTC head averages this many of the encoder's frames into one. By default it is 2 if the texts
    have 6 frames or more for each byte, and otherwise 1."""
    pace: _LengthRatio | None = field(default=None, metadata=ADDED | MAY_CHANGE)
    """Cut an answer after 8 tokens plus this many for each token, frame or patch that the decoder attends to. By
    default the limit does not depend on the input's length."""
    longest_target: _Size | None = field(default=None, metadata=ADDED | MAY_CHANGE)
    """Without a pace, an answer is cut at 1.5 times this many tokens. For sound and pictures, a run raises it to the
    length of its longest training target."""
    clip_frames: _Size | None = field(default=None, metadata=ADDED | MAY_CHANGE)
    """A model with a CTC head cuts a long recording into pieces of at most this many of the encoder's frames. By
    default it is the length that 95% of the training clips stay within."""
    noise_gate: bool | None = field(default=None, metadata=ADDED | MAY_CHANGE)
    """Whether a model with a CTC head gives an empty answer to silence and steady noise, whatever it hears in them. By
    default it does, unless most training texts repeat, as labels do."""

    def __post_init__(self) -> None:
        check_ranges(self, "model.")
        _check_heads_divide_width("--model.nhead", self.nhead, "--model.d_model", self.d_model)
        head_dim = self.d_model // self.nhead
        if self.is_modern and head_dim % 2:
            raise SemdecError(
                f"a head has {head_dim} channels, and --model.block modern rotates them in pairs.",
                f"Pass a --model.d_model that is a multiple of {2 * self.nhead}.",
            )

    @property
    def is_modern(self) -> bool:
        """Whether the decoder has rotary positions, a final norm, a token prior, and dropout on its inputs and outputs.

        Every kind of block except `classic` has them.
        """
        return self.block != "classic"

    @property
    def uses_a(self) -> bool:
        return self.conditioning in ("both", "a_only", "a_spread")

    @property
    def uses_b(self) -> bool:
        return self.conditioning in ("both", "b_only")

    @property
    def spreads_a(self) -> bool:
        """Whether the memory is `SPREAD_TOKENS` vectors that are projected from Data A."""
        return self.conditioning == "a_spread"

    @property
    def has_memory(self) -> bool:
        """Whether the memory depends on the problem. If not, it is a single learned vector."""
        return self.uses_b or self.spreads_a

    def memory_lengths(self, source_lengths: np.ndarray) -> np.ndarray:
        """Return the number of memory vectors of each sample, given an array of the samples' source lengths."""
        if self.uses_b:
            return -(-source_lengths // (self.ctc_stride or 1))
        return np.full_like(source_lengths, SPREAD_TOKENS if self.spreads_a else 1)

    @property
    def has_ctc_head(self) -> bool:
        """Whether the model has a CTC head. This is known once the automatic settings are resolved."""
        return self.ctc_outputs is not None

    def ctc_lengths(self, source_lengths: np.ndarray) -> np.ndarray:
        """Return the number of the CTC head's outputs for each sample, given the samples' source lengths."""
        return self.memory_lengths(source_lengths) * (self.ctc_outputs or 0)

    @property
    def has_copy_head(self) -> bool:
        """Whether the decoder has a copy head, which needs Data B to attend to."""
        return self.head == "copy" and self.uses_b

    @property
    def has_match_features(self) -> bool:
        """Whether the copy head is given n-gram match features, which is what `spans` turns on."""
        return self.has_copy_head and bool(self.spans)

    @property
    def has_prior(self) -> bool:
        """Whether the output layer has a prior from the token frequencies."""
        return self.is_modern and self.head != "untied"


@dataclass(frozen=True)
class YEncoderConfig:
    """The settings of the Y-Encoder, a small transformer that embeds the solution for the InfoNCE loss."""

    hidden_dim: _Size = 768
    """The Y-Encoder's hidden size."""
    embed_dim: _Size = 1536
    """The size of the embeddings that InfoNCE compares: the Y-Encoder's output and the predictor's."""
    num_heads: _Size = 12
    """The number of attention heads."""
    num_blocks: _Depth = 6
    """The number of layers."""
    dropout: _DropoutRate = 0.1
    """The dropout rate."""
    lr_multiplier: NonNegativeFloat = 0.05
    """The Y-Encoder's learning rate, as a multiple of --train.lr."""

    def __post_init__(self) -> None:
        check_ranges(self, "y_encoder.")
        _check_heads_divide_width("--y_encoder.num_heads", self.num_heads, "--y_encoder.hidden_dim", self.hidden_dim)


@dataclass(frozen=True)
class TrainConfig:
    """The settings of optimization, logging and saving."""

    steps: PositiveInt | None = field(default=None, metadata=MAY_CHANGE)
    """The length of the run in optimizer steps. It overrides --train.epochs."""
    epochs: NonNegativeFloat | None = field(default=DEFAULT_EPOCHS, metadata=MAY_CHANGE)
    """The length of the run in passes over the training split. With null, as in the presets, it is 3, or more for a
    CTC head on a small set."""
    batch_size: NonNegativeInt = 64
    """The number of samples per step, over all ranks. With 0, it is chosen from the samples' lengths and the model's
    width."""
    micro_tokens: PositiveInt = field(default=16384, metadata=MAY_CHANGE)
    """The limit on source plus target tokens in a micro-batch. It bounds memory use, and does not change the result."""
    lr: NonNegativeFloat = 3e-4
    """The peak learning rate. The rate warms up, stays constant, and decays over the last 20% of the run, or with Muon
    the last 90%."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """The optimizer. muon trains the decoder's weight matrices with Muon and the rest with AdamW, and suits
    --model.block modern."""
    warmup_steps: NonNegativeInt = 50
    """The number of steps of linear warm-up. It is capped at a third of the run."""
    weight_decay: NonNegativeFloat | None = 0.01
    """The decoupled weight decay. With null, as in the presets, it is chosen from the number of epochs."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Clip the global gradient norm to this. 0 turns clipping off."""
    infonce_weight: NonNegativeFloat = 0.1
    """The weight of InfoNCE in the loss. With 0 there is no Y-Encoder and no predictor."""
    ctc_weight: NonNegativeFloat | Literal["auto"] | None = field(default=None, metadata=ADDED)
    """The weight of CTC in the loss. By default, or with 0, there is no CTC head. With auto, as in the presets, there
    is one for sound and for lines of text."""
    seed: Annotated[NonNegativeInt, Field(lt=2**32)] = 0
    """The seed of the initial weights, the order of the samples and dropout."""
    sampled_rows: NonNegativeInt = 0
    """Train with a sampled softmax over this many vocabulary entries. 0 gives the exact loss, which validation always
    uses."""
    precision: Literal["auto", "fastest", "fp32", "bf16"] = field(default="auto", metadata=MAY_CHANGE)
    """The precision that the models compute in. auto is bf16 if every rank has a GPU that supports it, and otherwise
    fp32. fastest also uses bf16 on CPUs that support it."""
    log_every: PositiveInt = field(default=1, metadata=MAY_CHANGE)
    """The number of steps between lines of metrics.jsonl."""
    eval_every: NonNegativeInt = field(default=500, metadata=MAY_CHANGE)
    """The number of steps between validations. There is always one after the last step, and with 0 no other."""
    eval_samples: PositiveInt = 512
    """The number of validation samples to use during training."""
    patience: PositiveInt | None = field(default=None, metadata=ADDED | MAY_CHANGE)
    """End the run after this many consecutive validations without a new lowest loss, or error rate of a CTC head."""
    save_every: NonNegativeInt = field(default=500, metadata=MAY_CHANGE)
    """The number of steps between checkpoints. There is always one after the last step, and with 0 no other."""
    keep_checkpoints: PositiveInt = field(default=3, metadata=MAY_CHANGE)
    """The number of recent checkpoints to keep, in addition to the best one."""
    read_threads: PositiveInt = field(default=2, metadata=MAY_CHANGE)
    """The number of threads per rank that prefetch batches."""
    compile: bool | None = field(default=None, metadata=MAY_CHANGE)
    """Whether to compile the model and its loss with torch.compile. By default it is on for a GPU and off for a CPU."""
    graphs: bool | None = field(default=None, metadata=ADDED | MAY_CHANGE)
    """Whether to replay the gradient computation and the update as CUDA graphs. By default it is on for a GPU. It has
    no effect on a CPU."""
    timeout: TimeoutSeconds = field(default=600, metadata=MAY_CHANGE)
    """The number of seconds that a rank waits for the others before it gives up."""

    def __post_init__(self) -> None:
        check_ranges(self, "train.")
        if self.patience and not self.eval_every:
            raise SemdecError("--train.patience counts validations, and --train.eval_every is 0.", "Raise that.")

    @property
    def fixed_precision(self) -> str | None:
        """The precision that the user chose, "fp32" or "bf16", or None if it depends on the hardware."""
        return self.precision if self.precision in ("fp32", "bf16") else None

    def softmax_size(self, vocab_size: int) -> int:
        """Return the number of vocabulary entries in a training step's softmax."""
        return min(self.sampled_rows or vocab_size, vocab_size)

    def check_ranks(self, ranks: int) -> None:
        """Raise a `SemdecError` if a batch has too few samples to give one to each rank."""
        if self.batch_size < ranks:
            raise SemdecError(
                f"--train.batch_size {self.batch_size} counts samples over all ranks, and there are {ranks} ranks.",
                f"Pass --train.batch_size {ranks} or more, or use fewer ranks.",
            )

    def check_patience(self, steps: int) -> None:
        """Raise a `SemdecError` if a run of this length has too few validations for `patience` ever to end it."""
        if not self.patience:
            return
        validations = (steps - 1) // self.eval_every  # not counting the one after the last step
        if validations <= self.patience:
            suggested_interval = (steps - 1) // (2 * self.patience + 2)
            if suggested_interval:
                remedy = f"Pass --train.eval_every {suggested_interval} or less."
            else:
                remedy = "Leave it out, or train for longer."
            raise SemdecError(
                f"--train.patience {self.patience} could never end this run: in its {pluralize(steps, 'step')}, "
                f"it has {pluralize(validations, 'validation')} before the last.",
                remedy,
            )

    def total_steps(self, samples: int) -> int:
        """Return the length of the run in steps, given the number of training samples."""
        if not samples:
            raise SemdecError("the shard set has no training rows.", "Build it with a smaller --val_fraction.")
        epochs = DEFAULT_EPOCHS if self.epochs is None else self.epochs
        return self.steps or max(1, math.ceil(epochs * samples / self.batch_size))


@dataclass(frozen=True)
class WandbConfig:
    """The settings of Weights & Biases. Anything else is set through its WANDB_* environment variables."""

    project: str | None = None
    """Log to this Weights & Biases project. Without one, wandb is off."""


@dataclass(frozen=True)
class Config:
    """A `Config` holds all the settings of a training run."""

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
    """Another shard set to train on, as DIR or as DIR=SHARE, where SHARE is its fraction of each batch. Repeat the flag
    for more sets."""

    def __post_init__(self) -> None:
        if "://" in self.out:
            raise SemdecError(f"--out {self.out} is a URL, and only shards can be in a store.", "Pass a folder.")
        if self.train.sampled_rows and self.model.head == "untied":
            raise SemdecError(
                "--train.sampled_rows samples the frozen table, which --model.head untied does not write through.",
                "Pass --train.sampled_rows 0, or a tied or copy head.",
            )

    @property
    def has_aligner(self) -> bool:
        """Whether the run trains an aligner: a predictor and a Y-Encoder, with the InfoNCE loss."""
        return self.train.infonce_weight > 0 and self.model.conditioning != "none"

    @property
    def aligner(self) -> YEncoderConfig | None:
        """The Y-Encoder's settings, or None if the run has no aligner."""
        return self.y_encoder if self.has_aligner else None
