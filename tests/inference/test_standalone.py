import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from semdec import DecoderNoConditioning, SemanticConditionedDecoder
from tests.oracle.model import PlainDecoder

BOTH = pytest.mark.parametrize("kind", [SemanticConditionedDecoder, DecoderNoConditioning])


@pytest.fixture
def parts(encoder):
    torch.manual_seed(0)
    model = AutoModel.from_pretrained(encoder, trust_remote_code=True).train()
    return model, AutoTokenizer.from_pretrained(encoder, trust_remote_code=True)


@pytest.fixture
def batch(parts):
    problems = ["add 1 and 2.", "red fox runs " * 15, "hen", "Task 7", "green hen runs", "0 plus 3"]
    tokens = parts[1](problems, padding=True, return_tensors="pt")
    return tokens["input_ids"], tokens["attention_mask"]


def small(kind, parts, dropout=0.1):
    return kind(*parts, d_model=32, nhead=4, num_decoder_layers=2, dim_feedforward=40, dropout=dropout)


@BOTH
def test_weights_of_torchs_own_decoder_load_and_give_its_logits(kind, parts, batch):
    plain = PlainDecoder(12, 48, 48, 32, 4, 2, 40, "both" if kind is SemanticConditionedDecoder else "none")
    plain.proj_a, plain.proj_b, plain.encoder = torch.nn.Linear(12, 32), torch.nn.Linear(48, 32), parts[0]
    for parameter in plain.decoder.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours = small(kind, parts).eval()
    ours.load_state_dict(plain.state_dict())

    (ids, mask), inputs, encoder = batch, torch.randint(320, (6, 11)), parts[0]
    a, b = encoder(ids, mask).float(), encoder.backbone(ids, mask).last_hidden_state
    expected = plain(a, b, mask.bool(), inputs, encoder.backbone.embedding.weight)
    torch.testing.assert_close(ours(ids, mask, inputs), expected, rtol=0, atol=1e-5)


@BOTH
def test_the_encoder_is_really_frozen(kind, parts):
    model = small(kind, parts).train()
    assert not any(module.training for module in model.encoder.modules())
    assert not any(parameter.requires_grad for parameter in model.encoder.parameters())
    assert not [name for name in model.state_dict() if "encoder" in name]
    assert model.double().encoder.backbone.embedding.weight.dtype == torch.float64


def test_the_backbone_runs_once_per_batch_and_builds_no_cache(parts, batch):
    model, backbone = small(SemanticConditionedDecoder, parts), parts[0].backbone
    backbone.micro_batches = 0
    model(*batch, torch.zeros(6, 3, dtype=torch.long))
    assert (backbone.micro_batches, backbone.caches) == (1, 0)


@pytest.mark.parametrize("pad", ["<s>", "</s>", None])
def test_no_id_is_taken_for_padding(parts, batch, pad):
    usual, inputs = small(SemanticConditionedDecoder, parts).eval(), torch.tensor([[0, 1, 2, 9, 1]] * 6)
    parts[1].pad_token = pad
    other = small(SemanticConditionedDecoder, parts).eval()
    other.load_state_dict(usual.state_dict())
    assert torch.equal(other(*batch, inputs), usual(*batch, inputs))
    assert other.generate(*batch, max_new_tokens=3).shape[0] == 6


def test_layers_start_apart_and_positions_do_not_drown_the_tokens(parts, batch):
    model = small(SemanticConditionedDecoder, parts)
    first, second = model.decoder.layers
    assert not torch.equal(first.linear1.weight, second.linear1.weight)
    assert not torch.equal(first.self_attn.in_proj_weight, second.self_attn.in_proj_weight)
    a, b = (x.float() for x in model.encode(*batch))
    tokens = model.dec_embed_proj(parts[0].backbone.embedding.weight)
    for projected in (tokens, model.proj_a(a), model.proj_b(b[batch[1].bool()])):
        assert 0.3 < projected.std() < 1.1
    assert model.pos_embed.weight.std().item() == pytest.approx(0.02, rel=0.05)


def test_a_target_past_the_last_position_is_refused_with_the_limit(parts, batch):
    with pytest.raises(ValueError, match=r"2049 tokens .* 2048 positions"):
        small(SemanticConditionedDecoder, parts)(*batch, torch.zeros(6, 2049, dtype=torch.long))


def test_the_ablation_ignores_the_problem_and_counts_no_unused_projection(parts, batch):
    model = small(DecoderNoConditioning, parts).eval()
    logits = model(*batch, torch.tensor([[0, 7, 8]] * 6))
    torch.testing.assert_close(logits, logits[:1].expand_as(logits))
    logits.sum().backward()
    assert all((p.grad is not None) == p.requires_grad for p in model.parameters())


@BOTH
def test_cached_greedy_generation_is_the_argmax_of_the_full_forward_pass(kind, parts, batch):
    model = small(kind, parts).train()
    model.eos_id = -1
    ids = model.generate(*batch, max_new_tokens=20, temperature=0)
    assert model.training
    assert ids.shape == (6, 21)
    assert torch.equal(ids[:, 1:], model.eval()(*batch, ids[:, :-1])[..., : len(parts[1])].argmax(-1))


def test_each_row_stops_at_its_own_eos(parts, batch):
    model = small(SemanticConditionedDecoder, parts)
    model.eos_id = -1
    endless = model.generate(*batch, max_new_tokens=30, temperature=0)[:, 1:].tolist()
    ends = {token: [row.index(token) + 1 if token in row else 30 for row in endless] for token in endless[0]}
    model.eos_id = max(ends, key=lambda token: len(set(ends[token])))
    lengths = ends[model.eos_id]

    assert len(set(lengths)) > 2
    expected = [row[:n] + [model.pad_id] * (max(lengths) - n) for row, n in zip(endless, lengths, strict=True)]
    assert model.generate(*batch, max_new_tokens=30, temperature=0)[:, 1:].tolist() == expected


def test_sampling_follows_the_softmax_over_the_ids_that_the_tokenizer_knows(parts, batch):
    model, (ids, mask) = small(SemanticConditionedDecoder, parts).eval(), (x[:1, :4] for x in batch)
    drawn = model.generate(ids.expand(8000, -1), mask.expand(8000, -1), max_new_tokens=1, temperature=0.1)[:, 1]
    expected = (model(ids, mask, torch.tensor([[0]]))[0, 0, : len(parts[1])] / 0.1).softmax(0)
    assert expected.max() > 0.1
    torch.testing.assert_close(drawn.bincount(minlength=len(expected)) / 8000, expected, rtol=0, atol=0.02)
