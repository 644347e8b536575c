"""Setting aside the problems that a model cannot read, so that the others are still answered."""

from collections.abc import Callable
from typing import TypeVar

from semdec.errors import SemdecError

T = TypeVar("T")

Refusals = dict[int, SemdecError]
"""The error of each problem that gets no answer, by the problem's index."""


def without_refused(
    read: Callable[[list[int]], T], indices: list[int], refusals: Refusals | None
) -> tuple[list[int], T | None]:
    """Call `read` on the indices that it does not refuse. Return those with its result, which is None if none is left.

    The errors of the others are added to `refusals`. If that is None, or if no single problem causes the error, the
    error is raised.
    """
    try:
        return indices, read(indices)
    except SemdecError:
        if refusals is None:
            raise
        for index in indices:
            try:
                read([index])
            except SemdecError as error:
                refusals[index] = error
        accepted = [index for index in indices if index not in refusals]
        if accepted == indices:
            raise
    return accepted, read(accepted) if accepted else None
