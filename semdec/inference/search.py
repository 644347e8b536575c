"""Batched beam search on the device, one token per step. Greedy decoding and sampling are searches with one beam.

A step updates its tensors in place and never synchronizes with the host, so it can be replayed as a CUDA graph.
The loop that calls it is in `generator.py`.

Shapes use these letters:
    N: searches in the batch
    W: beams per search
    T: the capacity, which is the number of positions allocated for each search
    S: the padded length of the memory, which is the encoded problem that cross-attention reads
    D: channels per attention head
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.inference.cached_layers import attend_by_search, mask_to_bias, memory_keys_and_values, run_cached_layers
from semdec.inference.next_token import NO_TOKEN, CopyInputs, ForcedTokens, TokenSelector
from semdec.models.decoder import Context, Decoder
from semdec.models.match_features import next_match_features
from semdec.settings.decoding import Decoding

# Position 0 holds the *prefix*, which is Data A projected to the decoder's width. A model that does not read Data A
# leaves it unused. Position 1 holds BOS, and the answer starts at position 2.
_PREFIX_POSITION = 0
BOS_POSITION = 1
ANSWER_POSITION = 2

# The columns of `BeamSearch.finished`. They share one tensor so that a step reorders them with one gather.
_FINISHED_COLUMNS = range(4)
_SCORE, _LENGTH, _LAST_TOKEN, _LOG_PROB = _FINISHED_COLUMNS

_NO_SLOT = -1
_TRUNCATED_SCORE_OFFSET = -1e9  # ranks a hypothesis that hit the length limit below every hypothesis that ends in EOS


class _BeamCandidates(NamedTuple):
    """The 2W best one-token extensions of each search's beams, in descending order of log-probability."""

    tokens: Tensor
    """The new token of each candidate, (N, 2W)."""
    log_probs: Tensor
    """The cumulative log-probability of each candidate, including its new token, (N, 2W)."""
    parent_beams: Tensor
    """The index of the beam that each candidate extends, (N, 2W)."""
    history_slots: Tensor
    """The `BeamSearch.history_slots` of each candidate's parent beam, (N, 2W, T)."""
    is_eos: Tensor
    """Whether each candidate's new token is EOS, (N, 2W)."""


