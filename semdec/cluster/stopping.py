"""Ending a job: recording the signals that ask it to stop, and exiting with the right status."""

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
    """A `StopRequest` records stop signals, so that the training loop can act on them between steps.

    After the first Ctrl-C, SIGINT goes to `second_interrupt_handler`, so that a second Ctrl-C takes effect at once.
    """

    def __init__(self, second_interrupt_handler: Any = signal.SIG_DFL) -> None:
        self._second_interrupt_handler = second_interrupt_handler
        self.signal = 0
        """The highest signal number so far, or 0. So a cancellation (SIGTERM) overrides a requeue request (SIGUSR1)."""

    @contextmanager
    def listen(self, *signals: signal.Signals) -> Iterator[None]:
        """Record these signals inside the block. Python gives signals only to the main thread, so others do nothing."""
        previous_handlers = {}
        if threading.current_thread() is threading.main_thread():
            previous_handlers = {number: signal.signal(number, self._record) for number in signals}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _record(self, number: int, frame: FrameType | None) -> None:
        self.signal = max(self.signal, number)
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, self._second_interrupt_handler)


@contextmanager
def exit_without_teardown() -> Iterator[None]:
    """In a job with several ranks, exit with this block's status after the exit handlers, and skip Python's teardown.

    If a collective's background thread frees a tensor during the teardown, the process aborts. That would replace the
    exit status, which decides whether a Slurm job has failed or is requeued.
    """
    status = 1

    # Exit handlers run in reverse order, so this one runs after those that torch and wandb register later.
    @atexit.register
    def exit_immediately() -> None:
        if os.environ.get("WORLD_SIZE", "1") != "1":
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)

    try:
        yield
        status = 0
    except SystemExit as system_exit:
        status = int(system_exit.code or 0)
        raise
