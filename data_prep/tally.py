"""What a survey learns of a user's own features: their size, the type that can store them, and their sentinels."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from semdec.errors import SemdecError
from semdec.shards.channels import centre_and_scale
from semdec.shards.samples import FEATURE

_SAMPLED = 256
_MOST_ROUNDING = 0.02  # of a channel's scale
_WILD, _SENTINEL = 30, 10  # times the usual size, and scales from the centre


@dataclass(frozen=True)
class Summary:
    """Of all rows' Data A, or their Data B. Sizes are those of the rows that are not wild."""

    width: int
    rms: float
    rms_of_means: float
    """Of each row's mean vector."""
    lengths: list[tuple[int, int]]
    """Each number of vectors, and how many rows have it."""
    overflows_fp16: bool
    blurs_in_fp16: bool


class Tally:
    def __init__(self, role: str) -> None:
        self._role, self._width, self._largest, self._lengths = role, 0, 0.0, Counter[int]()
        self._sample: list[tuple[np.ndarray, float, float]] = []
        """Of rows at even intervals: a vector, the mean square, and that of the mean vector."""
        self._rows, self._interval = 0, 1
        self._constant: dict[float, str] = {}
        """The first row that has each value throughout."""

    def add(self, array: np.ndarray, where: str) -> None:
        vectors = np.atleast_2d(array)
        if self._width not in (0, width := vectors.shape[1]):
            raise SemdecError(
                f"{where} has a {self._role} of width {width:,}, and the rows before it have {self._width:,}.",
                "Make all rows' features with one model. Data B is (rows, width).",
            )
        low, high = float(array.min()), float(array.max())
        self._width, self._largest = width, max(self._largest, high, -low)
        self._lengths[len(vectors)] += 1
        if low == high and width > 1 and len(self._constant) < _SAMPLED:
            self._constant.setdefault(low, where)
        if self._rows % self._interval == 0:
            squares = (np.square(x, dtype=float).mean() for x in (vectors, vectors.mean(0)))
            self._sample.append((vectors[len(self._sample) % len(vectors)].copy(), *squares))
            if len(self._sample) == 2 * _SAMPLED:
                self._sample, self._interval = self._sample[::2], 2 * self._interval
        self._rows += 1

    def summary(self) -> Summary:
        vectors, squares, of_means = map(np.array, zip(*self._sample, strict=True))
        varied = np.ptp(vectors, axis=1) > 0
        centre, scale = centre_and_scale(vectors[varied] if varied.any() else vectors)
        for value, where in self._constant.items() if varied.any() else ():
            if np.median(np.abs(value - centre) / scale) > _SENTINEL:
                raise SemdecError(
                    f"{where} is {value:g} throughout, far from the other rows, as if it marks a missing {self._role}.",
                    "Make its features again, or empty its cell so that the row is skipped.",
                )
        tame = squares <= _WILD**2 * np.median(squares)
        overflows = self._largest > float(np.finfo(FEATURE).max)
        rounding = np.inf if overflows else np.abs(vectors.astype(FEATURE) - vectors)[tame].mean(0)
        rms, of_mean = (float(x[tame].mean() ** 0.5) for x in (squares, of_means))
        blurs = bool((rounding > _MOST_ROUNDING * scale).any())
        return Summary(self._width, rms, of_mean, list(self._lengths.items()), bool(overflows), blurs)
