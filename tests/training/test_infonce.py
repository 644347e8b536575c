from unittest.mock import patch

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from semdec.batches.reader import Batch
from semdec.cluster.world import World
from semdec.shards.split import ENTRY
from semdec.training import infonce
from tests.oracle.step import plain_infonce


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=20),
    st.integers(1, 9),
    st.integers(1, 99),
    st.integers(0, 3),
)
def test_any_passes_chunks_and_padding_give_the_loss_and_gradient_of_the_whole_matrix(texts, pass_size, chunk, padding):
    torch.manual_seed(0)
    pairs = torch.nn.functional.normalize(torch.randn(len(texts), 2, 5), dim=2).requires_grad_()
    expected = plain_infonce(*pairs.unbind(1), [{"problem": p, "solution": s} for p, s in texts])

    entries = np.zeros(len(texts), ENTRY)
    entries["problem"], entries["solution"] = np.array(texts).T
    shares = np.append(np.arange(len(texts))[::-1], [-1] * padding).astype(int)[None]
    batch = Batch(1, entries, 0, shares, [], [], None)
    ours = infonce.InfoNCE(torch.from_numpy(infonce.slot_text_hashes(batch)), 5, World(0, 1, pairs.device))
    passes = [torch.cat([slots, torch.full((padding,), -1)]) for slots in torch.arange(len(texts)).split(pass_size)]
    for slots in passes:
        ours.record_embeddings(slots, pairs.flip(0)[slots])
    with patch.object(infonce, "_MAX_CHUNK_LOGITS", chunk):
        torch.testing.assert_close(ours.compute_loss(lambda function: function), expected)
    total = sum(ours.surrogate_loss(slots, pairs.flip(0)[slots]) for slots in passes)
    torch.testing.assert_close(*(torch.autograd.grad(loss, pairs) for loss in (total, expected)))
