"""Answering a run's validation rows, to score the answers and to choose the weights of a CTC head's search."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from semdec.cluster.stopping import StopRequest
from semdec.frozen.vocabulary import Vocabulary
from semdec.inference.answers import AnswerParser
from semdec.inference.ctc.recognizer import Recognizer
from semdec.inference.generator import GenerationRequest, SequenceGenerator
from semdec.metrics.text_metrics import CorpusScore, metrics_by_relevance
from semdec.models.ctc import greedy_texts
from semdec.models.decoder import Context
from semdec.models.head import Head
from semdec.models.joint import MicroBatch
from semdec.saved.checkpoint import ErrorRates
from semdec.settings.decoding import Decoding
from semdec.settings.search_weights import DECODER_ALONE, SearchWeights
from semdec.training.measuring import ValidationSet, for_each_micro_batch
from semdec.training.search_tuning import Candidate, tune_search
from semdec.training.step import Objective

_MAX_ANSWERED_SAMPLES = 128
_MAX_ANSWERED_TOKENS = 4096
_BATCH_SIZE = 32
_NUM_SCORES = 3


class Interrupted(Exception):
    """A rank has received a stop signal. All ranks raise this together."""


class Transcriber:
    """A `Transcriber` serves one validation. All ranks must call its methods, and all get the same results."""

    def __init__(
        self, objective: Objective, head: Head, vocabulary: Vocabulary, val_set: ValidationSet, stop: StopRequest
    ) -> None:
        self._objective = objective
        self._head = head
        self._vocabulary = vocabulary
        self._set = val_set
        self._stop = stop

    def measure_greedy(self) -> tuple[ErrorRates, bool]:
        """Return the error rates of the CTC head's likeliest classes, and whether those are nothing but blanks."""
        ctc_head = self._objective.model.decoder.ctc_head

        def transcribe(context: Context) -> list[str]:
            assert ctc_head
            assert context.frames
            return list(map(self._vocabulary.to_text, greedy_texts(ctc_head.padded_log_probs(context.frames))))

        texts, references = self._run(transcribe, self._set)
        return ErrorRates.of(texts, references), any(references) and not "".join(texts).strip()

    def score_answers(self, tunes_search: bool) -> tuple[SearchWeights, dict[str, float]]:
        """Answer some samples with the best weights for a CTC head's search, or else with the decoder alone.

        Return those weights, and the answers' leading scores.
        """
        count = min(_MAX_ANSWERED_SAMPLES, math.ceil(_MAX_ANSWERED_TOKENS / self._set.entries["target"].mean()))
        subset = self._set.subset(count)
        decoded, references = self._run(self._decode_alone, subset)
        weights, answers = DECODER_ALONE, decoded

        def find_candidates(weights: SearchWeights) -> list[list[Candidate]]:
            found, _ = self._run(partial(self._search, weights), subset)
            return [[Candidate(*fields) for fields in candidates] for candidates in found]

        if tunes_search:
            weights, answers = tune_search(find_candidates, decoded, references)
        single_references = [[reference] for reference in references]
        kind = subset.reader.split.manifest.encoder.kind
        names = metrics_by_relevance(kind, weights.uses_ctc, single_references, compression=1)[:_NUM_SCORES]
        return weights, {name: float(CorpusScore.compute(name, answers, single_references).value) for name in names}

    @cached_property
    def _recognizer(self) -> Recognizer:
        return Recognizer(self._objective.model.decoder, self._head, self._vocabulary, SearchWeights())

    def _search(self, weights: SearchWeights, context: Context) -> list[list[Candidate]]:
        found = self._recognizer.search(context, weights)
        return [
            [Candidate(self._vocabulary.to_text(text), log_probs) for _, text, log_probs in transcripts]
            for transcripts in found
        ]

    def _decode_alone(self, context: Context) -> list[str]:
        longest_target = int(self._set.entries["target"].max())
        generator = SequenceGenerator(self._objective.model.decoder, self._head, self._vocabulary.ids)
        found = generator.generate(GenerationRequest(context, Decoding(max_new_tokens=2 * longest_target)))
        return [AnswerParser(self._vocabulary).parse(hypothesis).solution for (hypothesis,) in found]

    def _run(self, transcribe: Callable[[Context], list], val_set: ValidationSet) -> tuple[list, list[str]]:
        """Return the result of `transcribe` for every sample, which must suit JSON, and the solution in its target."""
        world = self._objective.world
        parser = AnswerParser(self._vocabulary)
        rank_rows: list[tuple[int, Any, str]] = []

        def visit(micro_batch: MicroBatch, indices: np.ndarray) -> None:
            if self._stop.signal:
                return
            results = transcribe(self._objective.model.context(micro_batch, self._head.embedding_matrix))
            targets = np.split(micro_batch.labels.cpu().numpy(), micro_batch.target_layout.offsets[1:-1].tolist())
            for index, result, target in zip(indices.tolist(), results, targets, strict=True):
                _, solution = parser.detokenize(target.tolist())
                rank_rows.append((index, result, solution))

        entries = np.sort(val_set.entries, order=["source", "number"])  # similar lengths need less padding
        prefetcher = self._objective.prefetcher
        for_each_micro_batch(val_set.reader, prefetcher, entries, visit, "Answering", samples_per_rank=_BATCH_SIZE)
        if world.all_reduce_max(self._stop.signal):
            raise Interrupted
        rows = sorted(chain.from_iterable(world.all_gather_object(rank_rows)), key=itemgetter(0))
        return [result for _, result, _ in rows], [reference for _, _, reference in rows]
