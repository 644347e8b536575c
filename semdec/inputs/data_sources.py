"""Finding the files and data sets that a source names, and reading their rows one at a time."""

import glob
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from semdec.errors import SemdecError
from semdec.inputs.arrow_files import (
    DATA_SET,
    data_set_rows,
    load_data_set,
    read_data_set,
    read_parquet,
    read_saved_data_set,
)
from semdec.inputs.columns import Columns
from semdec.inputs.csv_files import read_csv
from semdec.inputs.in_memory import InMemory
from semdec.inputs.json_files import read_json, starts_as_json
from semdec.inputs.line_files import Pair, each_line, read_lines, read_pair, solution_lines
from semdec.inputs.matrix_files import is_matrix, read_vectors, with_vectors
from semdec.inputs.media import Media, kind_of
from semdec.inputs.media_folders import MediaFolder, media_folders, read_labelled
from semdec.inputs.rows import Row, read_rows
from semdec.inputs.text_files import COMPRESSIONS
from semdec.settings.run import HUB_ID
from semdec.shards.manifest import BUILD_STATE
from semdec.shards.samples import Text, text_hash

_NOT_DATA = "dataset_info.json", "dataset_infos.json"

Input = Path | Pair | MediaFolder | InMemory | str
"""A file or a saved data set, two aligned files, a folder of sound or pictures, a program's rows, or a data set as
`OWNER/NAME[[:CONFIG]:SPLIT]`."""


def find_inputs(source: str) -> list[Input]:
    """A folder or a glob gives its files."""
    path = Path(source)
    if (path / "dataset_dict.json").is_file() or all((path / f).is_file() for f in ("dataset_info.json", "state.json")):
        return [path]
    files = _files(path)
    if found := (media_folders(path, files) if path.is_dir() else []) or files:
        return [*found]
    if pair := Pair.named(source):
        return [Pair(pair.solutions, pair.problems) if is_matrix(pair.solutions) else pair]
    if (
        not path.exists()
        and not (_kind(path) or _is_lines(path))
        and (named := DATA_SET.fullmatch(source))
        and _is_repository(named["name"])
    ):
        return [source]
    cause = "holds no data files" if path.is_dir() else "does not exist"
    raise SemdecError(f"{source} {cause}.", f"Name a file of one of these types: {_TYPES}.")


def has_matrix(found: Input) -> bool:
    return isinstance(found, Pair) and is_matrix(found.problems)


def read_input(found: Input, columns: Columns) -> Iterator[Row]:
    if isinstance(found, Pair) and has_matrix(found):
        texts, own = found.solutions, replace(columns, matrix=True, data_a=None)
        if not _kind(texts) and (columns.solution and not columns.among_others):
            raise SemdecError(f"{texts} is read as one text on each line.", "Name it .jsonl, .csv or .tsv.")
        return with_vectors(
            found.problems, read_input(texts, own) if _kind(texts) else solution_lines(texts), texts, own
        )
    if isinstance(found, Pair):
        return read_pair(found)
    if isinstance(found, MediaFolder):
        return filter(found.owns, read_input(found.table, columns)) if found.table else read_labelled(found, columns)
    if isinstance(found, InMemory) and found.is_arrow:
        return data_set_rows(found.rows, columns, found.name)
    if isinstance(found, InMemory):
        return read_rows(found.records(), columns, found.name)
    if isinstance(found, str):
        return read_data_set(found, columns)
    if found.is_dir():
        return read_saved_data_set(found, columns)
    if _is_lines(found):
        return read_lines(found, columns)
    if kind_of(found):
        raise SemdecError(f"{found} has no text.", "Name its folder, with a metadata.csv of file_name and text in it.")
    if not (kind := _kind(found)):
        remedy = f"Save it as one of: {_TYPES}.\nName two aligned files as PROBLEMS+SOLUTIONS or MATRIX.npy+TEXTS."
        raise SemdecError(f"cannot tell what type of file {found} is.", remedy)
    return _READERS[kind](found, columns)


def version_of(found: Input) -> object:
    """Changes with the input's content, and takes no reading of it."""
    if isinstance(found, Pair):
        return version_of(found.problems), version_of(found.solutions)
    if isinstance(found, InMemory):
        return found.version
    if isinstance(found, str):
        return load_data_set(found)._fingerprint
    if isinstance(found, MediaFolder):
        return version_of(found.table) if found.table else text_hash("\0".join(map(str, found.files())))
    stats = (file.stat() for file in (sorted(found.iterdir()) if found.is_dir() else [found]))
    return [(stat.st_size, stat.st_mtime_ns) for stat in stats]


def read_problems(source: str, columns: Columns) -> Iterator[Row]:
    """The rows of any source or of a .npy file, or the lines of a file of another type. Only a line may be blank."""
    if is_matrix(path := Path(source)) and not Pair.named(source):
        yield from read_vectors(path)
    elif (kind := kind_of(path)) and (files := [source] if path.exists() else sorted(glob.glob(source))):
        yield from (Row(Text("", "", ""), file, media=Media(kind, Path(file), file, file)) for file in files)
    elif path.is_file() and not _kind(path) and not _is_lines(path) and starts_as_json(path):
        yield from with_problems(read_json(path, columns), columns)
    elif path.is_file() and not _kind(path) and not columns.features:
        yield from each_line(path)
    else:
        for found in find_inputs(source):
            yield from with_problems(read_input(found, columns), replace(columns, matrix=has_matrix(found)))


def with_problems(rows: Iterator[Row], columns: Columns) -> Iterator[Row]:
    for row in rows:
        if not row.has_problem(columns):
            raise SemdecError(f"{row.where} has no problem.", "Give it one, or leave it out.")
        yield row


def _is_repository(name: str) -> bool:
    return bool(HUB_ID.fullmatch(name)) or Path(name).is_dir()


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    # Unlike Path.glob, this passes over hidden folders, such as .ipynb_checkpoints.
    names = glob.glob(f"{glob.escape(str(path))}/**" if path.is_dir() else str(path), recursive=True)
    takes = _is_lines if _is_lines(path) and not path.is_dir() else _kind  # a folder's .txt files may be its notes
    found = (file for file in map(Path, names) if takes(file) and file.name not in _NOT_DATA)
    return sorted(file for file in found if file.is_file() and not (file.parent / BUILD_STATE).exists())


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def _kind(path: Path) -> str | None:
    """Its suffix, if it is that of a file with columns."""
    return _suffix(path) if _suffix(path) in _READERS else None


def _is_lines(path: Path) -> bool:
    return _suffix(path) == ".txt"


_READERS: dict[str, Callable[[Path, Columns], Iterator[Row]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
}
_TYPES = ", ".join([*_READERS, ".txt"])
