"""Statistics of a build's problems, which its first pass over the rows collects and its encoder is configured from."""

import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar, get_args

import numpy as np

from semdec.errors import SemdecError
from semdec.inputs.rows import Row
from semdec.shards.channels import centre_and_scale
from semdec.shards.manifest import NOUNS, InputKind, MediaKind
from semdec.shards.samples import FEATURE_DTYPE, Text

T = TypeVar("T")

_SAMPLE_SIZE = 512
_MAX_EXAMPLE_CHARACTERS = 100_000
_MAX_FP16_ERROR = 0.02  # as a fraction of a channel's scale
_MAX_FP32_ERROR = 0.5  # as a fraction of a channel's mean deviation
_FP64_NOISE = 1e-13  # a deviation that is this fraction of a channel's centre is a rounding error
_MIN_NOTABLE_DEVIATION = 0.01  # as a fraction of a typical channel's
_OUTLIER_RMS = 30  # a row is an outlier if its RMS is this many times the median
_PLACEHOLDER_DISTANCE = 10  # a constant row is a placeholder if it is this many channel scales from the centre


@dataclass(frozen=True)
class FeatureStats:
    """Statistics of precomputed Data A or Data B over all rows. The two RMS values leave out outliers."""

    width: int
    rms: float
    rms_of_means: float
    """The RMS of the rows' mean vectors."""
    length_counts: list[tuple[int, int]]
    """Pairs of a number of vectors and the number of rows that have that many."""
    overflows_fp16: bool
    needs_fp32: bool
    """Whether rounding to fp16 would erase the differences between rows in some channel."""
    lost_in_fp32: str | None = None
    """The description of a channel whose differences between rows even fp32 would erase, if there is one."""


@dataclass(frozen=True)
class ProblemStats:
    """What an encoder needs to know about all of a build's problems."""

    kind: InputKind
    rows: int
    examples: list[Text]
    """The texts of a few hundred random rows, in random order."""
    duration_counts: list[tuple[float, int]]
    """For recordings, pairs of a duration and the number of rows that have it. Durations are rounded up to 0.1 s."""
    features: dict[str, FeatureStats]
    """The statistics of precomputed features, under "data_a" and "data_b"."""
    aspect_ratio_counts: list[tuple[float, int]] = field(default_factory=list)
    """For pictures, pairs of a ratio of width to height, rounded to 3 digits, and the number of rows that have it."""

    @property
    def has_files(self) -> bool:
        """Whether the problems are recordings or pictures."""
        return self.kind in get_args(MediaKind)


class Reservoir(Generic[T]):
    """A uniform random sample of a stream's items, in random order. It is the same for the same stream."""

    def __init__(self, size: int) -> None:
        self.items: list[T] = []
        self._size = size
        self._offered = 0
        self._random = random.Random(0)

    def offer(self, make_item: Callable[[], T]) -> None:
        """Count the stream's next item, and call `make_item` only if it goes into the sample."""
        self._offered += 1
        slot = int(self._random.random() * self._offered)
        if len(self.items) < self._size:
            self.items.insert(slot, make_item())
        elif slot < self._size:
            self.items[slot] = make_item()


class ProblemStatsAccumulator:
    """Collects `ProblemStats` row by row, and checks that all problems are of one kind."""

    def __init__(self) -> None:
        self.rows = 0
        self._kind: InputKind = "text"
        self._examples = Reservoir[Text](_SAMPLE_SIZE)
        self._duration_counts = Counter[float]()
        self._aspect_ratio_counts = Counter[float]()
        self._features: dict[str, FeatureStatsAccumulator] = {}

    def add(self, row: Row) -> None:
        if self.rows and row.kind != self._kind:
            raise SemdecError(
                f"{row.location} is {NOUNS[row.kind]}, and the rows before it are {NOUNS[self._kind]}.",
                "Build a set for each kind.",
            )
        self._kind = row.kind
        if row.media:
            self._duration_counts[math.ceil(10 * row.media.seconds) / 10] += 1
        if row.media and row.kind == "image":
            self._aspect_ratio_counts[float(f"{row.media.aspect_ratio:.3g}")] += 1
        if row.features:
            for role, values in row.features.arrays().items():
                if role not in self._features:
                    self._features[role] = FeatureStatsAccumulator(role)
                self._features[role].add(values, row.features.unrounded.get(role), row.location)
        self._examples.offer(lambda: _shorten(row.text))
        self.rows += 1

    def result(self) -> ProblemStats:
        features = {role: accumulator.result() for role, accumulator in self._features.items()}
        durations, aspect_ratios = list(self._duration_counts.items()), list(self._aspect_ratio_counts.items())
        return ProblemStats(self._kind, self.rows, self._examples.items, durations, features, aspect_ratios)


def _shorten(text: Text) -> Text:
    limit = _MAX_EXAMPLE_CHARACTERS
    return Text(text.problem[:limit], text.thinking[:limit], text.solution[:limit])


