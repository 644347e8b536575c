"""This module expands a data source into its inputs, and picks the reader for each input.

A data source is the string that a user passes: a file, a folder, a glob, `a+b`, or the id of a hub data set.
"""

import glob
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from semdec.errors import SemdecError
from semdec.inputs.arrow_files import (
    DATA_SET_ID,
    hub_data_set_version,
    read_data_set,
    read_hub_data_set,
    read_parquet,
    read_saved_data_set,
)
from semdec.inputs.columns import Columns
from semdec.inputs.csv_files import read_csv
from semdec.inputs.in_memory import InMemoryInput
from semdec.inputs.json_files import looks_like_json, read_json
from semdec.inputs.line_files import FilePair, read_each_line, read_pair, read_solution_lines, read_txt
from semdec.inputs.matrix_files import attach_vectors, is_matrix, read_vectors
from semdec.inputs.media import Media, media_kind
from semdec.inputs.media_folders import MediaFolder, find_media_folders, read_label_folders
from semdec.inputs.rows import Row, read_rows
from semdec.inputs.text_files import DECOMPRESSORS
from semdec.settings.run import HUB_ID_PATTERN
from semdec.shards.manifest import BUILD_STATE
from semdec.shards.samples import Text, text_hash

Input = Path | FilePair | MediaFolder | InMemoryInput | str
"""An `Input` is one thing to read rows from.

A `Path` is a file or the folder of a saved data set. A `str` is a hub data set, as `OWNER/NAME[[:CONFIG]:SPLIT]`.
"""

_READERS: dict[str, Callable[[Path, Columns], Iterator[Row]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
}
_SUPPORTED_SUFFIXES = ", ".join([*_READERS, ".txt"])
_IGNORED_FILE_NAMES = "dataset_info.json", "dataset_infos.json"


def find_inputs(data_source: str) -> list[Input]:
    """Return the inputs that a data source names, or raise if there are none. A folder or a glob may give several."""
    path = Path(data_source)
    if _is_saved_data_set(path):
        return [path]
    files = _find_files(path)
    if path.is_dir() and (media_folders := find_media_folders(path, files)):
        return list(media_folders)
    if files:
        return list(files)
    if pair := FilePair.parse(data_source):
        if is_matrix(pair.solutions):  # TEXTS+MATRIX.npy means the same as MATRIX.npy+TEXTS
            pair = FilePair(problems=pair.solutions, solutions=pair.problems)
        return [pair]
    if _is_data_set_id(data_source):
        return [data_source]
    cause = "holds no data files" if path.is_dir() else "does not exist"
    raise SemdecError(f"{data_source} {cause}.", f"Name a file of one of these types: {_SUPPORTED_SUFFIXES}.")


def read_input(data_input: Input, columns: Columns) -> Iterator[Row]:
    """Return an iterator over an input's rows. A row may lack its problem or its solution."""
    if isinstance(data_input, FilePair):
        return _read_matrix_pair(data_input, columns) if has_matrix(data_input) else read_pair(data_input)
    if isinstance(data_input, MediaFolder):
        if data_input.metadata_file:
            return filter(data_input.contains, read_input(data_input.metadata_file, columns))
        return read_label_folders(data_input, columns)
    if isinstance(data_input, InMemoryInput):
        if data_input.is_arrow:
            return read_data_set(data_input.rows, columns, data_input.name)
        return read_rows(data_input.iter_records(), columns, data_input.name)
    if isinstance(data_input, str):
        return read_hub_data_set(data_input, columns)
    if data_input.is_dir():
        return read_saved_data_set(data_input, columns)
    return _read_file(data_input, columns)


def has_matrix(data_input: Input) -> bool:
    """Return whether an input is MATRIX.npy+TEXTS."""
    return isinstance(data_input, FilePair) and is_matrix(data_input.problems)


def input_version(data_input: Input) -> object:
    """Return a JSON-serializable value that changes when an input's content does, without reading that content."""
    if isinstance(data_input, FilePair):
        return input_version(data_input.problems), input_version(data_input.solutions)
    if isinstance(data_input, InMemoryInput):
        return data_input.version
    if isinstance(data_input, str):
        return hub_data_set_version(data_input)
    if isinstance(data_input, MediaFolder):
        if data_input.metadata_file:
            return input_version(data_input.metadata_file)
        return text_hash("\0".join(map(str, data_input.iter_files())))
    files = sorted(data_input.iterdir()) if data_input.is_dir() else [data_input]
    return [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, files)]


