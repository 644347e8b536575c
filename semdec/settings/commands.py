"""The settings of the `semdec` commands other than `train`. Each field is a flag, and its docstring is the help."""

from dataclasses import dataclass, fields, replace
from typing import Annotated, Literal

from pydantic import Field

from semdec.errors import SemdecError
from semdec.settings.decoding import Decoding
from semdec.settings.ranges import Float, NonNegativeInt, PositiveInt, TimeoutSeconds
from semdec.settings.run import Config
from semdec.settings.validation import check_ranges

_MachineCount = Annotated[PositiveInt, Field(lt=2**16)]
_Throughput = Annotated[Float, Field(ge=1e-6)]


def check_worker_index(worker: int, workers: int) -> None:
    """Raise a `SemdecError` unless --worker is the index of one of the --workers."""
    if worker >= workers:
        raise SemdecError(f"--worker is {worker}.", f"It must be less than --workers, which is {workers}.")


@dataclass(frozen=True)
class _AnswerConfig:
    """The flags that `generate`, `eval` and `compare` have in common."""

    best: bool = False
    """Use the weights with the lowest validation loss, or a CTC head's lowest error rate."""
    batch_size: PositiveInt = 32
    """The number of problems to answer at once. Lower it to use less memory."""
    beams: int | None = None
    """Answer by beam search with this many beams. 1 is greedy decoding. A CTC head's search has at least 8."""
    lm: str | None = None
    """Add this causal language model, such as distilbert/distilgpt2, to the search of a model with a CTC head."""
    max_new_tokens: int | None = None
    """End an answer after this many tokens. By default it may run to the model's limit."""

    def __post_init__(self) -> None:
        self.decoding()  # raises if a decoding flag is out of range
        check_ranges(self)

    def decoding(self) -> Decoding:
        """Return the decoding settings. A flag that is unset, or that this command lacks, takes its default."""
        values = {field.name: getattr(self, field.name, None) for field in fields(Decoding)}
        return Decoding(**{name: value for name, value in values.items() if value is not None})


@dataclass(frozen=True)
class _SamplingConfig(_AnswerConfig):
    """The flags of the commands that can also sample their answers: `generate` and `eval`."""

    temperature: float = 0.0
    """The sampling temperature. 0 turns sampling off."""
    top_p: float = 1.0
    """Sample only from the likeliest tokens whose probabilities add up to this (nucleus sampling)."""
    seed: int | None = None
    """The seed for sampling. By default eval uses 0, and generate a random one."""
    num_answers: int = 1
    """The number of answers for each problem. They are sampled, or are the best beams."""


@dataclass(frozen=True)
class GenerateConfig(_SamplingConfig):
    """The settings of `semdec generate`."""

    precision: Literal["fp32", "bf16"] = "fp32"
    """The precision that the encoder and the decoder compute in."""
    stop: list[str] | None = None
    """End a solution just before this text. Repeat the flag for more texts."""
    start: str | None = None
    """A text that every answer must begin with."""
    file: str | None = None
    """Read more problems from a text file, a .npy file of Data A, any input that `semdec-prep build` takes, or - for
    standard input."""
    choices: str | None = None
    """Answer with the likeliest of the texts in this file, which has one on each line."""
    json: bool = False
    """Print a JSON object per answer."""
    csv: bool = False
    """Print a table with a row per answer. --columns.keep implies it, unless there is --json."""
    srt: bool = False
    """Print subtitles for one recording. The model needs a CTC head."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(formats := [f"--{name}" for name in ("json", "csv", "srt") if getattr(self, name)]) > 1:
            raise SemdecError(f"{' and '.join(formats)} each choose the output's format.", "Pass one of them.")
        if self.srt and self.choices:
            raise SemdecError("--srt needs word times, which --choices does not give.", "Pass one of them.")

    def decoding(self) -> Decoding:
        return replace(self, choices=None, num_answers=1).decoding() if self.choices else super().decoding()


@dataclass(frozen=True)
class EvalConfig(_SamplingConfig):
    """The settings of `semdec eval`."""

    data: str | None = None
    """The shard set to score on. By default it is the set that the run trained on."""
    exact_match: bool = False
    """Also generate answers, and report how often the final result, and the whole text, match the reference."""
    samples: str | None = None
    """Write each sample's results to this file, as JSONL."""
    by: str | None = None
    """Also report the scores for each value of this column. The build must have stored it with --columns.keep."""

    @property
    def generates_answers(self) -> bool:
        """Whether a flag asks for generated answers, in addition to the loss."""
        return bool(self.exact_match or self.beams or self.temperature or self.max_new_tokens)


@dataclass(frozen=True)
class CompareConfig(_AnswerConfig):
    """The settings of `semdec compare`."""

    data: list[str] | None = None
    """The shard set to score all runs on. Or repeat the flag to give one set for each run, in order."""
    out: str | None = "report.html"
    """The HTML report to write."""


@dataclass(frozen=True)
class AblateConfig:
    """The settings that `semdec ablate` has in addition to those of a training run."""

    vary: list[str] | None = None
    """A setting and the values to try, as SETTING=A,B. Repeat the flag for a grid."""
    workers: PositiveInt = 1
    """The number of jobs that the runs are divided among. launch/ablate.sbatch sets it."""
    worker: NonNegativeInt = 0
    """The index of this job among the workers, from 0."""

    def __post_init__(self) -> None:
        if not self.vary:
            raise SemdecError("there is nothing to vary.", "Pass a setting and its values, as --vary train.seed=0,1.")
        check_ranges(self)
        check_worker_index(self.worker, self.workers)


@dataclass(frozen=True)
class DoctorConfig:
    """The settings of `semdec doctor`."""

    out: str = Config.out
    """The run's folder, which all ranks must be able to reach."""
    timeout: TimeoutSeconds = 60
    """The number of seconds that a rank waits for the others."""

    def __post_init__(self) -> None:
        check_ranges(self)


@dataclass(frozen=True)
class ClusterConfig:
    """The machines that `semdec plan` makes its estimates for. The defaults are a guess at one node of H100s."""

    nodes: _MachineCount = 1
    """The number of nodes."""
    gpus_per_node: _MachineCount = 8
    """The number of GPUs on each node. Each GPU is one rank."""
    tflops: _Throughput = 650
    """The TFLOP/s that one rank reaches on a large matmul."""
    network_gbps: _Throughput = 400
    """The Gbit/s that a node can send to other nodes."""
    link_gbps: _Throughput = 2400
    """The Gbit/s that a GPU can send to other GPUs in its node."""
    precision: Literal["bf16", "fp32"] = "bf16"
    """The precision that --train.precision auto would choose on these machines: bf16 if their GPUs support it."""

    def __post_init__(self) -> None:
        check_ranges(self, "cluster.")

    @property
    def ranks(self) -> int:
        return self.nodes * self.gpus_per_node
