"""The copy head, a pointer-generator that lets the decoder copy tokens from the problem.

A pointer softmax chooses between each source token and one more option, which is to generate from the vocabulary.
Shapes use N for packed target tokens and V for the vocabulary size. A padded bucket has n rows, with T target positions
and S source tokens in each.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from semdec.device.layout import Layout
from semdec.models.buckets import Buckets
from semdec.models.match_features import NUM_CONTINUATION_FEATURES, NUM_MATCH_FEATURES, all_match_features

# These three constants are applied in the forward pass, so stored weights do not include them.
_INITIAL_CONTINUATION_BONUS = 2.0
_INITIAL_GENERATE_SCORE = 3.0
_ATTENTION_BIAS_SCALE = 10.0  # makes the attention bias learn faster

_MIN_PROBABILITY = 1e-30


@dataclass(frozen=True)
class RetokenizedSource:
    """The problems, tokenized with the decoder's vocabulary because that differs from the encoder's.

    Each of these tokens is aligned with the range of Data B vectors that cover its characters.
    """

    layout: Layout
    ids: Tensor
    starts: Tensor
    """The start of each token's range, as a position within its problem's Data B."""
    stops: Tensor
    """The exclusive end of each token's range. The range is empty if the encoder did not read the token."""

    def align_features(self, b: Tensor, b_layout: Layout) -> Tensor:
        """Return a vector for each token: the sum of the first and last vectors of its range in `b`, or 0 if empty."""
        problem_offsets = b_layout.offsets[self.layout.sequence_indices]
        has_range = self.stops > self.starts
        first = b.index_select(0, (problem_offsets + self.starts) * has_range)
        last = b.index_select(0, (problem_offsets + (self.stops - 1)) * has_range)
        return (first + last) * has_range[:, None]


@dataclass(frozen=True)
class CopyBatch:
    """A `CopyBatch` pairs each target position with each source token of its problem, in padded buckets.

    The cross-attention and the copy head both use it.
    """

    buckets: Buckets
    source_ids: list[Tensor]
    """For each bucket, the source token ids, (n, 1, S)."""
    match_features: list[Tensor | None]
    """For each bucket, the n-gram match features, (features, n, T, S), or None if the head uses none."""

    @staticmethod
    def build(
        buckets: Buckets, *, target_ids: Tensor, source_ids: Tensor, source_positions: Tensor, has_match_features: bool
    ) -> "CopyBatch":
        """Pad the packed source ids into `buckets`, and compute their match features with the packed target ids."""
        padded_source_ids = [source_ids[indices][:, None] for indices in buckets.keys.token_indices]

        def match_features(bucket: int) -> Tensor:
            return all_match_features(
                target_ids=target_ids[buckets.queries.token_indices[bucket]],
                source_ids=padded_source_ids[bucket],
                source_positions=source_positions[buckets.keys.token_indices[bucket]][:, None],
                mask=buckets.attention_masks[bucket],
            )

        features = [match_features(bucket) if has_match_features else None for bucket in range(len(padded_source_ids))]
        return CopyBatch(buckets, padded_source_ids, features)

    def remove_prefixes(self, layout: Layout) -> "CopyBatch":
        """Return the same batch for targets whose prefixes have been removed, and whose layout is now `layout`."""
        buckets = replace(self.buckets, queries=self.buckets.queries.remove_prefixes(layout))
        return replace(self, buckets=buckets)


