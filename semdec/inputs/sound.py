"""These functions decode recordings, with soundfile and soxr.

A bad recording raises a `ValueError`, whose message `Media` puts into an error that names the row.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from semdec.errors import SemdecError

FORMATS = "WAV, FLAC, MP3, Ogg or AIFF"
_SUPPORTED_SUFFIXES = {".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".au", ".sph", ".caf"}
# These suffixes are recognized so that such a file gets an error, instead of being skipped silently.
_UNSUPPORTED_SUFFIXES = {".m4a", ".aac", ".wma", ".webm"}
SUFFIXES = _SUPPORTED_SUFFIXES | _UNSUPPORTED_SUFFIXES

_MAX_SECONDS = 600
_MAX_CHANNELS = 8
_VALID_RATES = range(1000, 768_001)
_BLOCK_FRAMES = 1 << 16
# A header that was saved before the stream's length was known has a placeholder size of at least this many bytes.
_MIN_PLACEHOLDER_BYTES = 0x7FFF0000
# libsndfile reports at least this many frames for a file of unknown length.
_MIN_PLACEHOLDER_FRAMES = 2**62


class Waveform(NamedTuple):
    """A `Waveform` is a mono recording in memory, as fp32 audio samples and their rate in Hz."""

    samples: np.ndarray
    rate: int


class Segment(NamedTuple):
    """A `Segment` is a stretch of a recording, in seconds from its beginning."""

    start: float
    end: float | None
    """None means the end of the recording."""


def to_waveform(samples: Any, rate: Any, location: str) -> Waveform:
    """Convert a user's array or tensor to a `Waveform`.

    The channels may be the first or the last dimension, and are averaged. Integers are scaled to [-1, 1), as in a file.
    """
    remedy = "Give a pair of samples, as (samples,) or with their channels, and their rate, such as 16000."
    array = np.asarray(samples.detach().cpu() if hasattr(samples, "detach") else samples)
    if isinstance(rate, str) or rate not in _VALID_RATES:
        raise SemdecError(f"{location} has the rate {rate!r}.", remedy)
    channels = min(np.atleast_2d(array).shape)
    if array.dtype.kind not in "fi" or array.ndim not in (1, 2) or channels > _MAX_CHANNELS:
        raise SemdecError(f"{location} has samples of type {array.dtype} and shape {array.shape}.", remedy)
    if array.dtype.kind == "i":
        # A list of Python ints becomes int64 whatever its real bit depth, so assume the usual 16 bits.
        full_scale = 2**15 if array.itemsize == 8 else -np.iinfo(array.dtype).min
        array = array / full_scale
    if array.ndim == 2:
        array = array.mean(np.argmin(array.shape))
    return Waveform(array.astype(np.float32), int(rate))


def measure_seconds(content: BinaryIO | Waveform) -> float:
    """Return a recording's duration. It is decoded to the end, but only one block is in memory at a time."""
    with _open_blocks(content) as (blocks, rate):
        return sum(map(len, blocks)) / rate


def decode_waveform(content: BinaryIO | Waveform, rate: int) -> np.ndarray:
    """Decode a recording to mono fp32 audio, resampled to `rate` Hz."""
    import soxr

    with _open_blocks(content) as (blocks, native_rate):
        samples = np.concatenate(list(blocks))
    return samples if native_rate == rate else soxr.resample(samples, native_rate, rate)


@contextmanager
def _open_blocks(content: BinaryIO | Waveform) -> Iterator[tuple[Iterator[np.ndarray], int]]:
    """Yield an iterator over validated blocks of mono audio, and the recording's sample rate."""
    if isinstance(content, Waveform):
        yield _validate_blocks(iter([content.samples]), len(content.samples), content.rate), content.rate
        return

    import soundfile

    with soundfile.SoundFile(content) as file:
        _check_not_truncated(file.extra_info)
        starts = range(0, file.frames, _BLOCK_FRAMES)
        blocks = (file.read(_BLOCK_FRAMES, "float32", always_2d=True).mean(1) for _ in starts)
        yield _validate_blocks(blocks, file.frames, file.samplerate), file.samplerate


def _check_not_truncated(libsndfile_log: str) -> None:
    """Raise if a WAV or AIFF file is shorter than its header says. libsndfile reports that only in its log."""
    sizes = re.search(r"(?:data|SSND) *: (?P<declared>\d+) \(should be (?P<actual>\d+)\)", libsndfile_log)
    if sizes and int(sizes["actual"]) + 1024 < int(sizes["declared"]) < _MIN_PLACEHOLDER_BYTES:
        raise ValueError("it is cut short")


def _validate_blocks(blocks: Iterator[np.ndarray], declared_frames: int, rate: int) -> Iterator[np.ndarray]:
    """Yield the blocks, and raise if the recording is too long, not finite, empty or truncated."""
    if declared_frames >= _MIN_PLACEHOLDER_FRAMES:
        raise ValueError("it does not say its length")
    if declared_frames > _MAX_SECONDS * rate:
        raise ValueError(f"it lasts over {_MAX_SECONDS // 60} minutes")
    frames = 0
    for block in blocks:
        if not np.isfinite(block).all():
            raise ValueError("it has samples that are not finite")
        frames += len(block)
        yield block
    if not frames:
        raise ValueError("it has no samples")
    if frames < 0.95 * declared_frames - 0.1 * rate:  # an MP3's declared length may be only an estimate
        raise ValueError("it is cut short")
