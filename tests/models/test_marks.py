"""What a copy head knows of the answer so far, against the plain comparison of ids."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from semdec.models.attention import Buckets
from semdec.models.copying import marks_after, marks_in
from semdec.models.layout import Layout
from tests.oracle.model import plain_marks

IDS = st.lists(st.integers(0, 1), min_size=1, max_size=12)
PAIRS = st.lists(st.tuples(IDS, IDS), min_size=1, max_size=4)
LONG = [([0] * 40, [0] * 45), ([0, 0], [0, 0, 0])]


def plain(answer, problem):
    source = torch.tensor([problem])
    return plain_marks(torch.tensor([answer]), source, source < 0)[0].mT.bool()


@pytest.mark.parametrize("in_one_row", [False, True])
@given(PAIRS)
@example(LONG)
def test_a_whole_answer_has_the_plain_marks(in_one_row, pairs):
    sides = list(zip(*pairs, strict=True))
    answers, problems = (Layout.exact(np.array(list(map(len, side))), torch.device("cpu")) for side in sides)
    written, source = (torch.cat(list(map(torch.tensor, side))) for side in sides)
    buckets = Buckets._in_one_row(answers, problems, False) if in_one_row else Buckets.of(answers, problems)
    rows = [
        one[:, keep]
        for marks, real in zip(marks_in(buckets, written, source, problems.positions), buckets.masks, strict=True)
        for one, keep in zip(marks.flatten(0, 1), real[:, 0].expand_as(marks[:, :, 0]).flatten(0, 1), strict=True)
    ]
    assert [rows[at].tolist() for at in buckets.unpad] == [row for pair in pairs for row in plain(*pair).tolist()]


@given(PAIRS)
@example(LONG)
def test_so_has_one_token_at_a_time(pairs):
    source = pad_sequence([torch.tensor(problem) for _, problem in pairs], batch_first=True, padding_value=-1)
    answer, state = pairs[0][0], torch.zeros(len(pairs), 1, 2, source.shape[1], dtype=torch.uint8)
    expected = [plain(answer, problem) for _, problem in pairs]
    for at, token in enumerate(answer):
        marks, state = marks_after(state, torch.full((len(pairs), 1), token), source.clamp(min=0), source >= 0)
        assert all(torch.equal(x[0, :, : y.shape[2]], y[at]) for x, y in zip(marks, expected, strict=True))
