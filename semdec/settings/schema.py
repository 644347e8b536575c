"""Converts dataclasses to and from stored JSON records, and lists the settings that define a run."""

from dataclasses import Field, fields, is_dataclass
from typing import Any, TypeVar

from semdec.errors import SemdecError
from semdec.settings.validation import Violation, validate

T = TypeVar("T")

MAY_CHANGE = {"may_change": True}
"""Field metadata for a setting that does not define its run or build, and so may change on a resume."""
ADDED = {"added": True}
"""Field metadata for a field that was added after format 1.

Such a field is left out of records while it is None, so a record that does not use it keeps its bytes and its hash.
"""


class InvalidRecord(SemdecError, ValueError):
    """A stored record lacks a key or has a bad value. As a `ValueError`, it is caught along with bad JSON."""


def to_record(record: Any) -> dict[str, Any]:
    """Return a dataclass as nested dicts, like `asdict`, but without the `ADDED` fields that are None."""
    values = {}
    for field in _stored_fields(record):
        value = getattr(record, field.name)
        values[field.name] = to_record(value) if is_dataclass(value) else value
    return values


def from_record(cls: type[T], values: dict[str, Any], origin: object) -> T:
    """Build a dataclass from a stored record, as the inverse of `to_record`. `origin` names the file in errors.

    A missing key takes its default, so that old files keep opening. An unknown key or choice is refused: a newer
    release wrote it, and ignoring it would change what the file means.
    """

    def make_error(violations: list[Violation]) -> SemdecError:
        for violation in violations:
            if violation.error_type == "unexpected_keyword_argument":
                return _newer_release_error(origin, f"the key {violation.key!r}")
            if violation.error_type == "literal_error":
                return _newer_release_error(origin, f"{violation.key} {violation.value!r}")
        first = violations[0]
        return InvalidRecord(f"the key {first.key!r} is missing or has a bad value.", first.rule)

    return validate(cls, values, make_error, is_stored=True)


def added_fields(record: Any) -> dict[str, Any]:
    """Return the `ADDED` fields that are not None, by name."""
    return {field.name: getattr(record, field.name) for field in _stored_fields(record) if field.metadata.get("added")}


def defining_settings(settings: Any, prefix: str = "") -> dict[str, Any]:
    """Return the settings that may not change on a resume, by flag name."""
    values: dict[str, Any] = {}
    for field in _stored_fields(settings):
        if field.metadata.get("may_change"):
            continue
        name = prefix + field.name
        value = getattr(settings, field.name)
        if is_dataclass(value):
            values |= defining_settings(value, f"{name}.")
        else:
            values[name] = value
    return values


def _stored_fields(record: Any) -> list[Field]:
    """Return all fields of a dataclass except the `ADDED` ones that are None."""
    return [
        field for field in fields(record) if not field.metadata.get("added") or getattr(record, field.name) is not None
    ]


def _newer_release_error(origin: object, unknown: str) -> SemdecError:
    return SemdecError(
        f"{origin} has {unknown}, which this semdec does not know.",
        "Upgrade semdec: a newer release may have written it.",
    )
