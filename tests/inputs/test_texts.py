"""What a cell's text becomes."""

from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from semdec.errors import SemdecError
from semdec.inputs import rows
from semdec.inputs.cells import strip_keeping_indent
from semdec.inputs.columns import Columns
from tests.oracle.step import read_split
from tests.support import build, prep, read, refusal, write_jsonl


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        ("    y = x\n    return y\n", "    y = x\n    return y"),
        ("\n\n    return x\n", "    return x"),
        ("\treturn x", "\treturn x"),
        ("  a:\n  b", "  a:\n  b"),
        (" prose", "prose"),
        (" prose\nin lines", "prose\nin lines"),
        ("     padded  ", "padded"),
    ],
)
def test_code_keeps_its_indentation_and_prose_loses_stray_spaces(tmp_path, typed, kept):
    (row,) = read(write_jsonl(tmp_path / "a.jsonl", [dict.fromkeys(("problem", "thinking", "solution"), typed)]))
    assert set(row.values()) == {kept}


@given(st.text(" \t\n\xa0a"))
def test_stripping_twice_changes_nothing_more(text):
    assert strip_keeping_indent(strip_keeping_indent(text)) == strip_keeping_indent(text)
    assert strip_keeping_indent(text).strip() == text.strip()


def test_an_indented_target_is_stored_whole(tmp_path, encoder):
    from transformers import PreTrainedTokenizerFast

    source = write_jsonl(tmp_path / "a.jsonl", [{"problem": "def f(x):\n", "solution": "    y = x\n    return y\n"}])
    (sample,) = read_split(build(source, tmp_path / "shards", encoder, "--val_fraction=0"), "train")
    written = PreTrainedTokenizerFast.from_pretrained(encoder).decode(sample["target.npy"][1:-1].tolist())
    assert written == "    y = x\n    return y"


def test_choices_and_steps_are_lines_and_several_solutions_are_references(tmp_path):
    source = write_jsonl(
        tmp_path / "a.jsonl", [{"q": "Which?", "options": ["A", "B", "A"], "steps": [1, 2], "key": "B"}]
    )
    rows = read(source, problem="q+options", thinking="steps", solution="key")
    assert rows == [{"problem": "Which?\n\nA\nB\nA", "thinking": "1\n2", "solution": "B"}]
    assert [row["solution"] for row in read(source, problem="q", solution="options")] == ["A", "B"]


def test_a_parts_value_is_its_text_unless_it_is_an_image(tmp_path):
    def conversation(kind):
        asked = {"role": "user", "content": [{"type": kind, "value": "P"}]}
        parts = [{"type": "reasoning", "value": "T"}, {"type": "text", "value": "S"}]
        return write_jsonl(tmp_path / "a.jsonl", [{"messages": [asked, {"role": "assistant", "content": parts}]}])

    assert read(conversation("text")) == [{"problem": "P", "thinking": "T", "solution": "S"}]
    with pytest.raises(SemdecError, match="not a conversation in text"):
        read(conversation("image_url"))


def test_the_advice_for_a_validation_file_with_other_columns_works(tmp_path, encoder, capsys):
    ours, val = (write_jsonl(tmp_path / f"{name}.jsonl", [{"text": "P", name: "S"}]) for name in ("a", "b"))
    flags = "--columns.problem=text", "--columns.solution=a"
    assert "--val_fraction 1" in refusal(capsys, build, ours, tmp_path / "set", encoder, *flags, "--val", val)
    first = build(ours, tmp_path / "set", encoder, *flags, "--val_fraction=0")
    more = "--like", first, "--val_fraction=1", "--trust_remote_code"
    prep("build", val, "--out", tmp_path / "held", flags[0], "--columns.solution=b", *more)
    assert len(read_split(tmp_path / "held", "val")) == 1


@given(
    st.sampled_from([("problem", "thinking", "solution"), ("prompt", "reasoning", "completion")]),
    st.lists(st.sampled_from([*" \t\n\r\xa0a[{", "    ", "on", "<think>", "</think>"]), max_size=6)
    .map("".join)
    .flatmap(lambda text: st.permutations([text, "b", text[::-1]])),
)
def test_the_short_way_for_plain_texts_gives_the_rows_of_the_long_one(names, cells):
    def read():
        return list(rows.read_rows([("here", dict(zip(names, cells, strict=True)))], Columns(), "it"))

    with patch.object(rows, "_plain_text_cells", return_value=None):
        expected = read()
    assert read() == expected
