"""What both command-line programs share: parsing flags, logging, and ending on a short error."""

import difflib
import errno
import json
import logging
import os
import re
import signal
import sys
from argparse import SUPPRESS, Action
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from jsonargparse import ArgumentParser, set_parsing_settings

from semdec.errors import SemdecError, summary

set_parsing_settings(docstring_parse_attribute_docstrings=True)  # where each setting's help stands

log = logging.getLogger("semdec")

PRESETS = "small", "base"
_REPEATED = "--config", "--mix"
_ONCE = {
    "--data": "To train on several sets, pass the others as --mix. To score several, run one command for each.",
    "--val": "Name a folder, or a glob in quotes.",
    "--file": "Name a folder, or a glob in quotes.",
}
_PATHS = "data", "out", "init_from", "like", "val", "encoder", "vocabulary", "samples", "file"
_COLUMNS = {
    "problem": "The column that the encoder reads. Any column may be a path (a.b), or several joined (a+b).",
    "thinking": "The reasoning that the decoder writes first. By default `thinking`, if there is one; '' for none.",
    "solution": "The answer that the decoder writes and the Y-Encoder embeds.",
    "messages": "A conversation, in place of the problem and the solution.",
    "data_a": "Your own Data A: a list of numbers, a .npy file's path, or numbered columns as e*.",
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
        flags, positionals = self._split(args)
        given = {flag: [value for name, value in flags if name == flag] for flag, _ in flags}
        configs = [f"--config={_preset_or_file(value or '')}" for value in given.get("--config", ())]
        others = [flag if value is None else f"{flag}={value}" for flag, value in flags if flag not in _REPEATED]
        if mix := given.get("--mix"):
            others.append(f"--mix={'null' if mix[-1] == 'null' else json.dumps(mix)}")
        parsed = self.parse_args(configs + others + positionals).clone(with_meta=False)
        for flag, value in flags:  # jsonargparse reads an optional text as YAML, where "### Question: " is a comment
            if getattr(action := self._flags()[flag], "_typehint", None) == str | None:
                parsed[action.dest] = None if value == "null" else value
        if "--train.epochs" in given and "--train.steps" not in given:  # which a --config file's would beat
            parsed["train.steps"] = None
        values = parsed.as_dict()
        # A column's default gives way to a file's own layout, and the same name, once given, does not.
        if "columns" in values:
            values["columns"] = {role: name for role, name in values["columns"].items() if f"--columns.{role}" in given}
        for flag, remedy in _ONCE.items():
            if len(set(given.get(flag, ()))) > 1 and not isinstance(values[flag[2:]], list):
                raise SemdecError(f"{flag} is given twice, and takes one.", remedy)
        # A shell leaves the ~ in --out=~/runs as it is, and so does YAML.
        return values | {name: os.path.expanduser(values[name]) for name in _PATHS if isinstance(values.get(name), str)}

    def _split(self, args: list[str]) -> tuple[list[tuple[str, str | None]], list[str]]:
        """The flags, each with its value if it has one, and the positionals."""
        known, left = self._flags(), args[::-1]
        flags, positionals = list[tuple[str, str | None]](), list[str]()
        while left and left[-1] != "--":
            flag, has_value, value = (arg := left.pop()).partition("=")
            if flag not in known:
                if flag.startswith("--") and " " not in flag:
                    close = _closest(flag, list(known))
                    self.error(f"unknown flag {flag}." + (f" Did you mean {close}?" if close else ""))
                positionals.append(arg)
            elif has_value:
                flags.append((flag, value))
            elif known[flag].nargs == 0 or flag == "--print_config":
                flags.append((flag, None))
            elif left and not _is_flag(left[-1]):
                flags.append((flag, left.pop()))
            elif known[flag].nargs == "?":
                flags.append((flag, None))
            else:
                self.error(f"argument {flag}: expected one argument.")
        return flags, positionals + left[::-1]

    def _flags(self) -> dict[str, Action]:
        """Without those that jsonargparse adds for a section or a list (--model, --mix+): they are not ours to keep."""
        found = self._option_string_actions
        for flag in [flag for flag in found if flag.endswith("+")]:
            found.pop(flag).option_strings = [flag.removesuffix("+")]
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


def _is_flag(arg: str) -> bool:
    return arg.startswith("--") and " " not in arg.partition("=")[0]


def _preset_or_file(name: str) -> str:
    return str(Path(__file__).parent / f"presets/{name}.yaml") if name in PRESETS else name


def printable(text: str) -> str:
    """With its control characters spelled out, so that a user's text cannot drive the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


class _Format(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return prefix + printable(record.getMessage()).replace("\n", "\n" + " " * len(prefix))


def stderr_handler() -> logging.Handler:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Format())
    return handler


@contextmanager
def machine_errors_explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some space" if full else "Check the path and its permissions"
        raise SemdecError(f"{error}.", f"{remedy}, then run the same command again.") from error
    except MemoryError as error:
        remedy = "Pass a smaller batch, or smaller sizes."
        raise SemdecError(f"the machine ran out of memory: {summary(error)}.", remedy) from error


def run(program: str, commands: Mapping[str, Command], argv: Sequence[str] | None) -> None:
    """Run the command that `argv` names. A command's docstring is its help."""
    name, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print(f"usage: {program} COMMAND [--help]\n")
        print("\n".join(f"  {name:<10}{command.__doc__}" for name, command in commands.items()))
        return

    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch asks for huge pages, which spares a CPU most page faults
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    log.handlers, log.propagate = [stderr_handler()], False
    log.setLevel(logging.INFO)
    try:
        if name not in commands:
            raise SemdecError(f"{program} has no command {name!r}.", f"Choose one of: {', '.join(commands)}.")
        with machine_errors_explained():
            commands[name](Parser(prog=f"{program} {name}", description=commands[name].__doc__), args)
    except SemdecError as error:
        log.error(error)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
