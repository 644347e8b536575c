"""This module defines `Waveform`, and brings audio samples to one channel, one scale and one rate."""

from typing import Any, NamedTuple

import numpy as np

from semdec.errors import SemdecError

_MAX_CHANNELS = 8
VALID_RATES = range(1000, 768_001)
# Full scale is 1. Mixing and lossy codecs overshoot it, but not by this much.
_MAX_PEAK = 32
_MAX_RMS = 2
# Below this correlation, the mean of two equally loud channels has under a quarter of the power of either.
_INVERTED_CORRELATION = -0.5
# FFmpeg's default filter is short, and lets tones above the new Nyquist frequency through as aliases.
_RESAMPLER_OPTIONS = {"filter_size": "128", "cutoff": "0.955"}
_FLUSH_SECONDS = 0.1


class Waveform(NamedTuple):
    """A `Waveform` is a mono recording in memory, as fp32 audio samples and their rate in Hz."""

    samples: np.ndarray
    rate: int


class ScaleError(ValueError):
    """A `ScaleError` says that audio samples are not on the scale from -1 to 1, and that their own is unknown."""

    remedy = "Give floats from -1 to 1: divide 16-bit values by 32768, 24-bit ones by 2**23, and 32-bit ones by 2**31."


def to_waveform(samples: Any, rate: Any, location: str) -> Waveform:
    """Convert a user's array or tensor to a `Waveform`.

    The channels may be the first or the last dimension. Integers are scaled to [-1, 1), as in a file.
    """
    remedy = "Give a pair of samples, as (samples,) or with their channels, and their rate, such as 16000."
    array = np.asarray(samples.detach().cpu() if hasattr(samples, "detach") else samples)
    if isinstance(rate, str) or rate not in VALID_RATES:
        raise SemdecError(f"{location} has the rate {rate!r}.", remedy)
    channels = min(np.atleast_2d(array).shape)
    if array.dtype.kind not in "fi" or array.ndim not in (1, 2) or channels > _MAX_CHANNELS:
        remedy += " Samples are floats from -1 to 1, or signed integers."
        raise SemdecError(f"{location} has samples of type {array.dtype} and shape {array.shape}.", remedy)
    try:
        if array.dtype.kind == "i":
            array = array / _full_scale(array)
        check_samples(array)
    except ValueError as error:
        raise SemdecError(f"cannot read {location}: {error}.", getattr(error, "remedy", remedy)) from error
    if array.ndim == 2:
        array = mix_to_mono(array if array.shape[0] == channels else array.T)
    return Waveform(array.astype(np.float32), int(rate))


def check_samples(samples: np.ndarray) -> None:
    """Raise a `ValueError` unless there are float samples, and they are finite and on the scale from -1 to 1."""
    if not samples.size:
        raise ValueError("it has no samples")
    peak = np.abs(samples).max()
    if not np.isfinite(peak):
        raise ValueError("it has samples that are not finite")
    if peak <= 1:
        return
    is_on_integer_scale = np.array_equal(samples, samples.round())  # this gives away even a very quiet recording
    if is_on_integer_scale or peak > _MAX_PEAK or np.square(samples, dtype=float).mean() > _MAX_RMS**2:
        raise ScaleError(f"its samples reach {peak:.6g}, and full scale is 1")


def mix_to_mono(channels: np.ndarray) -> np.ndarray:
    """Average (channels, samples). A channel of inverted polarity is flipped first, so that it cancels no other."""
    if len(channels) == 1:
        return channels[0]
    centred = channels - channels.mean(1, keepdims=True, dtype=np.float32)
    covariance = np.einsum("in,jn->ij", centred, centred)
    norms = np.sqrt(covariance.diagonal())
    loudest = norms.argmax()
    is_opposed = covariance[loudest] < _INVERTED_CORRELATION * norms[loudest] * norms
    if not is_opposed.any():
        return channels.mean(0)
    differs_from_first = is_opposed != is_opposed[0]
    return np.where(differs_from_first[:, None], -channels, channels).mean(0)


def resample(waveform: Waveform, rate: int) -> np.ndarray:
    """Return a waveform's samples at `rate` Hz."""
    if waveform.rate == rate:
        return waveform.samples

    import av

    # The resampler returns nothing for an input that is shorter than its filter, so silence is appended.
    padded = np.pad(waveform.samples, (0, round(_FLUSH_SECONDS * waveform.rate)))
    frame = av.AudioFrame.from_ndarray(padded[None], format="flt", layout="mono")
    frame.sample_rate = waveform.rate
    resampler = av.AudioResampler(rate=rate, options=_RESAMPLER_OPTIONS, threads=1)
    blocks = [block.to_ndarray()[0] for block in resampler.resample(frame) + resampler.resample(None)]
    return np.concatenate(blocks)[: round(len(waveform.samples) * rate / waveform.rate)]


def _full_scale(integers: np.ndarray) -> int:
    """Return the value that stands for 1. A type of over 16 bits does not tell, as it often holds 16-bit values."""
    if integers.itemsize <= 2:
        return -np.iinfo(integers.dtype).min
    peak = max(-int(integers.min(initial=0)), int(integers.max(initial=0)))
    if peak <= 2**15:
        return 2**15
    is_left_justified = not (integers & 0xFF).any()  # as SciPy and soundfile read a file of 16 or 24 bits
    if peak <= 2**31 and (peak > 2**23 or is_left_justified):
        return 2**31
    raise ScaleError(f"its integers reach {peak:,}, which does not tell how many bits they have")
