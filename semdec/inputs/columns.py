"""This module defines the `--columns` flags, and resolves their values to an input's columns.

A role is what a column is used for, such as "problem", "solution" or "audio". A choice is a string that selects the
columns for a role: a name, a nested key as `a.b`, several columns as `a+b`, or numbered columns as `e*`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from semdec.errors import SemdecError
from semdec.settings.flags import NO_FLAG
from semdec.shards.samples import FEATURE_DTYPE, FP32_FEATURE_DTYPE

ColumnChoices = dict[str, str]
"""The choice for each role, such as {"problem": "context+question", "solution": "answers.text"}."""

ColumnPath = tuple[str, ...]
"""A column's exact name, followed by any keys to look up inside its values."""

MEDIA_ROLES = "audio", "image", "file_name"
"""The roles of recordings and pictures. A column with one of these names gets that role without a flag.

A `file_name` may be a recording or a picture, depending on its suffix.
"""

TIME_ROLES = "start", "end", "duration"
"""The roles that make a row a stretch of its recording."""


@dataclass(frozen=True)
class Columns:
    """`Columns` says how to read an input. A role that is None is detected from the input's column names."""

    problem: str | None = None
    """The column that the encoder reads. Any column may be a path (a.b), or several joined (a+b). Beside a recording or
    a picture, '' leaves out the question."""
    thinking: str | None = None
    """The reasoning that the decoder generates first. By default `thinking`, if there is one; '' for none."""
    solution: str | None = None
    """The answer that the decoder generates and the Y-Encoder embeds."""
    messages: str | None = None
    """A column of conversations, which replaces the problem and the solution."""
    audio: str | None = None
    """A column of recordings, which replaces the problem: paths, names, or the Audio cells of a data set. '' leaves
    them out."""
    image: str | None = None
    """A column of pictures, which replaces the problem: paths, names, or the Image cells of a data set. '' leaves
    them out."""
    start: str | None = None
    """The second at which a row starts in its recording. By default `start` or `offset`, if there is one; '' for whole
    recordings."""
    end: str | None = None
    """The second at which a row ends in its recording. By default `end`, or else the start plus `duration`."""
    data_a: str | None = None
    """Precomputed Data A: a list of numbers, a .npy file's path, or numbered columns as e*."""
    data_b: str | None = None
    """Precomputed Data B, with a vector for each token or frame: a list of lists, or a .npy file's path."""
    keep: str | None = None
    """Columns to carry along, as a+b. A build stores them for eval's --samples and --by, and generate prints them."""
    group: str | None = None
    """A column such as the speaker. Rows with the same value are held out together, and the value is stored."""
    split: str | None = None
    """The column that says whether a row is for training, validation or testing. By default `split`, if there is one.
    With '', neither a column, nor a file's path, nor a list of files tells a row's split."""
    needs_solution: bool = field(default=True, metadata=NO_FLAG)
    """Whether the input must have solutions. This is False when a model only answers the problems."""
    has_several_inputs: bool = field(default=False, metadata=NO_FLAG)
    """Whether the same flags apply to several inputs.

    If so, an input that has none of the columns that the flags name may be read by its detected columns instead.
    """
    has_matrix: bool = field(default=False, metadata=NO_FLAG)
    """Whether Data A comes from a separate .npy file, given as MATRIX.npy+TEXTS."""
    store_in_fp32: bool = field(default=False, metadata=NO_FLAG)
    """Whether precomputed features will be stored in fp32 instead of fp16. Their hashes depend on this."""

    def __post_init__(self) -> None:
        problem_roles = list(self.media)
        if self.features:
            problem_roles.append("data_a" if self.data_a else "data_b")  # the two together describe one problem
        if self.messages and self.media:
            problem_roles.append("messages")
        if self.problem and self.media:
            raise SemdecError(
                "a picture or a recording with a question is not supported.",
                f"Pass --columns.problem '' for the file alone, or --columns.{problem_roles[0]} '' for the text alone.",
            )
        if len(problem_roles) > 1:
            raise SemdecError(
                f"--columns.{problem_roles[0]} and --columns.{problem_roles[1]} both stand for the problem.",
                "Pass one of them.",
            )

    @property
    def storage_dtype(self) -> np.dtype:
        """The dtype in which precomputed features will be stored."""
        return FP32_FEATURE_DTYPE if self.store_in_fp32 else FEATURE_DTYPE

    @property
    def has_features(self) -> bool:
        """Whether the rows have precomputed features, in which case they need no problem text."""
        return self.has_matrix or bool(self.features)

    @property
    def features(self) -> ColumnChoices:
        """The flags that name columns of precomputed features."""
        return self.choices_for("data_a", "data_b")

    @property
    def media(self) -> ColumnChoices:
        """The flags that name a column of recordings or pictures."""
        return self.choices_for("audio", "image")

    @property
    def metadata(self) -> ColumnChoices:
        """The flags that name extra columns to store with each sample."""
        return self.choices_for("keep", "group")

    def choices_for(self, *roles: str) -> ColumnChoices:
        """Return the value of each role's flag, and omit the roles whose flag is unset or empty."""
        return {role: choice for role in roles if (choice := getattr(self, role))}


