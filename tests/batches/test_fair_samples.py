"""A sample that decides something stands for all the rows, whatever their order."""

import json
from dataclasses import replace
from itertools import islice
from unittest.mock import patch

import numpy as np
import pytest
import torch

from data_prep.sample_maker import SampleMaker
from semdec.batches.mixture import Mixture
from semdec.batches.order import random_sample
from semdec.cluster.world import World
from semdec.encoders.stats import ProblemStatsAccumulator
from semdec.inputs.features import PrecomputedFeatures
from semdec.inputs.rows import Row
from semdec.saved.checkpoint import Header, checkpoint_path
from semdec.saved.upgrade import upgrade_checkpoint_header
from semdec.shards.samples import Text
from semdec.training import sampled_softmax
from tests.oracle.step import read_split
from tests.support import build, curve, prep, train, write_jsonl


def assert_fair(numbers, size):
    """Each phase of a short period, and each block, has its share to within five standard deviations."""
    for kinds in (2, 3, 4, 5, 8):
        for kind_of_row in (numbers % kinds, numbers * kinds // size):
            shares = np.bincount(kind_of_row, minlength=kinds) / len(numbers)
            assert np.abs(shares - 1 / kinds).max() < 5 * ((1 - 1 / kinds) / kinds / len(numbers)) ** 0.5


@pytest.mark.parametrize("size", [384, 512, 768, 1024, 2560, 10**9])
def test_a_random_sample_is_fair_and_has_no_repeats(size):
    numbers = random_sample(size, 256)
    assert len(set(numbers)) == 256
    assert_fair(numbers, size)


@pytest.mark.parametrize("size", [400, 512, 600, 2048, 5000])
def test_the_examples_of_a_scan_are_fair_and_so_are_the_first_of_them(size):
    stats = ProblemStatsAccumulator()
    for number in range(size):
        stats.add(Row(Text("", "", str(number)), ""))
    numbers = np.array([int(text.solution) for text in stats.result().examples])
    assert len(set(numbers)) == min(size, 512)
    assert_fair(numbers, size)
    assert_fair(numbers[:64], size)


@pytest.mark.parametrize(
    "channel", [lambda n: 2500 + n % 2 * (n % 7) / 9, lambda n: 1e-9 * (n == 1001)], ids=["odd rows", "one row"]
)
def test_fp32_is_chosen_for_rows_in_any_position(channel):
    stats, rng = ProblemStatsAccumulator(), np.random.default_rng(0)
    for number in range(1100):
        vector = np.append(rng.normal(size=3), channel(number))
        stats.add(Row(Text("", "", "x"), "", features=PrecomputedFeatures(vector.astype("f4"), None)))
    assert stats.result().features["data_a"].needs_fp32


def test_two_tasks_in_turn_get_a_vocabulary_that_writes_both(bert, tmp_path):
    rows = [{"problem": f"{n}", "solution": "Two\nLines" if n % 2 else "one line"} for n in range(600)]
    prep(
        "build", write_jsonl(tmp_path / "a.jsonl", rows), "--encoder", bert, "--features=none", "--out", tmp_path / "s"
    )
    assert json.loads((tmp_path / "s/manifest.json").read_text())["encoder"]["vocabulary"]


def test_the_tokens_of_two_tasks_in_turn_are_both_counted(encoder, tmp_path, monkeypatch):
    rows = [{"problem": f"{n}", "solution": "xy"[n % 2]} for n in range(200)]
    shards = build(
        write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "s", encoder, "--features=none", "--val_fraction=0"
    )
    monkeypatch.setattr(sampled_softmax, "_MAX_COUNTED_SAMPLES", 100)
    world = World(0, 1, torch.device("cpu"))
    counts = sampled_softmax.count_target_tokens(Mixture(str(shards), None, True), world, threads=1)
    for sample in read_split(shards, "train")[:2]:
        assert 35 < counts[sample["target.npy"][1]] < 65


@pytest.mark.slow
def test_a_run_that_counted_evenly_spaced_samples_resumes_with_them(shards, tmp_path, monkeypatch):
    def evenly(*args, real=Header.for_new_run):
        return replace(real(*args), sampling=upgrade_checkpoint_header({})["sampling"])

    monkeypatch.setattr(sampled_softmax, "_MAX_COUNTED_SAMPLES", 4)
    data = Mixture(str(shards), None, True)
    assert data.pick_samples(4, "even").tolist() == [n * len(data.train) // 4 for n in range(4)]
    settings = {"train.sampled_rows": 48, "train.save_every": 3}
    with patch.object(Header, "for_new_run", evenly):
        expected = curve(old := train(shards, tmp_path / "old", settings))
    checkpoint_path(old, 6).unlink()
    assert curve(train(shards, old, settings)) == expected != curve(train(shards, tmp_path / "new", settings))


def test_a_finished_set_keeps_its_fp32_where_another_sample_would_choose_fp16(encoder, tmp_path):
    rows = [{"x": [n, 1], "solution": "x"} for n in range(9)]
    options = "--columns.data_a=x", "--vocabulary", encoder, "--trust_remote_code", "--out", tmp_path / "shards"
    with patch("semdec.encoders.stats._MAX_FP16_ERROR", -1):
        prep("build", write_jsonl(tmp_path / "a.jsonl", rows), *options)
    prep("build", tmp_path / "a.jsonl", *options)


def test_the_precision_probe_is_offered_rows_from_the_whole_corpus(encoder, tmp_path):
    numbers = []

    def probe(self, stats, rows):
        numbers.extend(int(row.text.problem) for row in islice(rows, 64))

    source = write_jsonl(tmp_path / "a.jsonl", [{"problem": f"{n}", "solution": "x"} for n in range(400)])
    with patch.object(SampleMaker, "use_half_precision_if_accurate", probe):
        build(source, tmp_path / "shards", encoder, "--features=none")
    assert_fair(np.array(numbers), 400)
