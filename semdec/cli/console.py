"""Running a command of either program, and ending on a short error."""

import atexit
import gc
import logging
import os
import signal
import sys
from collections.abc import Callable, Mapping, Sequence

from semdec.cli.parser import Parser
from semdec.errors import SemdecError, machine_errors_explained
from semdec.terminal import stderr_handler

log = logging.getLogger("semdec")

Command = Callable[[Parser, list[str]], None]


def run(program: str, commands: Mapping[str, Command], argv: Sequence[str] | None) -> None:
    """Run the command that `argv` names. A command's docstring is its help."""
    name, *args = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help"):
        print(f"usage: {program} COMMAND [--help]\n")
        print("\n".join(f"  {name:<10}{command.__doc__}" for name, command in commands.items()))
        return

    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch asks for huge pages, which spares a CPU most page faults
    # Full collections would take 0.7 s while torch and transformers are imported, and 1 s more at the exit.
    gc.set_threshold(700, 10, 1000)
    atexit.register(gc.freeze)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    log.handlers, log.propagate = [stderr_handler()], False
    log.setLevel(logging.INFO)
    try:
        if name not in commands:
            raise SemdecError(f"{program} has no command {name!r}.", f"Choose one of: {', '.join(commands)}.")
        with machine_errors_explained():
            commands[name](Parser(f"{program} {name}", commands[name].__doc__), args)
    except SemdecError as error:
        log.error(error)
        sys.exit(1)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
