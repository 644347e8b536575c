"""`semdec.load` and `TrainedModel`: generating, scoring and embedding answers to texts, files or features."""

import logging
import os
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from semdec.cluster.devices import local_device
from semdec.device.kernels import without_cudnn_attention
from semdec.errors import SMALLER_BATCH_REMEDY, SemdecError, explain_out_of_memory
from semdec.frozen.vocabulary import ANY_WORD_START
from semdec.inference.answerers import Answerer, make_answerer
from semdec.inference.answers import Answer, AnswerParser, answer_seeds
from semdec.inference.arguments import batch_slices, stops_and_starts
from semdec.inference.contexts import ContextBuilder, ProblemSet
from semdec.inference.ctc.recognizer import Recognizer
from semdec.inference.generator import GenerationRequest
from semdec.inference.refusals import Refusals, without_refused
from semdec.inference.scoring import decoder_log_probs
from semdec.inputs.arguments import Texts, as_texts
from semdec.inputs.rows import Row
from semdec.models.aligner import Aligner
from semdec.models.head import Head
from semdec.saved.model_folder import ModelFolder
from semdec.settings.decoding import Decoding

log = logging.getLogger("semdec")

Problems = Any
"""One problem or several: texts or, for a model that reads them, paths, PIL images, or pairs of samples and a rate."""

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class SamplingState:
    """A seed, with the number of answers that each problem has been given so far.

    Passing one state as the `seed` of several calls gives the samples that a single call would give. In particular, a
    problem that comes again gets new answers.
    """

    def __init__(self, seed: int | None) -> None:
        self.seed = secrets.randbits(63) if seed is None else seed
        self.answers_so_far = Counter[int]()

    @staticmethod
    def of(seed: "int | SamplingState | None") -> "SamplingState":
        return seed if isinstance(seed, SamplingState) else SamplingState(seed)


@contextmanager
def _inference() -> Iterator[None]:
    with explain_out_of_memory(SMALLER_BATCH_REMEDY), without_cudnn_attention():
        yield


