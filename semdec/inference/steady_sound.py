"""Telling silence, hum and steady noise from speech.

A CTC head that was trained on tightly cut clips has never heard any of those, and may spell letters into them.
"""

from itertools import pairwise

import numpy as np

_FRAME_SECONDS = 0.1
_MIN_SECONDS = 0.5  # a shorter clip may be a single vowel
_BAND_EDGES_HZ = 200, 600, 1200, 2400, 4000
_MAX_RISE_DB = 6
_FLOOR_DB = -60


def is_steady(waveform: np.ndarray, rate: int) -> bool:
    """Return whether no band of the spectrum ever rises 6 dB above the level of its quietest tenth."""
    if len(waveform) < _MIN_SECONDS * rate:
        return not waveform.any()
    size = round(_FRAME_SECONDS * rate)
    frames = np.lib.stride_tricks.sliding_window_view(waveform, size)[:: size // 2]
    power = np.abs(np.fft.rfft(frames * np.hanning(size))) ** 2
    edges = [round(hz * _FRAME_SECONDS) for hz in _BAND_EDGES_HZ]
    bands = np.stack([power[:, low:high].sum(1) for low, high in pairwise(edges)])
    bands += bands.max() * 10 ** (_FLOOR_DB / 10)  # so that a tone's leakage into empty bands does not count
    return bool((bands.max(1) <= np.quantile(bands, 0.1, axis=1) * 10 ** (_MAX_RISE_DB / 10)).all())
