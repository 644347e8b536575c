"""Which columns are read, and what a conversation comes to."""

import csv
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from semdec import SemdecError
from tests.support import read, write_jsonl

USER = {"role": "user", "content": "P"}


def answer(content="A", **more):
    return {"role": "assistant", "content": content, **more}


def chat(content="A", **more):
    return {"messages": [USER, answer(content, **more)]}


def part(kind, key, text):
    return [{"type": kind, key: text}, {"type": "text", "text": "A"}]


PLAIN, THOUGHT = ("P", "", "A"), ("P", "T", "A")
LAYOUTS = {
    "alpaca": ({"instruction": "P", "input": "I", "output": "A"}, {}, ("P\n\nI", "", "A")),
    "alpaca without input": ({"Instruction": "P", "input": "", "output": "A"}, {}, PLAIN),
    "alpaca with a flag": ({"instruction": "P", "input": "I", "output": "A"}, {"problem": "instruction"}, PLAIN),
    "alpaca with the other": ({"instruction": "P", "input": "I", "x": "A"}, {"solution": "x"}, ("P\n\nI", "", "A")),
    "sharegpt": ({"conversations": [{"from": "human", "value": "P"}, {"from": "gpt", "value": "A"}]}, {}, PLAIN),
    "trl as text": ({"prompt": "P", "completion": " A"}, {}, PLAIN),
    "trl as messages": ({"prompt": [USER], "completion": [answer("<think>T</think>A")]}, {}, THOUGHT),
    "trl with flags": (
        {"prompt": [USER], "completion": [answer()]},
        {"problem": "prompt", "solution": "completion"},
        PLAIN,
    ),
    "joined and nested": (
        {"context": "C", "question": "P", "answers": {"text": ["A", "A"], "start": [1, 1]}},
        {"problem": "context+question", "solution": "answers.text"},
        ("C\n\nP", "", "A"),
    ),
    "a list of objects": ({"problem": "P", "all": [{"text": "A"}]}, {"solution": "all.text"}, PLAIN),
    "an index into a list": ({"problem": "P", "all": ["A", "B"]}, {"solution": "all.0"}, PLAIN),
    "real names win": (
        {"a+b": "P", "a": "x", "b": "y", "t.de": "A", "t": {"de": "z"}},
        {"problem": "a+b", "solution": "t.de"},
        PLAIN,
    ),
    "our own columns win": ({"problem": "P", "solution": "A", "reasoning": "x"} | chat("x"), {}, PLAIN),
    "but not against a flag": ({"problem": "x", "solution": "y"} | chat(), {"messages": "messages"}, PLAIN),
    **{f"key {key}": (chat(**{key: "T"}), {}, THOUGHT) for key in ("thinking", "reasoning", "reasoning_content")},
    "empty tags and a key": (chat("<think>\n\n</think>\n\nA", reasoning_content="T"), {}, THOUGHT),
    "other tags": (chat("<thinking>T</thinking>A"), {}, THOUGHT),
    "tags for both": (
        chat("<|begin_of_thought|>T<|end_of_thought|><|begin_of_solution|>A<|end_of_solution|>"),
        {},
        THOUGHT,
    ),
    "a column": (chat() | {"thinking": "T"}, {}, THOUGHT),
    "a named column": (chat("<think>x</think>A") | {"why": "T"}, {"thinking": "why"}, THOUGHT),
    "a column that is a switch": (chat() | {"reasoning": "off"}, {}, PLAIN),
    "no thinking wanted": (chat("<think>x</think>A") | {"thinking": "y"}, {"thinking": ""}, PLAIN),
    "a channel": ({"messages": [USER, answer("T", channel="analysis"), answer(channel="final")]}, {}, THOUGHT),
    "a tool call": (chat("I will.", tool_calls=[{"id": "1"}]), {}, ("P", "", "")),
}
PARTS = {
    "reasoning": (part("reasoning", "text", "T"), THOUGHT),
    "thinking": (part("thinking", "thinking", "T"), THOUGHT),
    "thinking in parts": (part("thinking", "thinking", [{"type": "text", "text": "T"}]), THOUGHT),
    "redacted": (part("redacted_thinking", "data", "x"), PLAIN),
    "thought": ([{"text": "T", "thought": True}, {"text": "A"}], THOUGHT),
    "tool use": (part("tool_use", "name", "calc"), ("P", "", "")),
}
LAYOUTS |= {
    f"part: {name}": ({"messages": [USER | {"content": [{"type": "text", "text": "P"}]}, answer(content)]}, {}, row)
    for name, (content, row) in PARTS.items()
}


