"""Answering and scoring with a model that has a CTC head."""

import sys
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from semdec.device.transfer import to_device
from semdec.errors import TRY_BEST_CHECKPOINT_REMEDY, SemdecError
from semdec.frozen.language_model import LanguageModel
from semdec.frozen.vocabulary import Vocabulary
from semdec.inference.ctc.search import JointSearch, Transcript, WeightedModel
from semdec.inference.ctc.steps import DecoderSteps, LanguageModelSteps
from semdec.inference.ctc.token_models import Autoregressive, Unigram
from semdec.inference.ctc.trie import TokenTrie
from semdec.inference.ctc.words import find_words
from semdec.inference.generator import GenerationRequest, Hypothesis, generation_mode
from semdec.inference.scoring import decoder_log_probs
from semdec.models.ctc import certain_blank, ctc_losses, greedy_texts
from semdec.models.decoder import Context, Decoder
from semdec.models.head import Candidates, Head
from semdec.settings.decoding import Decoding
from semdec.settings.search_weights import SearchWeights

MIN_BEAMS = 8
_UNSEEN_SHARE = 0.02
"""The share of the decoder's probability that goes by Zipf's law, so that it allows the tokens that it has not seen."""
_LM_SHARE = 0.35
"""A language model's weight, as a share of CTC's and the decoder's together."""
_LM_BONUS = 0.7
"""What each byte gains for each unit by which that weight exceeds the unigram model's."""


