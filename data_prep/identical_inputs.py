"""Finding different files that have different texts, and yet give the encoder the same input.

That is the outcome of blank pictures and of digital silence, whatever their cause. Copies of one file are not meant:
their texts are its references. Each part stores 32 bytes for each of its rows, so that the last check covers the parts
of other workers and of an interrupted build.
"""

from array import array
from collections.abc import Iterable
from itertools import chain

import numpy as np

from data_prep.folder import BuildFolder
from data_prep.job import BuildJob
from semdec.errors import SemdecError
from semdec.inputs.rows import Row
from semdec.shards.samples import text_hash
from semdec.shards.storage import Location

_RECORD = np.dtype([("input", "<u8"), ("file", "<u8"), ("solution", "<u8"), ("row", "<u8")])
_COMMON_FRACTION = 0.1
_FILES_SHOWN = 3
_LIST_NAME = "identical-inputs.txt"


class InputLog:
    """An `InputLog` collects the hashes of the encoder's input, the file and the solution of each row of a part."""

    def __init__(self, row_numbers: np.ndarray) -> None:
        """`row_numbers` has the number in the corpus of each of the part's rows."""
        self._row_numbers = row_numbers
        self._numbers = array("Q")

    @property
    def records(self) -> np.ndarray:
        return np.frombuffer(self._numbers, _RECORD)

    def add(self, position: int, row: Row, input_hash: int | None) -> None:
        """Record the row at this position in the part, unless it has no file, or no text that could be wrong."""
        if input_hash is not None and row.text.solution:
            row_number = int(self._row_numbers[position])
            self._numbers.extend((input_hash, row.problem_hash, text_hash(row.text.solution), row_number))

    def check_and_store(self, job: BuildJob, folder: BuildFolder, part: int) -> None:
        """Stop at once if the fault is common in this part. Rare cases are left to the last check, which lists all."""
        if not self._numbers:
            return
        groups = [] if job.config.allow_identical_inputs else list(_conflicting_groups(self.records))
        if sum(map(len, groups)) > _COMMON_FRACTION * len(np.unique(self.records["file"])):
            raise _list_files(job, folder, groups)
        _log_file(folder, part).write_bytes(self._numbers.tobytes())


def check_inputs_of_all_parts(job: BuildJob, folder: BuildFolder, parts: Iterable[int]) -> None:
    """Check the rows of all parts against each other. A part that an earlier release wrote has no log."""
    stored_names = folder.state_folder.file_sizes()
    logs = b"".join(_log_file(folder, part).read_bytes() for part in parts if _log_name(part) in stored_names)
    groups = list(_conflicting_groups(np.frombuffer(logs, _RECORD)))
    if groups and not job.config.allow_identical_inputs:
        raise _list_files(job, folder, groups)
    (folder.state_folder / _LIST_NAME).unlink()


def _list_files(job: BuildJob, folder: BuildFolder, groups: list[list[int]]) -> SemdecError:
    """Write a list of all the groups' files, and return an error that shows some of the largest group."""
    wanted = set(chain(*groups))
    first, last = min(wanted), max(wanted)
    numbered_rows = zip(range(first, last + 1), job.iter_rows(first), strict=False)
    lines = {n: f"{row.media}: {row.text.solution[:60]!r}" for n, (_, row) in numbered_rows if n in wanted}
    groups = sorted(groups, key=len, reverse=True)
    listing = "\n".join("".join(f"{lines[number]}\n" for number in group) for group in groups)
    list_file = folder.state_folder / _LIST_NAME
    list_file.write_bytes(listing.encode(errors="replace"))
    examples = "".join(f"\n  {lines[number]}" for number in groups[0][:_FILES_SHOWN])
    return SemdecError(
        f"{len(wanted):,} different files give the encoder the same input as a file with another text. "
        f"{list_file} lists them all, such as:{examples}",
        "If they are blank or silent, mend them or leave them out, and pass --overwrite. "
        "If they are duplicates, add --allow_identical_inputs, and the build goes on where it stopped.",
    )


def _conflicting_groups(records: np.ndarray) -> Iterable[list[int]]:
    """Yield a row number for each file of each group of files that share an input, but not all their solutions."""
    records = records[np.argsort(records["input"], kind="stable")]
    inputs, files = records["input"], records["file"]
    shared_inputs = np.unique(inputs[1:][(inputs[1:] == inputs[:-1]) & (files[1:] != files[:-1])])
    starts, stops = (np.searchsorted(inputs, shared_inputs, side) for side in ("left", "right"))
    for start, stop in zip(starts, stops, strict=True):
        solutions_of_file: dict[int, set[int]] = {}
        first_row_of_file: dict[int, int] = {}
        for _, file, solution, row_number in records[start:stop].tolist():
            solutions_of_file.setdefault(file, set()).add(solution)
            first_row_of_file.setdefault(file, row_number)
        if len(set(map(frozenset, solutions_of_file.values()))) > 1:
            yield list(first_row_of_file.values())


def _log_name(part: int) -> str:
    return f"{part:06}.inputs"


def _log_file(folder: BuildFolder, part: int) -> Location:
    return folder.state_folder / _log_name(part)
