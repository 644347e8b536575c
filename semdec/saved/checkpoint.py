"""This module defines the checkpoint format.

A checkpoint is one safetensors file with the weights, the optimizer's moments, and a JSON header in its metadata. It
does not depend on the number of ranks, and it holds neither the frozen encoder nor the frozen embedding matrix.
"""

import json
import logging
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from semdec.batches.order import Sampling, Shuffle
from semdec.errors import SemdecError, check_format, first_line
from semdec.metrics.text_metrics import CorpusScore
from semdec.models.scaling import ScaleFactors
from semdec.saved.tensor_file import write_tensors
from semdec.saved.upgrade import upgrade_checkpoint_header, upgrade_checkpoint_weights
from semdec.settings.run import Config, TrainConfig
from semdec.settings.schema import defining_settings, from_record
from semdec.settings.search_weights import SearchWeights
from semdec.shards.manifest import EncoderShape, Manifest

log = logging.getLogger("semdec")

FORMAT_VERSION = 3
_MAX_CER_OF_ALIGNED_TEXT = 2 / 3
MOMENT_NAMES = ("exp_avg", "exp_avg_sq")

NegativeDistribution = Literal["smoothed", "seen_first"]
"""The distribution from which a sampled softmax draws its negatives. New runs use `seen_first`."""


class DamagedCheckpoint(SemdecError):
    """A checkpoint cannot be parsed, or does not match its checksum."""


@dataclass(frozen=True)
class CheckpointTensors:
    """A `CheckpointTensors` holds the tensors of a checkpoint."""

    weights: dict[str, Tensor]
    """The fp32 weights, by parameter name."""
    moments: dict[str, Tensor]
    """The optimizer's moments, under the keys `exp_avg/NAME` and `exp_avg_sq/NAME` for each parameter."""


@dataclass(frozen=True)
class ErrorRates:
    """The word and the character error rate of some transcripts."""

    wer: float
    cer: float

    @property
    def follows_frames(self) -> bool:
        """Whether a CTC head with these rates has learned to spell the texts. It does not learn a translation."""
        return self.cer < _MAX_CER_OF_ALIGNED_TEXT

    @staticmethod
    def of(texts: list[str], references: list[str]) -> "ErrorRates":
        single_references = [[reference] for reference in references]
        return ErrorRates(
            *(float(CorpusScore.compute(name, texts, single_references).value) for name in ("wer", "cer"))
        )

    def __str__(self) -> str:
        return f"WER {self.wer:.1%}, CER {self.cer:.1%}"


@dataclass(frozen=True)
class ValidationResult:
    """A `ValidationResult` records the validation losses at one step, in nats per token."""

    step: int
    samples: int
    nll: float
    nll_shuffled: float | None
    """The loss when each target is paired with another sample's problem, or None if there is no other problem."""
    greedy: ErrorRates | None = None
    """The error rates of a CTC head alone, with no search."""
    search: SearchWeights | None = None
    """The weights that a model with a CTC head should answer with."""
    scores: dict[str, float] | None = None
    """The leading text metrics of the answers to some of the samples. Only a run's last validation has them."""

    def is_better_than(self, other: "ValidationResult") -> bool:
        """Compare by a CTC head's errors if it spells the texts, since the loss may rise while those still fall."""
        if self.greedy and other.greedy and (self.greedy.follows_frames or other.greedy.follows_frames):
            return (self.greedy.cer, self.nll) < (other.greedy.cer, other.nll)
        return self.nll < other.nll


