"""What a copy head knows of the answer so far, against the plain comparison of ids."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from semdec.batches.static_shapes import first_fit
from semdec.device.layout import Layout
from semdec.models.buckets import Bins, Buckets
from semdec.models.copying import Pairs, next_match_features
from tests.oracle.model import plain_marks

IDS = st.lists(st.integers(0, 1), min_size=1, max_size=12)
PAIRS = st.lists(st.tuples(IDS, IDS), min_size=1, max_size=4)
LONG = [([0] * 40, [0] * 45), ([0, 0], [0, 0, 0])]


def plain(answer, problem):
    source = torch.tensor([problem])
    return plain_marks(torch.tensor([answer]), source, source < 0)[0].mT.bool()


@pytest.mark.parametrize("in_bins", [False, True])
@given(PAIRS)
@example(LONG)
def test_a_whole_answer_has_the_plain_marks(in_bins, pairs):
    lengths, bins = np.array([(len(problem), len(answer), 0, 0) for answer, problem in pairs]), None
    longest = lengths.max(0) + 6
    if in_bins:
        order = (numbers := first_fit(lengths, longest)).argsort(kind="stable")
        pairs, lengths, bins = [pairs[at] for at in order], lengths[order], Bins(torch.tensor(numbers[order]), 5)
    problems, answers = (
        Layout.of(torch.tensor(own), int(own.sum()), int(most), None if in_bins else own)
        for own, most in zip(lengths.T[:2], longest, strict=False)
    )
    written, source = (torch.cat(list(map(torch.tensor, side))) for side in zip(*pairs, strict=True))
    buckets = Buckets.of(answers, problems, bins)
    rows = [
        one[:, keep]
        for match_features, sees in zip(
            Pairs.of(buckets, written, source, problems.positions, True).match_features, buckets.sees, strict=True
        )
        for one, keep in zip(
            match_features.movedim(0, 2).flatten(0, 1), sees.expand_as(match_features[0]).flatten(0, 1), strict=True
        )
    ]
    expected = [row for pair in pairs for row in plain(*pair).tolist()]
    assert [rows[at].tolist() for at in buckets.queries.places] == expected


@given(PAIRS)
@example(LONG)
def test_so_has_one_token_at_a_time(pairs):
    source = pad_sequence([torch.tensor(problem) for _, problem in pairs], batch_first=True, padding_value=-1)
    answer, state = pairs[0][0], torch.zeros(len(pairs), 1, 2, source.shape[1], dtype=torch.uint8)
    expected = [plain(answer, problem) for _, problem in pairs]
    for at, token in enumerate(answer):
        match_features, state = next_match_features(
            state, torch.full((len(pairs), 1), token), source.clamp(min=0), source >= 0
        )
        assert all(
            torch.equal(x[:, 0, : y.shape[2]], y[at]) for x, y in zip(match_features.unbind(1), expected, strict=True)
        )
