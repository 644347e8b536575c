"""Maps dataclasses of settings to flags, and builds the dataclasses from the flags' values.

A section is a field that holds another dataclass. The field `lr` of the section `train` is the flag `--train.lr`.
"""

import ast
import difflib
import inspect
import os
from collections.abc import Collection, Mapping
from dataclasses import Field, fields, is_dataclass, replace
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from semdec.errors import SemdecError
from semdec.settings.validation import Violation, member_types, validate

T = TypeVar("T")

NO_FLAG = {"no_flag": True}
"""Field metadata for a field that has no flag, because only the code sets it."""
_PATH_FLAGS = (
    "data",
    "out",
    "init_from",
    "like",
    "val",
    "root",
    "encoder",
    "vocabulary",
    "samples",
    "file",
    "lm",
    "choices",
    "deepspeed",
)


class Flag(NamedTuple):
    """A `Flag` is a field that users can set, with the dataclass that has it."""

    owner: type
    field: Field

    @property
    def help(self) -> str:
        """The field's docstring."""
        return _field_docstrings(self.owner)[self.field.name]


def flags_of(cls: Any, prefix: str = "") -> dict[str, Flag]:
    """Return the flags of a dataclass and its sections, by name."""
    flags: dict[str, Flag] = {}
    for field in fields(cls):
        if is_dataclass(field.type):
            flags |= flags_of(field.type, f"{prefix}{field.name}.")
        elif not field.metadata.get("no_flag"):
            flags[prefix + field.name] = Flag(cls, field)
    return flags


def flatten_sections(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts to flag names: `{"train": {"lr": 1}}` becomes `{"train.lr": 1}`."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            flat |= flatten_sections(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def from_flags(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Build a dataclass from values that are keyed by flag name, and ignore the values of any other flags.

    A value may be text, as on a command line. `prefix` starts the names of the dataclass's flags, as in "cluster.".
    """

    def make_error(violations: list[Violation]) -> SemdecError:
        # The key can go on past the flag's name, with an index in a list or a member of a union.
        key = prefix + violations[0].key
        name = next(name for name in flags_of(cls, prefix) if f"{key}.".startswith(f"{name}."))
        return replace(violations[0], value=values[name]).as_error(f"--{name}")

    return validate(cls, _nest_by_section(cls, values, prefix), make_error)


def convert_flag(name: str, annotation: Any, value: Any) -> Any:
    """Convert the value of the single flag `name` to the annotated type, as `from_flags` would."""
    normalized = _normalize(name, annotation, value)
    return validate(annotation, normalized, lambda violations: violations[0].as_error(f"--{name}"))


def check_known_flags(names: Collection[str], known: Collection[str], where: str = "") -> None:
    """Raise a `SemdecError` for the first name that is not a known flag. `where` follows the name in the message."""
    for name in names:
        if name not in known:
            closest = _closest_flag(name, known)
            suggestion = f" Did you mean --{closest}?" if closest else ""
            raise SemdecError(f"unknown flag --{name}{where}.{suggestion}", "The command's --help lists them all.")


def _closest_flag(name: str, known: Collection[str]) -> str | None:
    """Return the flag that a mistyped name most likely means, if any is close.

    Names are first compared without their sections, or any two flags that start with `train.` would look alike.
    """
    field_names = {flag: flag.rpartition(".")[2] for flag in known}
    close_fields = difflib.get_close_matches(name.rpartition(".")[2], set(field_names.values()), n=1)
    candidates = [flag for flag in known if field_names[flag] in close_fields or flag.startswith(f"{name}.")]
    matches = difflib.get_close_matches(name, candidates, n=1, cutoff=0)
    return matches[0] if matches else None


def _nest_by_section(cls: Any, values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the values of a dataclass's flags by field name, with a nested dict for each section."""
    nested = {}
    for field in fields(cls):
        name = prefix + field.name
        if is_dataclass(field.type):
            nested[field.name] = _nest_by_section(field.type, values, f"{name}.")
        elif name in values:
            nested[field.name] = _normalize(name, field.type, values[name])
    return nested


def _normalize(name: str, annotation: Any, value: Any) -> Any:
    """Apply the conventions of flags that pydantic does not know, before it validates the value."""
    types = member_types(annotation)
    if name in _PATH_FLAGS and isinstance(value, str) and not value:
        raise SemdecError(f"--{name} is empty.", "Give it a value, or leave it out.")
    if isinstance(value, bool) and bool not in types:  # pydantic would read True as 1
        raise SemdecError(f"--{name} is {value}.", "It is no switch, so give it a value.")
    if list[str] in types and value is not None:  # a flag that can be repeated also takes a single value
        items = value if isinstance(value, list | tuple) else [value]
        return [_expand_path(name, item) for item in items] or None
    return _expand_path(name, value)


def _expand_path(name: str, value: Any) -> Any:
    """Return a path as text with its ~ expanded, and any other value unchanged.

    A shell does not expand the ~ in --out=~/runs, and neither does YAML.
    """
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and name in _PATH_FLAGS)
    return os.path.expanduser(value) if is_path else value


@cache
def _field_docstrings(cls: type) -> dict[str, str]:
    """Return the docstring of each field, by parsing the source code: Python discards these strings at run time."""
    docstrings = {}
    for base in reversed(cls.__mro__[:-1]):  # all but `object`
        definition: Any = ast.parse(inspect.getsource(base)).body[0]
        for statement, following in pairwise(definition.body):
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                docstrings[ast.unparse(statement.target)] = ast.literal_eval(following.value)
    return docstrings
