"""`--train.sampled_rows`: the draw, and whole runs against an oracle with full logits."""

import shutil
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from semdec.batches.mixture import Mixture
from semdec.cluster.world import World
from semdec.saved.checkpoint import Header, checkpoint_path, read_checkpoint
from semdec.training import sampled_softmax
from semdec.training.sampled_softmax import NegativeSampler, count_target_tokens
from tests.oracle.step import plain_chances, plain_run, read_split
from tests.ranks import train_on
from tests.support import DROPOUT, ROOT, assert_same_curve, curve, metrics, scores, semdec, train

CPU = torch.device("cpu")
SAMPLED = {"train.sampled_rows": 48}


def drawn(sampler, step):
    return sampler.draw(torch.tensor(sampler.random_offset(step), dtype=torch.float64))


@given(st.lists(st.sampled_from([0, 0, 1, 5, 3000]), min_size=2, max_size=60), st.integers(0, 100))
def test_each_row_is_drawn_as_often_as_its_chance_says(counts, percent):
    size = 1 + percent * (len(counts) - 2) // 100
    sampler = NegativeSampler(np.array(counts), size, 0, CPU)
    chances = plain_chances([{"target.npy": np.append(0, np.repeat(range(len(counts)), counts))}], len(counts), size)
    draws = [drawn(sampler, step) for step in range(200)]

    assert all(len(draw.ids) == size and (draw.ids.diff() > 0).all() for draw in draws)
    torch.testing.assert_close(draws[0].log_weights, -chances[draws[0].ids].log().float())
    seen = torch.cat([draw.ids for draw in draws]).bincount(minlength=len(counts)) / len(draws)
    assert ((seen - chances).abs() <= 5 * (chances * (1 - chances) / len(draws)).sqrt() + 1 / len(draws)).all()


def test_the_draw_changes_with_the_step_and_the_seed_and_is_fixed_for_good():
    def ids(seed, step, draw):
        return drawn(NegativeSampler(np.arange(1000), 3, seed, CPU, draw), step).ids.tolist()

    smoothed, seen_first = ([ids(0, 1, draw), ids(0, 2, draw), ids(1, 1, draw)] for draw in ("smoothed", "seen_first"))
    assert smoothed == [[531, 791, 998], [271, 621, 860], [494, 764, 975]]
    assert seen_first[0] == [436, 758, 998] not in seen_first[1:]


def test_a_small_set_always_has_its_own_tokens_as_negatives():
    counts = np.zeros(50_000, int)
    counts[7:3000:100] = 2
    draw = drawn(NegativeSampler(counts, 2048, 0, CPU), 1)
    assert draw.ids[draw.log_weights == 0].tolist() == np.flatnonzero(counts).tolist()


def test_a_run_that_began_with_the_smoothed_draw_keeps_it(shards, tmp_path):
    def smoothed(*args, real=Header.for_new_run):
        return replace(real(*args), draw="smoothed")

    with patch.object(Header, "for_new_run", smoothed):
        expected = curve(old := train(shards, tmp_path / "old", SAMPLED, {"train.save_every": 3}))
    checkpoint_path(old, 6).unlink()
    assert curve(train(shards, old, SAMPLED)) == expected != curve(train(shards, tmp_path / "new", SAMPLED))
    released = next((ROOT / "tests/saved/copying/checkpoints").iterdir())
    assert read_checkpoint(released)[0].draw == "smoothed"


def test_the_counts_are_of_all_labels_or_of_some_samples_however_they_are_stored(shards, live_shards, monkeypatch):
    def counts(folder):
        return count_target_tokens(Mixture(str(folder), None, True), World(0, 1, CPU), threads=2)

    labels = np.concatenate([sample["target.npy"][1:] for sample in read_split(shards, "train")])
    assert counts(shards).tolist() == np.bincount(labels, minlength=400).tolist()
    monkeypatch.setattr(sampled_softmax, "_MAX_COUNTED_TOKENS", len(labels) // 3)
    assert counts(shards).sum() == pytest.approx(len(labels) / 3, rel=0.4)
    assert counts(shards).tolist() == counts(live_shards).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("head", ["tied", "copy"])
def test_one_rank_and_three_get_the_curve_and_the_moments_of_the_oracle(shards, tmp_path, head):
    one = train(shards, tmp_path / "one", SAMPLED, {"model.head": head})
    three = train_on(3, shards, tmp_path / "three", SAMPLED, {"model.head": head, "train.micro_tokens": 100})
    lines, model, optimizer = plain_run(one, shards)

    assert_same_curve(metrics(one), lines)
    assert_same_curve(curve(three), curve(one))
    saved = load_file(checkpoint_path(three, 6))
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(saved[f"exp_avg/{name}"], optimizer.state[parameter]["exp_avg"], rtol=0, atol=2e-5)


def test_a_sampled_loss_is_named_so_everywhere_and_validation_is_exact(shards, run, tmp_path, capsys):
    out = train(shards, tmp_path / "run", SAMPLED)
    log = capsys.readouterr().err
    assert "48 of 400 rows" in log
    assert "step 6/6  sampled loss" in log
    assert (metrics(out, "ce"), len(metrics(out, "ce_sampled"))) == ([], 6)
    assert metrics(out, "val_nll")[-1]["val_nll"] == pytest.approx(scores(capsys, out)["nll"], rel=1e-5)
    semdec("compare", run, out, "--out", tmp_path / "report.html")
    assert "train.sampled_rows=48" in capsys.readouterr().out
    assert "Sampled training loss" in (tmp_path / "report.html").read_text()


def test_as_many_rows_as_the_table_has_give_the_exact_run(shards, run, tmp_path):
    assert curve(train(shards, tmp_path, {"train.sampled_rows": 10**6})) == curve(run)


def test_a_resume_is_bit_exact_and_may_change_the_precision(shards, tmp_path):
    settings = SAMPLED | DROPOUT | {"train.save_every": 3}
    expected = curve(out := train(shards, tmp_path / "run", settings))
    checkpoint_path(out, 6).unlink()
    in_bf16 = train(shards, shutil.copytree(out, tmp_path / "bf16"), settings, {"train.precision": "bf16"})
    assert curve(train(shards, out, settings)) == expected
    assert curve(in_bf16)[:3] == expected[:3]
    assert curve(in_bf16)[3] != expected[3]
    assert_same_curve(curve(in_bf16), expected, 5e-2)
