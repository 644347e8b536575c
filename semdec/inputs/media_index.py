"""This module joins a text to its recording or picture: by path, or else by name, or else by stem."""

import os
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import product
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from semdec.errors import SemdecError
from semdec.inputs.folder_listing import list_files
from semdec.inputs.media import media_kind
from semdec.inputs.split_names import infer_split
from semdec.shards.manifest import MediaKind

# A tag follows a stem and marks one version of a file, as in line.bin.png, line.gt.txt or p225_001_mic1.flac.
_TAG = re.compile(r"(\.[A-Za-z][A-Za-z0-9]*|_mic\d)$")

_Folder = tuple[str, ...]
"""The names on the way from the root to a folder, in NFC."""


class _File(NamedTuple):
    """A `_File` is an indexed recording or picture, under one of the names by which it can be found."""

    path: Path
    folder: _Folder
    kind: MediaKind
    tags: str
    """What stands between that name and the file's suffix."""


def stems(name: str) -> Iterator[str]:
    """Yield a file's name without its suffix, and then without each of its tags: "a.gt.txt" gives "a.gt" and "a"."""
    stem = os.path.splitext(name)[0]
    yield stem
    while tag := _TAG.search(stem, 1):
        stem = stem[: tag.start()]
        yield stem


class MediaIndex:
    """A `MediaIndex` finds the recordings and pictures under a root folder.

    It lists that folder only when a file is not found by its path.
    """

    def __init__(self, root: Path, files: list[Path] | None = None) -> None:
        """`files` limits the search by name to these files, in place of all those under `root`."""
        self.root = root
        self._given_files = files
        self._files_by_place: dict[tuple[str, MediaKind | None], dict[tuple, list[_File]]] = {}

    @cached_property
    def files(self) -> list[Path]:
        files = list_files(self.root) if self._given_files is None else self._given_files
        return [file for file in files if media_kind(file.name)]

    def has_name(self, reference: str) -> bool:
        """Return whether some file has the name or the stem of this path or id."""
        return any(name in self._files_by_name for name in _lookup_names(_normalize(reference)))

    def find(self, reference: str, folder: Path, kind: MediaKind | None, location: str) -> Path | None:
        """Return the file that a text in `folder` refers to by a path, a name or a stem, or None if there is none."""
        if media_kind(reference) or kind:
            spellings = dict.fromkeys([reference, _normalize(reference), _normalize(reference, "NFD")])
            for start, spelling in product((folder, self.root), spellings):
                if os.path.isfile(path := start / os.path.expanduser(spelling)):
                    return path
        return self.find_by_name(reference, folder, kind, location)

    def find_by_name(self, reference: str, folder: Path, kind: MediaKind | None, location: str) -> Path | None:
        """Search the nearest folder at or above `folder` that has any files of this kind. Two matches are an error."""
        path = PurePosixPath(_normalize(reference))
        stated_folders = tuple(part for part in path.parent.parts if part not in ("/", ".."))
        text_folder = self._folder_parts(folder)
        for name in _lookup_names(str(path)):
            matches = self._match(name, kind or media_kind(path.name), text_folder, stated_folders)
            if matches and not _is_in_other_split(matches[0].folder, stated_folders):
                return self._choose(matches, reference, location)
        return None

    def _match(self, name: str, kind: MediaKind | None, text_folder: _Folder, stated_folders: _Folder) -> list[_File]:
        """Return the files of this name whose folders agree best with the text's, and with those that it states."""
        if name not in self._files_by_name:
            return []
        files_by_place = self._places(name, kind)
        if stated_folders and stated_folders[-1] in self._folder_names:
            # The folder is here, so a file of this name in some other folder is another file.
            places = [("ending", stated_folders[start:]) for start in range(len(stated_folders))]
            return next((files_by_place[place] for place in places if place in files_by_place), [])

        scope = text_folder
        while scope and (kind, scope) not in self._occupied_folders:
            scope = scope[:-1]
        parallel_places = [_parallel_place(text_folder, depth) for depth in range(len(scope), len(text_folder))]
        for place in [("in", text_folder), *parallel_places]:
            if place in files_by_place:
                return files_by_place[place]
        matches = files_by_place.get(("below", scope), [])
        return [] if matches and self._has_own_text_folder(matches[0].folder, text_folder) else matches

    def _has_own_text_folder(self, folder: _Folder, text_folder: _Folder) -> bool:
        """Return whether a folder such as wav/p225 has its texts beside `text_folder`, as txt/p225 is to txt/p226."""
        if len(text_folder) < 2 or not folder or folder[: len(text_folder) - 1] == text_folder[:-1]:
            return False
        return folder[-1] != text_folder[-1] and self.root.joinpath(*text_folder[:-1], folder[-1]).is_dir()

    def _choose(self, matches: list[_File], reference: str, location: str) -> Path:
        """Choose among versions of one file: the one with no tag, or else the one whose tag the most files have."""

        def rank(file: _File) -> tuple[bool, int]:
            return not file.tags, self._tag_counts[file.tags]

        best, *others = sorted(matches, key=rank, reverse=True)
        rival = next((file for file in others if file.folder != best.folder or rank(file) == rank(best)), None)
        if rival:
            pattern = self.root / "**" / f"*{best.tags}{best.path.suffix}"
            by_glob = f"Name the files to use, as in '{pattern}'."
            by_root = "Pass --root with the folder that has the files to use, or give their paths in a table."
            raise SemdecError(
                f"{location}: {reference[:200]!r} could be {best.path} or {rival.path}.",
                by_glob if rival.folder == best.folder else by_root,
            )
        return best.path

    def _places(self, name: str, kind: MediaKind | None) -> dict[tuple, list[_File]]:
        """Group the files of one name by each way of describing their folder, so that a search takes constant time."""
        if (name, kind) in self._files_by_place:
            return self._files_by_place[name, kind]
        files = [file for file in self._files_by_name[name] if kind in (None, file.kind)]
        files_by_place = defaultdict[tuple, list[_File]](list)
        for file in files:
            full_folder = (*self._root_parts, *file.folder)
            depths = range(len(file.folder))
            places: list[tuple] = [("in", file.folder)]
            places += [("below", file.folder[:depth]) for depth in range(len(file.folder) + 1)]
            places += [("ending", full_folder[start:]) for start in range(len(full_folder))]
            places += [_parallel_place(file.folder, depth) for depth in depths]
            for place in places:
                files_by_place[place].append(file)
        if len(files) > 8:  # every speaker's folder may have a 001.wav
            self._files_by_place[name, kind] = files_by_place
        return files_by_place

    def _folder_parts(self, folder: Path) -> _Folder:
        """Return a folder's place under the root. Any folder outside the root counts as the root."""
        parts = Path(_normalize(os.path.abspath(folder))).parts
        depth = len(self._root_parts)
        return parts[depth:] if parts[:depth] == self._root_parts else ()

    @cached_property
    def _root_parts(self) -> _Folder:
        return Path(_normalize(os.path.abspath(self.root))).parts

    @cached_property
    def _folders(self) -> dict[Path, _Folder]:
        return {folder: self._folder_parts(folder) for folder in {file.parent for file in self.files}}

    @cached_property
    def _folder_names(self) -> set[str]:
        """The names of the folders that directly hold files."""
        return {(*self._root_parts, *parts)[-1] for parts in self._folders.values()}

    @cached_property
    def _occupied_folders(self) -> set[tuple[MediaKind | None, _Folder]]:
        """Each kind of file with every folder that has such a file in it or below it. None stands for any kind."""
        holders = {(media_kind(file.name), self._folders[file.parent]) for file in self.files}
        return {
            (any_kind, folder[:depth])
            for kind, folder in holders
            for any_kind in (kind, None)
            for depth in range(len(folder) + 1)
        }

    @cached_property
    def _files_by_name(self) -> dict[str, list[_File]]:
        files_by_name = defaultdict[str, list[_File]](list)
        for path in self.files:
            name, folder, kind = _normalize(path.name), self._folders[path.parent], media_kind(path.name)
            assert kind
            files_by_name[name].append(_File(path, folder, kind, tags=""))
            full_stem = os.path.splitext(name)[0]
            for stem in stems(name):
                files_by_name[stem].append(_File(path, folder, kind, tags=full_stem[len(stem) :]))
        return dict(files_by_name)

    @cached_property
    def _tag_counts(self) -> Counter[str]:
        return Counter(file.tags for files in self._files_by_name.values() for file in files)


