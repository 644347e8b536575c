"""The copy head's n-gram match features, checked against a plain comparison of ids."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from semdec.batches.static_shapes import first_fit
from semdec.device.layout import Layout
from semdec.models.buckets import Bins, Buckets
from semdec.models.copying import CopyBatch
from semdec.models.match_features import next_match_features
from tests.oracle.model import plain_match_features

IDS = st.lists(st.integers(0, 1), min_size=1, max_size=12)
PAIRS = st.lists(st.tuples(IDS, IDS), min_size=1, max_size=4)
LONG = [([0] * 40, [0] * 45), ([0, 0], [0, 0, 0])]


def plain(answer, problem):
    source = torch.tensor([problem])
    return plain_match_features(torch.tensor([answer]), source, source < 0)[0].mT.bool()


@pytest.mark.parametrize("in_bins", [False, True])
@given(PAIRS)
@example(LONG)
def test_the_features_of_whole_answers_are_the_plain_ones(in_bins, pairs):
    lengths = np.array([(len(problem), len(answer), 0, 0) for answer, problem in pairs])
    max_lengths = lengths.max(0) + 6
    bins = None
    if in_bins:
        bin_indices = first_fit(lengths, max_lengths)
        order = bin_indices.argsort(kind="stable")
        pairs = [pairs[index] for index in order]
        lengths = lengths[order]
        bins = Bins(torch.tensor(bin_indices[order]), 5)

    def make_layout(lengths, max_length):
        return Layout.from_lengths(
            torch.tensor(lengths), int(lengths.sum()), int(max_length), None if in_bins else lengths
        )

    source_layout = make_layout(lengths[:, 0], max_lengths[0])
    buckets = Buckets.from_layouts(make_layout(lengths[:, 1], max_lengths[1]), source_layout, bins)
    batch = CopyBatch.build(
        buckets,
        target_ids=torch.cat([torch.tensor(answer) for answer, _ in pairs]),
        source_ids=torch.cat([torch.tensor(problem) for _, problem in pairs]),
        source_positions=source_layout.positions,
        has_match_features=True,
    )

    features_by_slot = []
    for features, mask in zip(batch.match_features, buckets.attention_masks, strict=True):
        slot_features = features.movedim(0, 2).flatten(0, 1)
        slot_masks = mask.expand_as(features[0]).flatten(0, 1)
        features_by_slot += [x[:, is_visible] for x, is_visible in zip(slot_features, slot_masks, strict=True)]
    expected = [features for answer, problem in pairs for features in plain(answer, problem).tolist()]
    assert [features_by_slot[slot].tolist() for slot in buckets.queries.slot_indices] == expected


@given(PAIRS)
@example(LONG)
def test_the_incremental_features_are_the_plain_ones(pairs):
    answer = pairs[0][0]
    source = pad_sequence([torch.tensor(problem) for _, problem in pairs], batch_first=True, padding_value=-1)
    state = torch.zeros(len(pairs), 1, 2, source.shape[1], dtype=torch.uint8)
    plain_features = [plain(answer, problem) for _, problem in pairs]
    for position, token in enumerate(answer):
        new_ids = torch.full((len(pairs), 1), token)
        features, state = next_match_features(state, new_ids, source.clamp(min=0), source >= 0)
        for actual, expected in zip(features.unbind(1), plain_features, strict=True):
            assert torch.equal(actual[:, 0, : expected.shape[2]], expected[position])
