"""The steps of searches as CUDA graphs."""

import logging
import threading
from itertools import accumulate
from weakref import WeakValueDictionary

import torch

from semdec.device.graphs import Graphs, Replay
from semdec.errors import summary
from semdec.inference.next_token import TokenSelector
from semdec.inference.search import BeamSearch
from semdec.settings.commands import Decoding

log = logging.getLogger("semdec")

_MOST_GRAPHS = 64  # each temperature has its own
_LARGEST_BUFFER = 1 / 16  # of the GPU's memory. All buffers together take less than twice that
_ALIGNMENT = 512  # bytes
_REPLAYING = threading.Lock()  # graphs share their memory, and a process can capture one at a time
_GRAPHS = WeakValueDictionary[torch.device, Graphs]()
"""All models on a device capture on one stream. torch has only 32, so two could otherwise share one by chance."""


class GraphCache:
    """Keeps a graph of the step for each of the latest shapes.

    A search is copied in for some steps and out again. So the graphs' tensors can all lie in the same few buffers.
    """

    def __init__(self, selector: TokenSelector) -> None:
        self._selector, self._device, self._works = selector, selector.head.embedding_matrix.device, True
        self._most_bytes = _LARGEST_BUFFER * torch.cuda.get_device_properties(self._device).total_memory
        self._buffer = torch.empty(0, dtype=torch.uint8, device=self._device)
        self._known: dict[tuple, Replay] = {}
        with _REPLAYING:
            self._graphs = _GRAPHS.get(self._device) or Graphs(self._device)
            _GRAPHS[self._device] = self._graphs

    def steps(self, searches: BeamSearch, decoding: Decoding, steps: int) -> bool:
        """False if the searches are too large for a buffer or graphs do not work here. Then it has changed nothing."""
        key = *(x.shape for x in vars(searches).values()), decoding.temperature, decoding.top_p
        with _REPLAYING:
            if not (replay := self._known.pop(key, None) or self._captured(searches, decoding)):
                return False
            self._known = dict([*self._known.items(), (key, replay)][-_MOST_GRAPHS:])
            own = replay.inputs[0]
            own.take(searches)
            for _ in range(steps):
                replay()
            searches.take(own)
        return True

    def _captured(self, searches: BeamSearch, decoding: Decoding) -> Replay | None:
        """A new graph must first give the result of an eager step."""
        if not self._works or self._graphs.has_failed or not (own := self._in_buffer(searches)):
            return None
        own.take(searches)
        own.step(self._selector, decoding, searches.room)
        expected = own.totals.clone()
        try:
            replay = self._graphs.capture(BeamSearch.step, own, self._selector, decoding, searches.room)
            own.take(searches)
            replay()
            torch.testing.assert_close(own.totals, expected, atol=1e-3, rtol=0, equal_nan=True)
        except Exception as error:  # a capture or a kernel can raise anything
            log.warning(f"CUDA graphs do not work for writing answers: {summary(error)}. Going on without them.")
            self._works, self._known = False, {}
            return None
        return replay

    def _in_buffer(self, searches: BeamSearch) -> BeamSearch | None:
        """Tensors of the same shapes. A new buffer is at least twice the last, which stays with its graphs."""
        tensors = vars(searches)
        *starts, end = accumulate((x.nbytes + -x.nbytes % _ALIGNMENT for x in tensors.values()), initial=0)
        if end > len(self._buffer):
            if (size := 1 << (end - 1).bit_length()) > self._most_bytes:
                return None
            self._buffer = self._buffer.new_empty(size)
        views = {
            name: self._buffer[start : start + x.nbytes].view(x.dtype).view(x.shape)
            for (name, x), start in zip(tensors.items(), starts, strict=True)
        }
        return BeamSearch(**views)
