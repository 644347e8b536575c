import heapq
from itertools import chain, pairwise
from unittest.mock import MagicMock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from semdec.batches.assignment import assign
from semdec.batches.fitting import fitted
from semdec.config import Config, ModelConfig, TrainConfig

TOKENS = st.lists(st.integers(1, 300), min_size=1, max_size=60).map(np.array)


@given(TOKENS, st.sampled_from([1, 30]), st.integers(1, 9), st.integers(1, 900))
def test_a_plan_holds_each_sample_once_in_passes_that_fit_and_are_not_empty(tokens, repeats, ranks, micro_tokens):
    tokens = np.tile(tokens, repeats)
    plan = assign(tokens**2.0, tokens, ranks, micro_tokens)
    shares = [plan.micro_batches(rank) for rank in range(ranks)]
    passes = [rows for share in shares for rows in share]

    assert all(map(len, passes))
    assert all(shares) or len(tokens) < ranks
    assert sorted(np.concatenate(passes)) == list(range(len(tokens)))
    assert all(len(rows) == 1 or tokens[rows].sum() <= micro_tokens for rows in passes)
    for earlier, later in chain(*map(pairwise, shares)):
        assert tokens[earlier[-1]] + tokens[later].sum() > micro_tokens
    for share, padded in zip(shares, plan.shares(), strict=True):
        assert padded.tolist() == [*chain(*share), *[-1] * len(padded)][: len(padded)]


@given(TOKENS, st.integers(1, 9))
def test_ranks_get_the_loads_of_dealing_one_by_one_to_the_lightest(tokens, ranks):
    loads = [0] * ranks
    for cost in sorted(tokens**2, reverse=True):
        heapq.heapreplace(loads, loads[0] + cost)
    plan = assign(tokens**2.0, tokens, ranks, 10**6)
    assert sorted((tokens[list(chain(*plan.micro_batches(rank)))] ** 2).sum() for rank in range(ranks)) == sorted(loads)


def test_a_large_batch_on_few_ranks_is_still_even():
    costs = np.random.default_rng(0).lognormal(size=32768)
    plan = assign(costs, np.ones(len(costs), int), 8, 10**6)
    assert max(costs[plan.micro_batches(rank)[0]].sum() for rank in range(8)) < 1.005 * costs.sum() / 8


@pytest.mark.parametrize(("samples", "tokens", "expected"), [(10**6, 35, 102), (10**6, 10**4, 8), (2500, 35, 25)])
def test_a_batch_size_of_0_follows_the_lengths_and_leaves_a_small_set_many_steps(samples, tokens, expected):
    split = MagicMock(__len__=lambda _: samples, entries=lambda _: {"source": np.array([5]), "target": tokens - 5})
    config = Config(train=TrainConfig(batch_size=0), model=ModelConfig(d_model=256))
    assert fitted(config, split).train.batch_size == expected
    assert fitted(Config(), split).train.batch_size == 64
