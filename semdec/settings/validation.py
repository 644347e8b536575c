"""Checks values against the type annotations of settings, with pydantic.

Values arrive in three ways. `validate` checks them all, and each caller words the error for its own reader:

- flags and `--config` files: `from_flags` in flags.py
- stored records: `from_record` in schema.py
- arguments in Python: `convert_number` and `check_ranges`, below
"""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import pydantic

from semdec.errors import SemdecError

_RANGE_ERRORS = {"greater_than", "greater_than_equal", "less_than", "less_than_equal", "finite_number", "value_error"}


@dataclass(frozen=True)
class Violation:
    """A `Violation` is one value that failed validation, with the rule that it broke."""

    key: str
    """The value's dotted path in the input, such as `train.lr`. It is empty if the input is a single value."""
    value: Any
    error_type: str
    """The name that pydantic gives this kind of error, such as `literal_error`."""
    rule: str
    """The rule as a sentence, such as `It must be less than 1.`"""

    def as_error(self, name: str) -> SemdecError:
        """Return an error that gives the value and the rule under `name`, which is a flag or an argument."""
        shown = reprlib.repr(self.value)
        if self.error_type in _RANGE_ERRORS:  # the value is a number, even if it came as text
            shown = shown.strip("'")
        return SemdecError(f"{name} is {shown}.", self.rule)


def validate(
    annotation: Any,
    value: Any,
    make_error: Callable[[list[Violation]], Exception],
    *,
    strict: bool = False,
    is_stored: bool = False,
) -> Any:
    """Return `value` converted to the annotated type, or raise the exception that `make_error` returns.

    A dataclass is built from a dict, in which an unknown key is a violation. Text is parsed, unless `strict` is set.
    `is_stored` says that the value was read from a stored record: see `keep_stored_integer`.
    """
    try:
        (result,) = _adapter(annotation).validate_python(
            (value,), strict=strict, extra="forbid", context={"is_stored": is_stored}
        )
    except pydantic.ValidationError as error:
        raise make_error([_violation(details) for details in error.errors()]) from None
    return result


def convert_number(name: str, annotation: Any, value: Any) -> Any:
    """Return a Python, NumPy or torch scalar as a Python number of the annotated type.

    Raise a `SemdecError` that calls the value `name` if it is out of range, or is text or a bool.
    """
    number = value.tolist() if hasattr(value, "tolist") else value
    # Strict mode refuses "2" and True. It would also refuse 2.0 as an integer, which is harmless to accept.
    strict = not isinstance(number, float)
    return validate(annotation, number, lambda violations: violations[0].as_error(name), strict=strict)


def check_ranges(settings: Any, prefix: str = "") -> None:
    """Raise a `SemdecError` if a numeric field of a dataclass is out of range. `prefix` starts its flags' names.

    Call this from `__post_init__`, so that it covers the constructor and `dataclasses.replace`. It converts nothing.
    """
    for field in fields(settings):
        if {int, float}.intersection(member_types(field.type)):
            convert_number(f"--{prefix}{field.name}", field.type, getattr(settings, field.name))


def member_types(annotation: Any) -> tuple[Any, ...]:
    """Return the types that an annotation allows, without their ranges: `PositiveInt | None` gives (int, NoneType)."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return member_types(arguments[0])
    if origin in (Union, UnionType):
        return tuple(member for argument in arguments for member in member_types(argument))
    return (annotation,)


def keep_stored_integer(value: Any, to_float: Callable[[Any], float], info: Any) -> float:
    """Validate a float field, but return an integer from a stored record unchanged.

    A run's id is a hash of its settings as JSON, so a stored 3 must not be read back as 3.0.
    """
    number = to_float(value)
    return value if info.context["is_stored"] and isinstance(value, int) else number


@cache
def _adapter(annotation: Any) -> "pydantic.TypeAdapter":
    """Return a validator for a 1-tuple of this type, because pydantic accepts no `config` for a bare dataclass."""
    config = pydantic.ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(tuple[annotation], config=config)


def _violation(details: Any) -> Violation:
    """Convert one item of a pydantic `ValidationError`."""
    _, *path = details["loc"]  # the first part is the index in the 1-tuple
    rule = details["msg"].removeprefix("Value error, ").replace("Input should", "It must")
    rule = rule.partition(", unable")[0]  # as in ", unable to parse string as a number"
    return Violation(".".join(map(str, path)), details["input"], details["type"], f"{rule}.")
