"""A rank's reads and memory must not grow with the size of the corpus or of the global batch."""

import gc
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch

from benchmarks import ranks
from benchmarks.measure import isolated
from semdec.shards import split as split_module
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split
from semdec.shards.storage import Location
from tests.ranks import training
from tests.support import assert_same_curve, curve, semdec, slow, train_flags


def hold_no_index():
    """Make every split read its index records on demand, as a very large split does."""
    split_module._MAX_CACHED_RECORDS = 0


@pytest.mark.parametrize("numbers", [[], [5], [7, 3, 3, 4, 5, 30, 0], range(34)])
def test_a_large_split_reads_nothing_to_open_and_finds_the_entries_of_a_small_one(shards, numbers):
    manifest = Manifest.read(shards)
    numbers = np.array(numbers, int)
    with (
        patch.object(split_module, "_MAX_CACHED_RECORDS", 0),
        patch.object(Location, "read_ranges", side_effect=AssertionError),
    ):
        large = Split(shards, manifest, "train")
    np.testing.assert_array_equal(large.entries(numbers), Split(shards, manifest, "train").entries(numbers))


def test_ranks_that_each_look_up_a_slice_of_the_index_give_the_curve_of_one(run, shards, tmp_path):
    with training(3, shards, tmp_path, prepare=hold_no_index) as job:
        assert job.finish()[0] == [0] * 3
    assert_same_curve(curve(tmp_path), curve(run))


@pytest.mark.parametrize(
    "damage", [lambda raw: raw[:270], slow(lambda raw: bytes(len(raw))), slow(lambda raw: b"\xff" * len(raw))]
)
def test_a_damaged_index_that_one_rank_meets_late_stops_all_with_its_name(shards, tmp_path, damage):
    index = shutil.copytree(shards, tmp_path / "copy") / "train/000001.index.npy"
    index.write_bytes(damage(index.read_bytes()))
    with training(2, [shards, tmp_path / "copy"], tmp_path / "run", {"train.steps": 40}, prepare=hold_no_index) as job:
        codes, logs = job.finish()
    assert codes == [1, 1]
    assert all(index.name in log and "is damaged" in log and "Traceback" not in log for log in logs), logs


@pytest.mark.slow
def test_one_rank_of_many_resumes_over_a_billion_samples_and_reads_only_its_samples(tmp_path):
    usage = isolated(ranks.simulate_rank_0, ranks.write_billion_samples(tmp_path, shards=2000), 256, 0.1, True, 3)
    assert usage["reads"] <= 2.5 * ranks.PER_RANK * (3 + 4)  # two reads per sample, for 3 steps and 4 prefetched
    assert usage["memory"] < 2**30


def test_an_ablation_keeps_no_tensor_of_a_finished_run(shards, tmp_path):
    def tensor_bytes_after(runs):
        seeds = ",".join(map(str, range(2 * runs)))
        semdec(
            "ablate",
            *train_flags(shards, tmp_path / str(runs), {"train.steps": 1}),
            f"--vary=train.seed={seeds}",
            "--workers=2",
        )
        return sum(
            x.untyped_storage().nbytes() for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter)
        )

    gc.collect()
    gc.disable()  # an automatic collection would hide a reference cycle
    try:
        assert tensor_bytes_after(1) >= tensor_bytes_after(3)
    finally:
        gc.enable()
