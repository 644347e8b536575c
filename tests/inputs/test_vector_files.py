"""Vectors and texts as people keep them."""

import io
import json
import os
import sys
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch

from semdec.errors import SemdecError
from semdec.inputs.columns import Columns
from semdec.inputs.data_sources import InputFinder
from semdec.shards.manifest import Manifest
from tests.support import prep, read, read_rows, refusal, semdec, write_jsonl

TEXTS = ["A fox.", "A hen runs.", "Red", "It is 4."]
VECTORS = np.random.default_rng(0).normal(size=(4, 12)).round(3).astype("f4")
NOTATIONS = {
    "printed": lambda v: np.array2string(v, max_line_width=30),
    "repr": repr,
    "scalars": lambda v: repr(list(v)),
    "tensor": lambda v: repr(torch.tensor(v, dtype=torch.float64, requires_grad=True)),
    "tuple": lambda v: repr(tuple(v.tolist())),
    "postgres": lambda v: "{" + ",".join(map(str, v)) + "}",
    "quoted": lambda v: repr(list(map(str, v))),
    "bare": lambda v: " ".join(map(str, v)),
    "batch of one": lambda v: str(v[None]),
}


def assert_the_four(rows):
    assert [row.text.solution for row in rows] == TEXTS
    np.testing.assert_allclose([row.features.a for row in rows], VECTORS, rtol=1e-6)


def cells(path, values):
    path.write_text("solution,x\n" + "".join(f'{text},"{cell}"\n' for text, cell in zip(TEXTS, values, strict=True)))
    return path


def build(source, out, encoder, *more):
    prep("build", source, "--out", out, "--vocabulary", encoder, "--trust_remote_code", "--val_fraction=0", *more)
    return Manifest.read(out)


@pytest.mark.parametrize("name", NOTATIONS)
def test_each_notation_of_a_vector_is_read(tmp_path, name):
    assert_the_four(read_rows(cells(tmp_path / "a.csv", map(NOTATIONS[name], VECTORS)), data_a="x"))


@pytest.mark.parametrize("cell", ["[1, 2", "1,5 2,5", "{1:0.5}/12", "[1 2] and so on", "7", str(np.zeros(2000))])
def test_what_only_looks_like_one_is_refused(tmp_path, cell):
    with pytest.raises(SemdecError, match="line 2"):
        read_rows(cells(tmp_path / "a.csv", [cell] * 4), data_a="x")


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("choice", ["e*", "+".join(f"e{n}" for n in range(12))])
def test_a_column_for_each_number_in_any_order(tmp_path, kind, choice):
    table = pyarrow.table(
        {"epoch": [1] * 4, "solution": TEXTS} | dict(sorted((f"e{n}", VECTORS[:, n]) for n in range(12)))
    )
    frame, path = table.to_pandas(), tmp_path / f"a.{kind}"
    frame.to_json(path, orient="records", lines=True) if kind == "jsonl" else getattr(frame, f"to_{kind}")(path)
    assert_the_four(read_rows(path, data_a=choice))


def test_a_matrix_beside_its_texts_gives_the_set_that_cells_do(encoder, tmp_path, capsys):
    np.save(matrix := tmp_path / "m.npy", VECTORS)
    (tmp_path / "t.txt").write_text("\n".join(TEXTS) + "\n\n")
    pyarrow.parquet.write_table(pyarrow.table({"caption": TEXTS}), tmp_path / "t.parquet")
    sources = [
        [cells(tmp_path / "a.csv", VECTORS.tolist()), "--columns.data_a=x"],
        [f"{matrix}+{tmp_path}/t.txt"],
        [f"{matrix}+{tmp_path}/t.parquet", "--columns.solution=caption"],
    ]
    assert len({build(s, tmp_path / str(n), encoder, *more).fingerprint for n, (s, *more) in enumerate(sources)}) == 1
    for lines in (TEXTS[:3], ["", *TEXTS]):
        (tmp_path / "t.txt").write_text("\n".join(lines))
        assert f"has 4 vectors, and {tmp_path}/t.txt has {len(lines)}" in refusal(
            capsys, build, *sources[1], tmp_path / "x", encoder
        )
    several = write_jsonl(tmp_path / "t.jsonl", [{"solution": [text, "Or", text]} for text in TEXTS])
    rows = read_rows(f"{matrix}+{several}")
    assert_the_four(rows[::2])
    assert [(row.text.solution, row.problem_hash) for row in rows[1::2]] == [("Or", r.problem_hash) for r in rows[::2]]


def test_empty_and_zero_vectors_are_skipped_and_counted(encoder, tmp_path):
    source = cells(tmp_path / "a.csv", [VECTORS[0].tolist(), [], [0.0] * 12, VECTORS[1].tolist()])
    counts = build(source, tmp_path / "shards", encoder, "--columns.data_a=x").counts
    assert (counts["kept"], counts["skipped"]) == (2, 2)


