"""The steps of searches as CUDA graphs."""

import logging
import threading
from collections.abc import Callable
from functools import partial

import torch

from semdec.device.graphs import Graphs
from semdec.errors import summary
from semdec.inference.choosing import Chooser
from semdec.inference.search import Searches
from semdec.settings.using import Decoding

log = logging.getLogger("semdec")

_MOST_GRAPHS = 12
_REPLAYING = threading.Lock()  # a graph has one set of tensors, and a process can capture one graph at a time


class Replayer:
    """Keeps a graph of the step for each of the latest shapes, with the tensors that it works on."""

    def __init__(self, chooser: Chooser) -> None:
        self._chooser, self._works = chooser, True
        self._known: dict[tuple, tuple[Searches, Callable[[], None]]] = {}

    def steps(self, searches: Searches, decoding: Decoding, steps: int) -> bool:
        """False if graphs do not work here, and then it has changed nothing."""
        key = *(x.shape for x in vars(searches).values()), decoding.temperature, decoding.top_p
        with _REPLAYING:
            if not self._works or not (found := self._known.pop(key, None) or self._captured(searches, decoding)):
                return False
            self._known = dict([*self._known.items(), (key, found)][-_MOST_GRAPHS:])
            own, replay = found
            own.take(searches)
            for _ in range(steps):
                replay()
            searches.take(own)
        return True

    def _captured(self, searches: Searches, decoding: Decoding) -> tuple[Searches, Callable[[], None]] | None:
        """A new graph must first give the result of an eager step."""
        own, expected = searches.clone(), searches.clone()
        expected.step(self._chooser, decoding, searches.room)
        replay = partial(Graphs(), Searches.step, own, self._chooser, decoding, searches.room)
        try:
            replay()  # which captures it
            own.take(searches)
            replay()
            torch.testing.assert_close(own.totals, expected.totals, atol=1e-3, rtol=0, equal_nan=True)
        except Exception as error:  # a capture or a kernel can raise anything
            log.warning(f"CUDA graphs do not work for writing answers: {summary(error)}. Going on without them.")
            self._works = False
            return None
        return own, replay
