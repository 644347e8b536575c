from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from semdec.kernels import fast_kernels
from semdec.models import head
from semdec.models.head import Candidates, CorrectedHead, TiedHead, TokenPrior, UntiedHead
from tests.oracle import PlainPrior, plain_sampled_nll


@given(
    st.integers(1, 50),
    st.integers(1, 20),
    st.sampled_from([0.1, 1.0, 30.0]),
    st.sampled_from(["tied", "folded", "untied"]),
    st.sampled_from([0, 1, 9, 36]),
    st.booleans(),
)
def test_the_chunked_head_has_the_loss_and_gradients_of_full_logits(tokens, chunk, scale, kind, sampled, padded):
    torch.manual_seed(tokens)
    table, labels, weights = scale * torch.randn(37, 12), torch.randint(37, (tokens,)), torch.rand(tokens)
    hidden, weight = torch.randn(tokens, 5, requires_grad=True), torch.randn(12, 5, requires_grad=True)
    ids, chances = torch.randperm(37)[: sampled or 37].sort().values, torch.rand(sampled or 37) ** bool(sampled)
    if kind == "untied":
        weight, sampled = (table @ weight).detach().requires_grad_(), 0
        ours, logits = UntiedHead(table, weight), hidden.double() @ weight.double().T
    else:
        candidates = Candidates(ids, -chances.log()) if sampled else None
        with patch.object(head, "_needs_whole_tiles", lambda _: padded):  # as on a GPU in bf16
            ours = TiedHead(table, weight, 10**6 * (kind == "folded"), candidates=candidates)
        assert (len(ours.rows) % 8 == 0) == padded
        logits = hidden.double() @ weight.double().T @ table.double().T
        assert (ours.folded is not None) == (kind == "folded")
    with patch.multiple(head, _CPU_LOGITS=1, _FEWEST_CPU_TOKENS=chunk, TILE=(chunk, 41 - 2 * chunk)):
        nll = ours.nll(hidden, labels)
    plain = (
        plain_sampled_nll(logits, labels, ids, chances)
        if sampled
        else F.cross_entropy(logits, labels, reduction="none")
    )

    tolerance = {"rtol": 1e-3, "atol": 1e-4 * scale}
    torch.testing.assert_close(nll, plain.float(), **tolerance)
    gradients = (torch.autograd.grad(loss @ weights, (hidden, weight)) for loss in (nll, plain.float()))
    torch.testing.assert_close(*gradients, **tolerance)
    if not sampled:
        torch.testing.assert_close(ours.logits(hidden), logits.float(), **tolerance)


@given(st.integers(1, 600), st.sampled_from([0, 1, 9, 36]), st.booleans())
def test_the_corrected_head_has_the_loss_and_gradients_of_full_logits(tokens, sampled, padded):
    torch.manual_seed(tokens)
    table, labels, weights = torch.randn(37, 12), torch.randint(37, (tokens,)), torch.rand(tokens)
    hidden, weight = torch.randn(tokens, 5, requires_grad=True), torch.randn(12, 5, requires_grad=True)
    ids, chances = torch.randperm(37)[: sampled or 37].sort().values, torch.rand(sampled or 37) ** bool(sampled)
    plain_prior = PlainPrior(37, 5, corrected=10)
    plain_prior.counts, plain_prior.correction.weight.data[0] = torch.randint(6, (37,)).float(), 0
    logits = 0.5 * hidden @ weight.T @ table.T + plain_prior.logits(hidden)
    plain = plain_sampled_nll(logits, labels, ids, chances)

    with patch.multiple(head, CORRECTED_ROWS=10, _CPU_LOGITS=1, _needs_whole_tiles=lambda _: padded):
        prior = TokenPrior(37, 5)
        prior.load_state_dict(plain_prior.state_dict())
        ours = CorrectedHead(table, weight, 0.5, prior, Candidates(ids, -chances.log()) if sampled else None)
        nll = ours.nll(hidden, labels)
    results = (
        (loss, torch.autograd.grad(loss @ weights, (hidden, weight, its.correction.weight)))
        for loss, its in ((nll, prior), (plain, plain_prior))
    )
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
    if not sampled:
        torch.testing.assert_close(ours.logits(hidden), logits, rtol=1e-3, atol=1e-4)


def test_bf16_keeps_the_small_gradient_of_a_confident_token():
    torch.manual_seed(0)
    table, labels = torch.randn(3000, 64).bfloat16(), torch.arange(40)
    hidden, weight = (0.3 * table[labels]).requires_grad_(), torch.eye(64).bfloat16()
    (ours,) = torch.autograd.grad(TiedHead(table, weight, 0).nll(hidden, labels).sum(), hidden)
    plain = F.cross_entropy(hidden.double() @ table.double().T, labels, reduction="none")
    (expected,) = torch.autograd.grad(plain.sum(), hidden)
    assert plain.median() < 2**-8
    assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.05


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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_compiled_head_is_compiled_once_at_the_start_and_equals_the_eager_one(dtype):
    torch.manual_seed(0)
    table, weight = torch.randn(300, 12).to(dtype), torch.randn(12, 5).to(dtype)
    with torch._dynamo.config.patch(error_on_recompile=True), patch.object(head, "TILE", (16, 300)):
        torch.compiler.reset()
        assert head.compiled_softmax_works(300, table)
        for tokens in (9, 2, 16, 17, 50):
            hidden, labels = torch.randn(tokens, 5).to(dtype).requires_grad_(), torch.randint(300, (tokens,))
            with fast_kernels():
                losses = [TiedHead(table, weight, tokens, compiled).nll(hidden, labels) for compiled in (True, False)]
            rounding = max(1e-4, 2 * torch.finfo(dtype).eps)
            torch.testing.assert_close(*losses, rtol=0, atol=rounding)
            ours, eager = (torch.autograd.grad(loss.sum(), hidden)[0] for loss in losses)
            assert (ours - eager).norm() <= rounding * eager.norm()
