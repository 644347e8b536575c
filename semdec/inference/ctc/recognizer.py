"""Answering and scoring with a model that has a CTC head."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.device.transfer import to_device
from semdec.errors import TRY_BEST_CHECKPOINT_REMEDY, SemdecError
from semdec.frozen.language_model import LanguageModel
from semdec.frozen.vocabulary import Vocabulary
from semdec.inference.ctc.search import JointSearch, Transcript, WeightedModel
from semdec.inference.ctc.token_models import Autoregressive, Unigram
from semdec.inference.ctc.transformers import DecoderSteps, LanguageModelSteps
from semdec.inference.ctc.trie import TokenTrie
from semdec.inference.generator import GenerationRequest, Hypothesis, generation_mode
from semdec.inference.scoring import decoder_log_probs
from semdec.models.ctc import BLANK, certain_blank, greedy_texts
from semdec.models.decoder import Context, Decoder
from semdec.models.head import Head
from semdec.settings.search_weights import SearchWeights

MIN_BEAMS = 8
_LM_WEIGHT = 0.5
_LM_BONUS = 0.25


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
        """Return the `num_answers` best texts for each problem, as tokens. If it has fewer, the best one is repeated."""
        decoding = request.decoding
        _check_request(request)
        found = self.search(request.context, self._weights, max(decoding.beams, MIN_BEAMS), decoding.num_answers)
        texts = []
        for transcripts in found:
            distinct = list(dict.fromkeys(transcript.text.decode().strip() for transcript in transcripts))
            texts += (distinct + distinct[:1] * decoding.num_answers)[: decoding.num_answers]

        targets = [ids for ids, _ in self._vocabulary.encode_targets([""] * len(texts), texts)]
        problems = np.arange(len(found)).repeat(decoding.num_answers)
        hypotheses = []
        for target, log_prob in zip(targets, self.score(request.context, targets, problems).tolist(), strict=True):
            ids = tuple(target[1:].tolist()[: decoding.max_new_tokens])
            hypotheses.append(Hypothesis(ids, (log_prob,) * len(ids)))
        return [
            hypotheses[start : start + decoding.num_answers] for start in range(0, len(texts), decoding.num_answers)
        ]

    def stream(self, request: GenerationRequest) -> Iterator[list[int]]:
        """Yield the ids of the first problem's answer at once, since any of them can change until the search ends."""
        yield list(self.generate(request)[0][0].ids)

    @generation_mode()
    def search(
        self, context: Context, weights: SearchWeights, num_beams: int = MIN_BEAMS, num_answers: int = 1
    ) -> list[list[Transcript]]:
        """Return the texts that the search finishes for each problem, best first.

        Where the CTC head finds nothing to write, as in silence, the text is empty whatever the other models expect.
        """
        assert context.frames
        log_probs = self._ctc_head.padded_log_probs(context.frames)
        if log_probs.isnan().any():
            raise SemdecError("the model has diverged: its output is not finite.", TRY_BEST_CHECKPOINT_REMEDY)
        greedy = [text.decode(errors="ignore") for text in greedy_texts(log_probs)]
        is_silent = to_device(np.array([not text.strip() for text in greedy]), self._device)
        log_probs = torch.where(is_silent[:, None, None], certain_blank(self._device), log_probs)

        count = len(log_probs)
        bonus = weights.bonus
        models = []
        if weights.decoder:
            steps = DecoderSteps(self._decoder, self._head, self._vocabulary.ids.bos, context)
            models.append(WeightedModel(Autoregressive(self._decoder_trie, steps, count), weights.decoder))
        if self._language_model:
            language_model = Autoregressive(self._caseless_trie, LanguageModelSteps(self._language_model), count)
            models.append(WeightedModel(language_model, _LM_WEIGHT))
            bonus += _LM_BONUS
        elif weights.unigram:
            unigram = Unigram(self._caseless_trie, len(self._vocabulary.token_bytes), count, self._device)
            models.append(WeightedModel(unigram, weights.unigram))
        found = JointSearch(log_probs, models, bonus, num_beams, num_answers).run()
        return [texts or [Transcript(0.0, text.encode(), [])] for texts, text in zip(found, greedy, strict=True)]

    @generation_mode()
    def score(self, context: Context, targets: Sequence[np.ndarray], problems: np.ndarray) -> Tensor:
        """Return the mean of each target's log-probabilities by CTC and by the decoder, weighted as in the search.

        `problems` has the index in `context` of each target's problem. A text with too many bytes for its frames
        gets -inf.
        """
        assert context.frames
        assert context.frames.layout.host_lengths is not None
        texts = [self._vocabulary.spell(target) for target in targets]
        ctc_losses = F.ctc_loss(
            self._ctc_head.padded_log_probs(context.frames)[to_device(problems, self._device)].transpose(0, 1),
            to_device(np.frombuffer(b"".join(texts), np.uint8).astype(np.int64), self._device),
            (context.frames.layout.host_lengths[problems] * self._ctc_head.outputs_per_frame).tolist(),
            list(map(len, texts)),
            BLANK,
            reduction="none",
        )
        if not (weight := self._weights.decoder):
            return -ctc_losses
        by_decoder = decoder_log_probs(self._decoder, self._head, context.select(problems), targets)
        return (weight * by_decoder - ctc_losses) / (1 + weight)

    @cached_property
    def _decoder_trie(self) -> TokenTrie:
        return TokenTrie(self._vocabulary.token_bytes, [self._vocabulary.ids.eos], False, self._device)

    @cached_property
    def _caseless_trie(self) -> TokenTrie:
        """The tokens of the language model or the unigram model, which know nothing of the corpus's use of capitals."""
        if self._language_model:
            return TokenTrie(self._language_model.token_bytes, self._language_model.end_ids, True, self._device)
        return TokenTrie(self._vocabulary.token_bytes, [self._vocabulary.ids.eos], True, self._device)


def _check_request(request: GenerationRequest) -> None:
    remedy = "Leave it out, or train a model with --train.ctc_weight 0."
    if request.decoding.temperature:
        raise SemdecError("there is a temperature, and a model with a CTC head searches and cannot sample.", remedy)
    if any(request.starts):
        raise SemdecError("there is a start, and a model with a CTC head writes only what its frames spell.", remedy)
