"""These functions choose the columns for each role, from the flags and from the column names of common data sets.

Throughout, `available` is the set of an input's normalized column names, and `explicit` holds the values of
--columns.problem and --columns.solution, if the user passed them.
"""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from semdec.errors import SemdecError
from semdec.inputs.columns import MEDIA_ROLES, ColumnChoices, Columns, existing_paths, normalize_name, resolve_paths
from semdec.inputs.media import media_kind

_STANDARD_LAYOUT = {"problem": "problem", "solution": "solution"}
_TEXT_LAYOUTS = (
    _STANDARD_LAYOUT,
    {"problem": "instruction", "solution": "output"},  # Alpaca
    {"problem": "prompt", "solution": "completion"},  # TRL
)
_CONVERSATION_NAMES = "messages", "conversations", "conversation"
_THINKING_NAMES = "thinking", "reasoning_content", "reasoning"
_MEDIA_TEXT_NAMES = (
    *("solution", "transcription", "transcript", "sentence", "caption", "captions", "text", "txt", "label"),
    *("wrd", "words", "lab", "cls"),
)
_NUMBERED_CAPTION = re.compile(r"(?P<prefix>caption[ _-]?)\d+")
_MEDIA_COLUMN = re.compile(r"(audio|sound|wav|video|image|img|picture)?[ _-]?(file[ _-]?(name|path)?|path|name)?")
_SECONDS = r"([ _-]?time)?([ _-](s|secs?|seconds))?"
_TIME_COLUMNS = {
    "start": re.compile(f"(start|begin|offset){_SECONDS}"),
    "end": re.compile(f"(end|stop){_SECONDS}"),
    "duration": re.compile(f"duration{_SECONDS}"),
}
_SPLIT_NAMES = "split", "set", "subset", "partition"
_NOT_A_TEXT = re.compile("|".join([*_SPLIT_NAMES, r"(.*[ _-])?id", "speaker", "duration.*", "url", "size", "bytes"]))

COMMON_NAMES = {
    "problem": ("question", "prompt", "instruction", "input", "query", *_CONVERSATION_NAMES),
    "thinking": ("reasoning", "reasoning_content", "rationale"),
    "solution": ("answer", "response", "output", "completion"),
}
"""The column names that data sets often use for each role. An error for a missing column suggests them."""


def require_columns(
    column_names: Iterable[str],
    columns: Columns,
    input_name: str,
    extra_hint: str = "",
    first_record: Mapping[str, Any] | None = None,
) -> ColumnChoices:
    """Choose the columns for each role. If one is missing, raise an error that suggests the flags to pass."""
    column_names = list(column_names)
    choices = choose_columns(column_names, columns)
    missing = missing_columns(choices, column_names, input_name)
    if not missing:
        return choices
    if first_record and "problem" in missing and not (columns.problem or columns.has_features):
        _refuse_column_of_paths(first_record, input_name)
    flags = _suggest_flags(column_names, columns, choices, missing)
    remedy = f"Pass {flags}.\nA name may be a path (a.b), or several joined (a+b).{extra_hint}"
    if not choices.keys() & MEDIA_ROLES and not columns.has_features:
        remedy += "\nFor a column of recordings or pictures, pass --columns.audio or --columns.image, not the problem."
    if columns.has_several_inputs:
        remedy += "\nFlags hold for all files. Build one with other columns by itself, with --like the others' set"
        remedy += " (and --val_fraction 1, for validation)."
    missing_names = " or ".join(map(repr, missing.values()))
    existing_names = ", ".join(map(_printable_name, column_names[:20]))
    raise SemdecError(f"{input_name} has no column {missing_names} (it has: {existing_names}).", remedy)


def _refuse_column_of_paths(record: Mapping[str, Any], input_name: str) -> None:
    """Raise if a column names a recording or a picture, since advice to read it as a problem would be wrong."""
    if not set(map(normalize_name, record)).isdisjoint(COMMON_NAMES["problem"]):  # the question may be the problem
        return
    for name, value in record.items():
        if isinstance(value, str) and " " not in value.strip() and (kind := media_kind(value)):
            raise SemdecError(
                f"{input_name} has no column 'problem', and {name[:40]!r} is a column of paths, "
                f"such as {value.strip()[:80]!r}.",
                f"To read those files, pass --columns.{kind} {shlex.quote(name.strip())}.",
            )


def has_required_columns(column_names: Iterable[str], columns: Columns, input_name: str) -> bool:
    """Return whether `require_columns` would find all its columns."""
    column_names = list(column_names)
    return not missing_columns(choose_columns(column_names, columns), column_names, input_name)


