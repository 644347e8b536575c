"""Using a trained model: writing answers from texts or features, scoring them, and embedding texts."""

import logging
import secrets
import sys
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from semdec.cluster.world import local_device
from semdec.device.packed import Packed, to_device
from semdec.errors import SemdecError
from semdec.frozen.hub import Pretrained, load_encoder
from semdec.frozen.source import FrozenEncoder, SourceTokenizer
from semdec.frozen.vocabulary import table_of
from semdec.inference.answers import Answer, AnswerReader, answer_seeds
from semdec.inference.arguments import Texts, checked, listed, listed_features, spans, stops_and_starts
from semdec.inference.writer import Request, Writer
from semdec.models.aligner import Aligner
from semdec.models.decoder import Context
from semdec.models.head import Head
from semdec.models.layout import Layout
from semdec.saved.model_folder import ModelFolder
from semdec.settings.using import Decoding
from semdec.shards.samples import text_hash

log = logging.getLogger("semdec")

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_LOADING = threading.Lock()  # transformers changes global state while it loads


class Problems(NamedTuple):
    context: Callable[[list[int]], Context]
    """What the decoder is given of those that have these numbers."""
    hashes: list[int]
    lengths: list[int]


class TrainedModel:
    """A decoder with its frozen encoder and tokenizer. Only `semdec.load` makes one. Threads may share it."""

    def __init__(self, folder: ModelFolder, trust_remote_code: bool, device: torch.device, dtype: torch.dtype) -> None:
        model, self._tokenizers = folder.load(device), folder.tokenizers
        for parameter in model.parameters():
            parameter.data = parameter.to(dtype)
        self._model, self._decoder, self._config = model, model.decoder, folder.info.config
        self._folder, self._trust_remote_code, self._device = folder, trust_remote_code, device
        self._source = SourceTokenizer(folder.tokenizers, folder.info.text, folder.info.encoder, self._encoder)
        self._encoders: dict[bool, FrozenEncoder] = {}
        if other := folder.info.encoder.vocabulary:
            table = Pretrained.recorded(other, folder.path, trust_remote_code).table()
        else:
            table = table_of(self._encoder().model)
        self._vocabulary, self._table = folder.vocabulary, table.to(device, dtype)

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process loads the encoder for itself, since that may be remote code."""
        return {name: value for name, value in vars(self).items() if name not in ("_head", "_writer")} | {
            "_encoders": {}
        }

    def generate(
        self,
        problems: Texts,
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

        Temperature 0 with one beam is greedy. The default limit is the model's longest target.
        Without a `seed`, each call draws new samples. A solution ends before the first `stop` text that it has.
        An answer begins with `start`, which is one text for all problems or one for each.
        """
        decoding = Decoding(max_new_tokens, temperature, top_p, seed_or_random(seed), beams, num_answers)
        return self._write(self._of_problems(problems), decoding, batch_size, stop, start)

    def stream(
        self,
        problem: str,
        *,
        max_new_tokens: int | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop: Texts | None = None,
        start: str | None = None,
    ) -> Iterator[str]:
        """One greedy or sampled answer, in pieces as it is written. They add up to `str()` of `generate`'s answer."""
        if not isinstance(problem, str):
            raise SemdecError(f"the problem is a {type(problem).__name__}.", "Give one text.")
        decoding = Decoding(max_new_tokens, temperature, top_p, seed_or_random(seed))
        return self._stream(self._of_problems(problem), decoding, stop, start)

    def encode(self, texts: Texts, *, batch_size: int = 32) -> tuple[Tensor, list[Tensor]]:
        """Data A (N, A), and each text's Data B (L, H), in fp32 on the CPU, as the decoder is given them."""
        texts = listed(texts)
        sources = self._sources(texts)
        all_a, all_b = [torch.empty(0, self._folder.info.encoder.shape.a.width)], list[Tensor]()
        for span in spans(len(sources), batch_size, "Encoding"):
            a, b = self._encoded(sources[span], whole=True)
            all_a.append(a.cpu())
            all_b += b.values.cpu().split(b.lengths.tolist())
        for rows, ids, text in zip(all_b, sources, texts, strict=True):
            vars(rows)["semdec_origin"] = ids.tolist(), text_hash(text)
        return torch.cat(all_a), all_b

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
        return self._write(self._of_features(a, b), decoding, batch_size, stop, start)

    def score(self, problems: Texts, solutions: Texts, *, batch_size: int = 32) -> list[float]:
        """The log-probability, in nats, that each problem's whole answer is this solution, with no thinking."""
        return self._score(self._of_problems(problems), solutions, batch_size)

    def score_features(self, solutions: Texts, a: Any, b: Any = None, *, batch_size: int = 32) -> list[float]:
        """`score` with features in place of the problems, as `decode` takes them."""
        return self._score(self._of_features(a, b), solutions, batch_size)

    def embed_problems(self, texts: Texts, *, batch_size: int = 32) -> Tensor:
        """Unit vectors (N, E) on the CPU: where the predictor expects each problem's solution."""
        aligner, sources = self._required_aligner(), self._sources(listed(texts))
        vectors = [torch.empty(0, aligner.config.embed_dim)]
        for span in spans(len(sources), batch_size, "Embedding"):
            vectors.append(aligner.predict(self._context(sources[span])).cpu())
        return torch.cat(vectors)

    def embed_solutions(self, texts: Texts, *, batch_size: int = 32) -> Tensor:
        """Unit vectors (N, E) on the CPU from the Y-Encoder, in the space of `embed_problems`."""
        aligner, texts = self._required_aligner(), listed(texts, "solution")
        vectors = [torch.empty(0, aligner.config.embed_dim)]
        solutions = checked(texts, self._tokenizers.ys(texts), "solution")
        for span in spans(len(solutions), batch_size, "Embedding"):
            vectors.append(aligner.y_encoder.embed_packed(*self._packed(solutions[span])).cpu())
        return torch.cat(vectors)

    def _of_problems(self, texts: Texts, places: Sequence[str] = ()) -> Problems:
        sources = self._sources(problems := listed(texts), places)
        hashes, lengths = list(map(text_hash, problems)), list(map(len, sources))
        return Problems(lambda some: self._context([sources[at] for at in some]), hashes, lengths)

    def _of_features(self, a: Any, b: Any) -> Problems:
        info = self._folder.info
        model, limit = self._config.model, info.text.max_source_tokens
        features, origins = listed_features(a, b, model, info.encoder, (self._length("a"), self._length("b")))
        if model.copies and not all(origins):
            raise SemdecError(
                "this model copies tokens of its problem, which only the tensors that `encode` gave can tell it.",
                "Change those in place, or train with --model.head tied.",
            )
        if cut := sum(row.b is not None and len(row.b) > limit for row in features):
            log.warning(f"{cut:,} of Data B are cut to the model's limit of {limit:,} rows.")

        def context(some: list[int]) -> Context:
            rows, a, b, ids = [features[at] for at in some], None, None, None
            layout = Layout.exact(np.ones(len(rows)), self._device)
            if model.uses_a:
                a = to_device(np.stack([row.data_a(info.encoder.pooling) for row in rows]), self._device)
            if model.uses_b:
                b, layout = self._packed([row.b[:limit] for row in rows if row.b is not None])
            if model.copies:
                ids, _ = self._packed([np.array(origin[0]) for at in some if (origin := origins[at])])
            return self._decoder.context(a, b, layout, ids)

        hashes = [origin[1] if origin else row.digest for row, origin in zip(features, origins, strict=True)]
        return Problems(context, hashes, [0 if row.b is None else len(row.b) for row in features])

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
            context, (inputs, layout) = (
                problems.context(numbers[span]),
                self._packed([ids[:-1] for ids in targets[span]]),
            )
            labels = self._packed([ids[1:] for ids in targets[span]])[0].long()
            hidden = self._decoder.hidden(inputs, layout, context, self._table)
            scores += layout.sums(-self._decoder.nll(hidden, labels, layout, context, self._head)).tolist()
        return scores

    def _length(self, side: str) -> float:
        return float(standard.length) if (standard := getattr(self._decoder, f"standard_{side}", None)) else 0.0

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
            written = self._writer.write(request(order[span]))
            found |= zip(order[span], (list(map(reader.answer, some)) for some in written), strict=True)
        return [answer for at in range(len(order)) for answer in found[at]]

    def _stream(
        self,
        problem: Problems,
        decoding: Decoding,
        stop: Texts | None,
        start: str | None,
        seen: Counter[int] | None = None,
    ) -> Generator[str, None, Answer]:
        reader, request = self._requests(problem, decoding, stop, start, seen)
        return reader.pieces(self._writer.stream(request([0])))

    def _requests(
        self, problems: Problems, decoding: Decoding, stop: Texts | None, start: Texts | None, seen: Counter[int] | None
    ) -> tuple[AnswerReader, Callable[[list[int]], Request]]:
        stops, texts = stops_and_starts(stop, start, len(problems.hashes))
        reader, starts = AnswerReader(self._vocabulary, stops), self._vocabulary.starts(texts)
        seeds, has_stopped = answer_seeds(problems.hashes, decoding, seen), reader.has_stopped if stops else None

        def request(some: list[int]) -> Request:
            return Request(problems.context(some), decoding, seeds[some], [starts[at] for at in some], has_stopped)

        return reader, request

    def _encoder(self, whole: bool = False) -> FrozenEncoder:
        """Loaded on first use. Unless it must be `whole`, it lacks the layers that the decoder does not need."""
        info = self._folder.info.encoder
        whole = whole or self._config.model.uses_a or info.layer is None
        with _LOADING:
            if whole not in self._encoders:
                options = self._trust_remote_code, self._device, whole
                self._encoders[whole] = load_encoder(info, self._folder.path, *options)
        return self._encoders[whole]

    @cached_property
    def _head(self) -> Head:
        """Each token reads the whole table, so it is made as narrow as the decoder, once for all calls."""
        return self._decoder.head(self._table, sys.maxsize)

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self._decoder, self._head, self._vocabulary.ids, many=True)

    def _required_aligner(self) -> Aligner:
        if not self._model.aligner:
            raise SemdecError(
                "this model has no Y-Encoder and no predictor, so it has no embeddings.",
                "Train one with --train.infonce_weight above 0, and a --model.conditioning other than none.",
            )
        return self._model.aligner

    def _sources(self, problems: list[str], places: Sequence[str] = ()) -> list[np.ndarray]:
        if self._folder.info.encoder.is_own:
            raise SemdecError(
                "this model was trained on features of your own, so it has no encoder to read a text with.",
                "Give features to `decode`, or to `semdec generate` in a --file.",
            )
        return checked(problems, self._source.sources(problems), "problem", places)

    def _encoded(self, sources: list[np.ndarray], whole: bool = False) -> tuple[Tensor, Packed]:
        """By autocast, because an encoder's own code may count on the types of its weights."""
        encoder = self._encoder(whole)
        rounds = (self._table.dtype, table_of(encoder.model).dtype) == (torch.bfloat16, torch.float32)
        with torch.autocast(self._device.type, torch.bfloat16) if rounds else nullcontext():
            return encoder(Packed.of(sources))

    def _context(self, sources: list[np.ndarray]) -> Context:
        (a, b), (ids, layout) = self._encoded(sources), self._packed(sources)
        return self._decoder.context(a, b.values, layout, ids)

    def _packed(self, arrays: list[np.ndarray]) -> tuple[Tensor, Layout]:
        packed = Packed.of(arrays)
        return to_device(packed.values, self._device), Layout.exact(packed.lengths, self._device)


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
    return TrainedModel(
        ModelFolder(Path(path).expanduser(), best, revision), trust_remote_code, device, _DTYPES[precision]
    )