class CopyHead(nn.Module):
    """A `CopyHead` computes the pointer softmax over the source tokens and the option to generate.

    With match features, each feature adds a bonus to the source tokens that have it. Without them, the probability of
    generating comes from a gate alone, and does not depend on how well the source tokens score.
    """

    def __init__(self, width: int, heads: int, has_match_features: bool) -> None:
        super().__init__()
        self.has_match_features = has_match_features
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.gate = nn.Linear(width, 1)  # the score of the option to generate
        if has_match_features:
            self.bonus = nn.Linear(width, NUM_MATCH_FEATURES, bias=False)
            self.focus = nn.Parameter(
                torch.zeros(heads, NUM_MATCH_FEATURES)
            )  # each feature's bias in each attention head

    def attention_bias(self, match_features: Tensor, dtype: torch.dtype) -> Tensor:
        """Turn match features (features, n, T, S) into a bias (n, heads, T, S) for the cross-attention scores."""
        weight = _ATTENTION_BIAS_SCALE * self.focus.to(dtype)
        bias = weight @ match_features.flatten(1).to(dtype)
        return bias.unflatten(1, match_features.shape[1:]).transpose(0, 1)

    def project(self, hidden: Tensor) -> Tensor:
        """Project each hidden state to its pointer query, its score for generating, and its bonus for each feature.

        They are concatenated along the last dimension, so that they can be padded together.
        """
        projections = [self.query(hidden) / hidden.shape[-1] ** 0.5, self.gate(hidden)]
        if self.has_match_features:
            projections.append(self.bonus(hidden))
        return torch.cat(projections, -1)

    def pointer_log_probs(
        self, projections: Tensor, keys: Tensor, mask: Tensor, match_features: Tensor | None
    ) -> Tensor:
        """Return the log-probabilities (n, T, S + 1) of copying each source token and, last, of generating, in fp32.

        `projections` (n, T, ...) comes from `project`, `keys` is (n, S, width), and `mask` is True at copyable tokens.
        """
        width = keys.shape[2]
        queries, gate, bonuses = projections.tensor_split([width, width + 1], 2)
        copy_scores = torch.where(mask, (queries @ keys.mT).float(), -torch.inf)
        gate = gate.float()
        if match_features is None:
            generate_score = gate + copy_scores.logsumexp(2, keepdim=True)  # so its probability is sigmoid(gate)
        else:
            is_continuation = torch.arange(NUM_MATCH_FEATURES, device=bonuses.device) < NUM_CONTINUATION_FEATURES
            bonuses = bonuses.float() + _INITIAL_CONTINUATION_BONUS * is_continuation
            copy_scores = copy_scores + (bonuses.movedim(2, 0)[..., None] * match_features).sum(0)
            generate_score = gate + _INITIAL_GENERATE_SCORE
        return torch.cat([copy_scores, generate_score], 2).log_softmax(2)

    def pointer_log_probs_by_bucket(self, batch: CopyBatch, hidden: Tensor, memory: Tensor) -> list[Tensor]:
        """Return the `pointer_log_probs` of each bucket, given the packed hidden states and the packed memory."""
        projections = batch.buckets.queries.pad(self.project(hidden))
        keys = batch.buckets.keys.pad(self.key(memory))
        return [
            self.pointer_log_probs(projections[bucket], keys[bucket], mask, batch.match_features[bucket])
            for bucket, mask in enumerate(batch.buckets.attention_masks)
        ]


def mixed_nll(pointer_log_probs: list[Tensor], batch: CopyBatch, vocab_nll: Tensor, labels: Tensor) -> Tensor:
    """Return the loss (N,) of each label under the mixture of copying and generating.

    `vocab_nll` (N,) is the loss of each label under the vocabulary's softmax alone.
    """
    padding = batch.buckets.queries
    padded = []
    for log_probs, source_ids, indices in zip(pointer_log_probs, batch.source_ids, padding.token_indices, strict=True):
        is_label = labels[indices][..., None] == source_ids
        copy_prob = (log_probs[..., :-1].exp() * is_label).sum(2)
        generate_log_prob = log_probs[..., -1]
        padded.append(torch.stack([copy_prob, generate_log_prob], 2))  # so that one gather unpads both
    copy_prob, generate_log_prob = padding.unpad(padded).unbind(1)

    # Where the label is not in the source, a plain log(0) would give a gradient of NaN.
    copy_log_prob = copy_prob.clamp(min=_MIN_PROBABILITY).log().masked_fill(copy_prob == 0, -torch.inf)
    return -torch.logaddexp(generate_log_prob - vocab_nll, copy_log_prob)


def mixed_log_probs(logits: Tensor, pointer_log_probs: Tensor, source_ids: Tensor) -> Tensor:
    """Return the log-probabilities (N, V) of the mixture of copying and generating.

    The inputs are the vocabulary's `logits` (N, V), the `pointer_log_probs` (N, S + 1) and the `source_ids` (N, S).
    """
    pointer_probs = pointer_log_probs.exp()
    copy_probs = pointer_probs[:, :-1]
    generate_prob = pointer_probs[:, -1:]
    probs = generate_prob * logits.float().softmax(1)
    return probs.scatter_add_(1, source_ids, copy_probs).log_()
