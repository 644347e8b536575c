"""`semdec.load` and `TrainedModel`: generating, scoring and embedding answers to texts, files or features."""

import logging
from collections.abc import Generator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from semdec.errors import SemdecError
from semdec.inference.answers import Answer, join_answers
from semdec.inference.arguments import batch_slices
from semdec.inference.contexts import ProblemSet
from semdec.inference.loaded_model import LoadedModel, answering_mode
from semdec.inference.options import AnswerOptions
from semdec.inputs.arguments import Texts, as_texts
from semdec.models.aligner import Aligner

log = logging.getLogger("semdec")

Problems = Any
"""One problem or several: texts or, for a model that reads them, paths, PIL images, or pairs of samples and a rate."""


class TrainedModel:
    """A decoder with its frozen encoder and tokenizer. Only `semdec.load` makes one. Threads may share it."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model
        self._contexts = model.contexts

    def generate(
        self,
        problems: Problems,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        batch_size: int = 32,
        beams: int = 1,
        num_answers: int = 1,
        stop: Texts | None = None,
        start: Texts | None = None,
        lm: str | Path | None = None,
        choices: Texts | None = None,
    ) -> list[Answer]:
        """Generate `num_answers` answers for each problem in turn: samples, or the best beams in order.

        A model of sound takes paths or pairs of samples and their rate. A model of pictures takes paths or PIL images.
        Temperature 0 with one beam is greedy. By default an answer may be longer than any training target.
        Without a `seed`, each call draws new samples. A solution ends before the first `stop` text that it contains.
        Each answer begins with `start`, which is one text for all problems or one for each.

        With `choices`, the answers are the likeliest of those texts, and have the probability of each among them.

        A model with a CTC head searches with at least 8 beams, and takes no temperature and no start. Its answers have
        `words`, and a recording may have any length. `lm` adds a causal language model, by its hub id or its folder.
        """
        options = AnswerOptions.of(
            seed=seed,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            stop=stop,
            start=start,
            lm=lm,
            beams=beams,
            num_answers=num_answers,
            batch_size=batch_size,
            choices=choices,
        )
        answers = []
        for result in self._model.answer_rows(self._contexts.encoder.to_rows(problems), options, sets_aside=False):
            assert not isinstance(result, SemdecError)
            answers += result if isinstance(result, list) else [join_answers(list(result))]
        return answers

    def stream(
        self,
        problem: Problems,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Texts | None = None,
        start: str | None = None,
        lm: str | Path | None = None,
    ) -> Generator[str, None, Answer]:
        """Yield one greedy or sampled answer in pieces, which add up to `str()` of the answer from `generate`."""
        options = AnswerOptions.of(
            seed=seed,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            stop=stop,
            start=start,
            lm=lm,
        )
        (row,) = self._contexts.encoder.to_rows([problem])
        return self._model.stream(row, options)

    @answering_mode()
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
        seed: int | None = None,
        batch_size: int = 32,
        beams: int = 1,
        num_answers: int = 1,
        stop: Texts | None = None,
        start: Texts | None = None,
        lm: str | Path | None = None,
        choices: Texts | None = None,
    ) -> list[Answer]:
        """Generate answers from features: Data A (problems, width), and each problem's Data B if the model reads it.

        They may be arrays, tensors or lists. `a` may be None if the build pooled it from precomputed Data B.
        """
        options = AnswerOptions.of(
            seed=seed,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_p=top_p,
            stop=stop,
            start=start,
            lm=lm,
            beams=beams,
            num_answers=num_answers,
            batch_size=batch_size,
            choices=choices,
        )
        return list(chain(*self._model.answer(self._contexts.from_features(a, b), options)))

    def score(self, problems: Problems, solutions: Texts, *, batch_size: int = 32) -> list[float]:
        """Return the log-probability, in nats, that each problem's entire answer is its solution, with no thinking.

        With a CTC head, it is the mean of that head's and the decoder's, weighted as in the model's search.
        """
        return self._score(self._contexts.from_problems(problems), solutions, batch_size)

    def score_features(self, solutions: Texts, a: Any, b: Any = None, *, batch_size: int = 32) -> list[float]:
        """Return the same as `score`, given features as `decode` takes them."""
        return self._score(self._contexts.from_features(a, b), solutions, batch_size)

    @answering_mode()
    def embed_problems(self, texts: Problems, *, batch_size: int = 32) -> Tensor:
        """Return the predicted embedding of each problem's solution, as unit vectors (problems, width) on the CPU."""
        aligner = self._require_aligner()
        problem_set = self._contexts.from_problems(texts)
        indices = range(len(problem_set.problems))
        vectors = [torch.empty(0, aligner.config.embed_dim)]
        for batch in batch_slices(len(indices), batch_size, "Embedding"):
            vectors.append(aligner.predict(self._contexts.projected(problem_set, indices[batch])).cpu())
        return torch.cat(vectors)

    @answering_mode()
    def embed_solutions(self, texts: Texts, *, batch_size: int = 32) -> Tensor:
        """Return the Y-Encoder's embedding of each solution, as unit vectors in the space of `embed_problems`."""
        aligner = self._require_aligner()
        all_ids = []
        solutions = as_texts(texts, "solution")
        for number, (ids, is_cut) in enumerate(self._model.tokenizers.encode_for_y(solutions), 1):
            if not solutions[number - 1]:
                raise SemdecError(f"solution {number} is empty.", "Leave it out.")
            if is_cut:
                log.warning(f"solution {number} is cut to the model's limit of {len(ids)} tokens.")
            all_ids.append(ids)
        vectors = [torch.empty(0, aligner.config.embed_dim)]
        for batch in batch_slices(len(all_ids), batch_size, "Embedding"):
            vectors.append(aligner.y_encoder.embed_packed(*self._contexts.pack(all_ids[batch])).cpu())
        return torch.cat(vectors)

    @answering_mode()
    def _score(self, problem_set: ProblemSet, texts: Texts, batch_size: int) -> list[float]:
        indices = range(len(problem_set.problems))
        solutions = as_texts(texts, "solution")
        if len(solutions) != len(indices):
            raise SemdecError(
                f"there are {len(indices)} problems and {len(solutions)} solutions.", "Give one of each for every pair."
            )
        targets = self._model.encode_solutions(solutions, "solution")
        scores = []
        for batch in batch_slices(len(targets), batch_size, "Scoring"):
            context = self._contexts.context(problem_set, indices[batch])
            scores += self._model.score(context, targets[batch], np.arange(len(targets[batch]))).tolist()
        return scores

    def _require_aligner(self) -> Aligner:
        if not self._model.aligner:
            raise SemdecError(
                "this model has no Y-Encoder and no predictor, so it has no embeddings.",
                "Train one with --train.infonce_weight above 0, and a --model.conditioning other than none.",
            )
        return self._model.aligner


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

    `best` takes the weights with the lowest validation loss, or a CTC head's lowest error rate, in place of the latest.
    `precision` is what the encoder and the decoder compute in: fp32, or bf16, which is faster on hardware that has it.
    `revision` is a hub model's branch, tag or commit.
    """
    return TrainedModel(LoadedModel(path, trust_remote_code, best, precision, device, revision))