def missing_columns(choices: ColumnChoices, column_names: Iterable[str], input_name: str) -> ColumnChoices:
    """Return the choices that refer to a column that the input lacks."""
    column_names = list(column_names)
    return {role: choice for role, choice in choices.items() if None in resolve_paths(choice, column_names, input_name)}


def choose_columns(column_names: Iterable[str], columns: Columns) -> ColumnChoices:
    """Choose the columns for each role. If no known layout fits, the result names columns that the input lacks."""
    available = {normalize_name(name) for name in column_names}
    explicit = columns.choices_for("problem", "solution")
    if media_choices := _choose_media(available, explicit, columns):
        choices = media_choices | explicit
    elif conversation := _choose_conversation(available, explicit, columns):
        choices = {"messages": conversation}
    else:
        choices = _choose_text(available, explicit, columns)
    if thinking := _choose_thinking(available, explicit, columns, choices):
        choices["thinking"] = thinking
    if split := _choose_split(available, columns, choices):
        choices["split"] = split
    return choices | columns.features | columns.metadata


def is_media_column_name(name: str, plural: bool = False) -> bool:
    """Return whether a normalized name suggests recordings or pictures, as `path` and `audio_filepath` do."""
    name = name.removesuffix("s") if plural else name
    return name not in ("", "name") and bool(_MEDIA_COLUMN.fullmatch(name))


def is_text_column_name(choice: str) -> bool:
    """Return whether the solution of a recording or a picture was chosen for its name."""
    return choice in _MEDIA_TEXT_NAMES or choice.endswith("*")


def _choose_media(available: set[str], explicit: ColumnChoices, columns: Columns) -> ColumnChoices:
    """Choose the column of recordings or pictures and the column of their texts. Return {} for other problems."""
    choices = columns.media
    has_text_problem = columns.messages or "problem" in explicit or available & {"problem", *COMMON_NAMES["problem"]}
    if not (choices or columns.has_features) and (columns.problem == "" or not has_text_problem):
        choices = _detect_media_column(available, columns)
    # `datasets` presents a `file_name` column as `audio` or `image`, so a user may pass either name for it.
    for role, choice in choices.items():
        if choice == role and role not in available and "file_name" in available:
            choices[role] = "file_name"
    if not choices:
        return {}
    if "image" not in choices:
        choices |= _choose_times(available - _names_in(explicit), columns)
    if not columns.needs_solution:
        return choices
    return choices | {"solution": _choose_media_text(available - _names_in(choices) - {""}, columns)}


def _detect_media_column(available: set[str], columns: Columns) -> ColumnChoices:
    """Choose a column that is named for a media role, or else the only one whose name suggests files."""
    if role := next((role for role in MEDIA_ROLES if role in available and getattr(columns, role, None) != ""), None):
        return {role: role}
    names = [name for name in available - set(MEDIA_ROLES) if is_media_column_name(name)]
    return {"file_name": names[0]} if len(names) == 1 else {}


def _choose_times(available: set[str], columns: Columns) -> ColumnChoices:
    """Choose the start, and the end or else the duration."""
    if columns.start == "":
        return {}
    times = {
        role: name for role, pattern in _TIME_COLUMNS.items() for name in sorted(available) if pattern.fullmatch(name)
    }
    if "onset" in available:  # as in DCASE's tables, where an event lasts from its onset to its offset
        times |= {"start": "onset"} | ({"end": "offset"} if "offset" in available else {})
    if columns.end == "":
        times = {"start": times["start"]} if "start" in times else {}
    times |= columns.choices_for("start", "end")
    if _TIME_COLUMNS["duration"].fullmatch(normalize_name(times.get("end", ""))):
        times["duration"] = times.pop("end")
    elif "end" in times:
        times.pop("duration", None)
    return times


def _choose_media_text(available: set[str], columns: Columns) -> str:
    """Choose the column that has the texts of recordings or pictures: by its name, or else as the only other one."""
    if name := next((name for name in _MEDIA_TEXT_NAMES if name in available), None):
        return name
    if numbered := next(filter(None, map(_NUMBERED_CAPTION.fullmatch, sorted(available))), None):
        return numbered["prefix"] + "*"
    others = {name for name in available - _names_in(columns.metadata) if not _NOT_A_TEXT.fullmatch(name)}
    return others.pop() if len(others) == 1 else "text"


def _choose_split(available: set[str], columns: Columns, other_choices: ColumnChoices) -> str | None:
    """Return the column that tells each row's split. The result is None or empty if there is no such column."""
    if columns.split is not None or not columns.needs_solution:
        return columns.split
    return next((name for name in _SPLIT_NAMES if name in available - _names_in(other_choices)), None)


