"""Validation rows stay out of training, scores say when they are not, and a model tells nothing of its machine."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import semdec as library
from semdec.batches.order import Order
from semdec.training import loop
from tests.oracle.step import read_split
from tests.ranks import train_on
from tests.support import assert_same_curve, build, curve, make_rows, prep, refusal, scores, semdec, train, write_jsonl

SUMS = [{"problem": f"Task {n}: add.", "solution": f"It is {n}."} for n in range(60)]
SHORT = "--max_target_tokens=12"


def problems(shards, split):
    return {sample["text.json"]["problem"] for sample in read_split(shards, split)}


@pytest.fixture(scope="module")
def first(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("first")
    return build(write_jsonl(folder / "rows.jsonl", SUMS[:40]), folder / "shards", encoder, SHORT, "--val_fraction=0.3")


@pytest.mark.parametrize(("of_run", "more"), [(False, []), (False, ["--val_fraction=0.9"]), (True, [])])
def test_like_keeps_each_known_problem_in_its_split(first, encoder, tmp_path, of_run, more):
    like = shutil.copytree(train(first, tmp_path / "run") / "model", tmp_path / "copy") if of_run else first
    grown = build(write_jsonl(tmp_path / "rows.jsonl", SUMS), tmp_path / "grown", encoder, "--like", like, *more)
    for split in ("train", "val"):
        assert set() < problems(first, split) <= problems(grown, split)


def test_like_beside_val_files_leaves_out_what_was_held_out(first, encoder, tmp_path):
    val = write_jsonl(tmp_path / "val.jsonl", SUMS[50:])
    grown = build(
        write_jsonl(tmp_path / "a.jsonl", SUMS[:50]), tmp_path / "grown", encoder, "--like", first, "--val", val
    )
    assert problems(grown, "val") == {row["problem"] for row in SUMS[50:]}
    assert problems(grown, "train") == {row["problem"] for row in SUMS[:50]} - problems(first, "val")


def test_a_mixture_never_trains_on_what_it_validates_on(first, encoder, tmp_path, monkeypatch, capsys):
    rows = write_jsonl(tmp_path / "rows.jsonl", SUMS)
    grown, trained = build(rows, tmp_path / "grown", encoder, "--like", first, "--val_fraction=0"), set()

    def launch(job, stop, real=loop.launch_step):
        samples = job.stream._reader.split.read_entries(job.stream.peek().entries)
        trained.update(sample.text.problem for sample in samples)
        return real(job, stop)

    monkeypatch.setattr(loop, "launch_step", launch)
    settings = {"mix": grown, "train.batch_size": 30}
    run = train(first, tmp_path / "run", settings)
    assert trained == {row["problem"] for row in SUMS} - problems(first, "val")
    assert scores(capsys, run)["seen_in_training"] == 0
    assert_same_curve(curve(train_on(2, first, tmp_path / "two", settings)), curve(run))

    config = run / "model/config.json"  # as a run that began in format 2
    config.write_text(config.read_text().replace('"guarded": true', '"guarded": false'))
    assert scores(capsys, run)["seen_in_training"] == len(problems(first, "val"))
    shutil.rmtree(grown)
    assert scores(capsys, run)["seen_in_training"] is None


@given(st.sets(st.integers(0, 19), max_size=19), st.integers(0, 3))
def test_an_epoch_has_each_sample_once_but_those_left_out(without, epoch):
    kept = sorted(set(range(20)) - without)
    order = Order(20, 0, excluded=np.array(sorted(without), int))
    assert sorted(order.sample_numbers(epoch * len(kept) + np.arange(len(kept)))) == kept


def test_eval_also_scores_without_rows_that_were_trained_on_but_for_rounding(encoder, tmp_path, capsys):
    vectors = np.random.default_rng(0).normal(size=(30, 16))
    rows = [{"x": vector.tolist(), "solution": f"It is {n % 3}."} for n, vector in enumerate(vectors)]
    rounded = [row | {"x": np.round(row["x"], 2).tolist()} for row in rows[2:5]]
    options = "--columns.data_a=x", "--vocabulary", encoder, "--trust_remote_code", SHORT
    sets = {"all": rows[:2] + rounded + rows[20:], "new": rows[20:]}
    for name, val in sets.items():
        files = write_jsonl(tmp_path / "a.jsonl", rows[:20]), "--val", write_jsonl(tmp_path / "b.jsonl", val)
        prep("build", *files, *options, "--out", tmp_path / name)
    run = train(tmp_path / "all", tmp_path / "run")
    found, new = (scores(capsys, run, "--data", tmp_path / name, "--exact_match") for name in sets)
    assert (found["seen_in_training"], found["unseen"]["samples"], new["seen_in_training"]) == (5, 10, 0)
    for name in ("nll", "chrf", "exact_match"):
        assert found["unseen"][name] == pytest.approx(new[name], rel=1e-5)
    assert found["nll"] != pytest.approx(new["nll"], rel=1e-5)
    semdec("eval", run)
    assert "Without the 5 samples" in capsys.readouterr().out


def test_a_model_has_no_path_and_its_copy_still_finds_what_is_on_this_machine(
    first, run, encoder, tmp_path, monkeypatch
):
    more = build(write_jsonl(tmp_path / "rows.jsonl", make_rows(9)), tmp_path / "more", encoder, "--like", first)
    start = train(first, tmp_path / "start")
    model = train(first, tmp_path / "run", {"init_from": start, "mix": more}) / "model"
    for file in model.iterdir():
        assert tmp_path.parent.name.encode() not in file.read_bytes(), file.name
    copy = shutil.copytree(model, tmp_path / "elsewhere/copy")
    assert library.evaluate(copy)["nll"] == library.evaluate(model)["nll"]
    expected = library.load(copy, trust_remote_code=True).generate("fox")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    assert library.load(model, trust_remote_code=True).generate("fox") == expected
    with pytest.raises(library.SemdecError, match="copy/encoder is missing"):
        library.load(copy, trust_remote_code=True)
    shutil.copytree(encoder, copy / "encoder")
    assert library.load(copy, trust_remote_code=True).generate("fox") == expected
    assert json.loads((copy / "config.json").read_text())["encoder"]["name"] == "./encoder"


@pytest.mark.slow
def test_compare_refuses_to_reward_a_cut_or_to_guess_whose_features_a_set_has(first, encoder, tmp_path, capsys):
    cut = build(first.parent / "rows.jsonl", tmp_path / "cut", encoder, "--max_target_tokens=4", "--val_fraction=0.3")
    runs, page = [train(shards, tmp_path / f"{shards.name}-run") for shards in (first, cut)], f"--out={tmp_path}/a.html"
    assert "cut-run has validation targets that are cut" in refusal(capsys, semdec, "compare", *runs, page)

    sets = [tmp_path / "one", tmp_path / "other"]
    for seed, shards in enumerate(sets):
        rows = [row | {"x": np.random.default_rng([seed, n]).normal(size=8).tolist()} for n, row in enumerate(SUMS)]
        files = write_jsonl(tmp_path / "a.jsonl", rows[:40]), "--val", write_jsonl(tmp_path / "b.jsonl", rows[40:])
        prep(
            "build",
            *files,
            "--columns.data_a=x",
            "--vocabulary",
            encoder,
            "--trust_remote_code",
            SHORT,
            "--out",
            shards,
        )
    runs = [train(shards, f"{shards}-run") for shards in sets]
    assert "a --data for each run" in refusal(capsys, semdec, "compare", *runs, page, "--data", sets[0])
    tables = []
    for data in ([], sets, sets[::-1]):
        semdec("compare", *runs, page, *(f"--data={shards}" for shards in data))
        tables.append([line.split()[1:] for line in capsys.readouterr().out.splitlines()[1:3]])
    assert tables[0] == tables[1] != tables[2]
