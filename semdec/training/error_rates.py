"""Counting the errors in a validation's transcripts. `semdec eval` has the full scores, with their intervals."""

from collections.abc import Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

from semdec.saved.checkpoint import ErrorRates


def count_edits(text: str, reference: str) -> tuple[int, int]:
    """Return the edit distance in words and in characters. Spaces at either end do not count."""
    return Levenshtein.distance(text.split(), reference.split()), Levenshtein.distance(text.strip(), reference.strip())


def count_units(references: Sequence[str]) -> np.ndarray:
    """Return the total number of words and of characters, or 1 in place of 0."""
    return np.sum([count_edits("", reference) for reference in references], 0).clip(min=1)


def error_rates(texts: Sequence[str], references: Sequence[str]) -> ErrorRates:
    edits = np.sum(list(map(count_edits, texts, references)), 0)
    return ErrorRates(*(edits / count_units(references)).tolist())
