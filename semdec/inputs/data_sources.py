"""This module expands a data source into its inputs, and picks the reader for each input.

A data source is the string that a user passes: a file, a folder, a glob, `a+b`, or the id of a hub data set.
"""

import glob
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, takewhile
from pathlib import Path

from semdec.errors import SemdecError
from semdec.inputs.arrow_files import (
    DATA_SET_ID,
    hub_data_set_version,
    read_data_set,
    read_hub_data_set,
    read_saved_data_set,
)
from semdec.inputs.columns import Columns
from semdec.inputs.folder_listing import is_listed, list_files
from semdec.inputs.in_memory import InMemoryInput
from semdec.inputs.input import Input, Reader, files_version
from semdec.inputs.kaldi import is_kaldi_text
from semdec.inputs.line_files import FilePair, has_header, has_media_header, read_pair, read_solution_lines, read_txt
from semdec.inputs.matrix_files import attach_vectors, is_matrix
from semdec.inputs.media import media_kind
from semdec.inputs.media_corpus import MediaCorpus
from semdec.inputs.media_index import MediaIndex, stems
from semdec.inputs.path_columns import refuse_paths_as_text
from semdec.inputs.rows import Row, read_rows
from semdec.inputs.split_lists import SplitLists
from semdec.inputs.split_names import infer_split
from semdec.inputs.tables import TABLE_SUFFIXES, find_files, format_suffix, is_table, is_tar, is_txt, read_table
from semdec.inputs.tar_files import starts_with_media
from semdec.inputs.text_files import iter_lines
from semdec.inputs.transcripts import ID_LINES_SUFFIXES, SIDECAR_SUFFIXES
from semdec.settings.run import HUB_ID_PATTERN

_SUPPORTED_SUFFIXES = ", ".join([*TABLE_SUFFIXES, ".txt", ".tar"])
_LINES_TO_CHECK = 20
_STARTS_WITH_ID = re.compile(r"\s*[^\s|]*([\d_/]|\.\w)|[^|]+\|")


