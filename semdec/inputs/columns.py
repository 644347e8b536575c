"""Which columns hold the problem, the thinking and the solution: those that the flags name, or a known layout's."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from itertools import chain

import numpy as np

from semdec.errors import SemdecError
from semdec.settings.flags import NO_FLAG
from semdec.shards.samples import FEATURE, WIDE_FEATURE

ColumnPath = tuple[str, ...]
"""A column as the file spells it, and then keys inside its values."""

_CONVERSATIONS = "messages", "conversations", "conversation"
_REASONING = "thinking", "reasoning_content", "reasoning"
_PAIRS = ("problem", "solution"), ("instruction", "output"), ("prompt", "completion")
USUAL_NAMES = {
    "problem": ("question", "prompt", "instruction", "input", "query", *_CONVERSATIONS),
    "thinking": ("reasoning", "reasoning_content", "rationale"),
    "solution": ("answer", "response", "output", "completion"),
}
MEDIA_ROLES = "audio", "image", "file_name"
"""Each is also the column that is taken for it unasked. A `file_name` is either kind, as its suffix says."""
_TEXTS_OF_MEDIA = "solution", "transcription", "transcript", "sentence", "caption", "captions", "text", "label"
_SPLIT_WORDS = {"train": {"train", "training"}, "test": {"test"}, "val": {"val", "valid", "validation", "dev", "eval"}}


@dataclass(frozen=True)
class Columns:
    """What the flags say. A role that is None is left to the file's layout."""

    problem: str | None = None
    """The column that the encoder reads. Any column may be a path (a.b), or several joined (a+b)."""
    thinking: str | None = None
    """The reasoning that the decoder writes first. By default `thinking`, if there is one; '' for none."""
    solution: str | None = None
    """The answer that the decoder writes and the Y-Encoder embeds."""
    messages: str | None = None
    """A conversation, in place of the problem and the solution."""
    audio: str | None = None
    """Recordings, in place of the problem: paths, or the Audio cells of a data set."""
    image: str | None = None
    """Pictures, in the same way."""
    data_a: str | None = None
    """Your own Data A: a list of numbers, a .npy file's path, or numbered columns as e*."""
    data_b: str | None = None
    """Your own Data B: the same, with a vector for each token or frame."""
    keep: str | None = None
    """Columns to store with each sample, as a+b, for eval's --samples and --by."""
    group: str | None = None
    """A column such as the speaker. Rows with one value are held out together, and it is kept."""
    needs_solution: bool = field(default=True, metadata=NO_FLAG)
    """False where problems are only to be answered."""
    among_others: bool = field(default=False, metadata=NO_FLAG)
    """Whether the flags may be meant for other files, so that one with none of their columns is read by its own."""
    matrix: bool = field(default=False, metadata=NO_FLAG)
    """Whether Data A comes from a .npy file beside the texts."""
    in_fp32: bool = field(default=False, metadata=NO_FLAG)
    """Whether features will be stored so, which tells more rows apart."""

    def __post_init__(self) -> None:
        problems = [*self.media, *list(self.features)[:1], *["messages"] * bool(self.messages and self.media)]
        if len(problems) > 1:
            raise SemdecError(
                f"--columns.{problems[0]} and --columns.{problems[1]} both stand for the problem.", "Pass one of them."
            )

    @property
    def stored_as(self) -> np.dtype:
        return WIDE_FEATURE if self.in_fp32 else FEATURE

    @property
    def has_features(self) -> bool:
        """If so, a row needs no problem."""
        return self.matrix or bool(self.features)

    @property
    def features(self) -> dict[str, str]:
        """The columns of a user's own features, by role."""
        return self._given("data_a", "data_b")

    @property
    def media(self) -> dict[str, str]:
        return self._given("audio", "image")

    @property
    def kept(self) -> dict[str, str]:
        return self._given("keep", "group")

    def _given(self, *roles: str) -> dict[str, str]:
        return {role: name for role in roles if (name := getattr(self, role))}


def split_named(name: str, whole: bool = False) -> str | None:
    """The split that a word of a file's or a folder's name tells, or that the `whole` of it does."""
    words = {name.lower()} if whole else set(re.findall("[a-z]+", name.lower()))
    return next((split for split, its in _SPLIT_WORDS.items() if words & its), None)


def plain(name: str) -> str:
    return name.strip().casefold()


def paths_of(choice: str, names: Iterable[str], where: str) -> list[ColumnPath | None]:
    """What `a+b.c` means among these columns, with None for a part that is missing. A real column's name wins.

    `e*` is e0, e1 and so on, in the order of their numbers.
    """
    names = list(names)
    alike = defaultdict[str, list[str]](list)
    for name in names:
        alike[plain(name)].append(name)

    def column(wanted: str) -> str | None:
        matches = [n for n in alike[plain(wanted)] if n == wanted] or alike[plain(wanted)]
        if len(matches) > 1:
            raise SemdecError(f"{where} has {len(matches)} columns called {wanted!r}.", "Rename all but one of them.")
        return matches[0] if matches else None

    def path(part: str) -> ColumnPath | None:
        keys = part.split(".")
        splits = ((column(".".join(keys[:length])), keys[length:]) for length in range(len(keys), 0, -1))
        return next(((name, *inner) for name, inner in splits if name is not None), None)

    def numbered(part: str) -> list[ColumnPath | None]:
        found = (re.fullmatch(rf"{re.escape(plain(part[:-1]))}(\d+)", plain(name)) for name in names)
        return [(column(match[0]) or "",) for match in sorted(filter(None, found), key=lambda m: int(m[1]))] or [None]

    if (whole := column(choice)) is not None:
        return [(whole,)]
    parts = (numbered(part) if part.endswith("*") and not path(part) else [path(part)] for part in choice.split("+"))
    return list(chain(*parts))


