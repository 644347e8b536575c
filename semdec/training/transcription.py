"""Transcribing a run's validation rows with its CTC head, to measure error rates and to choose the search's weights."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from semdec.cluster.stopping import StopRequest
from semdec.frozen.vocabulary import Vocabulary
from semdec.inference.answers import AnswerParser
from semdec.inference.ctc.recognizer import Recognizer
from semdec.inference.generator import GenerationRequest, SequenceGenerator
from semdec.models.ctc import greedy_texts
from semdec.models.decoder import Context
from semdec.models.head import Head
from semdec.models.joint import MicroBatch
from semdec.saved.checkpoint import ErrorRates
from semdec.settings.decoding import Decoding
from semdec.settings.search_weights import SearchWeights
from semdec.training.error_rates import error_rates
from semdec.training.measuring import ValidationSet, for_each_micro_batch
from semdec.training.search_tuning import Candidate, tune_search
from semdec.training.step import Objective

_MAX_TUNING_SAMPLES = 128
_SAMPLES_PER_SEARCH = 32


class Interrupted(Exception):
    """A rank has received a stop signal. All ranks raise this together."""


class Transcriber:
    """A `Transcriber` serves one validation. All ranks must call its methods, and all get the same results."""

    def __init__(
        self, objective: Objective, head: Head, vocabulary: Vocabulary, sets: Sequence[ValidationSet], stop: StopRequest
    ) -> None:
        self._objective = objective
        self._head = head
        self._vocabulary = vocabulary
        self._sets = sets
        self._stop = stop
        self._recognizer = Recognizer(objective.model.decoder, head, vocabulary, SearchWeights())

    def measure_greedy(self) -> tuple[ErrorRates, bool]:
        """Return the error rates of the CTC head's likeliest classes, and whether those are nothing but blanks."""
        ctc_head = self._objective.model.decoder.ctc_head

        def transcribe(context: Context) -> list[str]:
            assert ctc_head
            assert context.frames
            return [text.decode(errors="ignore") for text in greedy_texts(ctc_head.padded_log_probs(context.frames))]

        texts, references = self._run(transcribe, self._sets)
        return error_rates(texts, references), any(references) and not "".join(texts).strip()

    def tune(self) -> tuple[SearchWeights, ErrorRates]:
        """Return the best weights for the search, and its error rates with them."""
        sets = [val_set.subset(max(1, _MAX_TUNING_SAMPLES // len(self._sets))) for val_set in self._sets]

        def find_candidates(weights: SearchWeights) -> list[list[Candidate]]:
            found, _ = self._run(partial(self._search, weights) if weights.uses_ctc else self._decode_alone, sets)
            return [[Candidate(*fields) for fields in candidates] for candidates in found]

        _, references = self._run(lambda context: [None] * context.layout.num_sequences, sets)
        return tune_search(find_candidates, references)

    def _search(self, weights: SearchWeights, context: Context) -> list[list[Candidate]]:
        found = self._recognizer.search(context, weights)
        return [[Candidate(text.decode(), log_probs) for _, text, log_probs in transcripts] for transcripts in found]

    def _decode_alone(self, context: Context) -> list[list[Candidate]]:
        longest_target = max(int(val_set.entries["target"].max()) for val_set in self._sets)
        generator = SequenceGenerator(self._objective.model.decoder, self._head, self._vocabulary.ids)
        found = generator.generate(GenerationRequest(context, Decoding(max_new_tokens=2 * longest_target)))
        return [[Candidate(AnswerParser(self._vocabulary).parse(hypothesis).solution)] for (hypothesis,) in found]

    def _run(self, transcribe: Callable[[Context], list], sets: Sequence[ValidationSet]) -> tuple[list, list[str]]:
        """Return the result of `transcribe` for every sample, which must suit JSON, and the text of its target."""
        world = self._objective.world
        rank_rows: list[tuple[tuple[int, int], Any, str]] = []

        def visit(set_index: int, micro_batch: MicroBatch, indices: np.ndarray) -> None:
            if self._stop.signal:
                return
            results = transcribe(self._objective.model.context(micro_batch, self._head.embedding_matrix))
            targets = np.split(micro_batch.labels.cpu().numpy(), micro_batch.target_layout.offsets[1:-1].tolist())
            for index, result, target in zip(indices.tolist(), results, targets, strict=True):
                rank_rows.append(((set_index, index), result, self._vocabulary.spell(target).decode(errors="ignore")))

        for set_index, val_set in enumerate(sets):
            entries = np.sort(val_set.entries, order=["source", "number"])  # similar lengths need less padding
            for_each_micro_batch(
                val_set.reader,
                self._objective.prefetcher,
                entries,
                partial(visit, set_index),
                "Transcribing",
                samples_per_rank=_SAMPLES_PER_SEARCH,
            )
        if world.all_reduce_max(self._stop.signal):
            raise Interrupted
        rows = sorted(chain.from_iterable(world.all_gather_object(rank_rows)), key=lambda row: row[0])
        return [result for _, result, _ in rows], [reference for _, _, reference in rows]