def read_problems(data_source: str, columns: Columns) -> Iterator[Row]:
    """Yield the problems for `semdec generate --file`.

    This accepts more than a build does: a .npy matrix alone, a media file or a glob of them, and a file with any other
    suffix, which has JSON or a problem on each line. Only such a line may be blank. Any other empty problem raises.
    """
    path = Path(data_source)
    is_other_file = path.is_file() and not _has_columns(path)
    if is_matrix(path) and not FilePair.parse(data_source):
        yield from read_vectors(path)
    elif media_rows := _media_file_rows(data_source):
        yield from media_rows
    elif is_other_file and not _is_txt(path) and looks_like_json(path):
        yield from require_problems(read_json(path, columns), columns)
    elif is_other_file and not columns.features:
        yield from read_each_line(path)
    else:
        for data_input in find_inputs(data_source):
            rows = read_input(data_input, columns)
            yield from require_problems(rows, replace(columns, has_matrix=has_matrix(data_input)))


def require_problems(rows: Iterator[Row], columns: Columns) -> Iterator[Row]:
    """Yield the rows, and raise at the first one that has no problem."""
    for row in rows:
        if not row.has_problem(columns):
            raise SemdecError(f"{row.location} has no problem.", "Give it one, or leave it out.")
        yield row


def _read_file(path: Path, columns: Columns) -> Iterator[Row]:
    if _is_txt(path):
        return read_txt(path, columns)
    if media_kind(path):
        raise SemdecError(f"{path} has no text.", "Name its folder, with a metadata.csv of file_name and text in it.")
    if not _has_columns(path):
        raise SemdecError(
            f"cannot tell what type of file {path} is.",
            f"Save it as one of: {_SUPPORTED_SUFFIXES}.\n"
            "Name two aligned files as PROBLEMS+SOLUTIONS or MATRIX.npy+TEXTS.",
        )
    return _READERS[_format_suffix(path)](path, columns)


def _read_matrix_pair(pair: FilePair, columns: Columns) -> Iterator[Row]:
    """Read MATRIX.npy+TEXTS, where TEXTS has columns or has a solution on each line."""
    texts_path = pair.solutions
    text_columns = replace(columns, has_matrix=True, data_a=None)
    if _has_columns(texts_path):
        rows = read_input(texts_path, text_columns)
    elif columns.solution and not columns.has_several_inputs:
        raise SemdecError(f"{texts_path} is read as one text on each line.", "Name it .jsonl, .csv or .tsv.")
    else:
        rows = read_solution_lines(texts_path)
    return attach_vectors(pair.problems, rows, texts_path, text_columns)


def _media_file_rows(data_source: str) -> list[Row]:
    """Return a row for a recording or a picture, or for each one that a glob matches. Other data sources give []."""
    path = Path(data_source)
    kind = media_kind(path)
    if kind is None:
        return []
    files = [data_source] if path.exists() else sorted(glob.glob(data_source))
    return [Row(Text("", "", ""), file, media=Media(kind, Path(file), name=file, location=file)) for file in files]


def _find_files(path: Path) -> list[Path]:
    """Return a file itself, or the data files that are in a folder or match a glob, sorted. Shard sets are skipped."""
    if path.is_file():
        return [path]
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    # Unlike `Path.glob`, `glob.glob` skips hidden folders, such as .ipynb_checkpoints.
    matches = map(Path, glob.glob(pattern, recursive=True))
    # The .txt files in a folder may be just notes, so they are read only if a glob asks for them.
    has_wanted_suffix = _is_txt if _is_txt(path) and not path.is_dir() else _has_columns
    candidates = (file for file in matches if has_wanted_suffix(file) and file.name not in _IGNORED_FILE_NAMES)
    return sorted(file for file in candidates if file.is_file() and not (file.parent / BUILD_STATE).exists())


def _is_saved_data_set(path: Path) -> bool:
    """Return whether a folder was created by `save_to_disk` of a `Dataset` or a `DatasetDict`."""
    if (path / "dataset_dict.json").is_file():
        return True
    return (path / "dataset_info.json").is_file() and (path / "state.json").is_file()


def _is_data_set_id(data_source: str) -> bool:
    """Return whether a data source could be a data set on the hub, or in a local folder that is organized like one."""
    path = Path(data_source)
    if path.exists() or _has_columns(path) or _is_txt(path):
        return False
    match = DATA_SET_ID.fullmatch(data_source)
    if match is None:
        return False
    return bool(HUB_ID_PATTERN.fullmatch(match["name"])) or Path(match["name"]).is_dir()


def _format_suffix(path: Path) -> str:
    """Return a file's suffix in lower case, ignoring a compression suffix: ".csv" for "data.CSV.gz"."""
    if path.suffix.lower() in DECOMPRESSORS:
        path = path.with_suffix("")
    return path.suffix.lower()


def _has_columns(path: Path) -> bool:
    """Return whether a file's suffix is that of a format with columns, such as JSONL, CSV or Parquet."""
    return _format_suffix(path) in _READERS


def _is_txt(path: Path) -> bool:
    return _format_suffix(path) == ".txt"