def _is_in_other_split(folder: _Folder, stated_folders: _Folder) -> bool:
    """Return whether a file is in the folder of one split, and the path that names it has only other splits."""
    splits, stated_splits = (set(filter(None, map(infer_split, names))) for names in (folder, stated_folders))
    return bool(splits and stated_splits) and splits.isdisjoint(stated_splits)


class FileClaims:
    """`FileClaims` refuses two paths of one table that are joined to the same file, when one of them is missing."""

    def __init__(self) -> None:
        self._claims: dict[Path, tuple[str, bool]] = {}

    def add(self, reference: str, file: Path, location: str) -> None:
        folder = posixpath.normpath(posixpath.dirname(_normalize(reference)))
        if folder == ".":
            return
        is_by_path = _normalize(str(file.parent)).endswith(folder)
        other_folder, other_is_by_path = self._claims.setdefault(file, (folder, is_by_path))
        if other_folder != folder and not (is_by_path and other_is_by_path):
            raise SemdecError(
                f"{location}: the folders {other_folder!r} and {folder!r} should each have a {file.name}, "
                f"and there is no file but {file}.",
                "Add the missing files, or leave out their rows.",
            )


def _parallel_place(folder: _Folder, depth: int) -> tuple:
    """Describe a folder without its name at one depth, which makes txt/p225 and wav48/p225 the same place."""
    return "parallel", folder[:depth], folder[depth + 1 :]


def _lookup_names(reference: str) -> list[str]:
    """Return the name in a path and, if it has a recording's or a picture's suffix, also its stem."""
    name = reference.rpartition("/")[2]
    return [name, os.path.splitext(name)[0]] if media_kind(name) else [name]


def _normalize(reference: str, form: Literal["NFC", "NFD"] = "NFC") -> str:
    """Give a path forward slashes and one Unicode form. macOS writes an accent apart from its letter."""
    return unicodedata.normalize(form, reference.replace("\\", "/"))
