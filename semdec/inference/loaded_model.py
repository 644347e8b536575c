"""A model in memory, which answers and scores prepared problems. `TrainedModel` is its public front."""

import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from semdec.cluster.devices import local_device
from semdec.device.kernels import without_cudnn_attention
from semdec.encoders.base import PreparedProblem
from semdec.errors import SMALLER_BATCH_REMEDY, SemdecError, explain_out_of_memory
from semdec.frozen.vocabulary import ANY_WORD_START
from semdec.inference.answerers import Answerer, make_answerer
from semdec.inference.answers import Answer, AnswerParser, answer_seeds, stream_pieces
from semdec.inference.arguments import batch_slices, stops_and_starts
from semdec.inference.choices import check_choices, choose
from semdec.inference.contexts import ContextBuilder, ProblemSet
from semdec.inference.ctc.recognizer import Recognizer, check_options
from semdec.inference.generator import GenerationRequest, SequenceGenerator, generation_mode
from semdec.inference.long_recordings import RecordingCutter
from semdec.inference.options import AnswerOptions
from semdec.inference.refusals import Refusals, without_refused
from semdec.inference.scoring import decoder_log_probs
from semdec.inference.steady_sound import is_steady
from semdec.inputs.media import Media
from semdec.inputs.rows import Row
from semdec.models.decoder import Context
from semdec.models.head import Head
from semdec.saved.model_folder import ModelFolder

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

RowResult = list[Answer] | Iterator[Answer] | SemdecError
"""A row's answers, or the pieces of a long recording's one answer, or the error that the row causes."""
_AnswerBatch = Callable[[list[int], Context], list[list[Answer]]]


@contextmanager
def answering_mode() -> Iterator[None]:
    with explain_out_of_memory(SMALLER_BATCH_REMEDY), without_cudnn_attention():
        yield


