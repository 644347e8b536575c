"""What both command-line programs share: parsing flags, logging, and ending on a short error."""

import difflib
import errno
import logging
import os
import signal
import sys
from argparse import SUPPRESS, Action
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from jsonargparse import ArgumentParser, set_parsing_settings

from semdec.errors import SemdecError, summary

set_parsing_settings(docstring_parse_attribute_docstrings=True)  # where each setting's help stands

PRESETS = "small", "base"
_PATHS = "data", "out", "init_from", "like", "val", "encoder", "vocabulary", "samples", "file"
_COLUMNS = {
    "problem": "The column that the encoder reads. Any column may be a path (a.b), or several joined (a+b).",
    "thinking": "The reasoning that the decoder writes first. By default `thinking`, if there is one; '' for none.",
    "solution": "The answer that the decoder writes and the Y-Encoder embeds.",
    "messages": "A conversation, in place of the problem and the solution.",
    "data_a": "Your own Data A, in place of an encoder's: a list of numbers, or the path of a .npy file.",
    "data_b": "Your own Data B: the same, with a vector for each token or frame.",
}

Command = Callable[["Parser", list[str]], None]


class Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise SemdecError(message, f"See `{self.prog} --help`.")

    def add_trust_flag(self) -> None:
        self.add_argument("--trust_remote_code", action="store_true", help="Let the encoder run its own Python code.")

    def add_column_flags(self, *roles: str) -> None:
        for role in roles:
            default = role if role in ("problem", "solution", "messages") else None
            self.add_argument(f"--columns.{role}", default=default, help=_COLUMNS[role])

    def parse(self, args: list[str]) -> dict[str, Any]:
        """Parse into nested dicts. Flags may stand anywhere among the positionals, and beat `--config`."""
        known = self._flags()
        configs, flags, positionals = list[str](), list[str](), list[str]()
        for position, (previous, arg) in enumerate(pairwise(["", *args])):
            flag = arg.partition("=")[0]
            if arg == "--":
                positionals += args[position:]
                break
            if flag.startswith("--") and " " not in flag and flag not in known:
                close = _closest(flag, list(known))
                self.error(f"unknown flag {flag}." + (f" Did you mean {close}?" if close else ""))
            is_flag = flag in known or (previous in known and known[previous].nargs != 0)
            (configs if "--config" in (flag, previous) else flags if is_flag else positionals).append(arg)
        configs = [_with_preset(arg) for arg in configs]
        values = self.parse_args(configs + flags + positionals).clone(with_meta=False).as_dict()
        # A column's default gives way to a file's own layout, and the same name, once given, does not.
        given = {flag.partition("=")[0] for flag in flags}
        if "columns" in values:
            values["columns"] = {role: name for role, name in values["columns"].items() if f"--columns.{role}" in given}
        # A shell leaves the ~ in --out=~/runs as it is, and so does YAML.
        return values | {name: os.path.expanduser(values[name]) for name in _PATHS if values.get(name)}

    def _flags(self) -> dict[str, Action]:
        """Without the flag that jsonargparse adds for each section, such as --model, which is not ours to keep."""
        found = self._option_string_actions
        sections = {flag.rpartition(".")[0] for flag in found} & found.keys()
        for flag in sections:
            found[flag].help = SUPPRESS
        return {flag: action for flag, action in found.items() if flag not in sections}


def _closest(flag: str, known: list[str]) -> str | None:
    """A shared section, such as --train, does not make two flags alike."""

    def name(of: str) -> str:
        return of.lstrip("-").rpartition(".")[2]

    names = difflib.get_close_matches(name(flag), set(map(name, known)), n=1)
    alike = [other for other in known if name(other) in names or other.startswith(f"{flag}.")]
    return next(iter(difflib.get_close_matches(flag, alike, cutoff=0)), None)


def _with_preset(arg: str) -> str:
    """A value of `--config`, with or without the flag, where a preset's name gives way to its file."""
    value = arg.removeprefix("--config=")
    return arg.removesuffix(value) + str(Path(__file__).parent / f"presets/{value}.yaml") if value in PRESETS else arg


class _Format(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return prefix + record.getMessage().replace("\n", "\n" + " " * len(prefix))


def run(program: str, commands: Mapping[str, Command], argv: Sequence[str] | None) -> None:
    """Run the command that `argv` names. A command's docstring is its help."""
    name, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print(f"usage: {program} COMMAND [--help]\n")
        print("\n".join(f"  {name:<10}{command.__doc__}" for name, command in commands.items()))
        return

    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch asks for huge pages, which spares a CPU most page faults
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Format())
    log = logging.getLogger("semdec")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    try:
        if name not in commands:
            raise SemdecError(f"{program} has no command {name!r}.", f"Choose one of: {', '.join(commands)}.")
        commands[name](Parser(prog=f"{program} {name}", description=commands[name].__doc__), args)
    except SemdecError as error:
        log.error(error)
        sys.exit(1)
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space" if full else "Check the path and its permissions"
        log.error(f"{error}.\n{remedy}, then run the same command again.")
        sys.exit(1)
    except MemoryError as error:
        log.error(f"the machine ran out of memory: {summary(error)}.\nPass a smaller batch, or smaller sizes.")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
