"""Choosing the next token from the decoder's hidden states, by taking the most likely tokens or by sampling.

Shapes use N for searches, W for beams per search, S for the padded source length, and V for the vocabulary size.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.device.transfer import to_device
from semdec.frozen.vocabulary import ANY_WORD_START, TokenIds
from semdec.models.copying import mixed_log_probs
from semdec.models.decoder import Context, Decoder, States
from semdec.models.dropout import hash_on_device
from semdec.models.head import Head
from semdec.settings.decoding import Decoding

NO_TOKEN = -1
"""The value that marks an empty element in a tensor of token ids."""

_MIN_FORCED_LOG_PROB = -1e4  # keeps a beam alive even if its forced token has probability 0
_MAX_CHUNK_TOKENS = 128  # limits how many tokens' logits `greedy_tokens` holds at once
_TOPK_BLOCK_SIZE = 128
_UNIFORM_BITS = 24  # the precision of fp32


class CopyInputs(NamedTuple):
    """The tensors that a copy head needs in order to copy tokens from the problems of N searches."""

    keys: Tensor
    """The copy head's key for each source token, (N, S, d_model)."""
    source_ids: Tensor
    """The id of each source token, (N, S)."""
    source_mask: Tensor
    """The padding mask of the source, which is True at real tokens, (N, S)."""
    match_features: Tensor | None
    """The n-gram match features between each beam and each source token, (features, N, W, S), if the head uses any."""


class ForcedTokens(NamedTuple):
    """The tokens that the beams must choose at one step."""

    ids: Tensor
    """Each beam's token id, `ANY_WORD_START` or `NO_TOKEN`, (N * W, 1)."""
    word_start_ids: Tensor
    """The ids that `ANY_WORD_START` stands for."""