@dataclass(frozen=True)
class Progress:
    """A `Progress` records how far a run has come.

    Together with the tensors, it is the run's entire state, because the data order and dropout follow from the step.
    """

    step: int = 0
    """The number of steps taken, including skipped steps."""
    skipped: int = 0
    """The number of steps whose update was skipped because the gradient was not finite."""
    skipped_in_a_row: int = 0
    """The number of steps skipped since the last update."""
    latest: ValidationResult | None = None
    """The most recent validation."""
    best: ValidationResult | None = None
    """The validation with the lowest loss or, with a CTC head, the fewest errors."""
    since_best: int = 0
    """The number of validations since the best one."""

    @property
    def last_validated_step(self) -> int:
        """The step of the most recent validation, or 0."""
        return self.latest.step if self.latest else 0

    @property
    def search(self) -> SearchWeights | None:
        """The weights of the search that the most recent validation chose."""
        return self.latest.search if self.latest else None

    @property
    def best_with_latest_search(self) -> ValidationResult | None:
        """The best validation, with the search that a later one has tuned, unless the CTC head has degraded since."""
        if self.best and self.latest and self.latest.greedy and self.latest.greedy.follows_frames:
            return replace(self.best, search=self.latest.search)
        return self.best

    def after_update(self) -> "Progress":
        return replace(self, step=self.step + 1, skipped_in_a_row=0)

    def after_skipped_step(self) -> "Progress":
        return replace(self, step=self.step + 1, skipped=self.skipped + 1, skipped_in_a_row=self.skipped_in_a_row + 1)

    def after_validation(self, validation: ValidationResult) -> "Progress":
        if self.best and not validation.is_better_than(self.best):
            return replace(self, latest=validation, since_best=self.since_best + 1)
        return replace(self, latest=validation, best=validation, since_best=0)

    def should_stop_early(self, train: TrainConfig) -> bool:
        """Return whether early stopping ends the run: the loss has not improved in `train.patience` validations."""
        return train.patience is not None and self.since_best >= train.patience

    def is_due(self, interval: int, total_steps: int) -> bool:
        """Return whether it is time for an action that runs every `interval` steps, and after the run's last step.

        The periodic action is left out after a skipped step. An interval of 0 leaves only the action at the end.
        """
        if self.step == total_steps:
            return True
        is_multiple = self.step > 0 and interval > 0 and self.step % interval == 0
        return is_multiple and not self.skipped_in_a_row


@dataclass(frozen=True)
class Header:
    """A `Header` holds everything in a checkpoint but the tensors.

    `shuffle`, `head_gain`, `guarded`, `draw` and `sampling` are not settings. They are fixed when a run starts, so that
    it trains the same way to its end even if a later release starts new runs differently.
    """

    progress: Progress
    config: Config
    fingerprint: str
    """The fingerprint of the run's data. See `MixtureFingerprint`."""
    shape: EncoderShape
    """The widths and gains of the encoder's outputs. The stored weights are only valid with these gains."""
    shuffle: Shuffle
    """The algorithm that permutes the samples of each epoch."""
    head_gain: float
    """The scale factor of the decoder's output projection."""
    guarded: bool
    """The stored switch behind both `caps_warmup` and `excludes_held_out`."""
    draw: NegativeDistribution
    sampling: Sampling
    ancestors: list[str] | None
    """The fingerprints of the data behind `--init_from`, or None if none were recorded. See `semdec.saved.lineage`."""

    @staticmethod
    def for_new_run(config: Config, manifest: Manifest, ancestors: list[str] | None = None) -> "Header":
        return Header(
            progress=Progress(),
            config=config,
            fingerprint=manifest.fingerprint,
            shape=manifest.encoder.shape,
            shuffle="feistel",
            head_gain=manifest.encoder.shape.head_gain,
            guarded=True,
            draw="seen_first",
            sampling="random",
            ancestors=ancestors,
        )

    @property
    def caps_warmup(self) -> bool:
        """Whether the learning rate's warm-up is limited to a third of the run."""
        return self.guarded

    @property
    def excludes_held_out(self) -> bool:
        """Whether training on a mixture excludes the problems that any of its shard sets holds out for validation."""
        return self.guarded

    @property
    def scale_factors(self) -> ScaleFactors:
        return ScaleFactors(dec_embed_proj=self.shape.table.gain, output_proj=self.head_gain)

    @property
    def run_id(self) -> str:
        return compute_run_id(self.fingerprint, self.config)