class TrainedModel:
    """A decoder with its frozen encoder and tokenizer. Only `semdec.load` makes one. Threads may share it."""

    def __init__(self, folder: ModelFolder, trust_remote_code: bool, device: torch.device, dtype: torch.dtype) -> None:
        model = folder.load(device)
        for parameter in model.parameters():
            parameter.data = parameter.to(dtype)
        self._decoder = model.decoder
        self._aligner = model.aligner
        self._tokenizers = folder.tokenizers
        self._vocabulary = folder.vocabulary
        self._info = folder.info
        self._trust_remote_code = trust_remote_code
        self._contexts = ContextBuilder(folder, model.decoder, trust_remote_code, device, dtype)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the caches, which a copy builds again."""
        return {name: value for name, value in vars(self).items() if name not in ("_head", "_answerers")}

    def generate(
        self,
        problems: Problems,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | SamplingState | None = None,
        batch_size: int = 32,
        beams: int = 1,
        num_answers: int = 1,
        stop: Texts | None = None,
        start: Texts | None = None,
        lm: str | Path | None = None,
    ) -> list[Answer]:
        """Generate `num_answers` answers for each problem in turn: samples, or the best beams in order.

        A model of sound takes paths or pairs of samples and their rate. A model of pictures takes paths or PIL images.
        Temperature 0 with one beam is greedy. By default an answer may be longer than any training target.
        Without a `seed`, each call draws new samples. A solution ends before the first `stop` text that it contains.
        Each answer begins with `start`, which is one text for all problems or one for each.

        A model with a CTC head searches with at least 8 beams, and takes no temperature and no start. `lm` adds a causal
        language model to that search, by its hub id or its folder.
        """
        sampling = SamplingState.of(seed)
        decoding = Decoding(max_new_tokens, temperature, top_p, sampling.seed, beams, num_answers)
        problem_set = self._contexts.from_problems(problems)
        return list(chain(*self._generate(problem_set, decoding, sampling, batch_size, stop, start, lm)))

    @_inference()
    def answer_rows(
        self,
        rows: list[Row],
        decoding: Decoding,
        sampling: SamplingState,
        batch_size: int,
        stop: Texts | None,
        start: str | None,
        lm: str | None,
    ) -> list[list[Answer] | SemdecError]:
        """Return each row's answers, or the error that it causes. This method is not part of the public API."""
        unprepared: Refusals = {}
        unencoded: Refusals = {}
        row_indices, problem_set = self._contexts.from_readable_rows(rows, unprepared)
        answers = self._generate(problem_set, decoding, sampling, batch_size, stop, start, lm, unencoded)
        results = {row_index: unencoded.get(index, answers[index]) for index, row_index in enumerate(row_indices)}
        return [unprepared.get(row_index) or results[row_index] for row_index in range(len(rows))]

    @_inference()
    def stream(
        self,
        problem: Problems,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | SamplingState | None = None,
        stop: Texts | None = None,
        start: str | None = None,
        lm: str | Path | None = None,
    ) -> Generator[str, None, Answer]:
        """Yield one greedy or sampled answer in pieces, which add up to `str()` of the answer from `generate`."""
        sampling = SamplingState.of(seed)
        decoding = Decoding(max_new_tokens, temperature, top_p, sampling.seed)
        problem_set = self._contexts.from_problems([problem])
        reader, make_request = self._plan_requests(problem_set, decoding, sampling, stop, start)
        return reader.stream_text(self._answerer(lm).stream(make_request([0])))

    @_inference()
    def encode(self, texts: Problems, *, batch_size: int = 32) -> tuple[Tensor, list[Tensor]]:
        """Return Data A (problems, width), and each problem's Data B (length, width), in fp32 on the CPU."""
        return self._contexts.features(texts, batch_size)

    def decode(
        self,
        a: Any,
        b: Any = None,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | SamplingState | None = None,
        batch_size: int = 32,
        beams: int = 1,
        num_answers: int = 1,
        stop: Texts | None = None,
        start: Texts | None = None,
        lm: str | Path | None = None,
    ) -> list[Answer]:
        """Generate answers from features: Data A (problems, width), and each problem's Data B if the model reads it.

        They may be arrays, tensors or lists. `a` may be None if the build pooled it from precomputed Data B.
        """
        sampling = SamplingState.of(seed)
        decoding = Decoding(max_new_tokens, temperature, top_p, sampling.seed, beams, num_answers)
        problem_set = self._contexts.from_features(a, b)
        return list(chain(*self._generate(problem_set, decoding, sampling, batch_size, stop, start, lm)))

    def score(self, problems: Problems, solutions: Texts, *, batch_size: int = 32) -> list[float]:
        """Return the log-probability, in nats, that each problem's entire answer is its solution, with no thinking.

        With a CTC head, it is the mean of that head's and the decoder's, weighted as in the model's search.
        """
        return self._score(self._contexts.from_problems(problems), solutions, batch_size)

    def score_features(self, solutions: Texts, a: Any, b: Any = None, *, batch_size: int = 32) -> list[float]:
        """Return the same as `score`, given features as `decode` takes them."""
        return self._score(self._contexts.from_features(a, b), solutions, batch_size)

    @_inference()
    def embed_problems(self, texts: Problems, *, batch_size: int = 32) -> Tensor:
        """Return the predicted embedding of each problem's solution, as unit vectors (problems, width) on the CPU."""
        aligner = self._require_aligner()
        problem_set = self._contexts.from_problems(texts)
        indices = range(len(problem_set.problems))
        vectors = [torch.empty(0, aligner.config.embed_dim)]
        for batch in batch_slices(len(indices), batch_size, "Embedding"):
            vectors.append(aligner.predict(self._contexts.projected(problem_set, indices[batch])).cpu())
        return torch.cat(vectors)

    @_inference()
    def embed_solutions(self, texts: Texts, *, batch_size: int = 32) -> Tensor:
        """Return the Y-Encoder's embedding of each solution, as unit vectors in the space of `embed_problems`."""
        aligner = self._require_aligner()
        all_ids = []
        solutions = as_texts(texts, "solution")
        for number, (ids, is_cut) in enumerate(self._tokenizers.encode_for_y(solutions), 1):
            if not solutions[number - 1]:
                raise SemdecError(f"solution {number} is empty.", "Leave it out.")
            if is_cut:
                log.warning(f"solution {number} is cut to the model's limit of {len(ids)} tokens.")
            all_ids.append(ids)
        vectors = [torch.empty(0, aligner.config.embed_dim)]
        for batch in batch_slices(len(all_ids), batch_size, "Embedding"):
            vectors.append(aligner.y_encoder.embed_packed(*self._contexts.pack(all_ids[batch])).cpu())
        return torch.cat(vectors)

    @_inference()
    def _score(self, problem_set: ProblemSet, texts: Texts, batch_size: int) -> list[float]:
        indices = range(len(problem_set.problems))
        solutions = as_texts(texts, "solution")
        if len(solutions) != len(indices):
            raise SemdecError(
                f"there are {len(indices)} problems and {len(solutions)} solutions.", "Give one of each for every pair."
            )
        targets = []
        for number, (ids, is_cut) in enumerate(self._vocabulary.encode_targets([""] * len(solutions), solutions), 1):
            if is_cut:
                raise SemdecError(f"solution {number} is past the model's limit of {len(ids)} tokens.", "Shorten it.")
            targets.append(ids)

        scores = []
        for batch in batch_slices(len(targets), batch_size, "Scoring"):
            context = self._contexts.context(problem_set, indices[batch])
            if isinstance(recognizer := self._answerer(None), Recognizer):
                scores += recognizer.score(context, targets[batch], np.arange(len(targets[batch]))).tolist()
            else:
                scores += decoder_log_probs(self._decoder, self._head, context, targets[batch]).tolist()
        return scores

    @_inference()
    def _generate(
        self,
        problem_set: ProblemSet,
        decoding: Decoding,
        sampling: SamplingState,
        batch_size: int,
        stop: Texts | None,
        start: Texts | None,
        lm: str | Path | None,
        refusals: Refusals | None = None,
    ) -> list[list[Answer]]:
        """Return each problem's answers. With `refusals`, one that cannot be encoded is added there, and gets none."""
        reader, make_request = self._plan_requests(problem_set, decoding, sampling, stop, start)
        answerer = self._answerer(lm)
        # Problems of similar length share a batch. They need less padding, and their answers tend to end together.
        longest_first = np.argsort([problem.length for problem in problem_set.problems], kind="stable")[::-1].tolist()
        answers: list[list[Answer]] = [[] for _ in longest_first]
        for batch in batch_slices(len(longest_first), batch_size, "Answering"):
            indices, request = without_refused(make_request, longest_first[batch], refusals)
            if request:
                for index, hypotheses in zip(indices, answerer.generate(request), strict=True):
                    answers[index] = [reader.parse(hypothesis) for hypothesis in hypotheses]
        return answers

    def _plan_requests(
        self,
        problem_set: ProblemSet,
        decoding: Decoding,
        sampling: SamplingState,
        stop: Texts | None,
        start: Texts | None,
    ) -> tuple[AnswerParser, Callable[[list[int]], GenerationRequest]]:
        """Return what turns generated ids into answers, and a function that makes the request for a batch."""
        hashes = [problem.hash for problem in problem_set.problems]
        stops, start_texts = stops_and_starts(stop, start, len(hashes))
        reader = AnswerParser(self._vocabulary, stops)
        starts = self._vocabulary.encode_starts(start_texts)
        needs_word_starts = any(ANY_WORD_START in ids for ids in starts)  # finding them decodes the whole vocabulary
        word_start_ids = self._vocabulary.word_start_ids if needs_word_starts else np.empty(0, int)
        has_stopped = reader.has_stopped if stops else None
        seeds = answer_seeds(hashes, decoding, sampling.answers_so_far)

        def make_request(indices: list[int]) -> GenerationRequest:
            context = self._contexts.context(problem_set, indices)
            batch_starts = [starts[index] for index in indices]
            return GenerationRequest(context, decoding, seeds[indices], batch_starts, has_stopped, word_start_ids)

        return reader, make_request

    @cached_property
    def _head(self) -> Head:
        """The output head, with the embedding matrix projected to the decoder's width once for all calls."""
        return self._decoder.head(self._contexts.embedding_matrix, sys.maxsize)

    @cached_property
    def _answerers(self) -> dict[str | None, Answerer]:
        """The search for each language model that has been asked for, and for none."""
        return {}

    def _answerer(self, lm: str | Path | None) -> Answerer:
        name = None if lm is None else os.path.expanduser(lm)
        if name not in self._answerers:
            self._answerers[name] = make_answerer(
                self._info, self._decoder, self._head, self._vocabulary, name, self._trust_remote_code
            )
        return self._answerers[name]

    def _require_aligner(self) -> Aligner:
        if not self._aligner:
            raise SemdecError(
                "this model has no Y-Encoder and no predictor, so it has no embeddings.",
                "Train one with --train.infonce_weight above 0, and a --model.conditioning other than none.",
            )
        return self._aligner


def load(
    path: str | Path,
    *,
    trust_remote_code: bool = False,
    best: bool = False,
    device: str | torch.device | None = None,
    precision: str = "fp32",
    revision: str | None = None,
) -> TrainedModel:
    """Open a run's folder, a checkpoint in it, a copy of its `model/`, or a hub id, on a GPU if there is one.

    `best` takes the run's weights with the lowest validation loss in place of its latest.
    `precision` is what the encoder and the decoder compute in: fp32, or bf16, which is faster on hardware that has it.
    `revision` is a hub model's branch, tag or commit.
    """
    if precision not in _DTYPES:
        raise SemdecError(f"precision is {precision!r}.", "It must be 'fp32' or 'bf16'.")
    device = local_device() if device is None else torch.device(device)
    folder = ModelFolder(Path(path).expanduser(), best, revision)
    with explain_out_of_memory("Free some of it, or pass --precision bf16 (in Python, precision or device)."):
        return TrainedModel(folder, trust_remote_code, device, _DTYPES[precision])
