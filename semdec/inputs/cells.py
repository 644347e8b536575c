"""These functions look up a cell in a record, and convert its value to text.

Wherever a function takes a `location`, that is the file and line to name in an error message.
"""

import ast
import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np

from semdec.errors import SemdecError, check_text
from semdec.inputs.columns import ColumnPath, normalize_name

MAX_TEXT_CHARACTERS = 1_000_000
_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?")


class JsonNumber(str):
    """A `JsonNumber` keeps a JSON number as the text that the file has, so that 1.50 does not become 1.5."""


JSON_DECODER = json.JSONDecoder(parse_int=JsonNumber, parse_float=JsonNumber)


def get_cell(record: Mapping[str, Any], path: ColumnPath) -> Any:
    """Return the value at `path` in a record, or None if the record has no such value."""
    value = record.get(path[0])
    for key in path[1:]:
        value = _get_child(parse_nested(value), key)
    return value


def _get_child(value: Any, key: str) -> Any:
    """Look up one key of a column path, or return None if it is absent.

    In a dict, an exact match is preferred to one that ignores case. In a list, a number is an index, and any other key
    is looked up in every dict of the list.
    """
    if isinstance(value, list | np.ndarray):
        if key.isdecimal():
            return value[int(key)] if int(key) < len(value) else None
        children = [_get_child(item, key) for item in value if isinstance(item, dict)]
        return [child for child in children if child is not None] or None
    if isinstance(value, dict):
        if key in value:
            return value[key]
        for name, child in value.items():
            if normalize_name(str(name)) == normalize_name(key):
                return child
    return None


def parse_nested(value: Any) -> Any:
    """Parse a string that holds a list or a dict. Any other string is only stripped.

    A CSV cell holds such a value as JSON or, if pandas saved it, as a Python literal. Neither is ever executed.
    """
    if not isinstance(value, str):
        return value
    text = value.strip()
    if text.startswith(("[", "{")):
        for parse in (JSON_DECODER.decode, ast.literal_eval):
            try:
                return parse(text)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return text


def contains_text(value: Any, max_depth: int = 3) -> bool:
    """Return whether a value is a string other than a number, or has such a string nested in it."""
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        return max_depth > 0 and any(contains_text(child, max_depth - 1) for child in children)
    return isinstance(value, str) and not _NUMBER.fullmatch(value)


def to_text(value: Any, location: str) -> str:
    """Convert a cell's value to cleaned text, or raise if it is not a single text.

    A missing value becomes "". A list is accepted if all its non-empty items are the same text.
    """
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list) and not any(isinstance(item, list | dict) for item in value):
        texts = {to_text(item, location) for item in value} - {""}
        if len(texts) > 1:
            raise SemdecError(
                f"{location} holds a list of {len(texts)} texts.", "Add .0 to its name to take the first."
            )
        return texts.pop() if texts else ""
    if value is None or value != value:  # pandas marks a missing value with NaN
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, dict):
        keys = ", ".join(map(repr, list(value)[:10]))
        raise SemdecError(f"{location} holds an object with the keys {keys}.", "Add a dot and one of them to its name.")
    if not isinstance(value, str | int | float | Decimal):
        raise SemdecError(
            f"{location} holds a {type(value).__name__}, not text.", "Name a column of text, or convert it."
        )
    if isinstance(value, float) and value.is_integer():
        # A binary format stores 42 as 42.0 as soon as its column also holds a fraction or a null.
        value = int(value)
    return clean_text(str(value), location)


def to_multiline_text(value: Any, location: str) -> str:
    """Convert a cell's value like `to_text`, but give a list of texts, such as choices or steps, a line for each."""
    if isinstance(value, list):
        texts = [to_text(item, location) for item in value]
        if len(set(texts)) > 1:
            return "\n".join(text for text in texts if text)
    return to_text(value, location)


def clean_text(text: str, location: str) -> str:
    """Validate a text, convert CRLF to LF, and strip the whitespace around it."""
    if len(text) > MAX_TEXT_CHARACTERS:
        raise SemdecError(f"{location} has {len(text):,} characters.", f"Shorten it to {MAX_TEXT_CHARACTERS:,}.")
    check_text(text, location)
    return strip_keeping_indent(text.replace("\r\n", "\n"))


def strip_keeping_indent(text: str) -> str:
    """Strip the whitespace around a text, but keep the first line's indentation, which matters in code.

    Indentation is at least a tab or four spaces, or at least two spaces if the text has several lines. A single line
    that also has spaces after it counts as padded, and is stripped on both sides.
    """
    body = text.strip()
    if body == text or not body:
        return body
    is_multiline = "\n" in body
    if not is_multiline and text.endswith((" ", "\t")):
        return body
    leading_whitespace = text[: len(text) - len(text.lstrip())]
    indent = leading_whitespace.rpartition("\n")[2]
    min_width = 2 if is_multiline else 4
    is_indented = not indent.strip(" \t") and len(indent.expandtabs(4)) >= min_width
    return indent + body if is_indented else body
