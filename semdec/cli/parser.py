"""Parses a command line into a dict of the values that it gives. The values stay text, for `from_flags` to convert."""

import argparse
from collections.abc import Collection
from dataclasses import MISSING
from types import NoneType
from typing import Any, Literal, NamedTuple, NoReturn, get_args, get_origin

from semdec.errors import SemdecError
from semdec.settings.flags import Flag, check_known_flags, flags_of
from semdec.settings.validation import member_types

_REMEDY_IF_REPEATED = {
    "data": "To train on several sets, pass the others as --mix. To score several, run one command for each.",
    "val": "Name a folder, or a glob in quotes.",
    "file": "Name a folder, or a glob in quotes.",
}
"""The flags that users tend to repeat although they take one value, each with what to do instead."""


class _Word(NamedTuple):
    """A `_Word` is one item of a command line."""

    text: str
    is_flag: bool


class Parser(argparse.ArgumentParser):
    """A `Parser` parses the arguments of one command. Its errors are `SemdecError`s.

    A setting whose flag is not given is absent from the result, so a `--config` file can still supply it.
    """

    def __init__(self, prog: str, description: str | None) -> None:
        self.actions: list[argparse.Action] = []  # set first, because the base class adds --help
        super().__init__(prog, description=description, allow_abbrev=False, argument_default=argparse.SUPPRESS)

    def add_argument(self, *args: Any, **kwargs: Any) -> argparse.Action:
        """Add an argument as argparse does, and record it in `actions`."""
        action = super().add_argument(*args, **kwargs)
        self.actions.append(action)
        return action

    def add_settings(self, cls: type, prefix: str = "", skip: Collection[str] = ()) -> None:
        """Add a flag for each field of a dataclass, except the fields in `skip`. An optional field accepts `null`."""
        for name, flag in flags_of(cls, prefix).items():
            if flag.field.name not in skip:
                self._add_setting(name, flag)

    def add_switch(self, name: str, help_text: str) -> None:
        """Add a flag that takes no value, and is False unless it is given."""
        self.add_argument(f"--{name}", action="store_true", default=False, help=help_text)

    def add_trust_flag(self) -> None:
        self.add_switch("trust_remote_code", "Let the encoder run its own Python code.")

    def parse(self, args: list[str]) -> dict[str, Any]:
        """Return the values of the arguments by name. Flags and positionals may be mixed in any order.

        argparse would mistake a problem such as -x+3=0 for a flag, and has no public hook to change that. So this
        method sorts the words itself, and hands them over in an unambiguous form: `--flag=value ... -- positionals`.
        """
        flags, positionals = self._separate(self._classify(args))
        separator = ["--"] if positionals else []
        namespace, unused = self.parse_known_args([*flags, *separator, *positionals])
        unused = [word for word in unused if word != "--"]
        if unused:
            self.error(f"unrecognized arguments: {' '.join(unused)}")
        return vars(namespace)

    def error(self, message: str) -> NoReturn:
        raise SemdecError(f"{message}.", f"See `{self.prog} --help`.")

    def _add_setting(self, name: str, flag: Flag) -> None:
        field = flag.field
        help_text = flag.help.replace("%", "%%")  # argparse treats the help as a format string
        if field.type is bool:
            self.add_argument(f"--{name}", action="store_true", help=help_text)
            return
        if field.default not in (None, MISSING):
            help_text += f" (default: {field.default})"

        types = member_types(field.type)
        action: Any = "store"
        if list[str] in types:
            action = _Append
        elif name in _REMEDY_IF_REPEATED:
            action = _StoreOnce
        convert = _text_or_none if NoneType in types else str
        self.add_argument(f"--{name}", action=action, type=convert, metavar=_metavar(field.name, types), help=help_text)

    def _actions_by_flag(self) -> dict[str, argparse.Action]:
        return {flag: action for action in self.actions for flag in action.option_strings}

    def _classify(self, args: list[str]) -> list[_Word]:
        """Decide which words are flags. No word after `--` is a flag."""
        end = args.index("--") if "--" in args else len(args)
        actions = self._actions_by_flag()
        words = []
        for index, text in enumerate(args[:end]):
            words.append(_Word(text, self._is_flag(text, actions)))
            is_switch = text in actions and actions[text].nargs == 0
            # The "false" of `--best false` would otherwise be taken for a positional.
            if is_switch and index + 1 < end and args[index + 1].lower() in ("true", "false"):
                raise SemdecError(f"{text} takes no value.", "Pass it alone, or leave it out.")
        return words + [_Word(text, is_flag=False) for text in args[end:] if text != "--"]

    def _is_flag(self, text: str, known_flags: Collection[str]) -> bool:
        """Return whether a word is a flag, and raise a `SemdecError` if it looks like a mistyped one."""
        flag = text.partition("=")[0]
        if flag.startswith("-") and f"-{flag}" in known_flags:
            self.error(f"unknown flag {flag}. Write -{flag}")
        looks_like_flag = text == "-h" or (flag.startswith("--") and " " not in flag)
        if looks_like_flag:
            check_known_flags([flag.lstrip("-")], [known.lstrip("-") for known in known_flags])
        return looks_like_flag

    def _separate(self, words: list[_Word]) -> tuple[list[str], list[str]]:
        """Return the flags, each joined to its value as `--flag=value`, and the positionals."""
        actions = self._actions_by_flag()
        flags: list[str] = []
        positionals: list[str] = []
        expects_value = False
        for word in words:
            if word.is_flag:
                flags.append(word.text)
            elif expects_value:
                flags[-1] += f"={word.text}"
            else:
                positionals.append(word.text)
            expects_value = word.is_flag and word.text in actions and actions[word.text].nargs != 0
        return flags, positionals


class _StoreOnce(argparse.Action):
    """Store a flag's value, and refuse a different second value, which argparse would silently prefer."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        if getattr(namespace, self.dest, value) != value:
            raise SemdecError(f"{option} is given twice, and takes one.", _REMEDY_IF_REPEATED[self.dest])
        setattr(namespace, self.dest, value)


class _Append(argparse.Action):
    """Append a flag's value to a list. The value `null` empties the list."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        earlier_values = getattr(namespace, self.dest, [])
        setattr(namespace, self.dest, [] if value is None else [*earlier_values, value])


def _metavar(field_name: str, types: tuple[Any, ...]) -> str:
    """Return the placeholder for a flag's value in the help: its choices, or else the last word of its name."""
    if bool in types:
        return "true|false"
    for member in types:
        if get_origin(member) is Literal:
            return "|".join(["N"] * (int in types) + list(get_args(member)))
    return field_name.rpartition("_")[2].upper()


def _text_or_none(text: str) -> str | None:
    return None if text == "null" else text
