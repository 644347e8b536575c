"""Subtitles in the SubRip format, from words and their times."""

import textwrap
from collections.abc import Iterable, Iterator

from semdec.inference.ctc.words import Word
from semdec.metrics.normalization import join_words

_LINE_CHARACTERS = 42
_MAX_CUE_LINES = 2
_MAX_CUE_SECONDS = 7
_PAUSE_SECONDS = 1
_LINGER_SECONDS = 0.5
_SENTENCE_ENDS = tuple(".?!。\uff1f\uff01")


def subtitle_cues(words: Iterable[Word]) -> Iterator[str]:
    """Yield each cue as soon as it is complete. A cue ends with a sentence, at a pause, or when it is full."""
    cue: list[Word] = []
    number = 1
    for word in words:
        if cue and _starts_new_cue(word, cue):
            yield _format_cue(number, cue, min(cue[-1].end + _LINGER_SECONDS, word.start))
            cue = []
            number += 1
        cue.append(word)
    if cue:
        yield _format_cue(number, cue, cue[-1].end)


def _starts_new_cue(word: Word, cue: list[Word]) -> bool:
    return (
        cue[-1].text.endswith(_SENTENCE_ENDS)
        or word.start - cue[-1].end >= _PAUSE_SECONDS
        or word.end - cue[0].start > _MAX_CUE_SECONDS
        or len(_lines([*cue, word])) > _MAX_CUE_LINES
    )


def _format_cue(number: int, cue: list[Word], end: float) -> str:
    lines = "\n".join(_lines(cue))
    return f"{number}\n{_timestamp(cue[0].start)} --> {_timestamp(end)}\n{lines}\n\n"


def _lines(words: list[Word]) -> list[str]:
    return textwrap.wrap(join_words([word.text for word in words]), _LINE_CHARACTERS, break_on_hyphens=False)


def _timestamp(seconds: float) -> str:
    whole_seconds, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole_seconds // 3600:02}:{whole_seconds // 60 % 60:02}:{whole_seconds % 60:02},{milliseconds:03}"
