"""The decoding loop. The host queues search steps on the device, and periodically collects the searches that ended."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch

from semdec.device.kernels import fast_kernels
from semdec.device.transfer import to_device
from semdec.errors import SMALLER_BATCH_REMEDY, TRY_BEST_CHECKPOINT_REMEDY, SemdecError, explain_out_of_memory
from semdec.frozen.vocabulary import ANY_WORD_START, TokenIds
from semdec.inference.ctc.words import Word
from semdec.inference.graph_cache import GraphCache
from semdec.inference.length_limit import LengthLimit
from semdec.inference.next_token import NO_TOKEN, TokenSelector
from semdec.inference.search import ANSWER_POSITION, BOS_POSITION, BeamSearch, initial_tokens
from semdec.models.decoder import Context, Decoder
from semdec.models.head import Head
from semdec.settings.decoding import Decoding

# Each combination of shapes needs its own CUDA graph, so with graphs every size is rounded up to one of a few values.
# A size above the last value is rounded up to a power of two.
_GRAPH_BATCH_SIZES = (2, 8, 32)
_GRAPH_MEMORY_LENGTHS = (128, 512)
_GRAPH_CAPACITIES = (64, 256, 1024)

_MIN_CAPACITY = 32
"""The number of positions that a search allocates at first, without graphs."""
_MAX_SAMPLING_BATCH = 32
"""The batch size for sampling, unless there are more problems. Each search holds a copy of its problem's memory."""
_CHECK_INTERVAL = 8
"""The number of steps between costly checks: for ended searches on a GPU, which is a host sync, and for stop texts."""


@dataclass(frozen=True)
class Hypothesis:
    """A `Hypothesis` is one generated token sequence. It has no BOS, and ends in EOS unless it was cut short."""

    ids: tuple[int, ...]
    cumulative_log_probs: tuple[float, ...]
    """The log-probability of the sequence up to and including each token."""
    words: tuple[Word, ...] | None = None
    """The words of the text, with their times as fractions of the problem. Only a CTC head's search finds them."""


@dataclass(frozen=True)
class GenerationRequest:
    """A `GenerationRequest` holds a batch of encoded problems and the options for generating their answers."""

    context: Context
    decoding: Decoding
    seeds: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The seed of each answer, (problems, num_answers). Only sampling needs seeds."""
    starts: Sequence[Sequence[int]] = ()
    """For each problem, the token ids that its answers are forced to start with. The last may be `ANY_WORD_START`."""
    has_stopped: Callable[[Sequence[int]], bool] | None = None
    """A function that tells from a partial answer's ids whether it can end early. It is ignored with several beams."""
    word_start_ids: np.ndarray = field(default_factory=lambda: np.empty(0, int))
    """The ids that `ANY_WORD_START` stands for, if a start has it."""
    silent: Collection[int] = ()
    """The indices of the problems that a CTC head's search must find empty."""

    @property
    def searches_per_problem(self) -> int:
        """Sampling runs one search for each answer, while one beam search yields all the answers to its problem."""
        return self.decoding.num_answers if self.decoding.temperature else 1


@contextmanager
def generation_mode() -> Iterator[None]:
    """Disable gradients, select the fastest kernels, and turn an out-of-memory error into a message with a remedy."""
    with explain_out_of_memory(SMALLER_BATCH_REMEDY), torch.no_grad(), fast_kernels():
        yield