def _names_in(choices: ColumnChoices) -> set[str]:
    return {normalize_name(part) for choice in choices.values() for part in choice.split("+")}


def _choose_conversation(available: set[str], explicit: ColumnChoices, columns: Columns) -> str | None:
    """Return the column to read as a conversation, or None to read a problem and a solution instead."""

    def exists(choice: str) -> bool:
        return bool(existing_paths(normalize_name(choice), available, input_name=""))

    name = columns.messages or next((name for name in _CONVERSATION_NAMES if name in available), None)
    if not name:
        return None
    has_standard_column = bool(available & {"problem", "solution"})
    if explicit:
        # --columns.problem and --columns.solution are ignored only if they must be meant for another input.
        flags_fit = has_standard_column or any(map(exists, explicit.values()))
        is_conversation = exists(name) and not flags_fit and bool(columns.messages or columns.has_several_inputs)
    elif columns.messages:
        is_conversation = exists(name) or not (columns.has_several_inputs and has_standard_column)
    else:
        is_conversation = not has_standard_column
    return name if is_conversation else None


def _choose_text(available: set[str], explicit: ColumnChoices, columns: Columns) -> ColumnChoices:
    """Choose the problem and the solution: from the flags, or else from the first layout whose columns exist."""
    roles_to_detect = []
    if not columns.has_features and "problem" not in explicit:
        roles_to_detect.append("problem")
    if columns.needs_solution and "solution" not in explicit:
        roles_to_detect.append("solution")
    matches = (layout for layout in _TEXT_LAYOUTS if all(layout[role] in available for role in roles_to_detect))
    layout = next(matches, _STANDARD_LAYOUT)

    choices = {"problem": layout["problem"]}
    if layout["problem"] == "instruction" and "input" in available:
        choices["problem"] = "instruction+input"
    if "solution" in roles_to_detect:
        choices["solution"] = layout["solution"]
    choices |= explicit
    if columns.has_features and "problem" not in explicit and "problem" not in available:
        del choices["problem"]
    return choices


def _choose_thinking(
    available: set[str], explicit: ColumnChoices, columns: Columns, other_choices: ColumnChoices
) -> str | None:
    """Return the column to read as the thinking. The result is None or empty if there is no such column."""
    if columns.thinking is not None:
        return columns.thinking
    if not columns.needs_solution:
        return None
    # A column such as `reasoning` is detected only beside a detected Alpaca or TRL problem.
    is_alpaca_or_trl = not explicit and other_choices.get("problem", "problem") != "problem"
    candidates = _THINKING_NAMES if is_alpaca_or_trl else ("thinking",)
    remaining = available - {normalize_name(choice) for choice in other_choices.values()}
    return next((name for name in candidates if name in remaining), None)


def _suggest_flags(column_names: list[str], columns: Columns, choices: ColumnChoices, missing: ColumnChoices) -> str:
    """Return flags that would probably supply the missing columns, with NAME wherever there is no good guess."""
    guesses = _guess_columns(column_names, columns)
    flag_order = [field.name for field in fields(Columns)]
    roles = sorted(missing.keys() & flag_order, key=flag_order.index)
    if guesses["thinking"] and "thinking" not in choices and columns.thinking is None:
        roles.insert(1, "thinking")
    return " ".join(f"--columns.{role} {shlex.quote(guesses.get(role) or 'NAME')}" for role in roles)


def _guess_columns(column_names: list[str], columns: Columns) -> dict[str, str | None]:
    """Guess the problem's, the thinking's and the solution's columns from `COMMON_NAMES`."""
    original_names = {normalize_name(name): name.strip() for name in column_names}
    guesses = {
        role: next((original_names[name] for name in names if name in original_names), None)
        for role, names in COMMON_NAMES.items()
    }
    if problem := guesses["problem"]:
        # A question alone would lack the text that it asks about.
        other_names = original_names.keys() - {normalize_name(problem)}
        context = [original_names[name] for name in ("context", "passage", "input") if name in other_names]
        parts = [problem, *context] if normalize_name(problem) == "instruction" else [*context, problem]
        guesses["problem"] = "+".join(parts)
    if columns.has_features and not guesses["solution"]:
        guesses["solution"] = original_names.get("text")
    return guesses


def _printable_name(name: str) -> str:
    """Shorten a column's name for an error message, and escape it if it has control characters."""
    return name[:40] if name.isprintable() else ascii(name[:40])[1:-1]
