"""The decoding loop. The host gives the device step after step, and now and then takes the searches that are done."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import torch

from semdec.device.kernels import fast_kernels
from semdec.device.transfer import to_device
from semdec.errors import DIVERGED, SMALLER_BATCH, SemdecError, out_of_memory_explained
from semdec.frozen.vocabulary import TokenIds
from semdec.inference.graph_cache import GraphCache
from semdec.inference.next_token import TokenSelector
from semdec.inference.search import BeamSearch
from semdec.models.decoder import Context, Decoder
from semdec.models.head import Head
from semdec.settings.commands import Decoding
from semdec.settings.run import FREE_TOKENS

_FIRST_ROOM = 32
# Each shape needs a graph of its own, so with graphs these sizes are far apart. Powers of two follow them.
_COUNTS, _ROWS, _ROOMS = (2, 8, 32), (128, 512), (64, 256, 1024)
_SAMPLES_AT_ONCE = 32  # or one for each problem, if those are more. Each has a copy of its problem's memory
_LOOK_EVERY = 8  # tokens. On a GPU a look waits for the device, and elsewhere only a search for stop texts costs time


@dataclass(frozen=True)
class Hypothesis:
    ids: tuple[int, ...]
    totals: tuple[float, ...]
    """The log-probability up to each."""


@dataclass(frozen=True)
class Request:
    context: Context
    decoding: Decoding
    seeds: np.ndarray = field(default_factory=lambda: np.empty(0))
    """(problems, num_answers), for sampling."""
    starts: Sequence[Sequence[int]] = ()
    """The ids that each problem's answers must begin with."""
    has_stopped: Callable[[Sequence[int]], bool] | None = None
    """Whether an answer of these ids need not go on. Beams are not asked."""


@contextmanager
def _computing() -> Iterator[None]:
    with out_of_memory_explained(SMALLER_BATCH), torch.no_grad(), fast_kernels():
        yield


