"""Dataclasses of settings and of stored headers: making them from dicts, and telling which fields define a run."""

from dataclasses import Field, fields, is_dataclass
from typing import Any, Literal, TypeVar, get_args, get_origin

from semdec.errors import SemdecError

T = TypeVar("T")

MAY_CHANGE = {"may_change": True}
"""The metadata of a setting that does not define its run or its build, and so may change on a resume."""
ADDED = {"added": True}
"""The metadata of a field that format 1 lacks. While it is None no record has it, so older records stay current."""


def additions(record: Any) -> dict[str, Any]:
    """The `ADDED` fields that are set."""
    values = {field.name: getattr(record, field.name) for field in fields(record) if field.metadata.get("added")}
    return {name: value for name, value in values.items() if value is not None}


def stored(record: Any) -> dict[str, Any]:
    """`asdict`, without the `ADDED` fields that are not set."""
    values = {name: getattr(record, name) for name in _recorded(record)}
    return {name: stored(value) if is_dataclass(value) else value for name, value in values.items()}


def _recorded(record: Any) -> dict[str, Field]:
    return {f.name: f for f in fields(record) if not f.metadata.get("added") or f.name in additions(record)}


def defining_settings(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Those that may not change, by the names of their flags."""
    found: dict[str, Any] = {}
    for field in _recorded(settings).values():
        if not field.metadata.get("may_change"):
            name, value = prefix + field.name, getattr(settings, field.name)
            found |= defining_settings(value, f"{name}.") if is_dataclass(value) else {name: value}
    return found


def from_dict(cls: type[T], values: dict[str, Any], origin: object, prefix: str = "") -> T:
    """The inverse of `asdict`, for nested dataclasses.

    A missing key takes its default, so that old files keep opening. An unknown key or choice is refused: a newer
    release wrote it, and without it the file would mean something else.
    """
    types, built = {field.name: field.type for field in fields(cls)}, {}  # type: ignore[arg-type]
    for name, value in values.items():
        if name not in types:
            raise _too_new(origin, f"the key {prefix + name!r}")
        for option in (types[name], *get_args(types[name])) if value is not None else ():
            if get_origin(option) is Literal and value not in get_args(option):
                raise _too_new(origin, f"{prefix + name} {value!r}")
            if isinstance(option, type) and is_dataclass(option):
                value = from_dict(option, dict(value), origin, f"{prefix}{name}.")
        built[name] = value
    return cls(**built)


def _too_new(origin: object, what: str) -> SemdecError:
    return SemdecError(
        f"{origin} has {what}, which this semdec does not know.", "Upgrade semdec: a newer release may have written it."
    )
