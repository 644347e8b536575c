from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from semdec.device.layout import Layout
from semdec.models.attention import attend_within
from semdec.models.buckets import Buckets
from tests.as_on_a_gpu import packed_attention

LENGTHS = st.lists(st.tuples(st.integers(1, 140), st.integers(1, 140)), min_size=1, max_size=7)
CPU = torch.device("cpu")


def layout_of(lengths, way, spare):
    if way == "exact":
        return Layout.exact(lengths, CPU)
    return Layout.of(F.pad(torch.tensor(lengths), (0, spare)), int(lengths.sum()) + spare, int(lengths.max()) + spare)


@settings(max_examples=100)
@given(LENGTHS, st.booleans(), st.sampled_from(["exact", "fixed", "packed"]), st.sampled_from([0, 1, 40]))
def test_each_sequence_attends_as_if_it_were_alone(lengths, causal, way, spare):
    torch.manual_seed(0)
    q_lengths, k_lengths = np.array(lengths).T[[0, 0] if causal else [0, 1]]
    q, k, v = (torch.randn(n.sum(), 2, 4, requires_grad=True) for n in (q_lengths, k_lengths, k_lengths))
    queries, keys = (layout_of(n, way, spare) for n in (q_lengths, k_lengths))
    padded = [
        F.pad(x, (0, 0, 0, 0, 0, side.rows - len(x)), value=7) for x, side in ((q, queries), (k, keys), (v, keys))
    ]
    with packed_attention() if way == "packed" else nullcontext():
        ours = attend_within(queries, keys, q.flatten(1), 2, causal)(*padded)
    assert ours.isfinite().all()
    ours = ours[: len(q)]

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
    layout = Layout.exact(np.array([2000] + [20] * 100), CPU)
    assert sum(slots.numel() for slots in Buckets.of(layout, layout).keys.slots) == layout.rows
