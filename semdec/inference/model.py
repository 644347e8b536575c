"""Using a trained model: writing answers from texts, files or features, scoring them, and embedding both."""

import secrets
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from semdec.cluster.world import local_device
from semdec.device.kernels import without_cudnn_attention
from semdec.errors import SMALLER_BATCH, SemdecError, out_of_memory_explained
from semdec.inference.answers import Answer, AnswerReader, answer_seeds
from semdec.inference.arguments import Given, Texts, checked, listed, spans, stops_and_starts
from semdec.inference.generator import Request, SequenceGenerator
from semdec.inference.reading import ProblemReader, Problems
from semdec.models.aligner import Aligner
from semdec.models.head import Head
from semdec.saved.model_folder import ModelFolder
from semdec.settings.commands import Decoding

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@contextmanager
def _running() -> Iterator[None]:
    """Around all that runs the encoder or the decoder for a caller."""
    with out_of_memory_explained(SMALLER_BATCH), without_cudnn_attention():
        yield


class TrainedModel:
    """A decoder with its frozen encoder and tokenizer. Only `semdec.load` makes one. Threads may share it."""

    def __init__(self, folder: ModelFolder, trust_remote_code: bool, device: torch.device, dtype: torch.dtype) -> None:
        model, self._tokenizers = folder.load(device), folder.tokenizers
        for parameter in model.parameters():
            parameter.data = parameter.to(dtype)
        self._model, self._decoder, self._vocabulary = model, model.decoder, folder.vocabulary
        self._reader = ProblemReader(folder, model.decoder, trust_remote_code, device, dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_head", "_generator")}

    def generate(
        self,
        problems: Given,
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
    ) -> list[Answer]:
        """`num_answers` for the first problem, then as many for the next: samples, or the best beams in order.

        A model of sound takes paths or pairs of samples and their rate, and one of pictures paths or PIL images.
        Temperature 0 with one beam is greedy. The default limit is the model's longest target.
        Without a `seed`, each call draws new samples. A solution ends before the first `stop` text that it has.
        An answer begins with `start`, which is one text for all problems or one for each.
        """
        decoding = Decoding(max_new_tokens, temperature, top_p, seed_or_random(seed), beams, num_answers)
        return self._write(self._reader.of(problems), decoding, batch_size, stop, start)

    def stream(
        self,
        problem: Given,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Texts | None = None,
        start: str | None = None,
    ) -> Iterator[str]:
        """One greedy or sampled answer, in pieces as it is written. They add up to `str()` of `generate`'s answer."""
        if not isinstance(problem, str) and not self._reader.kind:
            raise SemdecError(f"the problem is a {type(problem).__name__}.", "Give one text.")
        decoding = Decoding(max_new_tokens, temperature, top_p, seed_or_random(seed))
        return self._stream(self._reader.of([problem]), decoding, stop, start)

    @_running()
    def encode(self, texts: Given, *, batch_size: int = 32) -> tuple[Tensor, list[Tensor]]:
        """Data A (N, A), and each problem's Data B (L, H), in fp32 on the CPU, as the decoder is given them."""
        return self._reader.encode(texts, batch_size)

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
    ) -> list[Answer]:
        """`generate` from features: Data A (N, A), and for a model that reads it each row's Data B (L, H).

        They may be arrays, tensors or lists. `a` may be None where the build pooled it from a user's own Data B.
        """
        decoding = Decoding(max_new_tokens, temperature, top_p, seed_or_random(seed), beams, num_answers)
        return self._write(self._reader.of_features(a, b), decoding, batch_size, stop, start)

    def score(self, problems: Given, solutions: Texts, *, batch_size: int = 32) -> list[float]:
        """The log-probability, in nats, that each problem's whole answer is this solution, with no thinking."""
        return self._score(self._reader.of(problems), solutions, batch_size)

    def score_features(self, solutions: Texts, a: Any, b: Any = None, *, batch_size: int = 32) -> list[float]:
        """`score` with features in place of the problems, as `decode` takes them."""
        return self._score(self._reader.of_features(a, b), solutions, batch_size)

    @_running()
    def embed_problems(self, texts: Given, *, batch_size: int = 32) -> Tensor:
        """Unit vectors (N, E) on the CPU: where the predictor expects each problem's solution."""
        aligner, problems = self._required_aligner(), self._reader.of(texts)
        vectors = [torch.empty(0, aligner.config.embed_dim)]
        numbers = list(range(len(problems.hashes)))
        for span in spans(len(numbers), batch_size, "Embedding"):
            vectors.append(aligner.predict(problems.projected(numbers[span])).cpu())
        return torch.cat(vectors)

    @_running()
    def embed_solutions(self, texts: Texts, *, batch_size: int = 32) -> Tensor:
        """Unit vectors (N, E) on the CPU from the Y-Encoder, in the space of `embed_problems`."""
        aligner, texts = self._required_aligner(), listed(texts, "solution")
        vectors = [torch.empty(0, aligner.config.embed_dim)]
        solutions = checked(texts, self._tokenizers.ys(texts), "solution")
        for span in spans(len(solutions), batch_size, "Embedding"):
            vectors.append(aligner.y_encoder.embed_packed(*self._reader.packed(solutions[span])).cpu())
        return torch.cat(vectors)

    @_running()
    def _score(self, problems: Problems, texts: Texts, batch_size: int) -> list[float]:
        numbers = list(range(len(problems.hashes)))
        if len(solutions := listed(texts, "solution")) != len(numbers):
            raise SemdecError(
                f"there are {len(numbers)} problems and {len(solutions)} solutions.", "Give one of each for every pair."
            )
        targets, scores = [], []
        for number, (ids, cut) in enumerate(self._vocabulary.targets([""] * len(solutions), solutions), 1):
            if cut:
                raise SemdecError(f"solution {number} is past the model's limit of {len(ids)} tokens.", "Shorten it.")
            targets.append(ids)
        for span in spans(len(targets), batch_size, "Scoring"):
            context, packed = problems.context(numbers[span]), self._reader.packed
            inputs, layout = packed([ids[:-1] for ids in targets[span]])
            labels = packed([ids[1:] for ids in targets[span]])[0].long()
            states = self._decoder.states(inputs, layout, context, self._reader.embedding_matrix)
            scores += layout.sums(-self._decoder.nll(states, labels, layout, context, self._head)).tolist()
        return scores

    @_running()
    def _write(
        self,
        problems: Problems,
        decoding: Decoding,
        batch_size: int,
        stop: Texts | None,
        start: Texts | None,
        seen: Counter[int] | None = None,
    ) -> list[Answer]:
        """Problems of like length share a batch. They pad less, and their answers tend to end together."""
        reader, request = self._requests(problems, decoding, stop, start, seen)
        order, found = np.argsort(problems.lengths, kind="stable")[::-1].tolist(), dict[int, list[Answer]]()
        for span in spans(len(order), batch_size, "Answering"):
            written = self._generator.write(request(order[span]))
            found |= zip(order[span], (list(map(reader.answer, some)) for some in written), strict=True)
        return [answer for at in range(len(order)) for answer in found[at]]

    @_running()
    def _stream(
        self,
        problem: Problems,
        decoding: Decoding,
        stop: Texts | None,
        start: str | None,
        seen: Counter[int] | None = None,
    ) -> Generator[str, None, Answer]:
        reader, request = self._requests(problem, decoding, stop, start, seen)
        return reader.pieces(self._generator.stream(request([0])))

    def _requests(
        self, problems: Problems, decoding: Decoding, stop: Texts | None, start: Texts | None, seen: Counter[int] | None
    ) -> tuple[AnswerReader, Callable[[list[int]], Request]]:
        stops, texts = stops_and_starts(stop, start, len(problems.hashes))
        reader, starts = AnswerReader(self._vocabulary, stops), self._vocabulary.starts(texts)
        seeds, has_stopped = answer_seeds(problems.hashes, decoding, seen), reader.has_stopped if stops else None

        def request(some: list[int]) -> Request:
            return Request(problems.context(some), decoding, seeds[some], [starts[at] for at in some], has_stopped)

        return reader, request

    @cached_property
    def _head(self) -> Head:
        """Each token reads the whole table, so it is made as narrow as the decoder, once for all calls."""
        return self._decoder.head(self._reader.embedding_matrix, sys.maxsize)

    @cached_property
    def _generator(self) -> SequenceGenerator:
        return SequenceGenerator(self._decoder, self._head, self._vocabulary.ids, many=True)

    def _required_aligner(self) -> Aligner:
        if not self._model.aligner:
            raise SemdecError(
                "this model has no Y-Encoder and no predictor, so it has no embeddings.",
                "Train one with --train.infonce_weight above 0, and a --model.conditioning other than none.",
            )
        return self._model.aligner


def seed_or_random(seed: int | None) -> int:
    return secrets.randbits(63) if seed is None else seed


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
    with out_of_memory_explained("Free some of it, or pass --precision bf16 (in Python, precision or device)."):
        return TrainedModel(folder, trust_remote_code, device, _DTYPES[precision])
