from functools import cache
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from semdec import YEncoder
from semdec.device.layout import Layout, pack_padded
from semdec.hashing import hash_integers
from semdec.models import dropout
from semdec.models.decoder import Decoder
from semdec.models.dropout import Dropout, DropoutScope, make_mask_bank
from semdec.settings.run import ModelConfig
from semdec.shards.manifest import EncoderShape, FeatureSpec


@cache
def mask_bank(rate):
    return make_mask_bank([rate, rate / 2], 1, 1024, torch.ones(1))


def masks(seed=0, step=1, first_sample=0, scope=DropoutScope.Y_ENCODER, rate=0.25):
    batch_dropout = Dropout(mask_bank(rate), torch.tensor([seed, step]), first_sample + torch.arange(10))
    return batch_dropout.masks(scope, Layout.exact(np.full(10, 50), torch.device("cpu")), rate)


@given(st.lists(st.integers(0, 2**63 - 1), min_size=1, max_size=4))
def test_the_device_hashes_as_the_host_does(parts):
    """A stored run whose masks were hashed on the host must resume with the same masks."""
    assert dropout.hash_on_device(*torch.tensor(parts)).numpy().view(np.uint64) == hash_integers(*parts)[0]


def test_dropout_does_not_take_large_fp16_features_past_their_range():
    decoder = Decoder(ModelConfig(8, 2, 1, 8, 0.5, block="modern"), EncoderShape(*[FeatureSpec(4, 1)] * 3, 5), 9)
    b = torch.full((1, 9, 4), 60000).half()
    batch_dropout = Dropout(mask_bank(0.5), torch.tensor([0, 1]), torch.arange(1))
    assert decoder.context(torch.ones(1, 4), *pack_padded(b), dropout=batch_dropout).memory.isfinite().all()


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_have_their_rate_and_keep_the_mean(rate):
    mask = masks(rate=rate)(torch.ones(500, 400))
    assert mask.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert mask.mean() == pytest.approx(1, abs=0.01)
    for axis in (0, 1):  # the variance is binomial, so no token and no channel is favoured
        assert (mask == 0).float().mean(axis).var() == pytest.approx(rate * (1 - rate) / mask.shape[axis], rel=0.3)


def test_whole_tokens_are_dropped_at_half_the_rate():
    mask = masks(rate=0.6).drop_tokens(torch.ones(500, 7))
    assert (mask == mask[:, :1]).all()
    assert (mask == 0).float().mean() == pytest.approx(0.3, abs=0.06)
    assert mask.max() == pytest.approx(1 / 0.7)


def test_seed_step_sample_position_scope_and_site_each_give_an_independent_mask():
    ones = torch.ones(500, 100)
    base = masks()  # it is called twice, which gives two sites
    variants = [base, base, masks(seed=1), masks(step=2), masks(first_sample=8), masks(scope=DropoutScope.MEMORY)]
    drawn_masks = [variant(ones) for variant in variants]
    assert torch.equal(drawn_masks[0], masks()(ones))
    for first, second in combinations([*drawn_masks, drawn_masks[0].roll(1, 0), drawn_masks[0].roll(1, 1)], 2):
        assert abs(np.corrcoef(first.flatten(), second.flatten())[0, 1]) < 0.02


def test_a_value_is_dropped_in_a_whole_head():
    mask = masks()(torch.ones(500, 8, 4))
    assert (mask.std(2) == 0).all()
    assert mask.std(1).mean() > 0.3


def test_a_public_module_draws_its_dropout_from_torch():
    model = YEncoder(hidden_dim=8, embed_dim=8, num_heads=2, num_blocks=1)
    ids = torch.ones(2, 9, dtype=torch.long)
    first, again, other = (torch.manual_seed(seed) and model(ids) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
