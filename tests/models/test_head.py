from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from semdec.models import head, token_prior
from semdec.models.head import Candidates, Head
from semdec.models.token_prior import TokenPrior
from tests.oracle.model import PlainPrior
from tests.oracle.step import plain_sampled_nll


def gradients(output_head, loss, *inputs):
    """Return the gradients of `inputs`, including the part that a training step gets through the head's keys."""
    if not output_head.keys.requires_grad:
        return torch.autograd.grad(loss, inputs)
    *direct, keys_grad = torch.autograd.grad(loss, (*inputs, output_head.keys))
    through_keys = output_head.parameter_gradients(keys_grad)
    return tuple(gradient + through_keys.get(x, 0) for gradient, x in zip(direct, inputs, strict=True))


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
    embeddings = scale * torch.randn(37, 12)
    labels = torch.randint(37, (tokens,))
    token_weights = torch.rand(tokens)
    hidden = torch.randn(tokens, 5, requires_grad=True)
    weight = torch.randn(12, 5, requires_grad=True)
    ids = torch.randperm(37)[: sampled or 37].sort().values
    probabilities = torch.rand(sampled) if sampled else torch.ones(37)
    if kind == "untied":
        weight, sampled = (embeddings @ weight).detach().requires_grad_(), 0
    logits = hidden.double() @ (weight.double() if kind == "untied" else embeddings.double() @ weight.double()).T
    head_scale = None if kind == "untied" else 1.0
    candidates = Candidates(ids, -probabilities.log()) if sampled else None
    with patch.object(head, "_needs_padded_keys", lambda _: padded):  # as on a GPU in bf16
        output_head = Head(
            embeddings, weight, head_scale, num_tokens=10**6 if kind == "folded" else 0, candidates=candidates
        )
    assert (len(output_head.keys) % 8 == 0, output_head.keys.shape[1]) == (padded, 12 if kind == "tied" else 5)
    with patch.multiple(
        head,
        _MAX_CPU_CHUNK_LOGITS=1,
        _MIN_CPU_CHUNK_TOKENS=chunk,
        _CPU_TILE_TOKENS=chunk,
        _CPU_TILE_KEYS=41 - 2 * chunk,
    ):
        nll = output_head.nll(hidden, labels)
    plain = (
        plain_sampled_nll(logits, labels, ids, probabilities)
        if sampled
        else F.cross_entropy(logits, labels, reduction="none")
    )

    tolerance = {"rtol": 1e-3, "atol": 1e-4 * scale}
    torch.testing.assert_close(nll, plain.float(), **tolerance)
    expected = torch.autograd.grad(plain.float() @ token_weights, (hidden, weight))
    torch.testing.assert_close(gradients(output_head, nll @ token_weights, hidden, weight), expected, **tolerance)
    if not sampled:
        torch.testing.assert_close(output_head.logits(hidden), logits.float(), **tolerance)


@given(st.integers(1, 600), st.sampled_from([0, 1, 9, 36]), st.booleans())
def test_the_corrected_head_has_the_loss_and_gradients_of_full_logits(tokens, sampled, padded):
    torch.manual_seed(tokens)
    embeddings = torch.randn(37, 12)
    labels = torch.randint(37, (tokens,))
    token_weights = torch.rand(tokens)
    hidden = torch.randn(tokens, 5, requires_grad=True)
    weight = torch.randn(12, 5, requires_grad=True)
    ids = torch.randperm(37)[: sampled or 37].sort().values
    probabilities = torch.rand(sampled) if sampled else torch.ones(37)
    plain_prior = PlainPrior(37, 5, corrected=10)
    plain_prior.counts = torch.randint(6, (37,)).float()
    plain_prior.correction.weight.data[0] = 0
    logits = 0.5 * hidden @ weight.T @ embeddings.T + plain_prior.logits(hidden)
    plain = plain_sampled_nll(logits, labels, ids, probabilities)

    with (
        patch.object(token_prior, "MAX_CORRECTED_TOKENS", 10),
        patch.multiple(head, _MAX_CPU_CHUNK_LOGITS=1, _needs_padded_keys=lambda _: padded),
    ):
        prior = TokenPrior(37, 5)
        prior.load_state_dict(plain_prior.state_dict())
        output_head = Head(
            embeddings, weight, 0.5, tokens, prior, Candidates(ids, -probabilities.log()) if sampled else None
        )
        nll = output_head.nll(hidden, labels)
        actual = nll, gradients(output_head, nll @ token_weights, hidden, weight, prior.correction.weight)
    expected = plain, torch.autograd.grad(plain @ token_weights, (hidden, weight, plain_prior.correction.weight))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    if not sampled:
        torch.testing.assert_close(output_head.logits(hidden), logits, rtol=1e-3, atol=1e-4)


def test_bf16_keeps_the_small_gradient_of_a_confident_token():
    torch.manual_seed(0)
    embeddings = torch.randn(3000, 64).bfloat16()
    labels = torch.arange(40)
    hidden = (0.3 * embeddings[labels]).requires_grad_()
    weight = torch.eye(64).bfloat16()
    (actual,) = torch.autograd.grad(Head(embeddings, weight, 1.0, 0).nll(hidden, labels).sum(), hidden)
    plain = F.cross_entropy(hidden.double() @ embeddings.double().T, labels, reduction="none")
    (expected,) = torch.autograd.grad(plain.sum(), hidden)
    assert plain.median() < 2**-8
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.05


@pytest.mark.parametrize("kind", ["tied", "corrected", "untied"])
def test_no_head_ever_holds_the_full_logits(kind):
    sizes, saved = [], []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    tokens, vocab_size = 1024, 16384
    weight = torch.randn(vocab_size if kind == "untied" else 4, 4, requires_grad=True)
    prior = TokenPrior(vocab_size, 4)
    output_head = Head(
        torch.randn(vocab_size, 4),
        weight,
        None if kind == "untied" else 1.0,
        tokens,
        prior if kind == "corrected" else None,
    )
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x)
    with Sizes(), keeping, patch.object(head, "_MAX_CPU_CHUNK_LOGITS", 1):
        output_head.nll(torch.randn(tokens, 4), torch.randint(vocab_size, (tokens,))).sum().backward()
    assert vocab_size < max(sizes) <= tokens * vocab_size // 4
    assert sum(saved) < tokens * vocab_size // 4