def compute_run_id(fingerprint: str, config: Config) -> str:
    """Return a hash of the data and the settings that define a run."""
    return xxhash.xxh3_64_hexdigest(json.dumps([fingerprint, defining_settings(config)]).encode())


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08}.safetensors"


def checkpoint_steps(run: Path) -> list[int]:
    """Return the steps for which the run has a checkpoint, in ascending order."""
    paths = (run / "checkpoints").glob(f"step-{'[0-9]' * 8}.safetensors")
    return sorted(int(path.stem.removeprefix("step-")) for path in paths)


def write_checkpoint(path: Path, header: Header, state: CheckpointTensors) -> None:
    tensors = state.weights | state.moments
    header_json = json.dumps(asdict(header))
    checksum = _checksum(header_json, tensors)
    write_tensors(path, tensors, {"format_version": str(FORMAT_VERSION), "header": header_json, "checksum": checksum})


def read_checkpoint(path: Path) -> tuple[Header, CheckpointTensors]:
    """Read a checkpoint of any supported format. Raise `DamagedCheckpoint` if it is not intact."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            check_format(int(metadata["format_version"]), FORMAT_VERSION, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(metadata["header"], tensors) != metadata["checksum"]:
            raise ValueError("it does not match its checksum")
    except (SafetensorError, KeyError, ValueError) as error:
        raise DamagedCheckpoint(
            f"{path} is damaged: {first_line(error)}.", "Restore it from a copy, or start again with another --out."
        ) from error
    header = _parse_header(metadata["header"], path)
    weights = {name: tensor for name, tensor in tensors.items() if "/" not in name}
    moments = {name: tensor for name, tensor in tensors.items() if "/" in name}
    return header, CheckpointTensors(upgrade_checkpoint_weights(weights, header.shape), moments)


def read_folded_weights(path: Path) -> dict[str, Tensor]:
    """Return a checkpoint's weights as a model folder stores them, with scale factors and feature norms folded in."""
    header, state = read_checkpoint(path)
    return header.scale_factors.fold(state.weights)


def newest_intact_checkpoint(run: Path) -> tuple[Header | None, list[Path]]:
    """Return the header of the run's newest intact checkpoint, and the paths of any damaged checkpoints after it.

    The header is None if the run has no checkpoints. If it has only damaged ones, raise `DamagedCheckpoint`.
    """
    steps = checkpoint_steps(run)
    damaged_paths: list[Path] = []
    for step in reversed(steps):
        path = checkpoint_path(run, step)
        try:
            header, _ = read_checkpoint(path)
        except DamagedCheckpoint as error:
            if step == steps[0]:
                raise
            log.warning(f"{first_line(error)}. Falling back to the checkpoint before it.")
            damaged_paths.append(path)
        else:
            return header, damaged_paths
    return None, damaged_paths


def peek_newest_header(run: Path) -> Header | None:
    """Return the run's newest header that can be parsed, or None.

    This reads no tensors, so it is cheap enough for every rank to call, but it cannot verify the checksum. Errors are
    ignored here, because rank 0 reports them when it chooses the checkpoint to resume from.
    """
    for step in reversed(checkpoint_steps(run)):
        path = checkpoint_path(run, step)
        with (
            suppress(SafetensorError, OSError, KeyError, TypeError, ValueError, SemdecError),
            safe_open(path, "pt") as file,
        ):
            return _parse_header(file.metadata()["header"], path)
    return None


def _parse_header(header_json: str, path: Path) -> Header:
    return from_record(Header, upgrade_checkpoint_header(json.loads(header_json)), path)


def _checksum(header_json: str, tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_64(header_json.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].numpy().data)
    return digest.hexdigest()