@dataclass(frozen=True, kw_only=True)
class BeamSearch:
    """A `BeamSearch` holds the state of N independent searches, which advance together.

    The tokens and the KV cache form a T x W grid, whose cells are called *slots*. A step writes beam w's entry to
    slot w of the current position, and entries never move. Instead, each beam keeps a list of slot indices,
    `history_slots`, which says which slot holds its token at each position. Reordering the beams copies only these
    indices, and never the KV cache.

    Every field is a tensor whose first dimension is N, so that searches can be copied and dropped field by field.
    """

    # Progress.
    position: Tensor
    """The position of the next input token, (N,). It is the same for all searches."""
    max_length: Tensor
    """The maximum number of tokens in each search's answer, (N,)."""
    seeds: Tensor
    """The seed that each search samples with, (N,)."""
    done: Tensor
    """Whether each search has ended, (N,). Further steps do not change the result of such a search."""

    # The problem. These tensors do not change during the search.
    memory_kv: Tensor
    """The cross-attention keys and values of each layer in turn, (N, 2 * layers, heads, S, D)."""
    memory_mask: Tensor
    """The padding mask of the memory, which is True at real tokens, (N, S)."""
    copy_keys: Tensor
    """The copy head's key for each token of the problem, (N, S, d_model). The tensor is empty without a copy head."""
    source_ids: Tensor
    """The token ids that the copy head can copy, (N, S). The tensor is empty without a copy head."""

    # The entries of the slots.
    kv_cache: Tensor
    """The self-attention keys and values of each layer in turn, (N, 2 * layers, heads, T, W, D)."""
    tokens: Tensor
    """The token in each slot, (N, T, W). Future positions hold `NO_TOKEN`, or a token that is forced there."""
    cumulative_log_probs: Tensor
    """The log-probability of the sequence that ends in each slot, (N, T, W)."""

    # The live beams, in descending order of log-probability.
    history_slots: Tensor
    """The slot that each beam uses at each position, or `_NO_SLOT`, (N, W, T)."""
    match_state: Tensor
    """The state from which the copy head's n-gram match features are computed, (N, W, 2, S).

    For each token of the problem it holds two counts: how many of the beam's latest tokens repeat the problem up to
    that token, and the highest such count in this answer so far. It is empty if the model has no match features.
    """

    # The best finished hypotheses so far, in descending order of score.
    finished: Tensor
    """The score, length, last token and log-probability of each hypothesis, (N, W, 4). Unused ones score -inf."""
    finished_history_slots: Tensor
    """The history slots of each hypothesis, (N, W, T). They omit its last token, which is stored in no slot."""

    @staticmethod
    def start(
        decoder: Decoder,
        context: Context,
        *,
        problem_indices: Tensor,
        tokens: Tensor,
        max_length: Tensor,
        seeds: Tensor,
        num_beams: int,
        memory_length: int,
    ) -> "BeamSearch":
        """Create one search for each of `problem_indices` (N,), which select problems of `context`.

        `tokens` (N, T) comes from `initial_tokens`. Every problem's memory is padded to `memory_length`.
        """
        num_searches, capacity = tokens.shape
        memory_indices, memory_mask = context.layout.padded_indices(problem_indices, memory_length)
        memory_kv = memory_keys_and_values(decoder, context.memory, memory_indices)
        _, kv_count, heads, _, head_dim = memory_kv.shape

        if decoder.copy_head and context.source_ids is not None:
            copy_keys = decoder.copy_head.key(context.memory)[memory_indices]
            source_ids = context.source_ids[memory_indices].long()
        else:
            copy_keys = memory_kv.new_empty(num_searches, 0)
            source_ids = memory_indices.new_empty(num_searches, 0)
        match_positions = memory_length if decoder.config.has_match_features else 0

        # All beams begin with the same BOS. Only the first is live, or the first step would find duplicate candidates.
        cumulative_log_probs = memory_kv.new_full((num_searches, capacity, num_beams), -torch.inf, dtype=torch.float64)
        cumulative_log_probs[:, BOS_POSITION, 0] = 0
        history_slots = memory_indices.new_full((num_searches, num_beams, capacity), _NO_SLOT)
        history_slots[:, :, BOS_POSITION] = 0
        finished = cumulative_log_probs.new_ones(num_searches, num_beams, len(_FINISHED_COLUMNS))
        finished[:, :, _SCORE] = -torch.inf

        searches = BeamSearch(
            position=torch.full_like(max_length, _PREFIX_POSITION),
            max_length=max_length,
            seeds=seeds,
            done=memory_mask.new_zeros(num_searches),
            memory_kv=memory_kv,
            memory_mask=memory_mask,
            copy_keys=copy_keys,
            source_ids=source_ids,
            kv_cache=memory_kv.new_zeros(num_searches, kv_count, heads, capacity, num_beams, head_dim),
            tokens=tokens[:, :, None].repeat(1, 1, num_beams),
            cumulative_log_probs=cumulative_log_probs,
            history_slots=history_slots,
            match_state=memory_mask.new_zeros(num_searches, num_beams, 2, match_positions, dtype=torch.uint8),
            finished=finished,
            finished_history_slots=history_slots.clone(),
        )
        if context.prefix is not None:  # run the prefix through the layers, only to cache its keys and values
            searches.history_slots[:, :, _PREFIX_POSITION] = 0
            prefixes = context.prefix[problem_indices].repeat_interleave(num_beams, 0)
            searches._run_layers(decoder, prefixes, cache_length=1)
        searches.position.fill_(BOS_POSITION)
        return searches

    @property
    def num_searches(self) -> int:
        return self.tokens.shape[0]

    @property
    def capacity(self) -> int:
        return self.tokens.shape[1]

    @property
    def num_beams(self) -> int:
        return self.tokens.shape[2]

    @property
    def _shared_position(self) -> Tensor:
        """The position of all searches as a (1,) view, which can be used as an index without a host sync."""
        return self.position[:1]

    @property
    def _answer_length(self) -> Tensor:
        """The number of answer tokens, including the token that the current step generates, (1,)."""
        # The step writes `position + 1` and the answer starts at 2, so the length is `(position + 1) - 2 + 1`.
        return self._shared_position

    def step(
        self, selector: TokenSelector, decoding: Decoding, cache_length: int, word_start_ids: Tensor | None = None
    ) -> None:
        """Extend every search by one token.

        Self-attention reads the first `cache_length` positions of the cache. Positions after the current one are
        masked, so `cache_length` may be larger than needed. Under a CUDA graph it is always the capacity.

        If `word_start_ids` is given, the step forces tokens: a search whose next position already holds a token must
        choose that token, and one whose next position holds `ANY_WORD_START` must choose among those ids.
        """
        hidden, match_features, match_state = self._decode_position(selector, cache_length)
        candidates = self._score_candidates(selector, decoding, hidden, match_features, word_start_ids)
        at_max_length = self._answer_length >= self.max_length
        self._record_finished(candidates, at_max_length)
        kept, kept_log_probs = self._choose_live_beams(candidates)
        self._update_done(kept_log_probs, at_max_length)
        self.position.add_(1)
        self._store_live_beams(candidates, kept, kept_log_probs, match_state)

    def _decode_position(
        self, selector: TokenSelector, cache_length: int
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Run the decoder on each beam's latest token.

        Return the hidden states (N * W, d_model), the copy head's n-gram match features (see `match_features.py`), and
        each beam's next `match_state`. The last two are None for a model without match features.
        """
        decoder = selector.decoder
        input_ids = self.tokens.index_select(1, self._shared_position)[:, 0]
        match_features = match_state = None
        if decoder.config.has_match_features:
            match_features, match_state = next_match_features(
                self.match_state, input_ids, self.source_ids, self.memory_mask
            )
        # The learned position embeddings count from BOS. RoPE, in `_run_layers`, counts from the prefix.
        decoder_position = self._shared_position - BOS_POSITION
        x = decoder.embed(input_ids.flatten(), decoder_position, selector.head.embedding_matrix)
        return self._run_layers(decoder, x, cache_length, match_features), match_features, match_state

    def _score_candidates(
        self,
        selector: TokenSelector,
        decoding: Decoding,
        hidden: Tensor,
        match_features: Tensor | None,
        word_start_ids: Tensor | None,
    ) -> _BeamCandidates:
        """Return the 2W most likely extensions of each search's beams.

        Each beam has only one extension that is EOS, so at least W of the 2W candidates can continue.
        """
        position = self._shared_position
        forced = None
        if word_start_ids is not None:
            forced = ForcedTokens(self.tokens.index_select(1, position + 1).view(-1, 1), word_start_ids)
        copy_inputs = CopyInputs(self.copy_keys, self.source_ids, self.memory_mask, match_features)
        token_log_probs, tokens = selector.select(
            hidden, copy_inputs, decoding, self.seeds, position - BOS_POSITION, forced
        )
        tokens_per_beam = tokens.shape[1]

        beam_log_probs = self.cumulative_log_probs.index_select(1, position).view(-1, 1)
        log_probs, best = (token_log_probs + beam_log_probs).view(self.num_searches, -1).topk(2 * self.num_beams)
        tokens = tokens.view(self.num_searches, -1).gather(1, best)
        parent_beams = best // tokens_per_beam
        return _BeamCandidates(
            tokens=tokens,
            log_probs=log_probs,
            parent_beams=parent_beams,
            history_slots=_gather_beams(self.history_slots, parent_beams),
            is_eos=tokens == selector.ids.eos,
        )

    def _record_finished(self, candidates: _BeamCandidates, at_max_length: Tensor) -> None:
        """Merge the candidates that end at this step into the W best finished hypotheses.

        A candidate ends if it is EOS and among the W most likely. Its score is then its mean log-probability per token.
        At the maximum length the candidates that are not EOS end too, with a penalty.
        """
        answer_length = self._answer_length
        is_top_ranked = torch.arange(2 * self.num_beams, device=answer_length.device) < self.num_beams
        is_truncated = at_max_length[:, None] & ~candidates.is_eos
        scores = torch.where(is_truncated, candidates.log_probs + _TRUNCATED_SCORE_OFFSET, -torch.inf)
        scores = torch.where(candidates.is_eos & is_top_ranked, candidates.log_probs / answer_length, scores)
        scores = scores.masked_fill(self.done[:, None], -torch.inf)

        columns = {
            _SCORE: scores,
            _LENGTH: answer_length.expand_as(scores),
            _LAST_TOKEN: candidates.tokens,
            _LOG_PROB: candidates.log_probs,
        }
        new_hypotheses = torch.stack([columns[column] for column in _FINISHED_COLUMNS], 2)
        hypotheses = torch.cat([self.finished, new_hypotheses], 1)
        history_slots = torch.cat([self.finished_history_slots, candidates.history_slots], 1)
        best = hypotheses[:, :, _SCORE].argsort(dim=1, descending=True, stable=True)[:, : self.num_beams]
        self.finished.copy_(_gather_beams(hypotheses, best))
        self.finished_history_slots.copy_(_gather_beams(history_slots, best))

    def _choose_live_beams(self, candidates: _BeamCandidates) -> tuple[Tensor, Tensor]:
        """Return the indices and the log-probabilities, both (N, W), of the best candidates that are not EOS."""
        log_probs, indices = candidates.log_probs.masked_fill(candidates.is_eos, -torch.inf).topk(self.num_beams)
        return indices, log_probs

    def _update_done(self, live_log_probs: Tensor, at_max_length: Tensor) -> None:
        """End each search that is at its maximum length, or whose W finished hypotheses all beat its best live beam."""
        answer_length = self._answer_length
        best_live_score = live_log_probs[:, 0] / answer_length
        worst_finished_score = self.finished[:, -1, _SCORE]
        is_promising = best_live_score > worst_finished_score  # False for NaN, so a diverged model's search ends too
        self.done.logical_or_(at_max_length | ~is_promising)

    def _store_live_beams(
        self, candidates: _BeamCandidates, kept: Tensor, kept_log_probs: Tensor, match_state: Tensor | None
    ) -> None:
        """Store the candidates at the indices `kept` (N, W) in the current position's slots, as the new live beams."""
        position = self._shared_position
        self.tokens.index_copy_(1, position, candidates.tokens.gather(1, kept)[:, None])
        self.cumulative_log_probs.index_copy_(1, position, kept_log_probs[:, None])

        # Beam w inherits its parent's history slots, and points to slot w at this position.
        slots = torch.arange(self.num_beams, device=position.device).expand(self.num_searches, -1)
        self.history_slots.copy_(_gather_beams(candidates.history_slots, kept))
        self.history_slots.index_copy_(2, position, slots[:, :, None])

        if match_state is not None:
            parent_beams = candidates.parent_beams.gather(1, kept)
            self.match_state.copy_(_gather_beams(match_state.flatten(2), parent_beams).view_as(match_state))

    def _run_layers(
        self, decoder: Decoder, x: Tensor, cache_length: int, match_features: Tensor | None = None
    ) -> Tensor:
        """Return the hidden states for the embeddings x (N * W, d_model), and cache their keys and values."""
        # Self-attention runs over all slots of a search, and each beam masks the slots that it does not point to.
        slots = torch.arange(self.num_beams, device=x.device)
        is_in_history = self.history_slots[:, :, :cache_length, None] == slots
        memory_bias = mask_to_bias(self.memory_mask, like=x)[:, None, None]
        if decoder.copy_head and match_features is not None:
            memory_bias = memory_bias + decoder.copy_head.attention_bias(match_features, x.dtype)
        return run_cached_layers(
            decoder,
            x,
            positions=self._shared_position,
            kv_cache=self.kv_cache[:, :, :, :cache_length],
            cache_index=self._shared_position,
            is_in_history=is_in_history,
            memory_kv=self.memory_kv,
            cross_attention=partial(attend_by_search, bias=memory_bias),
        )

    def partial_answers(self, position: int) -> Tensor:
        """Return each search's answer up to and including `position`. The searches must have a single beam.

        The result is meaningless for a search that is done.
        """
        return self.tokens[:, ANSWER_POSITION : position + 1, 0]

    def finished_hypotheses(self, indices: Tensor) -> Tensor:
        """Return the finished hypotheses of the searches at `indices` (n,), best first, as a tensor (n, W, 2, T).

        Each hypothesis is a pair of vectors: its token ids and its cumulative log-probabilities. Both are float64, so
        that one copy brings them to the host, and both are padded with `NO_TOKEN`. If a search finished fewer than W
        hypotheses, the missing ones are all padding.
        """
        finished = self.finished[indices]
        # Pair each slot's token with its log-probability, giving (n, W slots, 2, T).
        slot_values = torch.stack([self.tokens[indices].mT, self.cumulative_log_probs[indices].mT], 2)
        # Follow each hypothesis's history through the slots, giving (n, W hypotheses, 2, T).
        # `_NO_SLOT` is clamped to a valid index, and those positions are masked below.
        slots = self.finished_history_slots[indices].clamp(min=0)[:, :, None].expand_as(slot_values)
        history = slot_values.gather(1, slots).roll(-ANSWER_POSITION, 3)  # the answer now starts at index 0

        # The last token is stored in `finished`, and not in a slot.
        last_values = torch.stack([finished[:, :, _LAST_TOKEN], finished[:, :, _LOG_PROB]], 2)[:, :, :, None]
        lengths = finished[:, :, _LENGTH].where(finished[:, :, _SCORE] > -torch.inf, 0)
        last_index = (lengths - 1)[:, :, None, None]
        index = torch.arange(self.capacity, device=indices.device)
        last_or_padding = torch.where(index == last_index, last_values, NO_TOKEN)
        return torch.where(index < last_index, history, last_or_padding)

    def tensors(self) -> dict[str, Tensor]:
        """Return every field by name."""
        return dict(vars(self))

    def copy_from(self, other: "BeamSearch") -> None:
        # `_foreach_copy_` is a private API, but it launches fewer kernels than calling `copy_` on each field.
        torch._foreach_copy_(list(self.tensors().values()), list(other.tensors().values()))

    def grow(self, capacity: int) -> "BeamSearch":
        """Return the same searches with a larger capacity."""

        def pad(x: Tensor, dim: int, value: int) -> Tensor:
            later_dims = [0, 0] * (x.dim() - 1 - dim)  # F.pad lists the dimensions from the last to the first
            return F.pad(x, [*later_dims, 0, capacity - self.capacity], value=value)

        return replace(
            self,
            kv_cache=pad(self.kv_cache, dim=3, value=0),
            tokens=pad(self.tokens, dim=1, value=NO_TOKEN),
            cumulative_log_probs=pad(self.cumulative_log_probs, dim=1, value=0),
            history_slots=pad(self.history_slots, dim=2, value=_NO_SLOT),
            finished_history_slots=pad(self.finished_history_slots, dim=2, value=_NO_SLOT),
        )

    def shrink(self, num_searches: int, *, move_from: Tensor, move_to: Tensor) -> "BeamSearch":
        """Copy the searches at `move_from` over those at `move_to`, and return a view of the first `num_searches`.

        The caller uses this to drop the searches that are done.
        """
        for x in self.tensors().values():
            x[move_to] = x[move_from]
        return BeamSearch(**{name: x[:num_searches] for name, x in self.tensors().items()})


def initial_tokens(bos: int, forced_starts: Sequence[Sequence[int]], capacity: int) -> np.ndarray:
    """Return the tokens (N, T) that are known before the searches begin: BOS, and the forced start of each answer."""
    tokens = np.full((len(forced_starts), capacity), NO_TOKEN)
    tokens[:, BOS_POSITION] = bos
    for index, start in enumerate(forced_starts):
        tokens[index, ANSWER_POSITION : ANSWER_POSITION + len(start)] = start
    return tokens


def _gather_beams(x: Tensor, indices: Tensor) -> Tensor:
    """Select from x (N, beams, M) the beams that `indices` (N, K) names for each search, giving (N, K, M)."""
    return x.gather(1, indices[:, :, None].expand(-1, -1, x.shape[2]))
