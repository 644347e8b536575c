"""The benchmark's contenders do the same work. Nothing here looks at a time."""

import pytest

from semdec.config import Config, TrainConfig
from semdec.models.attention import Spans
from tests.benchmarks import balance, generation, operations, step
from tests.benchmarks.measure import isolated
from tests.benchmarks.workload import PROFILES, SIZES, write_shards

TINY = SIZES["tiny"]


@pytest.mark.parametrize("infonce_weight", [0, 0.1])
def test_all_contenders_compute_the_same_loss(tmp_path, infonce_weight):
    data = write_shards(TINY, tmp_path, "GSM8K", 8)
    config = TINY.config(data, steps=1, batch_size=8, infonce_weight=infonce_weight, precision="fp32")
    ours = isolated(step.semdec, TINY, config).loss
    assert step.plain(TINY, config).loss == pytest.approx(ours, rel=1e-5)
    if not infonce_weight:
        assert isolated(step.trainer, TINY, config, 2).loss == pytest.approx(ours, rel=1e-5)


def test_a_gpus_default_pass_dispatches_few_operations(tmp_path):
    data = write_shards(TINY, tmp_path, "GSM8K", 16, encode=False)
    config = Config(str(data), train=TrainConfig(batch_size=8))
    assert 500 < operations.on_meta(config, Spans).counts.total() < 1100


def test_both_contenders_write_the_same_greedy_tokens():
    assert generation.run(TINY, generation.plain)[1] == generation.run(TINY, generation.semdec)[1]


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("ranks", [8, 64, 256])
def test_the_slowest_rank_is_planned_within_five_percent_of_the_mean(profile, ranks):
    assert max(balance.excess(SIZES["full"], profile, ranks, steps=10)) < 0.05
