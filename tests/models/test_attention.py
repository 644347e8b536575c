from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from semdec.device.layout import Layout
from semdec.models.attention import make_attend
from semdec.models.buckets import Buckets
from tests.as_on_a_gpu import packed_attention

LENGTHS = st.lists(st.tuples(st.integers(1, 140), st.integers(1, 140)), min_size=1, max_size=7)
CPU = torch.device("cpu")


def make_layout(lengths, mode, slack):
    """Return an exact layout, or a static one with `slack` extra sequences, tokens and positions."""
    if mode == "exact":
        return Layout.exact(lengths, CPU)
    padded_lengths = F.pad(torch.tensor(lengths), (0, slack))
    return Layout.from_lengths(padded_lengths, int(lengths.sum()) + slack, int(lengths.max()) + slack)


def pad_with_junk(x, layout):
    return F.pad(x, (0, 0, 0, 0, 0, layout.num_tokens - len(x)), value=7)


def plain_attention(q, k, v, causal):
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


@settings(max_examples=100)
@given(LENGTHS, st.booleans(), st.sampled_from(["exact", "static", "flash"]), st.sampled_from([0, 1, 40]))
def test_each_sequence_attends_as_if_it_were_alone(lengths, causal, mode, slack):
    torch.manual_seed(0)
    q_lengths, k_lengths = np.array(lengths).T
    if causal:
        k_lengths = q_lengths
    q, k, v = (torch.randn(n.sum(), 2, 4, requires_grad=True) for n in (q_lengths, k_lengths, k_lengths))
    q_layout = make_layout(q_lengths, mode, slack)
    k_layout = make_layout(k_lengths, mode, slack)
    with packed_attention() if mode == "flash" else nullcontext():
        attend = make_attend(q_layout, k_layout, q.flatten(1), heads=2, causal=causal)
        actual = attend(pad_with_junk(q, q_layout), pad_with_junk(k, k_layout), pad_with_junk(v, k_layout))
    assert actual.isfinite().all()
    actual = actual[: len(q)]

    sequences = zip(q.split([*q_lengths]), k.split([*k_lengths]), v.split([*k_lengths]), strict=True)
    expected = torch.cat([plain_attention(q_i, k_i, v_i, causal) for q_i, k_i, v_i in sequences])
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(actual)
    actual_grads = torch.autograd.grad(actual, (q, k, v), direction)
    expected_grads = torch.autograd.grad(expected, (q, k, v), direction)
    torch.testing.assert_close(actual_grads, expected_grads, rtol=1e-4, atol=1e-4)


def test_one_long_sequence_does_not_pad_the_short_ones():
    layout = Layout.exact(np.array([2000] + [20] * 100), CPU)
    buckets = Buckets.from_layouts(layout, layout)
    assert sum(indices.numel() for indices in buckets.keys.token_indices) == layout.num_tokens