class Recognizer:
    """A `Recognizer` answers by the joint search. It takes the place of a `SequenceGenerator`, and is thread-safe."""

    def __init__(
        self,
        decoder: Decoder,
        head: Head,
        vocabulary: Vocabulary,
        weights: SearchWeights,
        language_model: LanguageModel | None = None,
    ) -> None:
        """A `language_model` takes the place of the unigram model."""
        assert decoder.ctc_head
        self._decoder = decoder
        self._ctc_head = decoder.ctc_head
        self._head = head
        self._vocabulary = vocabulary
        self._weights = weights
        self._language_model = language_model
        self._device = head.embedding_matrix.device

    @generation_mode()
    def generate(self, request: GenerationRequest) -> list[list[Hypothesis]]:
        """Return the `num_answers` best texts for each problem, as tokens. If it has fewer, the best is repeated."""
        decoding = request.decoding
        check_options(decoding, any(request.starts))
        num_beams = max(decoding.beams, MIN_BEAMS)
        found = self.search(request.context, self._weights, num_beams, decoding.num_answers, request.silent)
        problems = np.arange(len(found)).repeat(decoding.num_answers)
        best = [one for transcripts in found for one in _best_transcripts(transcripts, decoding.num_answers)]
        solutions = [transcript.text.decode().strip() for transcript in best]
        targets = [ids for ids, _ in self._vocabulary.encode_targets([""] * len(best), solutions)]
        scores = self.score(request.context, targets, problems).tolist()

        assert request.context.frames
        all_log_probs = self._ctc_head.host_log_probs(request.context.frames)
        hypotheses: list[list[Hypothesis]] = [[] for _ in found]
        for problem, transcript, target, score in zip(problems.tolist(), best, targets, scores, strict=True):
            ids = tuple(target[1:].tolist()[: decoding.max_new_tokens])
            words = find_words(transcript, found[problem], all_log_probs[problem], self._weights.decoder)
            hypotheses[problem].append(Hypothesis(ids, (score,) * len(ids), words))
        return hypotheses

    @generation_mode()
    def search(
        self,
        context: Context,
        weights: SearchWeights,
        num_beams: int = MIN_BEAMS,
        num_answers: int = 1,
        silent: Collection[int] = (),
    ) -> list[list[Transcript]]:
        """Return the texts that the search finishes for each problem, best first.

        Where the CTC head finds nothing to write, and for the problems `silent`, the text is empty.
        """
        assert context.frames
        log_probs = self._ctc_head.padded_log_probs(context.frames)
        if log_probs.isnan().any():
            raise SemdecError("the model has diverged: its output is not finite.", TRY_BEST_CHECKPOINT_REMEDY)
        greedy = [text.decode(errors="ignore") for text in greedy_texts(log_probs)]
        has_no_text = [index in silent or not text.strip() for index, text in enumerate(greedy)]
        is_silent = to_device(np.array(has_no_text), self._device)
        log_probs = torch.where(is_silent[:, None, None], certain_blank(self._device), log_probs)

        count = len(log_probs)
        bonus = weights.bonus
        models = []
        if weights.decoder:
            steps = DecoderSteps(self._decoder, self._search_head, self._vocabulary.ids.bos, context)
            models.append(
                WeightedModel(Autoregressive(self._decoder_trie, steps, count, _UNSEEN_SHARE), weights.decoder)
            )
        if self._language_model:
            language_model = Autoregressive(self._caseless_trie, LanguageModelSteps(self._language_model), count)
            models.append(WeightedModel(language_model, _LM_SHARE * (1 + weights.decoder)))
            bonus += _LM_BONUS * (models[-1].weight - weights.unigram)
        elif weights.unigram:
            unigram = Unigram(self._caseless_trie, count)
            models.append(WeightedModel(unigram, weights.unigram))
        found = JointSearch(log_probs, models, bonus, num_beams, num_answers).run()
        return [
            texts or [Transcript(0.0, text.encode(), [0.0, 0.0])] for texts, text in zip(found, greedy, strict=True)
        ]

    @generation_mode()
    def score(self, context: Context, targets: Sequence[np.ndarray], problems: np.ndarray) -> Tensor:
        """Return the mean of each target's log-probabilities by CTC and by the decoder, weighted as in the search.

        `problems` has the index in `context` of each target's problem. A text with too many bytes for its frames
        gets -inf.
        """
        assert context.frames
        assert context.frames.layout.host_lengths is not None
        log_probs = self._ctc_head.padded_log_probs(context.frames)[to_device(problems, self._device)]
        lengths = context.frames.layout.host_lengths[problems] * self._ctc_head.outputs_per_frame
        by_ctc = -ctc_losses(log_probs.transpose(0, 1), lengths, list(map(self._vocabulary.spell, targets)))
        if not (weight := self._weights.decoder):
            return by_ctc
        by_decoder = decoder_log_probs(self._decoder, self._head, context, targets, problems)
        return (by_ctc + weight * by_decoder) / (1 + weight)

    @cached_property
    def _search_head(self) -> Head:
        """The decoder's head over only the tokens that training has counted, of which a small corpus has few."""
        if not (prior := self._decoder.prior):
            return self._head
        ids = prior.counts.nonzero()[:, 0]
        return self._decoder.head(self._head.embedding_matrix, sys.maxsize, Candidates(ids, 0 * prior.counts[ids]))

    @cached_property
    def _decoder_trie(self) -> TokenTrie:
        return TokenTrie(self._vocabulary.token_bytes, [self._vocabulary.ids.eos], False, self._device)

    @cached_property
    def _caseless_trie(self) -> TokenTrie:
        """The tokens of the language model or the unigram model, which know nothing of the corpus's use of capitals."""
        if self._language_model:
            return TokenTrie(self._language_model.token_bytes, self._language_model.end_ids, True, self._device)
        return TokenTrie(self._vocabulary.token_bytes, [self._vocabulary.ids.eos], True, self._device)


def _best_transcripts(transcripts: list[Transcript], count: int) -> list[Transcript]:
    """Return the best transcripts that differ by more than spaces at their ends, filled up with the very best."""
    distinct: dict[bytes, Transcript] = {}
    for transcript in transcripts:
        distinct.setdefault(transcript.text.strip(), transcript)
    return [*distinct.values(), *transcripts[:1] * count][:count]


def check_options(decoding: Decoding, has_start: bool) -> None:
    """Raise if an option cannot work with the joint search."""
    remedy = "Leave it out, or train a model with --train.ctc_weight 0."
    if decoding.temperature:
        raise SemdecError("there is a temperature, and a model with a CTC head searches and cannot sample.", remedy)
    if has_start:
        raise SemdecError("there is a start, and a model with a CTC head writes only what its frames spell.", remedy)
