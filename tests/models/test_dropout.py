from itertools import combinations

import numpy as np
import pytest
import torch

from semdec import YEncoder
from semdec.config import Config, TrainConfig
from semdec.models.dropout import DropoutKeys, Masks

ENTRIES = np.rec.fromarrays(np.full((3, 8), 63), names="source,target,y")


def masks(seed=0, step=1, first_row=0, part="y", rate=0.25):
    keys = DropoutKeys.of(Config(train=TrainConfig(seed=seed)), step, first_row + np.arange(8), ENTRIES)
    return Masks(getattr(keys, part)[:500], rate)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_masks_have_their_rate_and_keep_the_mean(rate):
    mask = masks(rate=rate)(torch.ones(500, 400))
    assert mask.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert mask.mean() == pytest.approx(1, abs=0.01)
    for axis in (0, 1):  # as binomial counts vary, so that no token and no channel is favoured
        assert (mask == 0).float().mean(axis).var() == pytest.approx(rate * (1 - rate) / mask.shape[axis], rel=0.3)


def test_whole_tokens_are_dropped_at_half_the_rate():
    mask = masks(rate=0.6).tokens(torch.ones(500, 7))
    assert (mask == mask[:, :1]).all()
    assert (mask == 0).float().mean() == pytest.approx(0.3, abs=0.06)
    assert mask.max() == pytest.approx(1 / 0.7)


def test_seed_step_sample_position_part_and_site_each_give_an_independent_mask():
    ones, same = torch.ones(500, 100), masks()
    found = [
        other(ones) for other in (same, same, masks(seed=1), masks(step=2), masks(first_row=8), masks(part="memory"))
    ]
    assert torch.equal(found[0], masks()(ones))
    for first, second in combinations([*found, found[0].roll(1, 0), found[0].roll(1, 1)], 2):
        assert abs(np.corrcoef(first.flatten(), second.flatten())[0, 1]) < 0.02


def test_a_value_is_dropped_in_a_whole_head():
    mask = masks()(torch.ones(500, 8, 4))
    assert (mask.std(2) == 0).all()
    assert mask.std(1).mean() > 0.3


def test_a_public_module_draws_its_dropout_from_torch():
    model, ids = YEncoder(hidden_dim=8, embed_dim=8, num_heads=2, num_blocks=1), torch.ones(2, 9, dtype=torch.long)
    first, again, other = (torch.manual_seed(seed) and model(ids) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
