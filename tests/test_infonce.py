from unittest.mock import patch

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from semdec.batches.assignment import assign
from semdec.batches.reader import Batch
from semdec.shards.split import ENTRY
from semdec.training import infonce
from semdec.world import World
from tests.oracle import plain_infonce


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=20),
    st.integers(1, 9),
    st.integers(1, 99),
)
def test_any_passes_and_chunks_give_the_loss_and_gradient_of_the_whole_matrix(texts, pass_size, chunk):
    torch.manual_seed(0)
    pairs = torch.nn.functional.normalize(torch.randn(len(texts), 2, 5), dim=2).requires_grad_()
    expected = plain_infonce(*pairs.unbind(1), [{"problem": p, "solution": s} for p, s in texts])

    entries = np.zeros(len(texts), ENTRY)
    entries["problem"], entries["solution"] = np.array(texts).T
    plan = assign(1.0 + entries["problem"], np.ones(len(texts), int), 1, pass_size)
    passes = plan.micro_batches(0)
    ours = infonce.InfoNCE(Batch(1, entries, 0, plan.shares(), [], passes), 5, World(0, 1, pairs.device))
    for index, rows in enumerate(passes):
        ours.note(index, pairs[rows])
    with patch.object(infonce, "_CHUNK_LOGITS", chunk):
        ours.solve()
    total = sum(ours.term(index, pairs[rows]) for index, rows in enumerate(passes))
    torch.testing.assert_close(total, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, pairs) for loss in (total, expected)))