class _SampledRow(NamedTuple):
    """The measurements that are kept of one sampled row's features."""

    vector: np.ndarray
    """One of the row's vectors."""
    unrounded: np.ndarray
    """One of the row's vectors in the precision that it was given in."""
    mean_square: float
    mean_square_of_mean: float


class FeatureStatsAccumulator:
    """Collects `FeatureStats` row by row, in bounded memory."""

    def __init__(self, role: str) -> None:
        self._role = role
        self._width = 0
        self._peaks = np.zeros(1, np.float32)
        """The largest magnitude of each channel in any row."""
        self._length_counts = Counter[int]()
        self._sample = Reservoir[_SampledRow](_SAMPLE_SIZE)
        self._random = random.Random(1)
        self._constant_rows: dict[float, str] = {}
        """For each value that fills an entire row, the location of the first such row."""

    def add(self, array: np.ndarray, unrounded: np.ndarray | None, location: str) -> None:
        vectors = np.atleast_2d(array)
        width = vectors.shape[1]
        if self._width and width != self._width:
            raise SemdecError(
                f"{location} has a {self._role} of width {width:,}, and the rows before it have {self._width:,}.",
                "Make all rows' features with one model. Data B is (rows, width).",
            )
        low, high = float(array.min()), float(array.max())
        self._width = width
        self._peaks = np.maximum(self._peaks, np.abs(vectors).max(0))
        self._length_counts[len(vectors)] += 1
        if low == high and width > 1 and len(self._constant_rows) < _SAMPLE_SIZE:
            self._constant_rows.setdefault(low, location)
        self._sample.offer(lambda: self._measure_row(vectors, unrounded))

    def result(self) -> FeatureStats:
        vectors, unrounded, mean_squares, mean_squares_of_means = map(np.array, zip(*self._sample.items, strict=True))

        is_varied = np.ptp(vectors, axis=1) > 0
        centre, scale = centre_and_scale(vectors[is_varied] if is_varied.any() else vectors, has_mixed_units=True)
        if is_varied.any():
            self._check_for_placeholders(centre, scale)

        is_typical = mean_squares <= _OUTLIER_RMS**2 * np.median(mean_squares)
        fp16 = np.finfo(FEATURE_DTYPE)
        overflows = bool(self._peaks.max() > fp16.max)
        underflows = bool(((self._peaks > 0) & (self._peaks < fp16.smallest_normal)).any())
        return FeatureStats(
            width=self._width,
            rms=float(mean_squares[is_typical].mean() ** 0.5),
            rms_of_means=float(mean_squares_of_means[is_typical].mean() ** 0.5),
            length_counts=list(self._length_counts.items()),
            overflows_fp16=overflows,
            needs_fp32=overflows or underflows or _fp16_blurs(vectors[is_typical], scale),
            lost_in_fp32=_describe_channel_lost_in_fp32(unrounded),
        )

    def _measure_row(self, vectors: np.ndarray, unrounded: np.ndarray | None) -> _SampledRow:
        vector = vectors[int(self._random.random() * len(vectors))].copy()
        return _SampledRow(
            vector=vector,
            unrounded=vector if unrounded is None else unrounded,
            mean_square=np.square(vectors, dtype=float).mean(),
            mean_square_of_mean=np.square(vectors.mean(0), dtype=float).mean(),
        )

    def _check_for_placeholders(self, centre: np.ndarray, scale: np.ndarray) -> None:
        """Refuse a row that is filled with a value such as -999, which stands for missing features."""
        for value, location in self._constant_rows.items():
            if np.median(np.abs(value - centre) / scale) > _PLACEHOLDER_DISTANCE:
                raise SemdecError(
                    f"{location} is {value:g} throughout, far from the other rows, "
                    f"as if it marks a missing {self._role}.",
                    "Make its features again, or empty its cell so that the row is skipped.",
                )


def _fp16_blurs(vectors: np.ndarray, scale: np.ndarray) -> bool:
    """Return whether fp16 rounds the nonzero values of any channel by too much of that channel's scale."""
    total_errors = np.abs(vectors.astype(FEATURE_DTYPE) - vectors).sum(0)
    return bool((total_errors > _MAX_FP16_ERROR * scale * np.count_nonzero(vectors, axis=0)).any())


def _describe_channel_lost_in_fp32(vectors: np.ndarray) -> str | None:
    """Describe a channel that varies about as much as the others, but around an offset that is too large for fp32."""
    centre = np.median(vectors, axis=0)
    deviation = np.abs(vectors - centre).mean(0)
    varies = deviation > _FP64_NOISE * np.abs(centre)
    if not varies.any():
        return None
    is_notable = varies & (deviation > _MIN_NOTABLE_DEVIATION * np.median(deviation[varies]))
    error = np.abs(vectors.astype(np.float32) - vectors).mean(0)
    is_lost = is_notable & (error > _MAX_FP32_ERROR * deviation)
    if not is_lost.any():
        return None
    channel = is_lost.argmax()
    return f"channel {channel} varies by about {deviation[channel]:.2g} around {centre[channel]:.15g}"
