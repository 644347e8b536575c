"""Signals that ask a job to stop. They are only noted here: the loop acts on them between steps."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        """The highest signal so far, so that a cancellation (TERM) beats a request to requeue (USR1)."""

    @contextmanager
    def on(self, *signals: signal.Signals) -> Iterator[None]:
        before = {number: signal.signal(number, self._note) for number in signals}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.signal = max(self.signal, number)
        if number == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait
