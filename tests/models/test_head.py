from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from semdec.models import head
from semdec.models.head import Candidates, Head, TokenPrior
from tests.oracle.model import PlainPrior
from tests.oracle.step import plain_sampled_nll


def gradients(head, loss, *inputs):
    """With what the keys' own gradient adds, as a step takes them."""
    *found, of_keys = (
        torch.autograd.grad(loss, (*inputs, head.keys))
        if head.keys.requires_grad
        else (*torch.autograd.grad(loss, inputs), None)
    )
    more = {} if of_keys is None else head.gradients(of_keys)
    return tuple(gradient + more.get(x, 0) for gradient, x in zip(found, inputs, strict=True))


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
    logits = hidden.double() @ (weight.double() if kind == "untied" else table.double() @ weight.double()).T
    gain, candidates = None if kind == "untied" else 1.0, Candidates(ids, -chances.log()) if sampled else None
    with patch.object(head, "_needs_whole_tiles", lambda _: padded):  # as on a GPU in bf16
        ours = Head(table, weight, gain, 10**6 * (kind == "folded"), candidates=candidates)
    assert (len(ours.keys) % 8 == 0, ours.keys.shape[1]) == (padded, 12 if kind == "tied" else 5)
    with patch.multiple(head, _CPU_LOGITS=1, _FEWEST_CPU_TOKENS=chunk, TILE=(chunk, 41 - 2 * chunk)):
        nll = ours.nll(hidden, labels)
    plain = (
        plain_sampled_nll(logits, labels, ids, chances)
        if sampled
        else F.cross_entropy(logits, labels, reduction="none")
    )

    tolerance = {"rtol": 1e-3, "atol": 1e-4 * scale}
    torch.testing.assert_close(nll, plain.float(), **tolerance)
    expected = torch.autograd.grad(plain.float() @ weights, (hidden, weight))
    torch.testing.assert_close(gradients(ours, nll @ weights, hidden, weight), expected, **tolerance)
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
        ours = Head(table, weight, 0.5, tokens, prior, Candidates(ids, -chances.log()) if sampled else None)
        nll = ours.nll(hidden, labels)
        found = nll, gradients(ours, nll @ weights, hidden, weight, prior.correction.weight)
    expected = plain, torch.autograd.grad(plain @ weights, (hidden, weight, plain_prior.correction.weight))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    if not sampled:
        torch.testing.assert_close(ours.logits(hidden), logits, rtol=1e-3, atol=1e-4)


def test_bf16_keeps_the_small_gradient_of_a_confident_token():
    torch.manual_seed(0)
    table, labels = torch.randn(3000, 64).bfloat16(), torch.arange(40)
    hidden, weight = (0.3 * table[labels]).requires_grad_(), torch.eye(64).bfloat16()
    (ours,) = torch.autograd.grad(Head(table, weight, 1.0, 0).nll(hidden, labels).sum(), hidden)
    plain = F.cross_entropy(hidden.double() @ table.double().T, labels, reduction="none")
    (expected,) = torch.autograd.grad(plain.sum(), hidden)
    assert plain.median() < 2**-8
    assert ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.05


@pytest.mark.parametrize("kind", ["tied", "corrected", "untied"])
def test_no_head_ever_holds_the_full_logits(kind):
    sizes, saved = [], []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    tokens, rows = 1024, 16384
    weight, prior = torch.randn(rows if kind == "untied" else 4, 4, requires_grad=True), TokenPrior(rows, 4)
    ours = Head(
        torch.randn(rows, 4), weight, None if kind == "untied" else 1.0, tokens, prior if kind == "corrected" else None
    )
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x)
    with Sizes(), keeping, patch.object(head, "_CPU_LOGITS", 1):
        ours.nll(torch.randn(tokens, 4), torch.randint(rows, (tokens,))).sum().backward()
    assert rows < max(sizes) <= tokens * rows // 4
    assert sum(saved) < tokens * rows // 4
