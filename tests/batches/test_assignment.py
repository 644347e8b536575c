import heapq
from itertools import pairwise
from unittest.mock import MagicMock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.workload import PROFILES, SIZES, lengths
from semdec.batches.assignment import assign, micro_batches
from semdec.batches.auto_settings import resolve_config
from semdec.batches.static_shapes import StaticShapes, lengths_of
from semdec.models.flops import Flops
from semdec.settings.run import Config, ModelConfig, TrainConfig
from semdec.shards.split import ENTRY

TOKENS = st.lists(st.integers(1, 300), min_size=1, max_size=60).map(np.array)


def entries_of(tokens):
    entries = np.zeros(len(tokens), ENTRY)
    entries["source"], entries["target"], entries["y"], entries["size"] = tokens, tokens[::-1] + 1, 3, 512 * tokens
    return entries


@given(TOKENS, st.sampled_from([1, 30]), st.integers(1, 9))
def test_each_sample_goes_to_one_rank_and_no_rank_is_left_out(tokens, repeats, ranks):
    shares = assign(np.tile(tokens, repeats) ** 2.0, ranks)
    assert sorted(shares[shares >= 0]) == list(range(repeats * len(tokens)))
    assert (shares[:, 0] >= 0).sum() == min(ranks, repeats * len(tokens))


@given(TOKENS, st.integers(1, 900))
def test_micro_batches_are_as_full_as_micro_tokens_allows(tokens, micro_tokens):
    parts, _ = micro_batches(entries := entries_of(tokens), micro_tokens, None)
    tokens = entries["source"] + entries["target"]
    assert np.concatenate(parts).tolist() == list(range(len(tokens)))
    assert all(len(rows) == 1 or 0 < tokens[rows].sum() <= micro_tokens for rows in parts)
    assert all(tokens[earlier].sum() + tokens[later[0]] > micro_tokens for earlier, later in pairwise(parts))


@given(TOKENS, TOKENS, st.integers(1, 3000))
def test_any_share_is_cut_to_a_capacity_or_said_not_to_fit(known, tokens, micro_tokens):
    static_shapes = StaticShapes.of(entries_of(known), 8192, micro_tokens, lambda batch: [batch[:9]], copies=False)
    parts, fits = micro_batches(entries := entries_of(tokens), micro_tokens, static_shapes)
    assert np.concatenate(parts).tolist() == list(range(len(tokens)))
    assert fits == all(
        len(part) <= static_shapes.samples
        and part["size"].sum() <= static_shapes.bytes
        and (lengths_of(part).sum(0) <= static_shapes.rows).all()
        and (lengths_of(part) <= static_shapes.longest).all()
        for part in (entries[rows] for rows in parts)
    )
    assert fits or known.max() < tokens.max() or tokens.max() > micro_tokens


@given(TOKENS, st.integers(1, 9))
def test_ranks_get_the_loads_of_dealing_one_by_one_to_the_lightest(tokens, ranks):
    loads = [0] * ranks
    for cost in sorted(tokens**2, reverse=True):
        heapq.heapreplace(loads, loads[0] + cost)
    assert sorted((tokens[rows[rows >= 0]] ** 2).sum() for rows in assign(tokens**2.0, ranks)) == sorted(loads)


def test_a_large_batch_on_few_ranks_is_still_even():
    costs = np.random.default_rng(0).lognormal(size=32768)
    assert max(costs[rows[rows >= 0]].sum() for rows in assign(costs, 8)) < 1.005 * costs.sum() / 8


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("ranks", [8, 64, 256])
def test_the_slowest_rank_is_planned_within_five_percent_of_the_mean(profile, ranks):
    rng, entries, config = np.random.default_rng(0), np.zeros(20_000, ENTRY), Config()
    entries["source"], entries["target"] = lengths(profile, len(entries), rng)
    entries["y"] = np.minimum(512, entries["target"] * 3 // 4)
    costs = Flops(config.model, config.aligner, config.train, SIZES["full"].shape).of_samples(entries)
    for batch in rng.choice(costs, (10, 16 * ranks)):
        assert np.append(batch, 0)[assign(batch, ranks)].sum(1).max() < 1.05 * batch.sum() / ranks


@pytest.mark.parametrize(("samples", "tokens", "expected"), [(10**6, 35, 102), (10**6, 10**4, 8), (2500, 35, 25)])
def test_a_batch_size_of_0_follows_the_lengths_and_leaves_a_small_set_many_steps(samples, tokens, expected):
    split = MagicMock(__len__=lambda _: samples, entries=lambda _: entries_of(np.array([tokens // 2, tokens // 2])))
    data = MagicMock(train=split, epoch=samples, **{"manifest.encoder.media": None})
    config = Config(train=TrainConfig(batch_size=0), model=ModelConfig(d_model=256))
    assert resolve_config(config, data).train.batch_size == expected
    assert resolve_config(Config(), data).train.batch_size == 64
