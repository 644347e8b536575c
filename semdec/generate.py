"""Using a trained model: writing answers, scoring them, and embedding problems and solutions."""

import logging
import math
import reprlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from semdec.config import Decoding, as_number
from semdec.errors import SemdecError, check_text
from semdec.frozen.hub import load_encoder
from semdec.frozen.source import SourceTokenizer
from semdec.frozen.tokens import Tokenized
from semdec.frozen.vocabulary import Vocabulary, table_of
from semdec.inputs.rows import Row, stripped
from semdec.models.aligner import Aligner, PredictorLayout
from semdec.models.attention import Buckets
from semdec.models.decoder import Context
from semdec.models.decoding import Hypothesis, answer_keys, decode
from semdec.models.head import Head
from semdec.models.joint import MicroBatch
from semdec.models.y_encoder import YLayout
from semdec.packed import Packed, moved
from semdec.saved.model_folder import ModelFolder
from semdec.shards.samples import text_hash
from semdec.world import local_device

log = logging.getLogger("semdec")

Texts = str | Iterable[str]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Answer:
    thinking: str
    solution: str
    finished: bool
    """False if the token limit ended it, and not its own EOS."""
    log_probability: float = field(default=math.nan, compare=False)
    """Of all its tokens with the EOS, in nats, whatever the temperature."""

    def __str__(self) -> str:
        return "\n\n".join(filter(None, (self.thinking, self.solution)))


class TrainedModel:
    """A decoder with its frozen encoder and tokenizer. Only `semdec.load` makes one. Threads may share it."""

    def __init__(
        self, path: Path, trust_remote_code: bool, best: bool, device: torch.device, dtype: torch.dtype
    ) -> None:
        folder = ModelFolder(path, best)
        model, self._tokenizers = folder.load(device), folder.tokenizers
        for parameter in model.parameters():
            parameter.data = parameter.to(dtype)
        self._model, self._decoder, self._config = model, model.decoder, folder.info.config
        self._source = SourceTokenizer(folder.tokenizers.main, folder.info.text, folder.info.encoder.prefix)
        self._encoder = load_encoder(
            folder.info.encoder, folder.path, trust_remote_code, device, self._config.model.uses_a
        )
        self._vocabulary, self._table = folder.vocabulary, table_of(self._encoder.model).to(dtype)
        self._device = device

    def generate(
        self,
        problems: Texts,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        batch_size: int = 32,
        beams: int = 1,
        num_answers: int = 1,
    ) -> list[Answer]:
        """`num_answers` for the first problem, then as many for the next: samples, or the best beams in order.

        Temperature 0 with one beam is greedy. The default limit is the model's longest target.
        """
        decoding, problems = Decoding(max_new_tokens, temperature, top_p, seed, beams, num_answers), _listed(problems)
        sources, keys = self._sources(problems), answer_keys([text_hash(problem) for problem in problems], decoding)
        found = []
        for span in _spans(len(sources), batch_size):
            context = self._context(sources[span])
            found += decode(self._decoder, context, self._head, self._vocabulary.ids, decoding, keys[span])
        return [read_answer(hypothesis, self._vocabulary) for some in found for hypothesis in some]

    def score(self, problems: Texts, solutions: Texts, *, batch_size: int = 32) -> list[float]:
        """The log-probability, in nats, that each problem's whole answer is this solution, with no thinking."""
        problems, solutions = _listed(problems), _listed(solutions, "solution")
        if len(problems) != len(solutions):
            raise SemdecError(
                f"there are {len(problems)} problems and {len(solutions)} solutions.",
                "Give one of each for every pair.",
            )
        sources, targets = self._sources(problems), []
        for number, (ids, cut) in enumerate(self._vocabulary.targets([""] * len(solutions), solutions), 1):
            if cut:
                raise SemdecError(f"solution {number} is past the model's limit of {len(ids)} tokens.", "Shorten it.")
            targets.append(ids)
        scores = []
        for span in _spans(len(sources), batch_size):
            micro = MicroBatch.of(self._config, Buckets, sources[span], targets[span])
            a, b = self._encoder(micro.source)
            micro = replace(moved(micro, self._device), a=a, b=b)
            scores += micro.inputs.like(-self._model.nll(micro, self._head)).sums().tolist()
        return scores

    def embed_problems(self, texts: Texts, *, batch_size: int = 32) -> Tensor:
        """Unit vectors (N, E) on the CPU: where the predictor expects each problem's solution."""
        aligner, sources = self._required_aligner(), self._sources(_listed(texts))
        vectors = [torch.empty(0, aligner.config.embed_dim)]
        for span in _spans(len(sources), batch_size):
            layout = PredictorLayout.of(self._decoder.config, np.array([len(ids) for ids in sources[span]]), Buckets)
            vectors.append(aligner.predict(self._context(sources[span]), moved(layout, self._device)).cpu())
        return torch.cat(vectors)

    def embed_solutions(self, texts: Texts, *, batch_size: int = 32) -> Tensor:
        """Unit vectors (N, E) on the CPU from the Y-Encoder, in the space of `embed_problems`."""
        aligner, texts = self._required_aligner(), _listed(texts, "solution")
        vectors = [torch.empty(0, aligner.config.embed_dim)]
        solutions = _checked(texts, self._tokenizers.ys(texts), "solution")
        for span in _spans(len(solutions), batch_size):
            ids = Packed.of(solutions[span])
            ids, layout = moved((ids, YLayout.of(ids.lengths, Buckets)), self._device)
            vectors.append(aligner.y_encoder.embed_packed(ids, layout).cpu())
        return torch.cat(vectors)

    @cached_property
    def _head(self) -> Head:
        """Each token reads the whole table, so it is made as narrow as the decoder, once for all calls."""
        return self._decoder.head(self._table, sys.maxsize)

    def _required_aligner(self) -> Aligner:
        if not self._model.aligner:
            raise SemdecError(
                "this model has no Y-Encoder and no predictor, so it has no embeddings.",
                "Train one with --train.infonce_weight above 0, and a --model.conditioning other than none.",
            )
        return self._model.aligner

    def _sources(self, problems: list[str]) -> list[np.ndarray]:
        return _checked(problems, self._source.sources(problems), "problem")

    def _context(self, sources: list[np.ndarray]) -> Context:
        batch = Packed.of(sources)
        return self._decoder.context(*self._encoder(batch), len(batch), batch.values.to(self._device))