def normalize_name(name: str) -> str:
    """Normalize a name for comparisons that ignore letter case and surrounding whitespace."""
    return name.strip().casefold()


def resolve_paths(choice: str, column_names: Iterable[str], input_name: str) -> list[ColumnPath | None]:
    """Resolve a choice such as `a+b.c` to a path for each of its parts, with None for a part that matches no column.

    `e*` gives e0, e1 and so on, in numeric order. A column that is literally named `a+b`, `a.b` or `e*` has priority.
    """
    index = _ColumnIndex(column_names, input_name)
    literal_match = index.find_name(choice)
    if literal_match is not None:
        return [(literal_match,)]
    paths: list[ColumnPath | None] = []
    for part in choice.split("+"):
        path = index.find_path(part)
        if path is None and part.endswith("*"):
            paths += index.find_numbered(prefix=part[:-1]) or [None]
        else:
            paths.append(path)
    return paths


def existing_paths(choice: str, column_names: Iterable[str], input_name: str) -> list[ColumnPath]:
    """Resolve a choice like `resolve_paths`, but omit the parts that match no column."""
    return [path for path in resolve_paths(choice, column_names, input_name) if path is not None]


class _ColumnIndex:
    """A `_ColumnIndex` finds an input's columns by name, ignoring letter case and surrounding whitespace."""

    def __init__(self, column_names: Iterable[str], input_name: str) -> None:
        self._names = list(column_names)
        self._input_name = input_name
        self._by_normalized_name = defaultdict[str, list[str]](list)
        for name in self._names:
            self._by_normalized_name[normalize_name(name)].append(name)

    def find_name(self, query: str) -> str | None:
        """Return the name of the matching column, if any. An exact match has priority, and a tie is an error."""
        candidates = self._by_normalized_name[normalize_name(query)]
        matches = [name for name in candidates if name == query] or candidates
        if len(matches) > 1:
            raise SemdecError(
                f"{self._input_name} has {len(matches)} columns called {query!r}.", "Rename all but one of them."
            )
        return matches[0] if matches else None

    def find_path(self, query: str) -> ColumnPath | None:
        """Split `a.b.c` into the longest prefix that names a column, and the remaining keys."""
        keys = query.split(".")
        for length in range(len(keys), 0, -1):
            name = self.find_name(".".join(keys[:length]))
            if name is not None:
                return (name, *keys[length:])
        return None

    def find_numbered(self, prefix: str) -> list[ColumnPath]:
        """Return the columns whose name is `prefix` followed by a number, in numeric order."""
        pattern = re.compile(rf"{re.escape(normalize_name(prefix))}(?P<number>\d+)")
        matches = [match for name in self._names if (match := pattern.fullmatch(normalize_name(name)))]
        matches.sort(key=lambda match: int(match["number"]))
        return [(self.find_name(match.group()) or "",) for match in matches]
