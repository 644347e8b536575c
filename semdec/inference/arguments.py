"""Checks of the `stop`, `start` and `batch_size` arguments of a loaded model's methods."""

from collections.abc import Iterator

from semdec.errors import SemdecError
from semdec.inputs.arguments import Texts, as_texts
from semdec.settings.ranges import PositiveInt
from semdec.settings.validation import convert_number
from semdec.terminal import progress_bar


def stops_and_starts(stop: Texts | None, start: Texts | None, num_problems: int) -> tuple[list[str], list[str]]:
    """Return the stop texts, and one start text for each problem."""
    stops = as_texts(() if stop is None else stop, "stop text", strip=False)
    starts = as_texts("" if start is None else start, "start", strip=False)
    if "" in stops:
        raise SemdecError("a stop text is empty.", "Leave it out.")
    if len(starts) not in (1, num_problems):
        raise SemdecError(
            f"there are {num_problems} problems and {len(starts)} starts.", "Give one for all, or for each."
        )
    for stop_text in stops:
        if any(stop_text in start_text for start_text in starts):
            raise SemdecError(f"a start holds the stop text {stop_text!r}.", "Leave it out of one of them.")
    return stops, starts * num_problems if len(starts) == 1 else starts


def batch_slices(count: int, batch_size: int, label: str, unit: str = "rows") -> Iterator[slice]:
    """Split `count` items into batches, and show a progress bar if they take long."""
    batch_size = convert_number("batch_size", PositiveInt, batch_size)
    with progress_bar(label, unit, count) as bar:
        for start in range(0, count, batch_size):
            yield slice(start, start + batch_size)
            bar.update(min(batch_size, count - start))
