"""Cutting a long recording at its pauses, into pieces that are like the clips that the model was trained on.

The CTC head first hears the recording in overlapping windows, which shows where it has speech. Each piece is then
encoded again as a clip of its own, because an encoder's frames depend on where in a clip they are.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from semdec.encoders.audio import AudioEncoder
from semdec.inference.arguments import batch_slices
from semdec.inference.contexts import ContextBuilder
from semdec.inference.generator import generation_mode
from semdec.inputs.rows import Row
from semdec.models.ctc import BLANK, CtcHead

_LONG_FACTOR = 2
"""A recording is long if it lasts this many times as long as a piece may."""
_MIN_LONG_SECONDS = 8
_MIN_WINDOW_SECONDS = 1
_PAUSE_SECONDS = 1.0
"""A piece always ends at a pause of this length."""
_MARGIN_SECONDS = 0.5
"""A piece has this much sound before its first letter and after its last, where the pauses allow it."""
_SPACE_SECONDS = 0.2  # what a space adds to a gap, so that speech with no pause is cut between two words


class Letter(NamedTuple):
    """A byte that the CTC head has heard, other than a space."""

    time: float
    follows_space: bool = False


class RecordingCutter:
    """A `RecordingCutter` finds the pieces of long recordings for one model."""

    def __init__(self, contexts: ContextBuilder, ctc_head: CtcHead, clip_frames: int) -> None:
        """`clip_frames` is the length of the model's longer training clips, which is the limit for a piece."""
        encoder = contexts.encoder
        assert isinstance(encoder, AudioEncoder)
        self._contexts = contexts
        self._ctc_head = ctc_head
        limit = encoder.max_seconds
        frame_rate = encoder.backbone.frame_rate
        clip_seconds = clip_frames / frame_rate if frame_rate else limit
        self._long_seconds = min(limit, max(_LONG_FACTOR * clip_seconds, _MIN_LONG_SECONDS))
        self._piece_seconds = min(clip_seconds, 0.99 * limit)  # so that no rounding takes a piece past the limit
        self._window_seconds = min(max(clip_seconds, _MIN_WINDOW_SECONDS), 0.99 * limit)

    def is_long(self, row: Row) -> bool:
        assert row.media
        return row.media.unlimited_seconds > self._long_seconds

    def pieces(self, row: Row, batch_size: int) -> Iterator[Row]:
        """Yield the stretches of a recording that have speech, as they are found."""
        assert row.media
        letters = self._letters(row, batch_size)
        for start, end in cut_at_pauses(letters, row.media.unlimited_seconds, self._piece_seconds):
            yield replace(row, media=row.media.stretch(start, end))

    def _letters(self, row: Row, batch_size: int) -> Iterator[Letter]:
        """Yield what the CTC head hears. The windows overlap by half, and only the middle of each one counts."""
        assert row.media
        spare_seconds = max(0, row.media.unlimited_seconds - self._window_seconds)
        num_hops = math.ceil(spare_seconds / (self._window_seconds / 2))
        starts = np.linspace(0, spare_seconds, num_hops + 1)
        boundaries = [0, *((starts[:-1] + starts[1:] + self._window_seconds) / 2), math.inf]

        previous = BLANK
        for batch in batch_slices(len(starts), batch_size, "Listening", "windows"):
            windows = [row.media.stretch(start, start + self._window_seconds) for start in starts[batch].tolist()]
            paths = self._likeliest_classes([replace(row, media=window) for window in windows])
            for index, path in enumerate(paths, batch.start):
                times = starts[index] + (np.arange(len(path)) + 0.5) * self._window_seconds / len(path)
                is_heard = (path != BLANK) & (times >= boundaries[index]) & (times < boundaries[index + 1])
                for time, byte in zip(times[is_heard].tolist(), path[is_heard].tolist(), strict=True):
                    if byte != ord(" "):
                        yield Letter(time, follows_space=previous == ord(" "))
                    previous = byte

    @generation_mode()
    def _likeliest_classes(self, rows: list[Row]) -> list[np.ndarray]:
        frames = self._contexts.projected(self._contexts.from_problems(rows), range(len(rows))).frames
        assert frames
        return [log_probs.argmax(1) for log_probs in self._ctc_head.host_log_probs(frames)]


def cut_at_pauses(letters: Iterable[Letter], duration: float, max_seconds: float) -> Iterator[tuple[float, float]]:
    """Yield the start and the end of pieces that hold all the letters, do not overlap, and last up to `max_seconds`."""
    margin = min(_MARGIN_SECONDS, max_seconds / 4)
    pending: list[Letter] = []
    previous_end = 0.0

    def take_piece(count: int) -> tuple[float, float]:
        nonlocal previous_end
        first, last, following = pending[0].time, pending[count - 1].time, pending[count].time
        del pending[:count]
        start = max(previous_end, first - margin)
        previous_end = min(last + margin, (last + following) / 2, duration)
        return start, previous_end

    for letter in chain(letters, [Letter(math.inf)]):
        pending.append(letter)
        if len(pending) > 1 and letter.time - pending[-2].time >= _PAUSE_SECONDS:
            yield take_piece(len(pending) - 1)
        while len(pending) > 1 and letter.time - pending[0].time > max_seconds - 2 * margin:
            gaps = [
                after.time - before.time + _SPACE_SECONDS * after.follows_space for before, after in pairwise(pending)
            ]
            yield take_piece(len(gaps) - int(np.argmax(gaps[::-1])))  # of equal gaps, the last
