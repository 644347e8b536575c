"""How a job ends: the signals that ask it to, and its exit status."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


class StopRequest:
    """Signals are only noted here: the loop acts on them between steps."""

    def __init__(self, second_interrupt: Any = signal.SIG_DFL) -> None:
        self._second_interrupt = second_interrupt
        self.signal = 0
        """The highest signal so far, so that a cancellation (TERM) beats a request to requeue (USR1)."""

    @contextmanager
    def on(self, *signals: signal.Signals) -> Iterator[None]:
        """Python gives signals only to its main thread."""
        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._note) for number in signals if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.signal = max(self.signal, number)
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, self._second_interrupt)  # a second Ctrl-C does not wait


@contextmanager
def abrupt_exit_among_ranks() -> Iterator[None]:
    """One of several ranks exits with this block's status, after the exit handlers and before Python's teardown.

    A collective's thread that lets go of a tensor during the teardown aborts the process, and the status decides
    whether Slurm's job has failed or is requeued.
    """
    status = 1

    @atexit.register  # before those of torch and wandb, so that it runs after them
    def leave() -> None:
        if os.environ.get("WORLD_SIZE", "1") != "1":
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    try:
        yield
        status = 0
    except SystemExit as stop:
        status = int(stop.code or 0)
        raise
