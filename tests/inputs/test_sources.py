import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from semdec import SemdecError
from tests.support import read, write_jsonl

MENTIONS = "Close it with </think> first.", "End with `</think>`.", "Write <think>so</think>, then answer."
ROWS = [
    {"problem": 'Say "é", then; stop', "thinking": "line one\nline two", "solution": "007"},
    {"problem": "NA", "thinking": "", "solution": "None"},
    {"problem": "a\tb", "thinking": "x", "solution": "1.50"},
]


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
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "authors": [{"name": "x"}], "data": ROWS}, indent=2),
    "wrapped on one line.json": json.dumps({"rows": ROWS}),
    "pandas.json": json.dumps({name: {n: row[name] for n, row in enumerate(ROWS)} for name in ROWS[0]}),
    "pandas by index.json": json.dumps(dict(enumerate(ROWS))),
    "lists of one.jsonl": "\n".join(json.dumps({name: [text] for name, text in row.items()}) for row in ROWS),
    "typed.jsonl": JSONL.replace('"1.50"', "1.50").replace('""', "null"),
    "ragged.jsonl": JSONL.replace('"thinking": ""', '"extra": [1, {}]').replace('"problem": "NA"', '"Problem": "NA"'),
    "plain [v2] (1).csv": as_csv(ROWS),
    "semicolons.csv": "\ufeff" + as_csv(ROWS, ";").replace("one\n", "one\r\n"),
    "tabs.tsv": as_csv(ROWS, "\t"),
    "header.csv": as_csv(ROWS, header=(" Problem", "THINKING ", "Solution", "", "")),
    "title.csv": "My problems, 2024;;\n\n;;\n" + as_csv(ROWS, ";") + ";;\n\n",
    "joined.csv": 2 * ("\ufeff" + as_csv([], header=(*ROWS[0], ""))) + as_csv(ROWS[:1]) + "\ufeff" + as_csv(ROWS[1:]),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_a_file_as_people_save_it_gives_the_clean_rows(tmp_path, name):
    (tmp_path / name).write_bytes(SAME_ROWS[name].encode())
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(SAME_ROWS[name].encode()))
    assert read(tmp_path / name) == read(tmp_path / f"{name}.gz") == ROWS


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_every_compression_is_read(tmp_path, suffix):
    zstd = pyarrow.Codec("zstd")
    compress = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd.compress}[suffix]
    (tmp_path / f"rows.jsonl.{suffix}").write_bytes(compress(JSONL.encode()))
    assert read(tmp_path / f"rows.jsonl.{suffix}") == ROWS


@pytest.mark.parametrize("outer", [None, "gzip", "zstd"])
def test_a_number_in_parquet_reads_as_it_would_be_typed(tmp_path, outer):
    table = pyarrow.table({"problem": pyarrow.array([0.1, 3, 7], "float32"), "solution": [42, 1.5, None]})
    path = tmp_path / f"rows.parquet.{'zst' if outer == 'zstd' else 'gz'}"
    with pyarrow.output_stream(path, outer) as file:
        pyarrow.parquet.write_table(table, file)
    assert [(row["problem"], row["solution"]) for row in read(path)] == [("0.1", "42"), ("3", "1.5"), ("7", "")]


def chat(*turns, **last):
    *earlier, final = ({"role": role, "content": content} for role, content in turns)
    return [*earlier, final | last]


def test_a_conversation_gives_the_clean_rows_in_any_type_of_file(tmp_path):
    answers = [f"<think>\n{row['thinking']}\n</think>\n\n{row['solution']}" for row in ROWS]
    chats = [
        {"messages": chat(("user", row["problem"]), ("assistant", a))} for row, a in zip(ROWS, answers, strict=True)
    ]
    write_jsonl(tmp_path / "chat.jsonl", chats)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats), tmp_path / "chat.parquet")
    cells = [{"id": 1, "messages": json.dumps(row["messages"])} for row in chats]
    (tmp_path / "chat.csv").write_text("Chats, all\n" + as_csv(cells, ";", ("id", "Messages")))
    assert [read(tmp_path / f"chat.{kind}") for kind in ("jsonl", "parquet", "csv")] == [ROWS] * 3


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        (chat(("system", "S"), ("user", "P"), ("assistant", "T</think>A")), ("S\n\nP", "T", "A")),
        (
            chat(("user", "P"), ("assistant", "<think>x</think>A"), ("user", "Q"), ("assistant", "B")),
            ("P\n\nA\n\nQ", "", "B"),
        ),
        (chat(("user", [{"type": "text", "text": "P"}]), ("assistant", "A"), reasoning_content="T"), ("P", "T", "A")),
        *((chat(("user", "P"), ("assistant", text)), ("P", "", text)) for text in MENTIONS),
        (chat(("user", "P"), ("assistant", "T. </think>\n\nA")), ("P", "T.", "A")),
        (chat(("user", "P"), ("assistant", "<think>never ends")), ("P", "", "")),
        (chat(("user", "P")), ("", "", "")),
        (None, ("", "", "")),
    ],
)
def test_the_last_message_is_the_answer_and_the_rest_is_the_problem(tmp_path, messages, expected):
    (row,) = read(write_jsonl(tmp_path / "chat.jsonl", [{"messages": messages}]))
    assert tuple(row.values()) == expected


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
    assert read(folder / "any.jsonl") == rows
    try:
        found = read(folder / "any.csv")
    except SemdecError as error:  # a cell of whole tab-separated lines can be read in two ways, and is refused
        assume("one row, or several" not in str(error))
        raise
    assert found == rows


