"""From a command line to the values of the flags that it gives, as texts."""

import argparse
from collections.abc import Collection
from dataclasses import MISSING
from functools import cache
from itertools import pairwise
from typing import Any, Literal, NoReturn, get_args, get_origin

from semdec.errors import SemdecError
from semdec.settings.flags import check_known, docstrings, flags_of

_ONCE = {
    "data": "To train on several sets, pass the others as --mix. To score several, run one command for each.",
    "val": "Name a folder, or a glob in quotes.",
    "file": "Name a folder, or a glob in quotes.",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str | None) -> None:
        super().__init__(prog, description=description, allow_abbrev=False, argument_default=argparse.SUPPRESS)

    def add_settings(self, cls: type, prefix: str = "", skip: Collection[str] = ()) -> None:
        """A flag for each field. One that may be None takes `null`."""
        helps = cache(docstrings)
        for name, (owner, field) in flags_of(cls, prefix).items():
            if field.name in skip:
                continue
            text, kinds = helps(owner)[field.name].replace("%", "%%"), (field.type, *get_args(field.type))
            if field.type is bool:
                self.add_argument(f"--{name}", action="store_true", help=text)
                continue
            choices = next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())
            self.add_argument(
                f"--{name}",
                action=_Repeated if list[str] in kinds else _Once if name in _ONCE else "store",
                type=_or_none if type(None) in kinds else str,
                metavar="true|false" if bool in kinds else "|".join(choices) or field.name.rpartition("_")[2].upper(),
                help=text if field.default in (None, MISSING) else f"{text} (default: {field.default})",
            )

    def add_switch(self, name: str, text: str) -> None:
        self.add_argument(f"--{name}", action="store_true", default=False, help=text)

    def add_trust_flag(self) -> None:
        self.add_switch("trust_remote_code", "Let the encoder run its own Python code.")

    def parse(self, args: list[str]) -> dict[str, Any]:
        """Flags may stand anywhere among the positionals. After `--`, nothing is a flag."""
        end = args.index("--") if "--" in args else len(args)
        for flag, then in pairwise(args[:end]):  # which would otherwise pass for a positional
            if then.lower() in ("true", "false") and getattr(self._option_string_actions.get(flag), "nargs", 1) == 0:
                raise SemdecError(f"{flag} takes no value.", "Pass it alone, or leave it out.")
        return vars(self.parse_intermixed_args([*args[:end], *map(_NoFlag, args[end + 1 :])]))

    def error(self, message: str) -> NoReturn:
        raise SemdecError(f"{message}.", f"See `{self.prog} --help`.")

    def _parse_optional(self, arg_string: str) -> Any:
        """argparse would take a problem such as -x+3=0 for a flag."""
        flag = arg_string.partition("=")[0]
        if isinstance(arg_string, _NoFlag):
            return None
        if f"-{flag}" in self._option_string_actions:
            self.error(f"unknown flag {flag}. Write -{flag}")
        if " " in flag or not (flag.startswith("--") or arg_string == "-h"):
            return None
        check_known([flag.lstrip("-")], [known.lstrip("-") for known in self._option_string_actions])
        return super()._parse_optional(arg_string)


class _NoFlag(str):
    pass


class _Once(argparse.Action):
    """The last of several would win in silence."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        if vars(namespace).setdefault(self.dest, value) != value:
            raise SemdecError(f"{option} is given twice, and takes one.", _ONCE[self.dest])


class _Repeated(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        setattr(namespace, self.dest, [] if value is None else [*getattr(namespace, self.dest, []), value])


def _or_none(text: str) -> str | None:
    return None if text == "null" else text