class SequenceGenerator:
    """A `SequenceGenerator` generates token sequences by greedy decoding, sampling or beam search. It is thread-safe.

    With `use_graphs`, a generator on a GPU pads its tensors to a few shapes and replays a CUDA graph for each shape.
    Capturing the graphs pays off only if it generates many answers. `length_limit` applies to the requests that have no
    `max_new_tokens`.
    """

    def __init__(
        self,
        decoder: Decoder,
        head: Head,
        ids: TokenIds,
        use_graphs: bool = False,
        length_limit: LengthLimit | None = None,
    ) -> None:
        self._length_limit = length_limit
        self._device = head.embedding_matrix.device
        self._selector = TokenSelector(decoder, head, ids)
        self._graph_cache = GraphCache(self._selector) if use_graphs and supports_graphs(self._device) else None

    def generate(self, request: GenerationRequest) -> list[list[Hypothesis]]:
        """Return `num_answers` hypotheses for each problem. Each ends at its EOS or at its maximum length."""
        num_problems = request.context.layout.num_sequences
        # The searches are numbered problem by problem.
        search_ids = np.arange(num_problems * request.searches_per_problem)
        batch_size = max(num_problems, _MAX_SAMPLING_BATCH)
        results: dict[int, list[Hypothesis]] = {}
        for first in range(0, len(search_ids), batch_size):
            results |= self._run_searches(request, search_ids[first : first + batch_size])

        answers = []
        for problem_search_ids in search_ids.reshape(-1, request.searches_per_problem).tolist():
            hypotheses = [hypothesis for search_id in problem_search_ids for hypothesis in results[search_id]]
            answers.append(hypotheses[: request.decoding.num_answers])
        return answers

    def stream(self, request: GenerationRequest) -> Iterator[list[int]]:
        """Generate an answer to the first problem, and yield all its ids after each step. It requires a single beam."""
        first_search = np.array([0])
        searches, _ = self._start_searches(request, first_search)
        position = BOS_POSITION
        while True:
            searches = self._run_steps(searches, request, position, num_steps=1)
            position += 1
            if searches.done.item():
                break
            yield searches.partial_answers(position)[0].tolist()
        (hypotheses,) = self._read_hypotheses(searches, first_search)
        yield list(hypotheses[0].ids)

    def _run_searches(self, request: GenerationRequest, search_ids: np.ndarray) -> dict[int, list[Hypothesis]]:
        """Run one batch of searches to the end, and return their hypotheses by search id."""
        # The batch is padded with repeats of its searches. Only the real searches have a result to collect.
        batch_size = self._round_up_for_graphs(len(search_ids), _GRAPH_BATCH_SIZES)
        is_uncollected = np.arange(batch_size) < len(search_ids)
        search_ids = np.resize(search_ids, batch_size)
        searches, max_steps = self._start_searches(request, search_ids)

        checks_are_free = self._device.type == "cpu" and not self._graph_cache
        check_interval = 1 if checks_are_free else _CHECK_INTERVAL
        position = BOS_POSITION
        results: dict[int, list[Hypothesis]] = {}
        while is_uncollected.any():
            steps_until_check = check_interval - position % check_interval
            steps_left = BOS_POSITION + max_steps - position
            num_steps = min(steps_until_check, steps_left)
            searches = self._run_steps(searches, request, position, num_steps)
            position += num_steps

            is_running = is_uncollected & ~searches.done.cpu().numpy()
            if position % _CHECK_INTERVAL == 0:
                self._end_stopped_searches(searches, request, position)

            # Searches that have ended stay in the batch until the running ones fit into a smaller batch.
            batch_size = self._round_up_for_graphs(int(is_running.sum()), _GRAPH_BATCH_SIZES)
            if batch_size < searches.num_searches:
                ended = np.flatnonzero(is_uncollected & ~is_running)
                results.update(zip(search_ids[ended].tolist(), self._read_hypotheses(searches, ended), strict=True))
                searches, old_indices = self._shrink_batch(searches, is_running, batch_size)
                search_ids = search_ids[old_indices]
                is_uncollected = is_running[old_indices]
        return results

    @generation_mode()
    def _start_searches(self, request: GenerationRequest, search_ids: np.ndarray) -> tuple[BeamSearch, int]:
        """Create the searches on the device. Return them with the largest number of steps that any of them can take."""
        problem_indices = search_ids // request.searches_per_problem
        starts = [request.starts[problem] if request.starts else () for problem in problem_indices.tolist()]
        capacity = self._choose_capacity(ANSWER_POSITION + max(map(len, starts)))
        tokens = initial_tokens(self._selector.ids.bos, starts, capacity)

        decoder = self._selector.decoder
        max_new_tokens = self._max_new_tokens(request, problem_indices)
        start_lengths = np.array([len(start) - start.count(ANY_WORD_START) for start in starts])
        max_length = np.minimum(start_lengths + max_new_tokens, decoder.max_positions)
        if request.decoding.temperature:
            seeds = request.seeds.ravel()[search_ids].astype(np.int64)
        else:
            seeds = np.zeros_like(search_ids)

        searches = BeamSearch.start(
            decoder,
            request.context,
            problem_indices=to_device(problem_indices, self._device),
            tokens=to_device(tokens, self._device),
            max_length=to_device(max_length, self._device),
            seeds=to_device(seeds, self._device),
            num_beams=request.decoding.beams,
            memory_length=self._round_up_for_graphs(request.context.layout.max_length, _GRAPH_MEMORY_LENGTHS),
        )
        return searches, int(max_length.max())

    def _max_new_tokens(self, request: GenerationRequest, problem_indices: np.ndarray) -> int | np.ndarray:
        """Return how many tokens may follow the forced start, as one limit for all searches or as a limit for each."""
        decoder = self._selector.decoder
        if request.decoding.max_new_tokens:
            return min(request.decoding.max_new_tokens, decoder.max_positions)
        if self._length_limit is None:
            return decoder.max_positions
        return self._length_limit.max_new_tokens(request.context.layout.lengths.cpu().numpy()[problem_indices])

    @generation_mode()
    def _run_steps(self, searches: BeamSearch, request: GenerationRequest, position: int, num_steps: int) -> BeamSearch:
        """Advance the searches from `position` by `num_steps`. Return them, in larger tensors if they had to grow."""
        end_position = position + num_steps
        if end_position >= searches.capacity:
            searches = searches.grow(self._choose_capacity(end_position + 1))

        # The step at position p generates the p-th token. The graphs are captured without forced tokens.
        longest_start = max(map(len, request.starts), default=0)
        graph_cache = self._graph_cache if position > longest_start else None
        if graph_cache and graph_cache.try_replay(searches, request.decoding, num_steps):
            return searches
        for p in range(position, end_position):
            word_start_ids = to_device(request.word_start_ids, self._device) if p <= longest_start else None
            searches.step(self._selector, request.decoding, cache_length=p + 1, word_start_ids=word_start_ids)
        return searches

    def _end_stopped_searches(self, searches: BeamSearch, request: GenerationRequest, position: int) -> None:
        """Make each search whose partial answer satisfies `request.has_stopped` end at its next step."""
        if request.has_stopped and request.decoding.beams == 1:
            has_stopped = np.array([request.has_stopped(ids) for ids in searches.partial_answers(position).tolist()])
            searches.max_length.masked_fill_(to_device(has_stopped, self._device), 0)

    def _shrink_batch(
        self, searches: BeamSearch, is_running: np.ndarray, batch_size: int
    ) -> tuple[BeamSearch, np.ndarray]:
        """Cut the batch to `batch_size`, after moving the running searches beyond that size into free indices.

        Return the smaller batch, and the index that each of its searches had before.
        """
        move_from = batch_size + np.flatnonzero(is_running[batch_size:])
        move_to = np.flatnonzero(~is_running)[: len(move_from)]
        old_indices = np.arange(batch_size)
        old_indices[move_to] = move_from
        searches = searches.shrink(
            batch_size, move_from=to_device(move_from, self._device), move_to=to_device(move_to, self._device)
        )
        return searches, old_indices

    def _read_hypotheses(self, searches: BeamSearch, indices: np.ndarray) -> list[list[Hypothesis]]:
        """Copy the finished hypotheses of the searches at `indices` to the host. Each search has one for each beam."""
        results = []
        for padded_hypotheses in searches.finished_hypotheses(to_device(indices, self._device)).cpu().numpy():
            hypotheses = [_unpad_hypothesis(ids, log_probs) for ids, log_probs in padded_hypotheses]
            best = hypotheses[0]
            if not best.ids:
                raise SemdecError("the model has diverged: its output is not finite.", TRY_BEST_CHECKPOINT_REMEDY)
            # If there are more beams than possible answers, the best hypothesis replaces the missing ones.
            results.append([hypothesis if hypothesis.ids else best for hypothesis in hypotheses])
        return results

    def _round_up_for_graphs(self, size: int, graph_sizes: Sequence[int]) -> int:
        """If graphs are used, round `size` up to one of `graph_sizes` or, above those, to a power of two."""
        if not self._graph_cache or size == 0:
            return size
        for graph_size in graph_sizes:
            if graph_size >= size:
                return graph_size
        return _next_power_of_two(size)

    def _choose_capacity(self, required: int) -> int:
        """Return how many positions to allocate: at least `required`, and enough more that growing is rare."""
        if self._graph_cache:
            rounded = self._round_up_for_graphs(required, _GRAPH_CAPACITIES)
        else:
            rounded = _next_power_of_two(max(_MIN_CAPACITY, required))
        longest_possible = ANSWER_POSITION + self._selector.decoder.max_positions
        return max(required, min(rounded, longest_possible))


def supports_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def _unpad_hypothesis(ids: np.ndarray, cumulative_log_probs: np.ndarray) -> Hypothesis:
    is_token = ids != NO_TOKEN
    return Hypothesis(tuple(ids[is_token].astype(int).tolist()), tuple(cumulative_log_probs[is_token].tolist()))


def _next_power_of_two(n: int) -> int:
    """Return the smallest power of two that is at least n."""
    return 1 << (n - 1).bit_length()