@given(
    cells=st.lists(st.tuples(CELL, CELL, CELL), min_size=1, max_size=3),
    delimiter=st.sampled_from(",;\t"),
    above=st.lists(st.sampled_from(["", "Maths; week 1, all", '"A ""title"""', ",,,", "sep=;", "problem"]), max_size=3),
    order=st.permutations(range(4)),
    spelling=st.sampled_from([str, str.upper, " {} ".format]),
    windows=st.booleans(),
)
def test_any_mix_of_a_spreadsheets_habits_gives_the_same_rows(
    tmp_path_factory, cells, delimiter, above, order, spelling, windows
):
    header = [spelling([*ROWS[0], "notes"][column]) for column in order]
    table = as_csv([{column: (*row, 1.5)[column] for column in order} for row in cells], delimiter, header)
    text = "".join(f"{line}\n" for line in above) + table.replace("\r\n", "\n")
    path = tmp_path_factory.getbasetemp() / "sheet.csv"
    path.write_bytes(("\ufeff" + text.replace("\n", "\r\n") if windows else text).encode())
    assert read(path) == [dict(zip(ROWS[0], row, strict=True)) for row in cells]


BAD = {
    "empty.jsonl": (b"\n", "has no rows"),
    "empty.csv": (b"", "has no rows"),
    "header only.csv": (b"problem,solution\n", "has no rows"),
    "empty.json": (b"[]", "has no rows"),
    "empty.parquet": (b"", "cannot read"),
    "other.jsonl": (b'{"question": "q", "answer": "a"}', "Pass --columns.problem question --columns.solution answer"),
    "other.csv": (b"Title\nquestion;solution\nq;a\n", r"no column 'problem' \(it has: question, solution\)"),
    "broken.jsonl": (JSONL.encode() + b"\n{oops\n", "line 5 is not JSON"),
    "list.jsonl": (b'{"problem": "p", "solution": [["s"], "t"]}', "line 1, column 'solution' holds a list"),
    "deep.json": (b"[" * 100_000 + b"]" * 100_000, "nested too deeply"),
    "deep.jsonl": (JSONL.encode() + b'{"a":' * 100_000 + b"1" + b"}" * 100_000, "line 4 is nested too deeply"),
    "splits.json": (json.dumps({"train": ROWS, "test": ROWS}).encode(), "several lists of rows: 'train', 'test'"),
    "split.json": (b'{"columns": ["problem", "solution"], "data": [["p", "s"]]}', 'orient="records"'),
    "pretty.json": (b'{\n "problem": "p",\n "solution": oops\n}', "line 3 is not JSON"),
    "object.jsonl": (b'{"problem": {"en": "p"}, "solution": "s"}', "an object with the keys 'en'"),
    "merged.tsv": (b'problem\tsolution\na\tb\nc\t"We go.\nd\tWe rest."\n', "line 3 opens a quotation mark"),
    "scalars.json": (b"[1, 2]", "item 1 is not a JSON object"),
    "half.jsonl": (b'{"problem": "\\ud83d", "solution": "s"}', "half of a character"),
    "huge.jsonl": (b'{"solution": "s", "problem": "%s"}' % (b"x" * 1_000_001), "1,000,001 characters"),
    "latin.csv": ("problem,solution\ncafé,x\n".encode("latin-1"), "not UTF-8"),
    "wide.csv": ("problem,solution\np,s\n".encode("utf-16"), "not UTF-8"),
    "unquoted.csv": (b'problem,solution\n"p\nq",s\none, two,s\n', "line 4 has 3 cells"),
    "broken row.csv": (b"problem,solution\np,first line\nsecond line\n", "line 3 has 1 cells"),
    "cut.parquet.xz": (b"\xfd7zXZ\0 and no more", "cannot read"),
    "open quote.csv": (b'problem,solution\np,s\n"p,s\nq,t\n', "line 3 is not valid CSV"),
    "twice.csv": (b"problem,solution,solution\np,s,t\n", "2 columns called 'solution'"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-12], "cannot read"),
    "image.jsonl": (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "line 1.* not a conversation"),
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


def test_two_line_aligned_files_are_problems_and_solutions(tmp_path):
    english, german = tmp_path / "c++.en", tmp_path / "c++.de.gz"
    english.write_bytes("\ufeffOne\r\n\r\nThree\rmore\u2028text\r\n\r\n\r\n".encode())
    german.write_bytes(gzip.compress(b"Eins\nZwei\nDrei"))
    pairs = [(row["problem"], row["solution"]) for row in read(f"{english}+{german}")]
    assert pairs == [("One", "Eins"), ("", "Zwei"), ("Three\rmore\u2028text", "Drei")]
    german.write_bytes(gzip.compress(b"Eins\nZwei\n"))
    with pytest.raises(SemdecError, match=r"de.gz ends after 2 lines"):
        read(f"{english}+{german}")


@pytest.mark.parametrize("end", ["\r", "\n", "\r\n"])
@pytest.mark.parametrize("count", [1, 3])
def test_line_aligned_files_may_have_any_line_ends(tmp_path, end, count):
    for name in "ab":
        (tmp_path / name).write_bytes("".join(f"{name}{n}{end}" for n in range(count)).encode())
    pairs = [(row["problem"], row["solution"]) for row in read(f"{tmp_path}/a+{tmp_path}/b")]
    assert pairs == [(f"a{n}", f"b{n}") for n in range(count)]


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("One\n\nTwo\nThree\n", "Eins\nZwei\nDrei\n\n", "a, line 2 and .*b, line 4 are blank"),
        ('{"text": "One"}\n', '{"text": "Eins"}\n', "a is JSON"),
    ],
)
def test_files_that_would_pair_the_wrong_texts_are_refused(tmp_path, first, second, cause):
    (tmp_path / "a").write_text(first)
    (tmp_path / "b").write_text(second)
    with pytest.raises(SemdecError, match=cause):
        read(f"{tmp_path}/a+{tmp_path}/b")
