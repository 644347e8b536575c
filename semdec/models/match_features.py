"""N-gram match features, which tell a copy head how each source token relates to the target so far.

Every pair of a target position and a source token has six boolean features:
    0, 1, 2: The 1, 2 or 3 source tokens before this token equal the last tokens of the target.
    3: The tokens before this token match the end of the target, and no other token follows a longer match.
    4: The target already contains this token.
    5: The target already contains this token together with the source token before it.

The first four help to continue a span that is being copied, and the last two help to avoid repeating one. They are all
derived from match lengths. The match length of a pair is the length of the longest common suffix of the target up to
that position and the source up to that token.

Shapes use T for the target length and S for the source length.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

NUM_MATCH_FEATURES = 6
NUM_CONTINUATION_FEATURES = 4

_DOUBLING_STEPS = (1, 2, 4, 8, 16)
_MAX_MATCH_LENGTH = 2 * _DOUBLING_STEPS[-1]


def all_match_features(target_ids: Tensor, source_ids: Tensor, source_positions: Tensor, mask: Tensor) -> Tensor:
    """Compute the features (6, n, T, S) at every position of a padded batch of targets (n, T).

    `source_ids` and `source_positions` are (n, 1, S). `mask` (n, T or 1, S) is True where a target position and a
    source token belong to the same sample.
    """
    match_lengths = ((target_ids[:, :, None] == source_ids) & mask).byte()
    # Each pass doubles the longest measurable match: a match of length `step` is joined to the match that ends `step`
    # tokens earlier in both sequences.
    for step in _DOUBLING_STEPS:
        earlier_lengths = F.pad(match_lengths, (step, 0, step, 0))[:, :-step, :-step]
        match_lengths = match_lengths + earlier_lengths * ((match_lengths == step) & (source_positions >= step))

    target_length = target_ids.shape[1]
    target_positions = torch.arange(target_length, dtype=torch.int32, device=target_ids.device)[:, None]

    def has_matched(min_length: int) -> Tensor:
        first_match = torch.where(match_lengths >= min_length, target_positions, target_length).amin(1, keepdim=True)
        return target_positions >= first_match

    return _stack_features(match_lengths, has_matched(1), has_matched(2), mask)


def next_match_features(
    state: Tensor, new_ids: Tensor, source_ids: Tensor, source_mask: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute the features incrementally, after each of the W beams of N searches gains the token in `new_ids` (N, W).

    `source_ids` and `source_mask` are (N, S). `state` (N, W, 2, S) starts as zeros, and holds each source token's
    current match length and its longest match length so far. Return the features (6, N, W, S) and the next state.
    """
    match_lengths, longest_so_far = state.unbind(2)
    extended_lengths = (_shift_right(match_lengths) + 1).clamp(max=_MAX_MATCH_LENGTH)
    match_lengths = extended_lengths * (new_ids[:, :, None] == source_ids[:, None])
    longest_so_far = torch.maximum(longest_so_far, match_lengths)
    features = _stack_features(match_lengths, longest_so_far >= 1, longest_so_far >= 2, source_mask[:, None])
    return features, torch.stack([match_lengths, longest_so_far], 2)


def _stack_features(match_lengths: Tensor, has_unigram: Tensor, has_bigram: Tensor, mask: Tensor) -> Tensor:
    preceding_lengths = _shift_right(match_lengths) * mask  # the length of the match that ends just before each token
    longest = preceding_lengths.amax(2, keepdim=True).clamp(min=1)
    continuation_features = [preceding_lengths >= min_length for min_length in (1, 2, 3, longest)]
    return torch.stack([*continuation_features, has_unigram, has_bigram])


def _shift_right(x: Tensor) -> Tensor:
    """Shift x by one element along its last dimension, filling in a zero."""
    return F.pad(x, (1, -1))
