"""The settings of the commands other than training. Each field is a flag; its docstring is the flag's help."""

import reprlib
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar

from semdec.errors import SemdecError
from semdec.settings.run import Config, check_range

N = TypeVar("N", int, float)

_MOST_BEAMS, _MOST_ANSWERS = 32, 4096
_COLDEST, _HOTTEST = 1e-45, 3.4e38  # the range of fp32


def as_number(value: Any, kind: type[N], name: str) -> N:
    """A number from Python, NumPy or torch as one of Python's."""
    number = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(number, int | float) or (kind is int and number % 1):
        raise SemdecError(
            f"{name} is {reprlib.repr(value)}.", f"It must be {'an integer' if kind is int else 'a number'}."
        )
    return kind(number)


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
class _Answering:
    best: bool = False
    """Take the weights with the lowest validation loss."""
    batch_size: int = 32
    """Problems to answer at once. Bounds memory."""
    beams: int | None = None
    """Write answers by beam search, with this many beams. 1 is greedy."""

    def __post_init__(self) -> None:
        check_range(self, "", "batch_size", 1)
        self.decoding()

    def decoding(self) -> Decoding:
        values = {field.name: getattr(self, field.name, None) for field in fields(Decoding)}
        return Decoding(**{name: value for name, value in values.items() if value is not None})


@dataclass(frozen=True)
class _Sampling(_Answering):
    temperature: float = 0.0
    """Above 0, tokens are sampled."""
    top_p: float = 1.0
    """Sample from the likeliest tokens that have this share of the probability."""
    seed: int | None = None
    """Seeds the sampling. Without it eval takes 0, and generate any."""
    num_answers: int = 1
    """For each problem: samples, or the best beams."""


@dataclass(frozen=True)
class GenerateConfig(_Sampling):
    max_new_tokens: int | None = None
    """Stop an answer here, if not at the model's own limit."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """What the encoder and the decoder compute in."""
    stop: list[str] | None = None
    """End a solution before this text. Repeat it for more."""
    start: str | None = None
    """A text that every answer must begin with."""
    file: str | None = None
    """More problems: a text file, a .npy file of Data A, any source of a build, or -."""


@dataclass(frozen=True)
class EvalConfig(_Sampling):
    data: str | None = None
    """A shard set, if not the one that the run trained on."""
    exact_match: bool = False
    """Also write answers, and check their final one and their whole text."""
    samples: str | None = None
    """Write each sample's results to this file, as JSONL."""
    by: str | None = None
    """Also score each value of this column, which the build has kept."""

    @property
    def writes_answers(self) -> bool:
        return bool(self.exact_match or self.beams or self.temperature)


@dataclass(frozen=True)
class CompareConfig(_Answering):
    data: list[str] | None = None
    """A shard set for all runs. Or repeat it, to give one for each run in turn."""
    out: str | None = "report.html"
    """The page to write."""


@dataclass(frozen=True)
class AblateConfig:
    vary: list[str] | None = None
    """A setting and its values, as SETTING=A,B. Repeat it for a grid."""
    workers: int = 1
    """How many jobs share the runs. ablate.sbatch sets it."""
    worker: int = 0
    """Which of them this one is, from 0."""

    def __post_init__(self) -> None:
        if not self.vary:
            raise SemdecError("there is nothing to vary.", "Pass a setting and its values, as --vary train.seed=0,1.")
        check_range(self, "", "workers", 1)
        check_range(self, "", "worker", 0, self.workers)


@dataclass(frozen=True)
class DoctorConfig:
    out: str = Config.out
    """The run's folder, which all ranks must share."""
    timeout: float = 60
    """Seconds that a rank waits for the others."""

    def __post_init__(self) -> None:
        check_range(self, "", "timeout", 1)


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