def write_table(path, rows, spell=json.dumps):
    with path.open("w", newline="") as file:
        cells = ([value if isinstance(value, str) else spell(value) for value in row.values()] for row in rows)
        csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",").writerows([rows[0], *cells])
    return path


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_its_row_in_every_type_of_file(tmp_path, name):
    record, flags, expected = LAYOUTS[name]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), tmp_path / "a.parquet")
    (tmp_path / "b.json").write_text(json.dumps(record, indent=2))
    write_jsonl(tmp_path / "c.jsonl", [record])
    write_table(tmp_path / "d.csv", [record])
    write_table(tmp_path / "e.tsv", [record], spell=repr)  # as pandas does
    (tmp_path / "dataset_info.json").write_text('{"mine": {"file_name": "c.jsonl"}}')
    assert [tuple(row.values()) for row in read(tmp_path, **flags)] == [expected] * 5


def test_any_row_may_leave_out_a_column(tmp_path):
    rows = [{"instruction": "P", "output": "A"}, {"instruction": "P", "input": "I", "output": "A"}, {"output": "A"}]
    for flags in ({}, {"problem": "instruction+input"}):
        assert [row["problem"] for row in read(write_jsonl(tmp_path / "a.jsonl", rows), **flags)] == ["P", "P\n\nI", ""]


@pytest.mark.parametrize(
    ("record", "flags", "message"),
    [
        (
            {"question": "P", "reasoning": "T", "answer": "A"},
            {},
            "question --columns.thinking reasoning --columns.solution answer",
        ),
        ({"instruction": "P", "context": "C", "response": "A"}, {}, "--columns.problem instruction+context "),
        ({"context": "C", "question": "P", "answer": "A"}, {}, "--columns.problem context+question "),
        (chat(), {"problem": "question"}, "no column 'question'"),
        ({"a": "P", "t": {"en": "x"}, "solution": "A"}, {"problem": "a+t.eng"}, "'t' has the keys 'en'"),
    ],
)
def test_a_hint_loses_no_text_and_a_flag_is_never_passed_over(tmp_path, record, flags, message):
    with pytest.raises(SemdecError) as error:
        read(write_jsonl(tmp_path / "a.jsonl", [record]), **flags)
    assert message in str(error.value)


SPEECH = st.sampled_from(['"Go."', '"Go," she said.', 'a 5" nail', '"We start.', 'We rest."', "plain", '"a" and "b"'])


@given(st.lists(st.tuples(SPEECH, SPEECH), min_size=1, max_size=4))
def test_a_tsv_with_plain_quotes_reads_as_typed_or_is_refused_and_never_merges_rows(tmp_path_factory, cells):
    path = tmp_path_factory.getbasetemp() / "speech.tsv"
    path.write_text("".join("\t".join(row) + "\n" for row in [("problem", "solution"), *cells]))
    try:
        found = [(row["problem"], row["solution"]) for row in read(path)]
    except SemdecError as error:
        found = str(error)
    assert found == cells or ("opens a quotation mark" in found and any('"We start.' in row for row in cells))


@pytest.mark.parametrize(
    "text", ['problem\tsolution\n"a, b"\tc\nd\t"e, f"\n', '"problem"\t"solution"\n"a, b"\t"c"\n"d"\t"e, f"\n']
)
def test_a_tsv_from_excel_or_r_loses_the_quotes_that_they_add(tmp_path, text):
    (tmp_path / "a.tsv").write_text(text)
    assert [(row["problem"], row["solution"]) for row in read(tmp_path / "a.tsv")] == [("a, b", "c"), ("d", "e, f")]