def choose(names: Iterable[str], columns: Columns) -> dict[str, str]:
    """Each role's choice of columns. Where no layout fits, some of them are `missing`."""
    has = set(map(plain, names))
    given = {role: name for role in ("problem", "solution") if (name := getattr(columns, role))}
    if media := _media(has, given, columns):
        chosen = media | given
    elif conversation := _conversation(has, given, columns):
        chosen = {"messages": conversation}
    else:
        needed = {"problem", "solution"} if columns.needs_solution else {"problem"}
        needed -= {"problem"} if columns.has_features else set()
        open_roles = needed - given.keys()
        layouts = [dict(zip(("problem", "solution"), pair, strict=True)) for pair in _PAIRS]
        layout = next((layout for layout in layouts if all(layout[role] in has for role in open_roles)), layouts[0])
        if layout["problem"] == "instruction" and "input" in has:
            layout["problem"] += "+input"
        chosen = {"problem": layout["problem"]} | {role: layout[role] for role in open_roles} | given
        if columns.has_features and "problem" not in given and "problem" not in has:
            del chosen["problem"]
    # Beside columns that are called or named problem and solution, only `thinking` is taken unasked.
    usual = _REASONING[:1] if given or chosen.get("problem", "problem") == "problem" else _REASONING
    taken = set(map(plain, chosen.values()))
    found = next((name for name in usual if name in has - taken), None) if columns.needs_solution else None
    thinking = found if columns.thinking is None else columns.thinking
    return chosen | ({"thinking": thinking} if thinking else {}) | columns.features | columns.kept


def _media(has: set[str], given: dict[str, str], columns: Columns) -> dict[str, str]:
    """The column of recordings or pictures, and that of their texts. Empty if the problems are something else."""
    has_text = columns.messages or "problem" in given or has & {"problem", *USUAL_NAMES["problem"]}
    found = {} if has_text or columns.has_features else {role: role for role in MEDIA_ROLES if role in has}
    media = columns.media or dict(list(found.items())[:1])
    if "file_name" in has:  # which `datasets` shows as a column `audio` or `image`
        media = {role: "file_name" if name == role and role not in has else name for role, name in media.items()}
    if not media or not columns.needs_solution:
        return media
    others = has - {"", *(plain(part) for name in (media | columns.kept).values() for part in name.split("+"))}
    usual = (name for name in _TEXTS_OF_MEDIA if name in others)
    return media | {"solution": next(usual, min(others) if len(others) == 1 else "text")}


def _conversation(has: set[str], given: dict[str, str], columns: Columns) -> str | None:
    """The column to read as a conversation, if any. `given` are the flags for the problem and the solution."""

    def present(choice: str) -> bool:
        return any(paths_of(plain(choice), has, ""))

    name = columns.messages or next((name for name in _CONVERSATIONS if name in has), None)
    is_standard = bool(has & set(_PAIRS[0]))
    if not name:
        return None
    if given:  # they give way only in a file that they cannot be meant for
        is_meant = is_standard or any(map(present, given.values()))
        return name if present(name) and not is_meant and (columns.messages or columns.among_others) else None
    if columns.messages:
        return name if present(name) or not (columns.among_others and is_standard) else None
    return None if is_standard else name


def missing(chosen: dict[str, str], names: Iterable[str], where: str) -> dict[str, str]:
    names = list(names)
    return {role: choice for role, choice in chosen.items() if None in paths_of(choice, names, where)}


def require(names: Iterable[str], columns: Columns, where: str, hint: str = "") -> dict[str, str]:
    """The choice, or an error with the flags that would likely do."""
    names = list(names)
    if not (absent := missing(chosen := choose(names, columns), names, where)):
        return chosen
    spelled = {plain(name): name.strip() for name in names}
    guesses = {role: next((spelled[n] for n in usual if n in spelled), None) for role, usual in USUAL_NAMES.items()}
    if problem := guesses["problem"]:  # or the hint would lose the text that the question is about
        more = [spelled[name] for name in ("context", "passage", "input") if name in spelled.keys() - {plain(problem)}]
        guesses["problem"] = "+".join([problem, *more] if plain(problem) == "instruction" else [*more, problem])
    if columns.has_features:
        guesses["solution"] = guesses["solution"] or spelled.get("text")
    roles = sorted(absent, key=[field.name for field in fields(Columns)].index)
    if guesses["thinking"] and "thinking" not in chosen and columns.thinking is None:
        roles.insert(1, "thinking")
    flags = (f"--columns.{role} {shlex.quote(guesses.get(role) or 'NAME')}" for role in roles)
    has = ", ".join(ascii(name[:40])[1:-1] if not name.isprintable() else name[:40] for name in names[:20])
    remedy = f"Pass {' '.join(flags)}.\nA name may be a path (a.b), or several joined (a+b).{hint}"
    if not chosen.keys() & MEDIA_ROLES and spelled.keys() & {*MEDIA_ROLES, "path", "file", "filename"}:
        remedy += "\nFor sound or pictures, pass --columns.audio or --columns.image in place of the problem."
    if columns.among_others:
        remedy += "\nFlags hold for all files. Build one with other columns by itself, with --like the others' set"
        remedy += " (and --val_fraction 1, for validation)."
    raise SemdecError(
        f"{where} has no column {' or '.join(map(repr, absent.values()))} (it has: {has}).",
        remedy,
    )
