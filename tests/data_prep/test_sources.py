import csv
import gzip
import io
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep.config import Columns
from data_prep.sources import read_source
from semdec import SemdecError
from tests.support import write_jsonl

ROWS = [
    {"problem": 'Say "é", then; stop', "thinking": "line one\nline two", "solution": "007"},
    {"problem": "NA", "thinking": "", "solution": "None"},
    {"problem": "a\tb", "thinking": "x", "solution": "1.50"},
]


def read(source, **columns):
    return [vars(text) for text in read_source(str(source), Columns(**columns))]


def as_csv(rows, delimiter=",", header=("problem", "thinking", "solution")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
SAME_ROWS = {
    "plain.jsonl": JSONL,
    "windows.JSONL": "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n"),
    "lines.json": JSONL,
    "array.json": "\n " + json.dumps(ROWS, indent=2),
    "typed.jsonl": JSONL.replace('"1.50"', "1.50").replace('""', "null"),
    "ragged.jsonl": JSONL.replace('"thinking": ""', '"extra": [1, {}]').replace('"problem": "NA"', '"Problem": "NA"'),
    "plain [v2] (1).csv": as_csv(ROWS),
    "semicolons.csv": "\ufeff" + as_csv(ROWS, ";").replace("one\n", "one\r\n"),
    "tabs.tsv": as_csv(ROWS, "\t"),
    "header.csv": as_csv(ROWS, header=(" Problem", "THINKING ", "Solution", "", "")),
    "title.csv": "My problems, 2024;;\n\n;;\n" + as_csv(ROWS, ";") + ";;\n\n",
    "joined.csv": as_csv(ROWS[:1]) + as_csv(ROWS[1:]),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, name):
    (tmp_path / name).write_bytes(SAME_ROWS[name].encode())
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(SAME_ROWS[name].encode()))
    assert read(tmp_path / name) == read(tmp_path / f"{name}.gz") == ROWS


def test_parquet_saved_data_sets_folders_and_globs(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows [1].parquet")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    (tmp_path / "parts").mkdir()
    write_jsonl(tmp_path / "parts/1.jsonl", ROWS[:2])
    (tmp_path / "parts/2.csv").write_text(as_csv(ROWS[2:]))
    (tmp_path / "parts/README.md").write_text("not data")
    for source in ("rows [1].parquet", "saved", "parts", "parts/*"):
        assert read(tmp_path / source) == ROWS


def test_a_data_set_is_loaded_by_name_config_and_split(tmp_path, monkeypatch):
    """A local folder in the hub's layout, which `load_dataset` treats as it does a repository."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    repository = tmp_path / "repository"
    repository.mkdir()
    for split, rows in (("train", ROWS[:2]), ("test", ROWS[2:])):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), repository / f"{split}.parquet")
    assert read(f"{repository}:train") + read(f"{repository}:default:test") == ROWS
    with pytest.raises(SemdecError, match="OWNER/NAME:CONFIG:SPLIT"):
        read(f"{repository}:dev")


CELL = st.text(st.sampled_from("ab1 é,;\t\n\"'\\\u2028"), min_size=1).map(str.strip).filter(bool)


@given(cells=st.lists(st.tuples(CELL, CELL, CELL), min_size=1, max_size=4), delimiter=st.sampled_from(",;\t"))
def test_any_text_survives_csv_and_jsonl(tmp_path_factory, cells, delimiter):
    folder, rows = tmp_path_factory.getbasetemp(), [dict(zip(ROWS[0], row, strict=True)) for row in cells]
    (folder / "any.csv").write_bytes(as_csv(rows, delimiter).encode())
    (folder / "any.jsonl").write_bytes("\n".join(json.dumps(row, ensure_ascii=False) for row in rows).encode())
    assert read(folder / "any.csv") == read(folder / "any.jsonl") == rows


BAD = {
    "empty.jsonl": (b"\n", "has no rows"),
    "empty.csv": (b"", "has no rows"),
    "header only.csv": (b"problem,solution\n", "has no rows"),
    "empty.json": (b"[]", "has no rows"),
    "empty.parquet": (b"", "cannot read"),
    "other.jsonl": (b'{"question": "q", "answer": "a"}', "Pass --columns.problem question --columns.solution answer"),
    "other.csv": (b"Title\nquestion;solution\nq;a\n", r"no column 'problem' \(it has: question, solution\)"),
    "broken.jsonl": (JSONL.encode() + b"\n{oops\n", "line 5 is not JSON"),
    "list.jsonl": (b'{"problem": ["p"], "solution": "s"}', "line 1, column 'problem' holds a list"),
    "scalars.json": (b"[1, 2]", "item 1 is not a JSON object"),
    "half.jsonl": (b'{"problem": "\\ud83d", "solution": "s"}', "half of a character"),
    "huge.jsonl": (b'{"solution": "s", "problem": "%s"}' % (b"x" * 1_000_001), "1,000,001 characters"),
    "latin.csv": ("problem,solution\ncafé,x\n".encode("latin-1"), "not UTF-8"),
    "wide.csv": ("problem,solution\np,s\n".encode("utf-16"), "not UTF-8"),
    "unquoted.csv": (b'problem,solution\n"p\nq",s\none, two,s\n', "line 4 has 3 cells"),
    "open quote.csv": (b'problem,solution\np,s\n"p,s\nq,t\n', "line 3 is not valid CSV"),
    "twice.csv": (b"problem,solution,solution\np,s,t\n", "2 columns called 'solution'"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "cannot read"),
    "sheet.xlsx": (b"PK", "Save it as one of"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_refused_with_its_name_and_the_cause(tmp_path, name):
    content, cause = BAD[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SemdecError, match=cause) as error:
        read(tmp_path / name)
    assert name in str(error.value)


def test_thinking_is_optional_unless_it_is_named(tmp_path):
    with_it, without = write_jsonl(tmp_path / "a.jsonl", ROWS), tmp_path / "b.csv"
    without.write_text("problem,solution\np,s\n")
    assert read(without) == [{"problem": "p", "thinking": "", "solution": "s"}]
    assert [row["thinking"] for row in read(with_it, thinking="")] == ["", "", ""]
    with pytest.raises(SemdecError, match="no column 'steps'"):
        read(without, thinking="steps")


@pytest.mark.parametrize("source", ["data/nothing.jsonl", "nothing", "/no/such/folder", "parts/*"])
def test_a_missing_path_is_not_looked_for_on_the_hub(source):
    with pytest.raises(SemdecError, match="does not exist"):
        read(source)