class InputFinder:
    """An `InputFinder` turns data sources into inputs. Sources in one folder share one listing of it."""

    def __init__(self, columns: Columns, root: Path | None = None) -> None:
        """`root` is the folder in which recordings and pictures are looked for, in place of each source's own."""
        if root and not root.is_dir():
            raise SemdecError(f"--root {root} is no folder.", "Name the folder that has the recordings or pictures.")
        self._columns = columns
        self._root = root
        self._indexes: dict[Path, MediaIndex] = {}
        self._split_lists: dict[Path, SplitLists] = {}
        self._stems: dict[Path, set[str]] = {}

    def find(self, data_source: str | InMemoryInput) -> list[Input]:
        """Return the inputs of a data source, or raise if there are none. A folder or a glob may give several."""
        if isinstance(data_source, InMemoryInput):
            inputs = [self._in_memory_input(data_source)]
        else:
            inputs = self._find(data_source)
        return list(map(self._refusing_paths, inputs)) if self._columns.needs_solution else inputs

    def _find(self, data_source: str) -> list[Input]:
        path = Path(data_source)
        if _is_saved_data_set(path):
            read = partial(read_saved_data_set, path)
            return [self._data_set_input(data_source, read, lambda: files_version(sorted(path.iterdir())), path)]
        if path.is_file():
            return self._media_inputs(path.parent, [path]) or [self._file_input(path, path.parent)]
        if inputs := self._folder_inputs(path) if path.is_dir() else self._glob_inputs(path):
            return inputs
        if pair := FilePair.parse(data_source):
            return [_pair_input(pair)]
        if _is_data_set_id(data_source):
            read, version = partial(read_hub_data_set, data_source), partial(hub_data_set_version, data_source)
            return [self._data_set_input(data_source, read, version, path)]
        cause = "holds no data files" if path.is_dir() else "does not exist"
        raise SemdecError(f"{data_source} {cause}.", f"Name a file of one of these types: {_SUPPORTED_SUFFIXES}.")

    def _folder_inputs(self, folder: Path, media_files: list[Path] | None = None) -> list[Input]:
        """Return the inputs of a folder. `media_files` limits its recordings and pictures to those."""
        files = list_files(folder)
        index = self._index(folder) if self._root and not media_files else MediaIndex(folder, media_files or files)
        split_lists = SplitLists(lambda: files, index, self._columns)
        corpus = MediaCorpus(folder, files, index, self._columns, is_named=False)
        if (index.files or any(map(is_kaldi_text, files))) and (inputs := corpus.find_inputs(split_lists)):
            return inputs
        if not index.files:
            tables = [file for file in files if is_table(file)]
            tars = [file for file in files if file.suffix.lower() == ".tar" and starts_with_media(file)]
            return [self._file_input(file, folder, index) for file in tars or tables]
        if self._columns.solution != "label" and (tables := corpus.tables):
            return [self._file_input(file, folder, index) for file in tables]
        return [corpus.labels_input(split_lists)]

    def _glob_inputs(self, pattern: Path) -> list[Input]:
        # Unlike `Path.glob`, `glob.glob` skips hidden folders, such as .ipynb_checkpoints.
        files = sorted(filter(is_listed, map(Path, glob.glob(str(pattern), recursive=True))))
        folder = Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parts[:-1]))
        if files and media_kind(pattern):
            return self._folder_inputs(self._root or folder, media_files=files)
        if format_suffix(pattern) in (".txt", ".lab", ".tar", ".tgz") or pattern.name == "text":
            spans_folders = glob.has_magic(str(pattern.parent))
            inputs = self._media_inputs(folder, files, is_worth_searching=spans_folders)
            return inputs or [self._file_input(file, folder) for file in files]
        # The .txt files that a wider glob matches may be just notes.
        return [self._file_input(file, folder) for file in files if is_table(file)]

    def _media_inputs(self, folder: Path, files: list[Path], is_worth_searching: bool = False) -> list[Input]:
        """Return the inputs of named files that hold texts for recordings or pictures, or else []."""
        if not files or not (is_worth_searching or self._may_name_media(files[0])):
            return []
        corpus = MediaCorpus(folder, files, self._index(folder), self._columns, is_named=True)
        return corpus.find_inputs(self._lists_in(folder))

    def _may_name_media(self, file: Path) -> bool:
        """Return whether a file is worth a search for recordings or pictures, which lists the whole root folder."""
        if is_kaldi_text(file):
            return True
        if self._columns.has_features or format_suffix(file) not in (*ID_LINES_SUFFIXES, *SIDECAR_SUFFIXES, ""):
            return False
        if file.parent not in self._stems:
            siblings = (sibling.name for sibling in file.parent.iterdir())
            self._stems[file.parent] = {stem for name in siblings if media_kind(name) for stem in stems(name)}
        if self._root or not self._stems[file.parent].isdisjoint(stems(file.name)):
            return True
        if is_table(file) and (self._columns.choices_for("problem", "solution") or self._columns.media):
            return False
        lines = [line for line in islice(iter_lines(file), _LINES_TO_CHECK) if line.strip()]
        has_ids = 2 * sum(bool(_STARTS_WITH_ID.match(line)) for line in lines) >= len(lines)
        if is_table(file):
            return has_ids and not has_header(file, self._columns)
        return has_ids or bool(self._columns.media) or has_media_header(file)

    def _file_input(self, path: Path, source_folder: Path, index: MediaIndex | None = None) -> Input:
        split_lists = self._lists_in(path.parent)

        def read(columns: Columns) -> Iterator[Row]:
            if is_txt(path):
                return read_txt(path, columns)
            if not is_table(path) and not is_tar(path):
                raise _unknown_file_error(path)
            rows = read_table(path, index or self._index(source_folder), columns)
            return rows if infer_split(path.name) else split_lists.apply(rows)

        return Input(str(path), read, lambda: files_version([path, *split_lists.files]), path, source_folder)

    def _in_memory_input(self, rows: InMemoryInput) -> Input:
        def read(columns: Columns) -> Iterator[Row]:
            if rows.is_arrow:
                return read_data_set(rows.rows, columns, rows.name)
            return read_rows(rows.iter_records(), columns, rows.name)

        return self._data_set_input(rows.name, read, lambda: rows.version, path=None)

    def _data_set_input(self, name: str, read: Reader, version: Callable[[], object], path: Path | None) -> Input:
        """Return an input that is in no folder of files. Its files are searched for by name only under --root."""
        folder = path if path and path.is_dir() else Path()
        index = self._index(folder) if self._root else MediaIndex(folder, files=[])
        source_folder = path.parent if path else Path()
        return Input(name, lambda columns: find_files(read(columns), folder, index), version, path, source_folder)

    def _refusing_paths(self, data_input: Input) -> Input:
        if self._columns.features or data_input.has_matrix:  # beside features, a path is just a row's name
            return data_input
        folders = [self._root or Path(), data_input.path.parent if data_input.path else Path()]
        return replace(data_input, read=lambda columns: refuse_paths_as_text(data_input.read(columns), folders))

    def _index(self, source_folder: Path) -> MediaIndex:
        root = self._root or source_folder
        return self._indexes.setdefault(root, MediaIndex(root))

    def _lists_in(self, folder: Path) -> SplitLists:
        if folder not in self._split_lists:
            self._split_lists[folder] = SplitLists(lambda: sorted(folder.iterdir()), self._index(folder), self._columns)
        return self._split_lists[folder]


