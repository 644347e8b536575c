from unittest.mock import patch

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from semdec.models import head
from semdec.models.head import TiedHead


@given(st.integers(1, 50), st.integers(1, 20), st.booleans(), st.sampled_from([0.1, 1.0, 30.0]), st.booleans())
def test_the_chunked_head_has_the_loss_and_gradients_of_full_logits(tokens, chunk, fold, scale, tiled):
    torch.manual_seed(tokens)
    like = {"dtype": torch.float32 if tiled else torch.float64}  # any other precision takes the GPU's way
    table, labels, weights = scale * torch.randn(37, 12, **like), torch.randint(37, (tokens,)), torch.rand(tokens)
    hidden, weight = torch.randn(tokens, 5, **like).requires_grad_(), torch.randn(12, 5, **like).requires_grad_()
    tied = TiedHead(table, weight, 10**6 * fold)
    with patch.multiple(head, CHUNK_LOGITS=4 * 37 * chunk, TILE=(chunk, 41 - 2 * chunk)):
        ours = tied.nll(hidden, labels)
    logits = hidden.double() @ weight.double().T @ table.double().T
    plain = F.cross_entropy(logits, labels, reduction="none").float()

    assert (tied.folded is not None) == fold
    tolerance = {"rtol": 1e-3, "atol": 1e-4 * scale}
    torch.testing.assert_close(ours, plain, **tolerance)
    torch.testing.assert_close(tied.logits(hidden), logits.to(**like), **tolerance)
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


def test_the_compiled_head_is_compiled_once_and_equals_the_eager_one():
    torch.manual_seed(0)
    table, weight = torch.randn(300, 12).bfloat16(), torch.randn(12, 5).bfloat16()
    with torch._dynamo.config.patch(error_on_recompile=True), patch.object(head, "CHUNK_LOGITS", 300 * 16):
        torch.compiler.reset()
        for tokens in (9, 2, 16, 17, 50):
            hidden, labels = torch.randn(tokens, 5).bfloat16().requires_grad_(), torch.randint(300, (tokens,))
            losses = [TiedHead(table, weight, tokens, compiled).nll(hidden, labels) for compiled in (True, False)]
            torch.testing.assert_close(*losses)
            torch.testing.assert_close(*(torch.autograd.grad(loss.sum(), hidden) for loss in losses))
