from itertools import pairwise
from unittest.mock import patch

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from semdec.models import attention
from semdec.models.attention import Buckets, Spans, attend_by, spans_work

LENGTHS = st.lists(st.tuples(st.integers(1, 140), st.integers(1, 140)), min_size=1, max_size=7)


def plain_varlen(q, k, v, q_bounds, k_bounds, longest_q, longest_k, *, window_size):
    """What torch's documentation promises of `varlen_attn`, which runs only on a GPU."""
    assert (q_bounds.dtype, k_bounds.dtype) == (torch.int32, torch.int32)
    assert (q_bounds.diff().max(), k_bounds.diff().max()) == (longest_q, longest_k)
    assert window_size != (-1, -1), "on an H100, torch 2.14 would build cuDNN plans"
    (left, right), outputs = (torch.inf if reach < 0 else reach for reach in window_size), []
    for mine, theirs in zip(pairwise(q_bounds.tolist()), pairwise(k_bounds.tolist()), strict=True):
        parts = (x[slice(*rows)].transpose(0, 1) for x, rows in ((q, mine), (k, theirs), (v, theirs)))
        # As in flash attention, the last query stands at the last key.
        ahead = torch.arange(theirs[0] - theirs[1], 0) - torch.arange(mine[0] - mine[1], 0)[:, None]
        seen = (-left <= ahead) & (ahead <= right)
        outputs.append(torch.nn.functional.scaled_dot_product_attention(*parts, seen).transpose(0, 1))
    return torch.cat(outputs)


@given(LENGTHS, st.booleans(), st.sampled_from([Buckets, Spans]))
def test_each_sequence_attends_as_if_it_were_alone(lengths, causal, pattern):
    torch.manual_seed(0)
    q_lengths, k_lengths = np.array(lengths).T[[0, 0] if causal else [0, 1]]
    q, k, v = (torch.randn(n.sum(), 2, 4, requires_grad=True) for n in (q_lengths, k_lengths, k_lengths))
    with patch.object(attention, "varlen_attn", plain_varlen):
        ours = attend_by(pattern.of(q_lengths, k_lengths, causal))(q, k, v, 0.0)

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
    assert len(Buckets.of(lengths, lengths).k_slots) == lengths.sum()


def test_variable_length_attention_is_used_only_where_it_runs_and_is_right(monkeypatch, warnings):
    like = torch.empty(0, dtype=torch.bfloat16)
    assert not spans_work({8}, like)  # a CPU has no such kernel
    monkeypatch.setattr(
        attention, "varlen_attn", lambda *args, window_size: plain_varlen(*args, window_size=(128, window_size[1]))
    )
    assert not spans_work({8}, like)
    monkeypatch.setattr(attention, "varlen_attn", plain_varlen)
    assert spans_work({8, 64}, like)
    assert [("\n" in line, "its result differs" in line) for line in warnings] == [(False, False), (False, True)]
