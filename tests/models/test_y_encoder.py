import pytest
import torch

from semdec import YEncoder
from tests.oracle.model import PlainYEncoder


@pytest.fixture
def y_encoder():
    torch.manual_seed(0)
    return YEncoder(hidden_dim=24, embed_dim=10, num_heads=2, num_blocks=2).eval()


def test_it_is_a_plain_pre_norm_transformer(y_encoder):
    plain, ids = PlainYEncoder(24, 10, 2, 2), torch.randint(1, 8192, (3, 9))
    plain.load_state_dict(y_encoder.state_dict())
    mask = torch.arange(9) < torch.tensor([[9], [1], [4]])
    torch.testing.assert_close(y_encoder(ids, mask), plain(ids, mask))


def test_padding_does_not_change_the_y_embedding(y_encoder):
    ids = torch.tensor([[5, 6, 7, 0, 0], [0, 0, 5, 6, 7], [0, 0, 0, 0, 0]])
    padded = y_encoder(ids, ids != 0)
    torch.testing.assert_close(padded[:2], y_encoder(ids[:1, :3]).expand(2, -1))
    assert padded.isfinite().all()


def test_it_runs_in_bf16(y_encoder):
    ids = torch.tensor([[5, 6, 7, 0]])
    expected = y_encoder(ids, ids != 0)
    torch.testing.assert_close(y_encoder.bfloat16()(ids, ids != 0), expected.bfloat16(), rtol=0, atol=0.03)


def test_too_long_a_text_is_refused_with_the_limit(y_encoder):
    with pytest.raises(ValueError, match=r"513 tokens .* 512 positions"):
        y_encoder(torch.ones(1, 513, dtype=torch.long))


def test_the_default_sizes():
    with torch.device("meta"):
        model = YEncoder()
    assert (model.token_embed.weight.shape, model.pos_embed.shape) == ((8192, 768), (1, 512, 768))
    assert (len(model.blocks), model.blocks[0].self_attn.heads, model.proj.out_features) == (6, 12, 1536)
