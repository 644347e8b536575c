"""Statistics of a build's problems, which its first pass over the rows collects and its encoder is configured from."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from semdec.errors import SemdecError
from semdec.inputs.rows import Row
from semdec.shards.channels import centre_and_scale
from semdec.shards.manifest import NOUNS, InputKind
from semdec.shards.samples import FEATURE_DTYPE, Text

_SAMPLE_SIZE = 256  # a sample of the rows has between this many and twice as many
_MAX_EXAMPLE_CHARACTERS = 100_000
_MAX_FP16_ERROR = 0.02  # as a fraction of a channel's scale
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


@dataclass(frozen=True)
class ProblemStats:
    """What an encoder needs to know about all of a build's problems."""

    kind: InputKind
    rows: int
    examples: list[Text]
    """The texts of a few hundred rows, taken at even intervals."""
    duration_counts: list[tuple[float, int]]
    """For recordings, pairs of a duration and the number of rows that have it. Durations are rounded up to 0.1 s."""
    features: dict[str, FeatureStats]
    """The statistics of precomputed features, under "data_a" and "data_b"."""
    aspect_ratio_counts: list[tuple[float, int]] = field(default_factory=list)
    """For pictures, pairs of an aspect ratio, rounded to 0.01, and the number of rows that have it."""


class ProblemStatsAccumulator:
    """Collects `ProblemStats` row by row, and checks that all problems are of one kind."""

    def __init__(self) -> None:
        self.rows = 0
        self._kind: InputKind = "text"
        self._examples: list[Text] = []
        self._example_interval = 1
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
            self._aspect_ratio_counts[round(row.media.aspect_ratio, 2)] += 1
        if row.features:
            for role, values in row.features.arrays().items():
                if role not in self._features:
                    self._features[role] = FeatureStatsAccumulator(role)
                self._features[role].add(values, row.location)
        if self.rows % self._example_interval == 0:
            self._add_example(row.text)
        self.rows += 1

    def result(self) -> ProblemStats:
        features = {role: accumulator.result() for role, accumulator in self._features.items()}
        durations, aspect_ratios = list(self._duration_counts.items()), list(self._aspect_ratio_counts.items())
        return ProblemStats(self._kind, self.rows, self._examples, durations, features, aspect_ratios)

    def _add_example(self, text: Text) -> None:
        limit = _MAX_EXAMPLE_CHARACTERS
        self._examples.append(Text(text.problem[:limit], text.thinking[:limit], text.solution[:limit]))
        if len(self._examples) == 2 * _SAMPLE_SIZE:
            self._examples = self._examples[::2]
            self._example_interval *= 2


class _SampledRow(NamedTuple):
    """The measurements that are kept of one sampled row's features."""

    vector: np.ndarray
    """One of the row's vectors."""
    mean_square: float
    mean_square_of_mean: float


class FeatureStatsAccumulator:
    """Collects `FeatureStats` row by row, in bounded memory."""

    def __init__(self, role: str) -> None:
        self._role = role
        self._width = 0
        self._max_magnitude = 0.0
        self._length_counts = Counter[int]()
        self._rows = 0
        self._sample: list[_SampledRow] = []
        self._sample_interval = 1
        self._constant_rows: dict[float, str] = {}
        """For each value that fills an entire row, the location of the first such row."""

    def add(self, array: np.ndarray, location: str) -> None:
        vectors = np.atleast_2d(array)
        width = vectors.shape[1]
        if self._width and width != self._width:
            raise SemdecError(
                f"{location} has a {self._role} of width {width:,}, and the rows before it have {self._width:,}.",
                "Make all rows' features with one model. Data B is (rows, width).",
            )
        low, high = float(array.min()), float(array.max())
        self._width = width
        self._max_magnitude = max(self._max_magnitude, high, -low)
        self._length_counts[len(vectors)] += 1
        if low == high and width > 1 and len(self._constant_rows) < _SAMPLE_SIZE:
            self._constant_rows.setdefault(low, location)
        if self._rows % self._sample_interval == 0:
            self._add_to_sample(vectors)
        self._rows += 1

    def result(self) -> FeatureStats:
        vectors = np.array([row.vector for row in self._sample])
        mean_squares = np.array([row.mean_square for row in self._sample])
        mean_squares_of_means = np.array([row.mean_square_of_mean for row in self._sample])

        is_varied = np.ptp(vectors, axis=1) > 0
        centre, scale = centre_and_scale(vectors[is_varied] if is_varied.any() else vectors)
        if is_varied.any():
            self._check_for_placeholders(centre, scale)

        is_typical = mean_squares <= _OUTLIER_RMS**2 * np.median(mean_squares)
        overflows = self._max_magnitude > float(np.finfo(FEATURE_DTYPE).max)
        fp16_error = np.inf if overflows else np.abs(vectors.astype(FEATURE_DTYPE) - vectors)[is_typical].mean(0)
        return FeatureStats(
            width=self._width,
            rms=float(mean_squares[is_typical].mean() ** 0.5),
            rms_of_means=float(mean_squares_of_means[is_typical].mean() ** 0.5),
            length_counts=list(self._length_counts.items()),
            overflows_fp16=overflows,
            needs_fp32=bool((fp16_error > _MAX_FP16_ERROR * scale).any()),
        )

    def _add_to_sample(self, vectors: np.ndarray) -> None:
        vector = vectors[len(self._sample) % len(vectors)].copy()
        mean_square = np.square(vectors, dtype=float).mean()
        mean_square_of_mean = np.square(vectors.mean(0), dtype=float).mean()
        self._sample.append(_SampledRow(vector, mean_square, mean_square_of_mean))
        if len(self._sample) == 2 * _SAMPLE_SIZE:
            self._sample = self._sample[::2]
            self._sample_interval *= 2

    def _check_for_placeholders(self, centre: np.ndarray, scale: np.ndarray) -> None:
        """Refuse a row that is filled with a value such as -999, which stands for missing features."""
        for value, location in self._constant_rows.items():
            if np.median(np.abs(value - centre) / scale) > _PLACEHOLDER_DISTANCE:
                raise SemdecError(
                    f"{location} is {value:g} throughout, far from the other rows, "
                    f"as if it marks a missing {self._role}.",
                    "Make its features again, or empty its cell so that the row is skipped.",
                )
