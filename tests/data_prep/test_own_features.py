"""Features that users bring: from their files into shards, through training, and back out as text."""

import json
import os
import subprocess

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch

import semdec as library
from tests.oracle.step import TWO_STEPS, assert_plain_gradients, read_split
from tests.ranks import train_on
from tests.support import (
    BIN,
    DROPOUT,
    assert_same_curve,
    compared,
    curve,
    make_rows,
    prep,
    refusal,
    scores,
    semdec,
    train,
    write_jsonl,
)

A, B = "--columns.data_a=a", "--columns.data_b=b"


def own_rows(count=40):
    """Neither has unit scale, and their widths are not the table's."""
    rng = np.random.default_rng(0)
    return [
        {
            "a": 30 * rng.standard_normal(6, np.float32),
            "b": rng.standard_normal((rng.integers(1, 9), 10), np.float32) / 8,
            "solution": row["solution"],
        }
        for row in make_rows(count)
    ]


def as_lists(rows):
    return [{key: x.tolist() if isinstance(x, np.ndarray) else x for key, x in row.items()} for row in rows]


def as_files(rows, folder):
    (folder / "arrays").mkdir()
    for number, row in enumerate(rows):
        for key in "ab":
            np.save(folder / f"arrays/{key}{number}.npy", row[key])
    return [row | {key: f"arrays/{key}{number}.npy" for key in "ab"} for number, row in enumerate(rows)]


def save(kind, rows, folder):
    if kind in ("parquet", "single"):
        vector = pyarrow.list_(pyarrow.float32())
        schema = pyarrow.schema(
            {"a": pyarrow.list_(pyarrow.float32(), 6), "b": pyarrow.list_(vector), "solution": "str"}
        )
        table = pyarrow.Table.from_pylist(as_lists(rows), schema if kind == "single" else None)
        pyarrow.parquet.write_table(table, folder / "rows.parquet")
        return folder / "rows.parquet"
    if kind == "data set":
        data = datasets.Dataset.from_list(as_lists(rows)).cast_column("b", datasets.Array2D((None, 10), "float32"))
        data.save_to_disk(folder / "saved")
        return folder / "saved"
    if kind == "csv":
        lines = (f"{row['a']};{row['b']};{row['solution']}\n" for row in as_lists(rows))
        (folder / "rows.csv").write_text("My vectors\nA;B;Solution\n" + "".join(lines))
        return folder / "rows.csv"
    return write_jsonl(folder / "rows.jsonl", as_files(rows, folder) if kind == "npy" else as_lists(rows))


def build(source, out, vocabulary, *more):
    limits = "--val_fraction=0.3", "--max_target_tokens=100"  # an untrained model generates up to the limit
    prep("build", source, "--out", out, "--vocabulary", vocabulary, "--trust_remote_code", *limits, *more)
    return out


def manifest(shards):
    return json.loads((shards / "manifest.json").read_text())


