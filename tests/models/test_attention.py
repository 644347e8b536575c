import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from semdec.data.packed import Packed
from semdec.models.attention import PackedAttention

LENGTHS = st.lists(st.tuples(st.integers(1, 140), st.integers(1, 140)), min_size=1, max_size=7)


@given(LENGTHS, st.booleans())
def test_each_sequence_attends_as_if_it_were_alone(lengths, causal):
    torch.manual_seed(0)
    q_lengths, k_lengths = np.array(lengths).T[[0, 0] if causal else [0, 1]]
    q, k, v = (torch.randn(n.sum(), 2, 4, requires_grad=True) for n in (q_lengths, k_lengths, k_lengths))
    ours = PackedAttention(Packed(q, q_lengths), Packed(k, k_lengths), causal)(q, k, v, 0.0)

    alone = []
    for q_i, k_i, v_i in zip(q.split([*q_lengths]), k.split([*k_lengths]), v.split([*k_lengths]), strict=True):
        scores = torch.einsum("qhd,khd->hqk", q_i, k_i) / 2
        if causal:
            scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
        alone.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v_i))
    torch.testing.assert_close(ours, torch.cat(alone))
    direction = torch.randn_like(ours)
    gradients = (torch.autograd.grad(out, (q, k, v), direction) for out in (ours, torch.cat(alone)))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_one_long_sequence_does_not_pad_the_short_ones():
    lengths = np.array([2000] + [20] * 100)
    tokens = Packed(torch.empty(lengths.sum()), lengths)
    assert len(PackedAttention(tokens, tokens).pad_k) == lengths.sum()
