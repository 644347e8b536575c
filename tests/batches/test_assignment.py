import heapq
from itertools import pairwise
from unittest.mock import MagicMock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.workload import PROFILES, SIZES, lengths
from semdec.batches.assignment import assign_by_cost, plan_micro_batches
from semdec.batches.auto_settings import resolve_config
from semdec.batches.lengths import sample_lengths
from semdec.batches.static_shapes import StaticShapes
from semdec.models.flops import Flops
from semdec.settings.run import Config, ModelConfig, TrainConfig
from semdec.shards.manifest import Manifest
from semdec.shards.split import ENTRY

TOKENS = st.lists(st.integers(1, 300), min_size=1, max_size=60).map(np.array)


def entries_of(tokens):
    """Make index entries whose sources have these lengths, and whose labels have the same lengths in reverse."""
    entries = np.zeros(len(tokens), ENTRY)
    entries["source"] = tokens
    entries["target"] = tokens[::-1] + 1
    entries["y"] = 3
    entries["size"] = 512 * tokens
    return entries


def rank_loads(costs, assignment):
    return [costs[indices[indices >= 0]].sum() for indices in assignment]


@given(TOKENS, st.sampled_from([1, 30]), st.integers(1, 9))
def test_each_sample_goes_to_one_rank_and_no_rank_is_left_out(tokens, repeats, ranks):
    assignment = assign_by_cost(np.tile(tokens, repeats) ** 2.0, ranks)
    assert sorted(assignment[assignment >= 0]) == list(range(repeats * len(tokens)))
    assert (assignment[:, 0] >= 0).sum() == min(ranks, repeats * len(tokens))


@given(TOKENS, st.integers(1, 900))
def test_micro_batches_are_as_full_as_micro_tokens_allows(tokens, micro_tokens):
    entries = entries_of(tokens)
    plan = plan_micro_batches(entries, micro_tokens, None)
    tokens = entries["source"] + entries["target"]
    assert np.concatenate(plan.slots).tolist() == list(range(len(tokens)))
    assert all(len(slots) == 1 or 0 < tokens[slots].sum() <= micro_tokens for slots in plan.slots)
    assert all(tokens[earlier].sum() + tokens[later[0]] > micro_tokens for earlier, later in pairwise(plan.slots))


@given(TOKENS, TOKENS, st.integers(1, 3000))
def test_micro_batches_are_within_the_static_shapes_or_reported_not_to_be(measured_tokens, tokens, micro_tokens):
    static_shapes = StaticShapes.measure(
        entries_of(measured_tokens), 8192, micro_tokens, lambda batch: [batch[:9]], has_copy_head=False
    )
    entries = entries_of(tokens)
    plan = plan_micro_batches(entries, micro_tokens, static_shapes)

    def fits(micro_batch):
        return (
            len(micro_batch) <= static_shapes.samples
            and micro_batch["size"].sum() <= static_shapes.bytes
            and (sample_lengths(micro_batch).sum(0) <= static_shapes.tokens).all()
            and (sample_lengths(micro_batch) <= static_shapes.max_lengths).all()
        )

    assert np.concatenate(plan.slots).tolist() == list(range(len(tokens)))
    assert plan.fits_static_shapes == all(fits(entries[slots]) for slots in plan.slots)
    assert plan.fits_static_shapes or measured_tokens.max() < tokens.max() or tokens.max() > micro_tokens


@given(TOKENS, st.integers(1, 9))
def test_loads_equal_those_of_giving_one_sample_at_a_time_to_the_least_loaded_rank(tokens, ranks):
    costs = tokens**2.0
    loads = [0] * ranks
    for cost in sorted(costs, reverse=True):
        heapq.heapreplace(loads, loads[0] + cost)
    assert sorted(rank_loads(costs, assign_by_cost(costs, ranks))) == sorted(loads)


def test_a_large_batch_on_few_ranks_is_still_balanced():
    costs = np.random.default_rng(0).lognormal(size=32768)
    assert max(rank_loads(costs, assign_by_cost(costs, 8))) < 1.005 * costs.sum() / 8


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("ranks", [8, 64, 256])
def test_the_slowest_rank_is_planned_within_five_percent_of_the_mean(profile, ranks):
    rng = np.random.default_rng(0)
    config = Config()
    entries = np.zeros(20_000, ENTRY)
    entries["source"], entries["target"] = lengths(profile, len(entries), rng)
    entries["y"] = np.minimum(512, entries["target"] * 3 // 4)
    costs = Flops(config.model, config.aligner, config.train, SIZES["full"].shape).sample_flops(entries)
    for batch_costs in rng.choice(costs, (10, 16 * ranks)):
        assert max(rank_loads(batch_costs, assign_by_cost(batch_costs, ranks))) < 1.05 * batch_costs.sum() / ranks


@pytest.mark.parametrize(("samples", "tokens", "expected"), [(10**6, 35, 102), (10**6, 10**4, 8), (2500, 35, 25)])
def test_a_batch_size_of_0_follows_the_lengths_and_leaves_a_small_set_many_steps(shards, samples, tokens, expected):
    split = MagicMock(__len__=lambda _: samples, entries=lambda _: entries_of(np.array([tokens // 2, tokens // 2])))
    data = MagicMock(train=split, epoch_size=samples, manifest=Manifest.read(shards))
    config = Config(train=TrainConfig(batch_size=0), model=ModelConfig(d_model=256))
    assert resolve_config(config, data).train.batch_size == expected
    assert resolve_config(Config(), data).train.batch_size == 64