def test_bytes_and_bit_patterns_are_refused_by_name_and_small_integers_are_numbers(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"x": [VECTORS[0].tobytes()], "solution": ["s"]}), tmp_path / "a.parquet")
    with pytest.raises(SemdecError, match="holds bytes"):
        read_rows(tmp_path / "a.parquet", data_a="x")
    source, bits = cells(tmp_path / "a.csv", ["x.npy"] * 4), (VECTORS[0].view("u4") >> 16).astype("u2")
    for dtype in ("u2", "i2", "V2"):
        np.save(tmp_path / "x.npy", bits.view(dtype))
        with pytest.raises(SemdecError, match="bfloat16"):
            read_rows(source, data_a="x")
    np.save(tmp_path / "x.npy", counts := np.array([3, 20000, 0, 700], "u2"))
    assert read_rows(source, data_a="x")[0].features.a.tolist() == counts.tolist()


def test_workers_notice_a_npy_file_that_has_changed(encoder, tmp_path, capsys):
    for number, vector in enumerate(VECTORS):
        np.save(tmp_path / f"{number}.npy", vector)
    source = cells(tmp_path / "a.csv", [f"{number}.npy" for number in range(4)])
    command = "build", source, "--out", tmp_path / "out", "--columns.data_a=x", "--vocabulary", encoder
    command += "--trust_remote_code", "--shard_megabytes=0.001", "--workers=2"
    prep(*command, "--worker=0")
    np.save(tmp_path / "0.npy", -VECTORS[0])
    os.utime(tmp_path / "0.npy", (1, 1))
    assert "in its input rows" in refusal(capsys, prep, *command, "--worker=1")


def test_inline_data_b_is_not_held_as_pythons_numbers(tmp_path):
    b = np.random.default_rng(0).normal(size=(20, 100)).round(4).tolist()
    source = write_jsonl(tmp_path / "a.jsonl", [{"b": b, "solution": "s"}] * 100)
    tracemalloc.start()
    try:
        (data_input,) = InputFinder(Columns(data_b="b")).find(str(source))
        next(data_input.read(Columns(data_b="b")))
        assert tracemalloc.get_traced_memory()[1] < source.stat().st_size
    finally:
        tracemalloc.stop()


def test_the_disk_estimate_counts_only_what_is_kept(encoder, tmp_path, capsys):
    for seed in range(2):
        np.save(tmp_path / f"{seed}.npy", np.random.default_rng(seed).normal(size=(2000, 512)))
    build(
        cells(tmp_path / "a.csv", ["0.npy", "1.npy"] * 2),
        tmp_path / "out",
        encoder,
        "--columns.data_b=x",
        "--max_source_tokens=500",
    )
    assert "about 2 MiB" in capsys.readouterr().err


@pytest.mark.parametrize("separator", "\t,;")
def test_columns_by_number_take_every_row_of_a_file_with_no_header(tmp_path, separator):
    pairs = [("Go.", "Geh."), ("1", "2"), ("Hi.", "Hallo!")]
    (path := tmp_path / "a.tsv").write_text("".join(separator.join([*pair, "CC-BY"]) + "\n" for pair in pairs))
    with pytest.raises(SemdecError, match="by number"):
        read(path)
    assert [(row["problem"], row["solution"]) for row in read(path, problem="1", solution="2")] == pairs
    path.write_text("".join(f'"{a}"{separator}"{b}"\n' for a, b in pairs))
    assert [(row["problem"], row["solution"]) for row in read(path, problem="1", solution="2")] == pairs
    path.write_text(separator.join("x12") + "\n" + separator.join("abc"))  # which are names
    assert read(path, problem="1", solution="2") == [{"problem": "b", "thinking": "", "solution": "c"}]


def test_a_separator_in_doubt_and_a_list_of_numbers_as_a_solution_are_refused(tmp_path):
    (tmp_path / "a.csv").write_text("Yes, please;Ja, bitte\nNo, thanks;Nein, danke")
    with pytest.raises(SemdecError, match="commas or at its semicolons"):
        read(tmp_path / "a.csv", problem="1", solution="2")
    with pytest.raises(SemdecError, match="a list of 3"):
        read(write_jsonl(tmp_path / "a.jsonl", [{"problem": "Sort", "solution": [1, 2, 2, 3]}]))


@pytest.mark.parametrize(
    "piped",
    [
        '{"problem": "red fox"}\n{"problem": "hen"}\n',
        "red fox\nhen\n",
        '[\n{"problem": "red fox"},\n{"problem": "hen"}]',
        '{"data": [{"problem": "red fox"}, {"problem": "hen"}]}',
        "id,problem\n1,red fox\n2,hen",
    ],
)
def test_generate_reads_a_pipe_as_what_it_holds(run, monkeypatch, capsys, piped):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
    capsys.readouterr()
    semdec("generate", run, "--file", "-", "--json", "--max_new_tokens=1", "--trust_remote_code")
    assert [json.loads(line)["problem"] for line in capsys.readouterr().out.splitlines()] == ["red fox", "hen"]


def test_a_build_reads_a_pipe(source, shards, encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(source.read_bytes())))
    prep("build", "-", "--out", tmp_path, "--encoder", encoder, "--trust_remote_code", "--val_fraction=0.25")
    assert Manifest.read(tmp_path).fingerprint == Manifest.read(shards).fingerprint
