"""`seen_in_training` counts what a run's ancestors have trained on, or else says that it does not know."""

import json
import os
import shutil

import numpy as np
import pytest

import semdec as library
from semdec.saved.checkpoint import checkpoint_path
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split
from tests.support import scores, semdec, train

BRIEF = {"train.steps": 1, "train.infonce_weight": 0}
VECTORS = np.random.default_rng(0).normal(size=(60, 8))
# The last run trains on none of its validation rows, 0 to 19. Its ancestors have trained on 2 + 3 + 4 of them.
TRAINING_ROWS = {"first": [0, 1, 20], "mixed": [2, 3, 4, 21], "second": [5, 6, 7, 8, 22], "last": [23, 24]}


@pytest.fixture(scope="module")
def stored_family(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("family")
    rows = [{"x": vector, "solution": f"It is {n % 3}."} for n, vector in enumerate(VECTORS)]
    options = {"vocabulary": encoder, "trust_remote_code": True, "columns": {"data_a": "x"}, "max_target_tokens": 9}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
        for name, numbers in TRAINING_ROWS.items():
            library.build(
                [rows[n] for n in numbers], val=rows[:20] if name == "last" else rows[40:], out=name, **options
            )
        train("first", "runs/first", BRIEF, {"mix": "mixed"})
        train("second", "runs/second", BRIEF, {"init_from": "runs/first"})
        train("last", "runs/last", BRIEF, {"init_from": folder / "runs/second"})
    return folder, shutil.copytree(folder, tmp_path_factory.mktemp("backup") / "family")


@pytest.fixture
def family(stored_family, monkeypatch):
    """Work in the folder of three generations of runs, and put it back afterwards."""
    folder, backup = stored_family
    monkeypatch.chdir(folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder / "cache"))
    yield folder
    monkeypatch.undo()
    shutil.rmtree(folder)
    shutil.copytree(backup, folder)


def seen(*args, **options):
    return library.evaluate(*args, **options)["seen_in_training"]


def keep_only_the_paths(family):
    for config in family.glob("runs/*/model/config.json"):
        config.write_text(json.dumps({k: v for k, v in json.loads(config.read_text()).items() if k != "ancestors"}))


def test_the_rows_of_every_ancestor_count_wherever_the_model_is(family, tmp_path, monkeypatch):
    assert seen("runs/last") == seen(checkpoint_path(family / "runs/last", 1)) == 9
    shutil.rmtree("runs/first")
    shutil.rmtree("runs/second")
    copy = shutil.copytree("runs/last/model", tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    assert seen(copy) == 9
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    assert seen(copy, data=family / "last") is None
    assert seen(family / "runs/last") == 9


@pytest.mark.parametrize(("lost", "at_least"), [("mixed", 4), ("second/train", 5)])
def test_without_an_ancestors_shards_the_count_is_unknown(family, capsys, lost, at_least):
    shutil.rmtree(lost)
    found = scores(capsys, "runs/last")
    assert (found["seen_in_training"], found["seen_at_least"]) == (None, at_least)
    semdec("eval", "runs/last")
    assert "has trained on is unknown" in capsys.readouterr().out


def test_a_run_that_records_only_a_path_is_traced_while_that_path_has_its_parent(family, tmp_path, monkeypatch):
    keep_only_the_paths(family)
    monkeypatch.chdir(tmp_path)
    assert seen(family / "runs/last") == 9
    assert seen(shutil.copytree(family / "runs/last/model", tmp_path / "copy")) is None
    os.utime(family / "runs/first/.semdec-lock")  # as if another run had taken its place
    assert seen(family / "runs/last") is None
    shutil.rmtree(family / "runs/first")
    assert seen(family / "runs/last") is None


@pytest.mark.slow
def test_a_gap_in_the_lineage_is_inherited_and_a_resume_keeps_the_ancestors(family):
    train("last", "runs/last", BRIEF, {"init_from": family / "runs/second", "train.steps": 2})
    assert seen("runs/last") == 9
    keep_only_the_paths(family)
    shutil.rmtree("runs/first")
    assert seen(train("last", "runs/next", BRIEF, {"init_from": "runs/second"})) is None


@pytest.mark.parametrize(("fixture", "name"), [("shards", "a"), ("shards", "source"), ("live_shards", "source")])
def test_one_array_of_a_sample_is_read_without_the_rest(request, fixture, name):
    folder = request.getfixturevalue(fixture)
    split = Split(folder, Manifest.read(folder), "train")
    entries = split.entries(np.arange(len(split))[::-1])
    for array, sample in zip(split.read_problem_array(entries, name), split.read_entries(entries), strict=True):
        np.testing.assert_array_equal(array, getattr(sample, name))
