"""Runs a command of `semdec` or `semdec-prep`, and turns expected failures into a short message and an exit code."""

import atexit
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NoReturn

from semdec.cli.parser import Parser
from semdec.errors import SemdecError, explain_system_errors
from semdec.terminal import stderr_handler
from semdec.version import __version__

log = logging.getLogger("semdec")

Command = Callable[[Parser, list[str]], None]
"""A command adds its arguments to the parser, parses the list, and does its work. Its docstring is its help."""


def run(program: str, commands: Mapping[str, Command], argv: Sequence[str] | None) -> None:
    """Run the command that the first item of `argv` names. None means the arguments of this process."""
    if argv is None:
        argv = sys.argv[1:]
    name, *args = argv or ["--help"]
    if name in ("-h", "--help"):
        _print_help(program, commands)
        return
    if name == "--version":
        print(f"semdec {__version__}")
        return

    _configure_process()
    try:
        if name not in commands:
            raise SemdecError(f"{program} has no command {name!r}.", f"Choose one of: {', '.join(commands)}.")
        command = commands[name]
        with explain_system_errors():
            command(Parser(f"{program} {name}", command.__doc__), args)
    except SemdecError as error:
        log.error(error)
        sys.exit(1)
    except BrokenPipeError:  # the reader has gone, as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit would fail again
        exit_for_signal(signal.SIGPIPE)
    except KeyboardInterrupt:
        exit_for_signal(signal.SIGINT)


def exit_for_signal(signal_number: int) -> NoReturn:
    """Exit with the status that a shell reports for a process that this signal has killed."""
    sys.exit(128 + signal_number)


@contextmanager
def unwind_on_termination() -> Iterator[None]:
    """Inside the block, make SIGTERM and SIGHUP exit by an exception, so that temporary files are removed.

    This does not suit a job of several ranks, because a rank that waits in a collective cannot run a handler.
    """
    with ExitStack() as cleanup:
        for number in (signal.SIGTERM, signal.SIGHUP):
            # Only the main thread may set a handler, and under nohup SIGHUP must stay ignored.
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda number, _: exit_for_signal(number))
                cleanup.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _print_help(program: str, commands: Mapping[str, Command]) -> None:
    print(f"usage: {program} COMMAND [--help]")
    print(f"       {program} --version\n")
    for name, command in commands.items():
        print(f"  {name:<10}{command.__doc__}")


def _configure_process() -> None:
    """Set up memory, output and logging. These settings are process-wide, so the Python API does not make them."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then uses huge pages, which avoids most page faults
    # Full garbage collections would take 0.7 s while torch and transformers are imported, and 1 s more at exit.
    gc.set_threshold(700, 10, 1000)
    atexit.register(gc.freeze)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    log.handlers = [stderr_handler()]
    log.propagate = False
    log.setLevel(logging.INFO)