def _pair_input(pair: FilePair) -> Input:
    if is_matrix(pair.solutions):  # TEXTS+MATRIX.npy means the same as MATRIX.npy+TEXTS
        pair = FilePair(problems=pair.solutions, solutions=pair.problems)
    has_matrix = is_matrix(pair.problems)
    read = partial(_read_matrix_pair, pair) if has_matrix else lambda _: read_pair(pair)
    version = partial(files_version, [pair.problems, pair.solutions])
    named_file = pair.solutions if infer_split(pair.solutions.name) else pair.problems
    return Input(str(pair), read, version, named_file, named_file.parent, has_matrix)


def _unknown_file_error(path: Path) -> SemdecError:
    if media_kind(path):
        return SemdecError(f"{path} has no text.", "Name its folder, or a glob of such files in quotes.")
    return SemdecError(
        f"cannot tell what type of file {path} is.",
        f"Save it as one of: {_SUPPORTED_SUFFIXES}.\nName two aligned files as PROBLEMS+SOLUTIONS or MATRIX.npy+TEXTS.",
    )


def _read_matrix_pair(pair: FilePair, columns: Columns) -> Iterator[Row]:
    """Read MATRIX.npy+TEXTS, where TEXTS has columns or has a solution on each line."""
    texts_path = pair.solutions
    text_columns = replace(columns, has_matrix=True, data_a=None)
    if is_table(texts_path):
        rows = read_table(texts_path, MediaIndex(texts_path.parent, files=[]), text_columns)
    elif columns.solution and not columns.has_several_inputs:
        raise SemdecError(f"{texts_path} is read as one text on each line.", "Name it .jsonl, .csv or .tsv.")
    else:
        rows = read_solution_lines(texts_path)
    return attach_vectors(pair.problems, rows, texts_path, text_columns)


def _is_saved_data_set(path: Path) -> bool:
    """Return whether a folder was created by `save_to_disk` of a `Dataset` or a `DatasetDict`."""
    if (path / "dataset_dict.json").is_file():
        return True
    return (path / "dataset_info.json").is_file() and (path / "state.json").is_file()


def _is_data_set_id(data_source: str) -> bool:
    """Return whether a data source could be a data set on the hub, or in a local folder that is organized like one."""
    path = Path(data_source)
    if path.exists() or is_table(path) or is_txt(path):
        return False
    match = DATA_SET_ID.fullmatch(data_source)
    if match is None:
        return False
    return bool(HUB_ID_PATTERN.fullmatch(match["name"])) or Path(match["name"]).is_dir()
