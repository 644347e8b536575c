"""A micro-batch packs four kinds of token sequence. This module counts each sample's tokens of each kind."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T", int, np.ndarray)


class Lengths(NamedTuple, Generic[T]):
    """`Lengths` holds a token count, or an array of token counts, for each kind of sequence.

    A "lengths array" is a NumPy array (..., 4) that has the same four counts along its last axis.
    """

    source: T
    labels: T
    """The target tokens that the decoder predicts, which are all but BOS."""
    y: T
    """The Y-Encoder's tokens."""
    retokenized: T
    """The tokens of the source in the decoder's vocabulary, if that differs from the encoder's."""


def unstack_lengths(lengths: np.ndarray) -> Lengths[np.ndarray]:
    """Return a named view of each column of a lengths array, which has the shape (N, 4) or (4,)."""
    return Lengths._make(lengths.T)


def sample_lengths(entries: np.ndarray) -> np.ndarray:
    """Return the lengths array (N, 4) of the samples that have these N index entries."""
    columns = Lengths(
        source=entries["source"],
        labels=entries["target"] - 1,
        y=entries["y"],
        retokenized=entries["spelling"],
    )
    return np.array(columns, np.int64).T


def count_tokens(lengths: np.ndarray) -> np.ndarray:
    """Return the tokens that count towards `micro_tokens`, for each row of a lengths array.

    These are the labels, plus the longer of the source and the retokenized source.
    """
    columns = unstack_lengths(lengths)
    return columns.labels + np.maximum(columns.source, columns.retokenized)