class TokenSelector:
    """A `TokenSelector` proposes the next tokens for each beam of a search.

    It never proposes a control token, or an id that has an embedding but is unknown to the tokenizer.
    """

    def __init__(self, decoder: Decoder, head: Head, ids: TokenIds) -> None:
        self.decoder = decoder
        self.head = head
        self.ids = ids
        unknown_ids = range(ids.vocab_size, len(head.embedding_matrix))
        self._banned_ids = to_device(np.array([*ids.controls, *unknown_ids], int), head.embedding_matrix.device)

    def select(
        self,
        hidden: Tensor,
        copy_inputs: CopyInputs,
        decoding: Decoding,
        seeds: Tensor,
        target_position: Tensor,
        forced: ForcedTokens | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities and the ids, both (N * W, K), of K possible next tokens for each beam.

        Without a temperature these are the W + 1 most likely tokens, so that W remain if one is EOS. With a temperature
        the token is sampled, and its randomness depends only on the search's seed and on `target_position`.
        A beam that has a token in `forced` gets it as its only choice.
        """
        vocab_log_probs = self._log_probs(hidden, copy_inputs).index_fill_(1, self._banned_ids, -torch.inf)
        if forced and len(forced.word_start_ids):
            is_inside_word = torch.ones_like(vocab_log_probs[0], dtype=torch.bool).index_fill_(
                0, forced.word_start_ids, False
            )
            vocab_log_probs.masked_fill_((forced.ids == ANY_WORD_START) & is_inside_word, -torch.inf)
        if decoding.temperature:
            sampled_ids = sample_tokens(vocab_log_probs, decoding, hash_on_device(seeds, target_position))
            # The search takes two candidates per beam, so the sampled token is followed by an impossible one.
            log_probs = _pad_with_impossible(vocab_log_probs.gather(1, sampled_ids), width=2)
            ids = sampled_ids.expand_as(log_probs)
        else:
            vocab_size = vocab_log_probs.shape[1]
            log_probs, ids = blockwise_topk(vocab_log_probs, min(decoding.beams + 1, vocab_size))
        if forced is None:
            return log_probs, ids

        forced_log_probs = vocab_log_probs.gather(1, forced.ids.clamp(min=0)).clamp(min=_MIN_FORCED_LOG_PROB)
        forced_log_probs = _pad_with_impossible(forced_log_probs, width=ids.shape[1])
        is_forced = forced.ids >= 0
        return torch.where(is_forced, forced_log_probs, log_probs), torch.where(is_forced, forced.ids, ids)

    def _log_probs(self, hidden: Tensor, copy_inputs: CopyInputs) -> Tensor:
        """Return the log-probability of every token in the vocabulary, (N * W, V), in fp32."""
        logits = self.head.logits(hidden)
        copy_head = self.decoder.copy_head
        if not copy_head:
            logits = logits.float()
            return torch.log_softmax(logits, 1, out=logits)

        num_searches = len(copy_inputs.source_ids)
        num_beams = len(hidden) // num_searches
        projections = copy_head.project(hidden).unflatten(0, (num_searches, num_beams))
        pointer_log_probs = copy_head.pointer_log_probs(
            projections, copy_inputs.keys, copy_inputs.source_mask[:, None], copy_inputs.match_features
        )
        source_ids = copy_inputs.source_ids.repeat_interleave(num_beams, 0)
        return mixed_log_probs(logits, pointer_log_probs.flatten(0, 1), source_ids)


def greedy_tokens(decoder: Decoder, context: Context, head: Head, states: States) -> Tensor:
    """Return the most likely next token for each hidden state of a teacher-forced forward pass."""
    hidden, copy_batch = states
    if not (decoder.copy_head and copy_batch):
        return torch.cat([_argmax(head.logits(chunk)) for chunk in hidden.split(_MAX_CHUNK_TOKENS)])

    # A copy head works on padded buckets. So predict a token for every padded slot, and then pick out the real ones.
    padding = copy_batch.buckets.queries
    predictions = []
    for bucket, pointer_log_probs in enumerate(
        decoder.copy_head.pointer_log_probs_by_bucket(copy_batch, hidden, context.memory)
    ):
        slot_hidden = hidden[padding.token_indices[bucket]].flatten(0, 1)
        slot_source_ids = copy_batch.source_ids[bucket].expand(-1, pointer_log_probs.shape[1], -1).flatten(0, 1)
        slot_pointer_log_probs = pointer_log_probs.flatten(0, 1)
        for start in range(0, len(slot_hidden), _MAX_CHUNK_TOKENS):
            chunk = slice(start, start + _MAX_CHUNK_TOKENS)
            logits = head.logits(slot_hidden[chunk])
            predictions.append(_argmax(mixed_log_probs(logits, slot_pointer_log_probs[chunk], slot_source_ids[chunk])))
    return torch.cat(predictions)[padding.slot_indices]


def blockwise_topk(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Compute `x.topk(k)` for a matrix x, several times faster than torch when x has many columns.

    The columns are split into blocks. The k largest values must lie in the k blocks with the largest maxima, or in the
    columns that are left over after the last full block, so only those are searched.
    """
    num_blocks, num_leftover = divmod(x.shape[1], _TOPK_BLOCK_SIZE)
    if num_blocks <= k:
        return x.topk(k)
    blocks_end = num_blocks * _TOPK_BLOCK_SIZE
    block_maxima = x[:, :blocks_end].unflatten(1, (num_blocks, _TOPK_BLOCK_SIZE)).amax(2)
    best_blocks = block_maxima.topk(k).indices

    offsets = torch.arange(_TOPK_BLOCK_SIZE, device=x.device)
    block_columns = (best_blocks[:, :, None] * _TOPK_BLOCK_SIZE + offsets).flatten(1)
    leftover_columns = (blocks_end + offsets[:num_leftover]).expand(len(x), -1)
    columns = torch.cat([block_columns, leftover_columns], 1)
    values, indices = x.gather(1, columns).topk(k)
    return values, columns.gather(1, indices)


def sample_tokens(log_probs: Tensor, decoding: Decoding, random_bits: Tensor) -> Tensor:
    """Sample token ids (N, 1) from `log_probs` (N, V), with the temperature and the top-p cutoff of `decoding`.

    `random_bits` (N,) holds a random int64 for each id, which is mapped through the inverse cumulative distribution.
    """
    # Subtracting the maximum keeps a tiny temperature from underflowing every weight.
    weights = (log_probs - log_probs.amax(1, keepdim=True)).div_(decoding.temperature).exp_()
    sorted_ids = None
    if decoding.top_p < 1:
        weights, sorted_ids = weights.sort(dim=1, descending=True, stable=True)
    cumulative = weights.cumsum_(1)

    def first_index_reaching(mass: Tensor) -> Tensor:
        last_index = cumulative.shape[1] - 1
        return torch.searchsorted(cumulative, mass).clamp(max=last_index)  # a NaN would give an index out of range

    # The nucleus is the smallest set of most likely tokens that holds `top_p` of the total mass.
    nucleus_mass = cumulative.gather(1, first_index_reaching(decoding.top_p * cumulative[:, -1:]))
    top_bits = (random_bits[:, None] >> (64 - _UNIFORM_BITS)) & (2**_UNIFORM_BITS - 1)
    sampled_mass = nucleus_mass * (top_bits + 1) / 2**_UNIFORM_BITS  # uniform in (0, nucleus_mass]
    indices = first_index_reaching(sampled_mass)
    return indices if sorted_ids is None else sorted_ids.gather(1, indices)


def _argmax(scores: Tensor) -> Tensor:
    _, indices = blockwise_topk(scores, 1)
    return indices[:, 0]


def _pad_with_impossible(log_probs: Tensor, width: int) -> Tensor:
    """Pad a single column of log-probabilities with -inf, up to `width` columns."""
    return F.pad(log_probs, (0, width - 1), value=-torch.inf)
