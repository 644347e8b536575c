"""Capturing `BeamSearch.step` as CUDA graphs, and replaying them."""

import logging
import threading
from weakref import WeakValueDictionary

import torch

from semdec.device.graphs import CapturedCall, GraphRunner
from semdec.errors import first_line
from semdec.inference.next_token import TokenSelector
from semdec.inference.search import BeamSearch
from semdec.settings.decoding import Decoding

log = logging.getLogger("semdec")

_MAX_GRAPHS = 64  # each combination of shapes, temperature and top-p needs its own graph
_MAX_BUFFER_FRACTION = 1 / 16  # of the GPU's memory. All buffers together take less than twice this fraction
_ALIGNMENT_BYTES = 512

_GRAPH_LOCK = threading.Lock()
"""The lock for every capture and replay. Graphs share memory, and a process can capture only one at a time."""
_GRAPHS_BY_DEVICE = WeakValueDictionary[torch.device, GraphRunner]()
"""All models on a device capture on one stream. torch has only 32, so two models could otherwise collide by chance."""


class GraphCache:
    """A `GraphCache` keeps a CUDA graph of the search step for each of the most recently used shapes.

    A graph works on tensors at fixed addresses, its static tensors. A search is copied into them, advanced by some
    steps, and copied back. They hold nothing between calls, so those of all graphs can overlap in a few buffers.
    """

    def __init__(self, selector: TokenSelector) -> None:
        device = selector.head.embedding_matrix.device
        self._selector = selector
        self._is_disabled = False
        self._max_buffer_bytes = _MAX_BUFFER_FRACTION * torch.cuda.get_device_properties(device).total_memory
        self._buffer = torch.empty(0, dtype=torch.uint8, device=device)
        self._replays: dict[tuple, CapturedCall] = {}  # ordered from the least to the most recently used
        with _GRAPH_LOCK:
            self._graphs = _GRAPHS_BY_DEVICE.get(device) or GraphRunner(device)
            _GRAPHS_BY_DEVICE[device] = self._graphs

    def try_replay(self, searches: BeamSearch, decoding: Decoding, num_steps: int) -> bool:
        """Advance the searches by `num_steps` with a graph, which is captured first if necessary.

        Return False and leave the searches unchanged if they are too large for a buffer, or if graphs do not work here.
        """
        shapes = tuple(x.shape for x in searches.tensors().values())
        key = (shapes, decoding.temperature, decoding.top_p)
        with _GRAPH_LOCK:
            replay = self._replays.pop(key, None) or self._capture(searches, decoding)
            if not replay:
                return False
            self._replays[key] = replay
            for stale_key in list(self._replays)[:-_MAX_GRAPHS]:
                del self._replays[stale_key]

            static_searches = replay.inputs[0]
            static_searches.copy_from(searches)
            for _ in range(num_steps):
                replay()
            searches.copy_from(static_searches)
        return True

    def _capture(self, searches: BeamSearch, decoding: Decoding) -> CapturedCall | None:
        """Capture a step for these shapes, and check that it gives the result of an eager step. Return None if not."""
        if self._is_disabled or self._graphs.has_failed:
            return None
        static_searches = self._allocate_like(searches)
        if not static_searches:
            return None

        static_searches.copy_from(searches)
        static_searches.step(self._selector, decoding, searches.capacity)
        expected = static_searches.cumulative_log_probs.clone()
        try:
            replay = self._graphs.capture(BeamSearch.step, static_searches, self._selector, decoding, searches.capacity)
            static_searches.copy_from(searches)
            replay()
            actual = static_searches.cumulative_log_probs
            torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0, equal_nan=True)
        except Exception as error:  # a capture or a kernel can raise anything
            log.warning(f"CUDA graphs do not work for writing answers: {first_line(error)}. Going on without them.")
            self._is_disabled = True
            self._replays.clear()
            return None
        return replay

    def _allocate_like(self, searches: BeamSearch) -> BeamSearch | None:
        """Return views of the buffer with the shapes of `searches`, or None if they exceed the largest allowed buffer.

        A buffer that is too small is replaced by one at least twice its size. Earlier graphs keep the old one alive.
        """
        offsets = {}
        total_bytes = 0
        for name, x in searches.tensors().items():
            offsets[name] = total_bytes
            total_bytes += x.nbytes
            total_bytes += -total_bytes % _ALIGNMENT_BYTES

        if total_bytes > len(self._buffer):
            buffer_bytes = 1 << (total_bytes - 1).bit_length()  # the next power of two
            if buffer_bytes > self._max_buffer_bytes:
                return None
            self._buffer = self._buffer.new_empty(buffer_bytes)

        views = {
            name: self._buffer[offsets[name] : offsets[name] + x.nbytes].view(x.dtype).view(x.shape)
            for name, x in searches.tensors().items()
        }
        return BeamSearch(**views)
