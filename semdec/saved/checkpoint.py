"""The checkpoint format: one safetensors file that knows no world size and holds nothing frozen."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Literal

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from semdec.batches.order import Shuffle
from semdec.errors import SemdecError, check_format, summary
from semdec.files import replacing
from semdec.models.scaling import ScaleFactors, with_feature_norms
from semdec.settings.run import Config, TrainConfig
from semdec.settings.schema import from_dict
from semdec.shards.manifest import EncoderShape, Manifest

log = logging.getLogger("semdec")

FORMAT_VERSION = 3
MOMENTS = ("exp_avg", "exp_avg_sq")

Draw = Literal["smoothed", "seen_first"]
"""How a sampled softmax shares out its rows. `smoothed` is only for the runs that began with it."""


class DamagedCheckpoint(SemdecError):
    pass


@dataclass(frozen=True)
class State:
    weights: dict[str, Tensor]
    """fp32, by parameter name."""
    moments: dict[str, Tensor]
    """Adam's, by `exp_avg/NAME` and `exp_avg_sq/NAME`."""


@dataclass(frozen=True)
class Validation:
    """Losses in nats per token, with the right problems and, if there are any, with other ones."""

    step: int
    samples: int
    nll: float
    nll_shuffled: float | None


@dataclass(frozen=True)
class Progress:
    """With the tensors, this is all of a run's state: the data order and the dropout follow from the step."""

    step: int = 0
    skipped: int = 0
    """Steps with a non-finite gradient, in all and lately in a row."""
    skipped_in_a_row: int = 0
    latest: Validation | None = None
    best: Validation | None = None
    since_best: int = 0
    """Validations in a row without a new lowest loss."""

    @property
    def validated_step(self) -> int:
        return self.latest.step if self.latest else 0

    def after_step(self, learned: bool) -> "Progress":
        if learned:
            return replace(self, step=self.step + 1, skipped_in_a_row=0)
        return replace(self, step=self.step + 1, skipped=self.skipped + 1, skipped_in_a_row=self.skipped_in_a_row + 1)

    def after_validation(self, found: Validation) -> "Progress":
        if self.best and self.best.nll <= found.nll:
            return replace(self, latest=found, since_best=self.since_best + 1)
        return replace(self, latest=found, best=found, since_best=0)

    def has_stalled(self, train: TrainConfig) -> bool:
        return train.patience is not None and self.since_best >= train.patience

    def is_due(self, every: int, steps: int) -> bool:
        """Whether it is time for something periodic, which also ends a run. A skipped step is not worth it."""
        is_multiple = self.step > 0 and every > 0 and self.step % every == 0
        return self.step == steps or (is_multiple and not self.skipped_in_a_row)


@dataclass(frozen=True)
class Header:
    """A run keeps the last four as it began with them. Their defaults are what format 1 had."""

    progress: Progress
    config: Config
    fingerprint: str
    shape: EncoderShape
    """The weights are stored without its gains, and mean something else with others."""
    shuffle: Shuffle = "array"
    head_gain: float = 1.0
    guarded: bool = False
    """Whether it shortens a long warm-up, and leaves out of a mixture what any of its sets holds out."""
    draw: Draw = "smoothed"

    @property
    def scale_factors(self) -> ScaleFactors:
        return ScaleFactors(self.shape.table.gain, self.head_gain)

    @staticmethod
    def of_new_run(config: Config, manifest: Manifest) -> "Header":
        shape = manifest.encoder.shape
        return Header(
            Progress(), config, manifest.fingerprint, shape, "feistel", shape.head_gain, guarded=True, draw="seen_first"
        )


def checkpoint_path(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08}.safetensors"


def saved_steps(run: Path) -> list[int]:
    """Oldest first."""
    return sorted(int(path.stem[5:]) for path in (run / "checkpoints").glob(f"step-{'[0-9]' * 8}.safetensors"))


def write_checkpoint(path: Path, header: Header, state: State) -> None:
    tensors, text = state.weights | state.moments, json.dumps(asdict(header))
    metadata = {"format_version": str(FORMAT_VERSION), "header": text, "checksum": _checksum(text, tensors)}
    write_tensors(path, tensors, metadata)


def read_checkpoint(path: Path) -> tuple[Header, State]:
    remedy = "Restore it from a copy, or start again with another --out."
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            check_format(int(metadata["format_version"]), FORMAT_VERSION, path)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if _checksum(metadata["header"], tensors) != metadata["checksum"]:
            raise ValueError("it does not match its checksum")
    except (SafetensorError, KeyError, ValueError) as error:
        raise DamagedCheckpoint(f"{path} is damaged: {summary(error)}.", remedy) from error
    weights = {name: tensor for name, tensor in tensors.items() if "/" not in name}
    moments = {name: tensor for name, tensor in tensors.items() if "/" in name}
    header = from_dict(Header, json.loads(metadata["header"]), path)
    return header, State(with_feature_norms(weights, header.shape.a.gain, header.shape.b.gain), moments)


def read_as_model(path: Path) -> dict[str, Tensor]:
    """A checkpoint's weights as a model folder has them."""
    header, state = read_checkpoint(path)
    return header.scale_factors.fold(state.weights)


def newest_whole(run: Path) -> tuple[Header | None, list[Path]]:
    """That checkpoint's header, and the damaged ones after it. If all are damaged, that is an error."""
    steps, damaged = saved_steps(run), list[Path]()
    for step in reversed(steps):
        try:
            return read_checkpoint(checkpoint_path(run, step))[0], damaged
        except DamagedCheckpoint as error:
            if step == steps[0]:
                raise
            log.warning(f"{summary(error)}. Falling back to the checkpoint before it.")
            damaged.append(checkpoint_path(run, step))
    return None, damaged


def begun_with(run: Path) -> Config | None:
    """The settings in its newest checkpoint that can be read. No tensor is read, so every rank may ask."""
    for path in (checkpoint_path(run, step) for step in reversed(saved_steps(run))):
        with (
            suppress(SafetensorError, OSError, KeyError, TypeError, ValueError, SemdecError),
            safe_open(path, "pt") as file,
        ):
            return from_dict(Config, json.loads(file.metadata()["header"])["config"], path)
    return None


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """A safetensors file of contiguous fp32 tensors, which appears whole or not at all.

    It is written from a thread, beside training. The library's `save` copies every tensor while it holds the GIL, for
    seconds, and its `save_file` hides a full disk in an error of its own.
    """
    assert all(tensor.dtype == torch.float32 for tensor in tensors.values())
    names = sorted(tensors)
    header: dict[str, object] = {"__metadata__": metadata}
    for name, end in zip(names, accumulate(tensors[name].nbytes for name in names), strict=True):
        header[name] = {"dtype": "F32", "shape": tensors[name].shape, "data_offsets": [end - tensors[name].nbytes, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(tensors[name].numpy().data)


def _checksum(header: str, tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_64(header.encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].numpy().data)
    return digest.hexdigest()