class LoadedModel:
    """A `LoadedModel` holds the trained weights, the frozen encoder and the searches. Threads may share it."""

    def __init__(
        self,
        path: str | Path,
        trust_remote_code: bool,
        best: bool,
        precision: str,
        device: str | torch.device | None = None,
        revision: str | None = None,
    ) -> None:
        """The arguments are those of `semdec.load`."""
        if precision not in _DTYPES:
            raise SemdecError(f"precision is {precision!r}.", "It must be 'fp32' or 'bf16'.")
        device = local_device() if device is None else torch.device(device)
        folder = ModelFolder(Path(path).expanduser(), best, revision)
        with explain_out_of_memory("Free some of it, or pass --precision bf16 (in Python, precision or device)."):
            model = folder.load(device)
            for parameter in model.parameters():
                parameter.data = parameter.to(_DTYPES[precision])
            self.contexts = ContextBuilder(folder, model.decoder, trust_remote_code, device, _DTYPES[precision])
        self.aligner = model.aligner
        self.tokenizers = folder.tokenizers
        self.info = folder.info
        self._decoder = model.decoder
        self._vocabulary = folder.vocabulary
        self._trust_remote_code = trust_remote_code

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the caches, which a copy builds again."""
        return {name: value for name, value in vars(self).items() if name not in ("_head", "_answerers", "_cutter")}

    @property
    def hears_words(self) -> bool:
        """Whether this is a model of sound with a CTC search, which times its words and takes long recordings."""
        return self.info.encoder.kind == "audio" and self.info.search_weights is not None

    @answering_mode()
    def answer_rows(self, rows: list[Row], options: AnswerOptions, sets_aside: bool) -> list[RowResult]:
        """Return each row's result. A long recording is answered only as its pieces are taken.

        With `sets_aside`, a row that cannot be read gets its error as its result. Otherwise that error is raised.
        """
        self.contexts.encoder.load()  # a failure to load is not the fault of any row
        if options.choices is None and isinstance(self.answerer(options.lm), Recognizer):
            check_options(options.decoding, has_start=bool(options.start))
        refusals: Refusals = {}
        results: dict[int, RowResult] = {}

        def prepare(indices: list[int]) -> tuple[list[int], ProblemSet]:
            whole = [index for index in indices if not self._needs_cutting(rows[index], options)]
            return whole, self.contexts.from_problems([rows[index] for index in whole], warns=False)

        readable, prepared = without_refused(prepare, list(range(len(rows))), refusals if sets_aside else None)
        if prepared:
            whole, problem_set = prepared
            problem_set.warn_if_cut()
            unencoded: Refusals = {}
            answers = self.answer(problem_set, options, unencoded if sets_aside else None)
            results = {row_index: unencoded.get(index, answers[index]) for index, row_index in enumerate(whole)}
        results |= {index: self._transcribe(rows[index], options) for index in readable if index not in results}
        return [refusals.get(index) or results[index] for index in range(len(rows))]

    @answering_mode()
    def answer(
        self, problem_set: ProblemSet, options: AnswerOptions, refusals: Refusals | None = None
    ) -> list[list[Answer]]:
        """Return each problem's answers. With `refusals`, one that cannot be encoded is added there, and gets none."""
        answer_batch = (
            self._plan_search(problem_set, options) if options.choices is None else self._plan_choice(options)
        )
        # Problems of similar length share a batch. They need less padding, and their answers tend to end together.
        longest_first = np.argsort([problem.length for problem in problem_set.problems], kind="stable")[::-1].tolist()
        answers: list[list[Answer]] = [[] for _ in longest_first]
        for batch in batch_slices(len(longest_first), options.batch_size, "Answering"):
            indices, context = without_refused(
                lambda indices: self.contexts.context(problem_set, indices), longest_first[batch], refusals
            )
            if context:
                for index, problem_answers in zip(indices, answer_batch(indices, context), strict=True):
                    answers[index] = problem_answers
        return answers

    @answering_mode()
    def stream(self, row: Row, options: AnswerOptions) -> Generator[str, None, Answer]:
        """Yield the text of a row's one answer as it is found, and then return the answer."""
        if isinstance(answerer := self.answerer(options.lm), SequenceGenerator):
            problem_set = self.contexts.from_problems([row])
            parser, make_request = self._plan_requests(problem_set, options)
            return parser.stream_text(answerer.stream(make_request([0], self.contexts.context(problem_set, [0]))))
        (pieces,) = self.answer_rows([row], options, sets_aside=False)
        assert not isinstance(pieces, SemdecError)
        return stream_pieces(pieces)

    def encode_solutions(self, solutions: list[str], noun: str) -> list[np.ndarray]:
        """Return the targets of answers with no thinking. An error calls each of them by this `noun`."""
        targets = []
        for number, (ids, is_cut) in enumerate(self._vocabulary.encode_targets([""] * len(solutions), solutions), 1):
            if is_cut:
                raise SemdecError(f"{noun} {number} is past the model's limit of {len(ids)} tokens.", "Shorten it.")
            targets.append(ids)
        return targets

    @generation_mode()
    def score(self, context: Context, targets: Sequence[np.ndarray], problems: np.ndarray) -> Tensor:
        """Return the log-probability of each target. `problems` has the index of each one's problem in `context`."""
        if isinstance(recognizer := self.answerer(None), Recognizer):
            return recognizer.score(context, targets, problems)
        return decoder_log_probs(self._decoder, self._head, context, targets, problems)

    def answerer(self, lm: str | Path | None) -> Answerer:
        """Return the model's search, with this language model. It is kept for later calls."""
        name = None if lm is None else os.path.expanduser(lm)
        if name not in self._answerers:
            self._answerers[name] = make_answerer(
                self.info, self._decoder, self._head, self._vocabulary, name, self._trust_remote_code
            )
        return self._answerers[name]

    def _plan_search(self, problem_set: ProblemSet, options: AnswerOptions) -> _AnswerBatch:
        parser, make_request = self._plan_requests(problem_set, options)
        answerer = self.answerer(options.lm)

        def search(indices: list[int], context: Context) -> list[list[Answer]]:
            problems = problem_set.problems
            silent = [at for at, index in enumerate(indices) if self._is_gated(problems[index])]
            found = zip(indices, answerer.generate(replace(make_request(indices, context), silent=silent)), strict=True)
            return [[parser.parse(one, problems[index].extent) for one in hypotheses] for index, hypotheses in found]

        return search

    def _plan_choice(self, options: AnswerOptions) -> _AnswerBatch:
        texts, num_answers = check_choices(options)
        targets = self.encode_solutions(texts, "choice")
        return lambda _, context: choose(self.score, context, texts, targets, num_answers)

    def _plan_requests(
        self, problem_set: ProblemSet, options: AnswerOptions
    ) -> tuple[AnswerParser, Callable[[list[int], Context], GenerationRequest]]:
        """Return what turns generated ids into answers, and a function that makes the request for a batch."""
        hashes = [problem.hash for problem in problem_set.problems]
        stops, start_texts = stops_and_starts(options.stop, options.start, len(hashes))
        parser = AnswerParser(self._vocabulary, stops)
        starts = self._vocabulary.encode_starts(start_texts)
        needs_word_starts = any(ANY_WORD_START in ids for ids in starts)  # finding them decodes the whole vocabulary
        word_start_ids = self._vocabulary.word_start_ids if needs_word_starts else np.empty(0, int)
        has_stopped = parser.has_stopped if stops else None
        seeds = answer_seeds(hashes, options.decoding, options.sampling.answers_so_far)

        def make_request(indices: list[int], context: Context) -> GenerationRequest:
            batch_starts = [starts[index] for index in indices]
            return GenerationRequest(
                context, options.decoding, seeds[indices], batch_starts, has_stopped, word_start_ids
            )

        return parser, make_request

    def _is_gated(self, problem: PreparedProblem) -> bool:
        if not (self.hears_words and self.info.config.model.noise_gate and isinstance(problem.content, Media)):
            return False
        rate = self.contexts.encoder.backbone.sampling_rate
        return is_steady(problem.content.decode(rate), rate)

    def _needs_cutting(self, row: Row, options: AnswerOptions) -> bool:
        if not self.hears_words or options.choices is not None:
            return False
        (row,) = self.contexts.encoder.to_rows([row])
        if not self._cutter.is_long(row):
            return False
        if options.num_answers > 1 or options.stop or options.decoding.max_new_tokens:
            raise SemdecError(
                f"{row.media} is long, so it gets one whole answer, piece by piece.",
                "Leave out num_answers, stop and max_new_tokens.",
            )
        return True

    def _transcribe(self, row: Row, options: AnswerOptions) -> Iterator[Answer]:
        """Yield the answers to the pieces of a long recording that have any words."""
        (row,) = self.contexts.encoder.to_rows([row])
        pieces = self._cutter.pieces(row, options.batch_size)
        while batch := list(islice(pieces, options.batch_size)):
            yield from (
                answer for (answer,) in self.answer(self.contexts.from_problems(batch), options) if answer.solution
            )

    @cached_property
    def _head(self) -> Head:
        """The output head, with the embedding matrix projected to the decoder's width once for all calls."""
        return self._decoder.head(self.contexts.embedding_matrix, sys.maxsize)

    @cached_property
    def _answerers(self) -> dict[str | None, Answerer]:
        return {}

    @cached_property
    def _cutter(self) -> RecordingCutter:
        assert self._decoder.ctc_head
        clip_frames = self.info.config.model.clip_frames or self.info.text.max_source_tokens
        return RecordingCutter(self.contexts, self._decoder.ctc_head, clip_frames)
