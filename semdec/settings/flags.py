"""Dataclasses of settings as flags: a field of a section is `train.lr`, and its docstring is its help."""

import ast
import difflib
import inspect
import os
import reprlib
from collections.abc import Collection, Mapping
from dataclasses import Field, fields, is_dataclass
from itertools import pairwise
from typing import Any, TypeVar, get_args

from semdec.errors import SemdecError

T = TypeVar("T")

NO_FLAG = {"no_flag": True}
"""The metadata of a field that only the code sets."""
_PATHS = "data", "out", "init_from", "like", "val", "encoder", "vocabulary", "samples", "file", "deepspeed"


def flags_of(cls: Any, prefix: str = "") -> dict[str, tuple[type, Field]]:
    """By its name, each flag's dataclass and field."""
    found: dict[str, tuple[type, Field]] = {}
    for field in fields(cls):
        if is_dataclass(field.type):
            found |= flags_of(field.type, f"{prefix}{field.name}.")
        elif not field.metadata.get("no_flag"):
            found[prefix + field.name] = cls, field
    return found


def docstrings(cls: type) -> dict[str, str]:
    """Of its fields. Python keeps them only in the source."""
    bodies: list[Any] = [ast.parse(inspect.getsource(own)).body[0] for own in reversed(cls.__mro__[:-1])]
    pairs = (pair for definition in bodies for pair in pairwise(definition.body))
    return {
        ast.unparse(field.target): ast.literal_eval(then.value)
        for field, then in pairs
        if isinstance(field, ast.AnnAssign) and isinstance(then, ast.Expr)
    }


def flattened(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """From sections that are dicts to the names of flags."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        found |= flattened(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return found


def from_values(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """From the values of those flags that are its own. They may be texts, as on a command line."""
    own = {}
    for field in fields(cls):  # type: ignore[arg-type]
        if is_dataclass(field.type):
            own[field.name] = from_values(field.type, values, f"{prefix}{field.name}.")  # type: ignore[arg-type]
        elif (name := prefix + field.name) in values:
            own[field.name] = converted(name, field.type, values[name])
    return cls(**own)


def converted(name: str, kind: Any, value: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter, ValidationError

    def plain(x: Any) -> Any:
        is_path = isinstance(x, os.PathLike) or (isinstance(x, str) and name in _PATHS)
        return os.path.expanduser(x) if is_path else x  # a shell leaves the ~ in --out=~/runs, and so does YAML

    if isinstance(value, str) and not value and name in _PATHS:
        raise SemdecError(f"--{name} is empty.", "Give it a value, or leave it out.")
    if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
        raise SemdecError(f"--{name} is {value}.", "It is no switch, so give it a value.")
    if kind == list[str] | None and value is not None:
        given = list(map(plain, value if isinstance(value, list | tuple) else [value])) or None
    else:
        given = plain(value)
    try:
        lenient = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
        return TypeAdapter(kind, config=lenient).validate_python(given)
    except ValidationError as error:
        rule = error.errors()[0]["msg"].replace("Input should", "It must").partition(", unable")[0]
        raise SemdecError(f"--{name} is {reprlib.repr(value)}.", f"{rule}.") from None


def check_known(names: Collection[str], known: Collection[str], where: str = "") -> None:
    """Refuse a name that is no flag's, with the likeliest one. A shared section does not make two names alike."""

    def last(name: str) -> str:
        return name.rpartition(".")[2]

    for name in (name for name in names if name not in known):
        close = difflib.get_close_matches(last(name), set(map(last, known)), n=1)
        alike = [other for other in known if last(other) in close or other.startswith(f"{name}.")]
        guess = "".join(f" Did you mean --{one}?" for one in difflib.get_close_matches(name, alike, n=1, cutoff=0))
        raise SemdecError(f"unknown flag --{name}{where}.{guess}", "The command's --help lists them all.")
