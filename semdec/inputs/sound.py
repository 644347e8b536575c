"""Decoding sound, with soundfile and soxr. A `ValueError` says what is wrong with it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np

from semdec.errors import SemdecError

FORMATS = "WAV, FLAC, MP3, Ogg or AIFF"
# The last four are known only so that their rows get an error, where they would otherwise be passed over.
SUFFIXES = {".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".sph", ".caf"}
SUFFIXES |= {".m4a", ".aac", ".wma", ".webm"}
_MOST_SECONDS, _MOST_CHANNELS, _RATES, _BLOCK = 600, 8, range(1000, 768_001), 1 << 16
_UNKNOWN_SIZE = 0x7FFF0000  # from here on: what a header says of a stream whose length was not known yet

Samples = tuple[np.ndarray, int]
"""One channel in fp32, and its rate."""


def from_array(samples: Any, rate: Any, where: str) -> Samples:
    """Its channels may come first or last. Integers are scaled as those of a file are."""
    remedy = "Give a pair of samples, as (samples,) or with their channels, and their rate, such as 16000."
    array = np.asarray(samples.detach().cpu() if hasattr(samples, "detach") else samples)
    if isinstance(rate, str) or rate not in _RATES:
        raise SemdecError(f"{where} has the rate {rate!r}.", remedy)
    if array.dtype.kind not in "fi" or array.ndim not in (1, 2) or min(np.atleast_2d(array).shape) > _MOST_CHANNELS:
        raise SemdecError(f"{where} has samples of type {array.dtype} and shape {array.shape}.", remedy)
    if array.dtype.kind == "i":  # Python's own integers do not say how many bits they have, and 16 is usual
        array = array / (2**15 if array.itemsize == 8 else -np.iinfo(array.dtype).min)
    return (array if array.ndim == 1 else array.mean(np.argmin(array.shape))).astype(np.float32), int(rate)


def seconds_of(content: BinaryIO | Samples) -> float:
    """It decodes all of it, and keeps none."""
    with _blocks(content) as (blocks, rate):
        return sum(map(len, blocks)) / rate


def read(content: BinaryIO | Samples, rate: int) -> np.ndarray:
    import soxr

    with _blocks(content) as (blocks, own_rate):
        samples = np.concatenate(list(blocks))
    return samples if own_rate == rate else soxr.resample(samples, own_rate, rate)


@contextmanager
def _blocks(content: BinaryIO | Samples) -> Iterator[tuple[Iterator[np.ndarray], int]]:
    """Of its channels' mean, and their rate."""
    if isinstance(content, tuple):
        yield _checked(iter([content[0]]), len(content[0]), content[1]), content[1]
        return

    import soundfile

    with soundfile.SoundFile(content) as file:
        # libsndfile reads a WAV or AIFF file that is cut short without an error, and tells only its log.
        sizes = re.search(r"(?:data|SSND) *: (\d+) \(should be (\d+)\)", file.extra_info)
        if sizes and int(sizes[2]) + 1024 < int(sizes[1]) < _UNKNOWN_SIZE:
            raise ValueError("it is cut short")
        reads = (file.read(_BLOCK, "float32", always_2d=True).mean(1) for _ in range(0, file.frames, _BLOCK))
        yield _checked(reads, file.frames, file.samplerate), file.samplerate


def _checked(blocks: Iterator[np.ndarray], stated: int, rate: int) -> Iterator[np.ndarray]:
    if stated > _MOST_SECONDS * rate:
        is_known = stated < 2**62
        raise ValueError(f"it lasts over {_MOST_SECONDS // 60} minutes" if is_known else "it does not say its length")
    count = 0
    for block in blocks:
        if not np.isfinite(block).all():
            raise ValueError("it has samples that are not finite")
        count += len(block)
        yield block
    if not count:
        raise ValueError("it has no samples")
    if count < 0.95 * stated - 0.1 * rate:  # an MP3's length may be an estimate
        raise ValueError("it is cut short")
