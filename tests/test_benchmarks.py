"""The benchmark's contenders do the same work. Nothing here looks at a time."""

import time
from dataclasses import replace

import pytest
import transformers

from benchmarks import generation, operations, padding, step
from benchmarks.measure import isolated
from benchmarks.rivals import Baseline
from benchmarks.workload import SIZES, preset, write_shards
from tests.support import make_rows

pytestmark = pytest.mark.slow

TINY = SIZES["tiny"]


@pytest.mark.parametrize("infonce_weight", [0, 0.1])
def test_all_contenders_compute_the_same_loss(tmp_path, infonce_weight):
    data = write_shards(TINY, tmp_path, "GSM8K", 8)
    config = TINY.config(data, steps=1, batch_size=8, infonce_weight=infonce_weight, precision="fp32")
    ours = isolated(step.semdec, TINY, config).loss
    assert step.plain(TINY, config).loss == pytest.approx(ours, rel=1e-5)
    if not infonce_weight:
        assert isolated(step.trainer, TINY, config, 2).loss == pytest.approx(ours, rel=1e-5)


@pytest.mark.parametrize("name", ["small", None])
def test_a_replayed_step_launches_under_a_hundred_kernels(tmp_path, name):
    config = preset(name, write_shards(TINY, tmp_path, "short", 16, encode=False), steps=3, batch_size=8, graphs=True)
    assert (
        10
        < sum(operations.launches(replace(config, model=TINY.config().model, y_encoder=TINY.config().y_encoder)))
        < 100
    )


@pytest.mark.parametrize("profile", ["Multi30k", "GSM8K"])
def test_one_rank_pads_little_and_seldom_takes_a_further_micro_batch(tmp_path, profile):
    share, further = padding.padding(preset(None, write_shards(TINY, tmp_path, profile, 1000, encode=False)), 1)
    assert 0 < share < 0.15
    assert further < 0.1


def test_both_contenders_write_the_same_greedy_tokens():
    assert generation.run(TINY, generation.plain)[1] == generation.run(TINY, generation.semdec)[1]


@pytest.mark.parametrize("lora", [False, True])
def test_a_rival_learns_and_answers_with_what_it_learned(tmp_path, encoder, lora):
    config = transformers.GPT2Config(vocab_size=400, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    transformers.PreTrainedTokenizerFast.from_pretrained(encoder).save_pretrained(tmp_path)
    rival, rows = Baseline(tmp_path, "Say: ", lora, training_batch=4), make_rows(8)
    rival.model.eval()
    before = rival.loss(rows)
    ((_, weights),) = rival.tune(rows, 1e-2, "fp32", time.monotonic(), [3])
    rival.model.eval()
    untuned = Baseline(tmp_path, "Say: ", lora, training_batch=4)
    assert untuned.with_weights(weights).loss(rows) == pytest.approx(rival.loss(rows), abs=1e-4)
    assert rival.loss(rows) < before - 0.01
