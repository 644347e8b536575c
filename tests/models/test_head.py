from unittest.mock import patch

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from semdec.models import head
from semdec.models.head import TiedHead


@given(st.integers(1, 50), st.integers(1, 20), st.booleans(), st.sampled_from([0.1, 1.0, 30.0]))
def test_the_chunked_head_has_the_loss_and_gradients_of_full_logits(tokens, chunk, fold, scale):
    torch.manual_seed(tokens)
    table, labels, weights = scale * torch.randn(37, 12), torch.randint(37, (tokens,)), torch.rand(tokens)
    hidden, weight = torch.randn(tokens, 5, requires_grad=True), torch.randn(12, 5, requires_grad=True)
    tied = TiedHead(table, weight, 10**6 * fold)
    with patch.dict(head._CHUNK_LOGITS, cpu=37 * chunk):
        ours = tied.nll(hidden, labels)
    logits = hidden.double() @ weight.double().T @ table.double().T
    plain = F.cross_entropy(logits, labels, reduction="none").float()

    assert (tied.folded is not None) == fold
    tolerance = {"rtol": 1e-3, "atol": 1e-4 * scale}
    torch.testing.assert_close(ours, plain, **tolerance)
    torch.testing.assert_close(tied.logits(hidden), logits.float(), **tolerance)
    gradients = (torch.autograd.grad(loss @ weights, (hidden, weight)) for loss in (ours, plain))
    torch.testing.assert_close(*gradients, **tolerance)


def test_no_tensor_ever_holds_the_full_logits():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    tokens, rows = 4096, 65536
    tied = TiedHead(torch.randn(rows, 4), torch.randn(4, 4, requires_grad=True), tokens)
    with Sizes():
        tied.nll(torch.randn(tokens, 4), torch.randint(rows, (tokens,))).sum().backward()
    assert rows < max(sizes) <= tokens * rows // 4