class SequenceGenerator:
    """Threads may share it. For `many` answers on a GPU, it pads to a few shapes and replays a graph of each."""

    def __init__(self, decoder: Decoder, head: Head, ids: TokenIds, many: bool = False) -> None:
        self._device = head.embedding_matrix.device
        self._selector = TokenSelector(decoder, head, ids)
        self._graph_cache = GraphCache(self._selector) if many and has_graphs(self._device) else None

    def write(self, request: Request) -> list[list[Hypothesis]]:
        """Each problem's answers. One ends at its EOS, after `max_new_tokens` or its pace, or at the last position."""
        problems, wanted = request.context.layout.count, request.decoding.num_answers
        each, size = wanted if request.decoding.temperature else 1, max(problems, _SAMPLES_AT_ONCE)
        numbers, found = np.arange(problems * each), dict[int, list[Hypothesis]]()
        for start in range(0, len(numbers), size):
            found |= self._search(request, numbers[start : start + size], each)
        return [[one for at in own for one in found[at]][:wanted] for own in numbers.reshape(-1, each).tolist()]

    def stream(self, request: Request) -> Iterator[list[int]]:
        """The ids of the first problem's answer, after each one. There must be one beam."""
        searches, _ = self._begin(request, np.arange(1), 1)
        for place in count(1):
            searches = self._steps(searches, request, place, 1)
            if searches.done.item():
                yield list(self._answers(searches, np.arange(1))[0][0].ids)
                return
            yield searches.tokens[0, 2 : place + 2, 0].tolist()

    def _search(self, request: Request, numbers: np.ndarray, each: int) -> dict[int, list[Hypothesis]]:
        """The answers of the searches that have these numbers. A problem has `each` in a row."""
        wanted = np.arange(self._rounded(len(numbers), _COUNTS)) < len(numbers)
        numbers, place, found = np.resize(numbers, len(wanted)), 1, dict[int, list[Hypothesis]]()
        searches, last = self._begin(request, numbers, each)
        every = 1 if self._device.type == "cpu" and not self._graph_cache else _LOOK_EVERY
        while wanted.any():
            steps = min(every - place % every, last + 1 - place)
            searches, place = self._steps(searches, request, place, steps), place + steps
            going = wanted & ~searches.done.cpu().numpy()
            if request.has_stopped and request.decoding.beams == 1 and place % _LOOK_EVERY == 0:
                stopped = list(map(request.has_stopped, searches.tokens[:, 2 : place + 1, 0].tolist()))
                searches.limit.masked_fill_(to_device(np.array(stopped), self._device), 0)

            size = self._rounded(int(going.sum()), _COUNTS)
            if size < len(going):  # searches that are done leave
                done = np.flatnonzero(wanted & ~going)
                found |= zip(numbers[done].tolist(), self._answers(searches, done), strict=True)
                movers = size + np.flatnonzero(going[size:])
                holes = np.flatnonzero(~going)[: len(movers)]
                searches = searches.shrunk(size, *(to_device(x, self._device) for x in (holes, movers)))
                numbers[holes], going[holes] = numbers[movers], True
                numbers, wanted = numbers[:size], going[:size]
        return found

    @_computing()
    def _begin(self, request: Request, numbers: np.ndarray, each: int) -> tuple[BeamSearch, int]:
        """The searches, and the most tokens that any may write."""
        context, decoder, problems = request.context, self._selector.decoder, numbers // each
        starts = [request.starts[problem] if request.starts else () for problem in problems.tolist()]
        lengths, positions = np.array(list(map(len, starts))), decoder.pos_embed.num_embeddings
        room: Any = min(request.decoding.max_new_tokens or positions, positions)
        if decoder.config.pace is not None and not request.decoding.max_new_tokens:
            room = FREE_TOKENS + (decoder.config.pace * context.layout.lengths.cpu().numpy()[problems]).astype(int)
        limits = np.minimum(lengths + room, positions)
        given = np.full((len(starts), self._room(int(lengths.max()) + 2)), -1)
        for row, start in zip(given, starts, strict=True):
            row[1 : 2 + len(start)] = self._selector.ids.bos, *start
        seeds = request.seeds.ravel()[numbers].astype(np.int64) if request.decoding.temperature else numbers
        rows = self._rounded(context.layout.longest, _ROWS)
        inputs = (to_device(x, self._device) for x in (problems, given, limits, seeds.copy()))
        return BeamSearch.of(decoder, context, rows, request.decoding.beams, *inputs), int(limits.max())

    @_computing()
    def _steps(self, searches: BeamSearch, request: Request, place: int, steps: int) -> BeamSearch:
        """From this place on."""
        if place + steps >= searches.room:
            searches = searches.grown(self._room(place + steps + 1))
        longest_start = max(map(len, request.starts), default=0)
        if not (
            self._graph_cache and place > longest_start and self._graph_cache.steps(searches, request.decoding, steps)
        ):
            for at in range(place, place + steps):
                searches.step(self._selector, request.decoding, at + 1, has_given=at <= longest_start)
        return searches

    def _answers(self, searches: BeamSearch, which: np.ndarray) -> list[list[Hypothesis]]:
        found = []
        for beams in searches.answers(to_device(which, self._device)).cpu().numpy():
            if beams[0, 0, 0] < 0:
                raise SemdecError("the model has diverged: its output is not finite.", DIVERGED)
            # With more beams than there are possible answers, the best stands in for those that are missing.
            own = ((ids, totals) if ids[0] >= 0 else beams[0] for ids, totals in beams)
            found.append([Hypothesis(tuple(i[i >= 0].astype(int).tolist()), tuple(t[i >= 0].tolist())) for i, t in own])
        return found

    def _rounded(self, least: int, sizes: Sequence[int]) -> int:
        if not (self._graph_cache and least):
            return least
        return next((size for size in sizes if size >= least), _power_of_two(least))

    def _room(self, places: int) -> int:
        """For at least this many. No search needs more than the decoder's positions, the prefix and its last token."""
        room = self._rounded(places, _ROOMS) if self._graph_cache else _power_of_two(max(_FIRST_ROOM, places))
        return max(places, min(room, self._selector.decoder.pos_embed.num_embeddings + 2))


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