def fitted_problems(model: TrainedModel, rows: list[Row]) -> list[str]:
    """As a build would keep them: a long conversation loses its oldest turns."""
    problems = [model._source.latest(row.turns) if row.turns else row.text.problem for row in rows]
    for row, problem in zip(rows, problems, strict=True):
        if problem != row.text.problem:
            log.warning(f"{row.where} loses its oldest turns to the model's limit.")
    return problems


def _listed(texts: Texts, kind: str = "problem") -> list[str]:
    is_table = isinstance(texts, Mapping) or hasattr(texts, "columns")  # which would give its columns' names
    if is_table or not np.iterable(texts):
        raise SemdecError(
            f"the {kind}s are a {type(texts).__name__}.", "Give a text, or a list or one column of texts."
        )
    listed = [texts] if isinstance(texts, str) else list(texts)
    for number, text in enumerate(listed, 1):
        if not isinstance(text, str):
            raise SemdecError(f"{kind} {number} is {reprlib.repr(text)}.", "Give a text, or leave it out.")
        check_text(text, f"{kind} {number}")
    return [stripped(text) for text in listed]


def _checked(texts: list[str], tokenized: list[Tokenized], kind: str) -> list[np.ndarray]:
    for number, (text, (ids, cut)) in enumerate(zip(texts, tokenized, strict=True), 1):
        if not text or not len(ids):
            raise SemdecError(f"{kind} {number} is empty.", "Leave it out.")
        if cut:
            log.warning(f"{kind} {number} is cut to the model's limit of {len(ids)} tokens.")
    return [ids for ids, _ in tokenized]


def _spans(count: int, batch_size: int) -> Iterator[slice]:
    if (batch_size := as_number(batch_size, int, "batch_size")) < 1:
        raise SemdecError(f"batch_size is {batch_size}.", "It must be at least 1.")
    return (slice(start, start + batch_size) for start in range(0, count, batch_size))


def read_answer(hypothesis: Hypothesis, vocabulary: Vocabulary) -> Answer:
    ids, finished = list(hypothesis.ids), hypothesis.ids[-1] == vocabulary.ids.eos
    thinking, solution = vocabulary.read_target(ids[:-1] if finished else ids, finished)
    return Answer(thinking, solution, finished, hypothesis.log_probability)


def load(
    path: str | Path,
    *,
    trust_remote_code: bool = False,
    best: bool = False,
    device: str | torch.device | None = None,
    precision: str = "fp32",
) -> TrainedModel:
    """Open a run's folder, a checkpoint in it, or a copy of its `model/` or `model-best/`, on a GPU if there is one.

    `best` takes the run's weights with the lowest validation loss in place of its latest.
    `precision` is what the trained parts compute in: fp32, or bf16, which is faster on hardware that has it.
    """
    if precision not in _DTYPES:
        raise SemdecError(f"precision is {precision!r}.", "It must be 'fp32' or 'bf16'.")
    device = local_device() if device is None else torch.device(device)
    return TrainedModel(Path(path), trust_remote_code, best, device, _DTYPES[precision])