@pytest.fixture(scope="module")
def own(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("own")
    return build(save("jsonl", own_rows(), folder), folder / "shards", encoder, A, B)


@pytest.fixture(scope="module")
def own_run(own):
    return train(own, own.parent / "run", DROPOUT, {"model.head": "copy"})


@pytest.fixture(scope="module")
def vector_run(own, encoder):
    return train(build(own.parent / "rows.jsonl", own.parent / "vectors", encoder, A), own.parent / "vector-run")


def test_features_are_stored_as_given_with_gains_from_the_data(own):
    stored = {s["a.npy"].tobytes(): s for split in ("train", "val") for s in read_split(own, split)}
    for row in own_rows():
        sample = stored.pop(row["a"].astype("f2").tobytes())
        assert np.array_equal(sample["b.npy"], row["b"].astype("f2"))
        assert sample["text.json"]["solution"] == row["solution"]
    shape = manifest(own)["encoder"]["shape"]
    assert (shape["a"], shape["b"]) == ({"width": 6, "gain": 1 / 32}, {"width": 10, "gain": 8})
    assert 0 < sum(manifest(own)["shards"]["val"].values()) < 20
    prep("verify", own)
    prep("inspect", own)


@pytest.mark.parametrize("kind", ["parquet", "single", "data set", "csv", "npy"])
def test_each_type_of_file_gives_the_same_set(kind, own, encoder, tmp_path):
    shards = build(save(kind, own_rows(), tmp_path), tmp_path / "shards", encoder, A, B)
    assert manifest(shards)["fingerprint"] == manifest(own)["fingerprint"]


def test_workers_and_like_give_the_same_set_and_one_changed_number_gives_another(own, encoder, tmp_path):
    rows, source = own_rows(), own.parent / "rows.jsonl"
    for worker in range(2):
        build(source, tmp_path / "shared", encoder, A, B, "--workers=2", f"--worker={worker}", "--shard_megabytes=0.05")
    prep("build", source, "--like", own, "--out", tmp_path / "like", "--val_fraction=0.3", A, B)
    rows[7]["b"][0, 0] += 1
    build(save("jsonl", rows, tmp_path), tmp_path / "changed", encoder, A, B)
    same = [
        manifest(tmp_path / n)["fingerprint"] == manifest(own)["fingerprint"] for n in ("shared", "like", "changed")
    ]
    assert same == [True, True, False]


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("a", [1.0] * 5, "width 5"),
        ("b", [[1.0] * 10, [1.0] * 9], "different widths"),
        ("b", [[1.0] * 11], "width 11"),
        ("b", [1.0] * 10, "shape (10,)"),
        ("a", [1.0] * 5 + [float("nan")], "NaN"),
        ("a", [1.0] * 5 + [None], "NaN"),
        ("a", [1.0] * 5 + [1e300], "holds 1e+300"),
        ("a", ["one"] * 6, "holds 'one', which is no number"),
        ("a", "gone.npy", "No such file"),
        ("a", "pickled.npy", "cannot read"),
        ("a", "[1. 2. ... 6.]", "was shortened"),
    ],
)
def test_a_bad_cell_is_refused_with_its_location(key, value, cause, tmp_path, capsys):
    class Bomb:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    np.save(tmp_path / "pickled.npy", np.array([Bomb()]))
    rows = as_lists(own_rows(5))
    rows[2][key] = value
    error = refusal(capsys, build, write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out", "never/loaded", A, B)
    assert "rows.jsonl, line 3" in error
    assert cause in error
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pickled.npy", "rows.jsonl"]


def test_what_cannot_work_with_own_features_is_refused(own, shards, encoder, tmp_path, capsys):
    source, out = own.parent / "rows.jsonl", tmp_path / "out"
    assert "--layer has no effect" in refusal(capsys, build, source, out, encoder, A, "--layer=1")
    assert "needs an encoder" in refusal(capsys, build, source, out, encoder, A, "--features=none")
    assert "data_b of width 10" in refusal(capsys, prep, "build", source, "--like", own, "--out", out, A)
    assert "reads text" in refusal(capsys, prep, "build", source, "--like", shards, "--out", out, A)


def test_features_on_another_scale_do_not_pass_for_a_models_own(own, own_run, encoder, tmp_path, capsys):
    scaled = save("jsonl", [row | {"a": row["a"] / 9} for row in own_rows()], tmp_path)
    build(scaled, tmp_path / "1", encoder, A, B)
    assert "another scale" in refusal(capsys, semdec, "eval", own_run, "--data", tmp_path / "1")
    assert "another scale" in refusal(capsys, prep, "build", scaled, "--like", own_run, "--out", tmp_path / "2", A, B)


def test_a_pooled_data_a_has_a_gain_of_its_own(encoder, tmp_path):
    rows = [{"b": np.random.default_rng(n).standard_normal((64, 10)), "solution": "It is."} for n in range(20)]
    shape = manifest(build(save("jsonl", rows, tmp_path), tmp_path / "shards", encoder, B))["encoder"]["shape"]
    assert (shape["a"]["gain"], shape["b"]["gain"]) == (8, 1)


def test_a_row_without_features_is_counted_and_a_long_one_is_cut(encoder, tmp_path):
    rows = own_rows(12)
    source = save("parquet", [*rows, rows[0] | {"b": None}], tmp_path)
    shards = build(source, tmp_path / "shards", encoder, B, "--max_source_tokens=4")
    counts, samples = manifest(shards)["counts"], read_split(shards, "train") + read_split(shards, "val")
    assert (counts["skipped"], counts["cut_source"]) == (1, sum(len(row["b"]) > 4 for row in rows))
    assert {s["a.npy"].tobytes() for s in samples} == {row["b"].mean(0).astype("f2").tobytes() for row in rows}


def test_the_gradient_is_the_plain_one_and_infonce_knows_repeats_by_their_features(encoder, tmp_path):
    rows = [row | {"problem": "the same words", "solution": f"It is {n}."} for n, row in enumerate(own_rows(12))]
    rows += [rows[0] | {"solution": f"Or {n}."} for n in range(6)]
    flags = "--val_fraction=0", "--max_target_tokens=2048"  # the oracle's number of positions
    shards = build(save("jsonl", rows, tmp_path), tmp_path / "shards", encoder, A, B, *flags)
    assert_plain_gradients(train(shards, tmp_path / "run", TWO_STEPS), shards)


def test_a_run_is_the_same_on_two_ranks_and_across_a_resume(own, own_run, tmp_path):
    settings = DROPOUT | {"model.head": "copy"}
    train(own, tmp_path, settings, {"train.save_every": 3})
    (tmp_path / "checkpoints/step-00000006.safetensors").unlink()
    train_on(2, own, tmp_path, settings)
    assert_same_curve(curve(tmp_path), curve(own_run))


@pytest.mark.slow
def test_compare_pairs_runs_without_problems_by_their_answers(own, own_run, encoder, tmp_path, capsys):
    held_out = {sample["a.npy"].tobytes() for sample in read_split(own, "val")}
    rows = [row for row in own_rows() if row["a"].astype("f2").tobytes() in held_out]
    for name, val in (("backwards", rows[::-1]), ("shards", rows)):
        flags = "--val", save("jsonl", val, tmp_path), "--vocabulary", encoder, "--trust_remote_code", A
        prep("build", own.parent / "rows.jsonl", *flags, "--out", tmp_path / name)
    other = train(tmp_path / "backwards", tmp_path / "other")
    assert "do not pair up" in refusal(capsys, compared, capsys, own_run, other, "--out", tmp_path / "page.html")
    runs = own_run, train(tmp_path / "shards", tmp_path / "run")
    columns, _ = compared(capsys, *runs, "--out", tmp_path / "page.html")
    first, second = (scores(capsys, run)["nll"] for run in runs)
    assert list(map(float, columns["nats per token"])) == pytest.approx([first, second], abs=6e-4)
    assert float(columns["against the first"][1].split()[0]) == pytest.approx(second - first, abs=6e-4)


def test_decode_and_the_command_write_what_eval_does(own, own_run, tmp_path, capsys):
    scores(capsys, own_run, "--temperature=1", "--samples", tmp_path / "samples.jsonl")
    lines = map(json.loads, (tmp_path / "samples.jsonl").read_text().splitlines())
    expected = [line["generated"]["solution"] for line in lines]
    samples = read_split(own, "val")
    a, b = np.stack([s["a.npy"] for s in samples]), [torch.tensor(s["b.npy"]) for s in samples]
    answers = library.load(own_run, trust_remote_code=True).decode(a, b, temperature=1, seed=0)
    assert [answer.solution for answer in answers] == expected
    assert len(set(expected)) > 1

    file = write_jsonl(tmp_path / "new.jsonl", [{"a": x.tolist(), "b": y.tolist()} for x, y in zip(a, b, strict=True)])
    options = "--temperature=1", "--seed=0", "--json", "--trust_remote_code"
    semdec("generate", own_run, "--file", file, A, B, *options)
    assert [json.loads(line)["solution"] for line in capsys.readouterr().out.splitlines()] == expected


def test_vectors_decode_alike_in_every_form(vector_run, tmp_path, capsys):
    model, a = library.load(vector_run, trust_remote_code=True), np.stack([row["a"] for row in own_rows(3)])
    options = {"temperature": 1, "seed": 0, "max_new_tokens": 8}
    expected = model.decode(a, **options)
    for form in (a.tolist(), torch.tensor(a, requires_grad=True), list(a), a.astype(float)):
        assert model.decode(form, **options) == expected
    assert model.decode(a[1], **options) == expected[1:2]
    assert model.decode(a[:0]) == []

    np.save(tmp_path / "vectors.npy", a)
    capsys.readouterr()
    flags = "--temperature=1", "--seed=0", "--max_new_tokens=8", "--json", "--trust_remote_code"
    semdec("generate", vector_run, "--file", tmp_path / "vectors.npy", *flags)
    assert [json.loads(line)["solution"] for line in capsys.readouterr().out.splitlines()] == [
        x.solution for x in expected
    ]


def test_decode_refuses_what_the_model_cannot_read_and_warns_of_another_scale(vector_run, own_run, warnings):
    model, both = (library.load(run, trust_remote_code=True) for run in (vector_run, own_run))
    a, b = own_rows(1)[0]["a"], own_rows(1)[0]["b"]
    for call, cause in (
        (lambda: model.decode(a[:5]), "width of 5"),
        (lambda: model.decode([a, a * np.nan]), "Data A 2 holds NaN"),
        (lambda: model.decode(a * 1j), "no number"),
        (lambda: model.decode("a text"), "is a str"),
        (lambda: model.decode(None), "got none"),
        (lambda: model.decode(a, b), "never seen Data B"),
        (lambda: model.generate("a text"), "no encoder"),
        (lambda: both.decode(a), "reads Data B"),
        (lambda: both.decode([a, a], [b]), "2 of Data A and 1 of Data B"),
    ):
        with pytest.raises(library.SemdecError, match=cause):
            call()
    both.decode(a, b, max_new_tokens=1)
    assert not warnings
    model.decode([a, 6 * a, a / 6], max_new_tokens=1)
    assert "2 of 3 are far from the trained scale" in warnings[0]


@pytest.mark.slow
def test_memory_stays_flat_as_the_rows_grow_tenfold(encoder, tmp_path):
    def peak(rows):
        values = pyarrow.array(np.random.default_rng(0).standard_normal(rows * 100 * 500, np.float32))
        b = pyarrow.FixedSizeListArray.from_arrays(pyarrow.FixedSizeListArray.from_arrays(values, 500), 100)
        table = pyarrow.table({"b": b, "solution": ["It is 2."] * rows})
        pyarrow.parquet.write_table(table, file := tmp_path / f"{rows}.parquet", use_dictionary=False)
        flags = "--vocabulary", encoder, "--trust_remote_code", "--out", tmp_path / str(rows), B
        # A forked child would count this process's peak as its own.
        program = "import re, data_prep.cli; data_prep.cli.main(); print(open('/proc/self/status').read())"
        status = subprocess.check_output([BIN / "python", "-c", program, "build", file, *flags], text=True)
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    assert peak(1000) < peak(100) + 60  # MiB, where the features grow by 170
