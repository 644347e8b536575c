"""Rows that a program holds give the shards of the same rows in a file."""

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from tqdm import tqdm

import semdec
from semdec.inputs.in_memory import InMemoryInput
from tests.support import make_rows, read_rows, write_jsonl

ROWS = make_rows(12)
FORMS = {
    "list": list,
    "generator": lambda rows: tqdm(iter(rows), disable=True),
    "columns": lambda rows: {key: [row[key] for row in rows] for key in rows[0]},
    "DataFrame": lambda rows: pd.DataFrame(rows, index=range(len(rows), 0, -1)),
    "Dataset": lambda rows: datasets.Dataset.from_list(rows[::-1]).select(range(len(rows))[::-1]),
    "IterableDataset": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
}


def texts(rows, **columns):
    return [tuple(vars(row.text).values()) for row in read_rows(InMemoryInput.wrap(rows, "it"), **columns)]


@pytest.mark.parametrize("form", FORMS)
def test_texts_in_any_form_give_the_shards_of_their_files(encoder, tmp_path, form):
    files = [write_jsonl(tmp_path / f"{name}.jsonl", rows) for name, rows in (("a", ROWS[:9]), ("b", ROWS[9:]))]
    found = [
        semdec.build(train, val=val, encoder=encoder, trust_remote_code=True, features="none", out=tmp_path / name)
        for name, (train, val) in {"files": files, "held": map(FORMS[form], (ROWS[:9], ROWS[9:]))}.items()
    ]
    assert found[0]["fingerprint"] == found[1]["fingerprint"]
    assert found[1]["splits"]["val"]["samples"] == 3


@pytest.mark.parametrize(
    ("form", "kind"), [("list", torch.tensor), ("list", tuple), ("DataFrame", np.array), ("Dataset", np.array)]
)
def test_arrays_are_features(form, kind):
    rng = np.random.default_rng(0)
    rows = [{"a": rng.normal(size=4), "b": rng.normal(size=(n, 3)), "solution": "x"} for n in (1, 2, 5)]
    given = FORMS[form]([row | {side: kind(row[side].tolist()) for side in "ab"} for row in rows])
    for found, row in zip(read_rows(InMemoryInput.wrap(given, "it"), data_a="a", data_b="b"), rows, strict=True):
        np.testing.assert_array_equal(found.features.a, row["a"].astype(np.float32))
        np.testing.assert_array_equal(found.features.b, row["b"].astype(np.float32))


def test_numpys_and_pandas_values_read_as_a_files_would():
    for column, expected in (
        (np.array([0.1, np.nan], np.float32), ["0.1", ""]),
        (pd.array([2**60 + 1, None], "Int64"), [str(2**60 + 1), ""]),
        (pd.array(["a", None], "string"), ["a", ""]),
        (np.array([True, False]), ["true", "false"]),
    ):
        assert [text[2] for text in texts(pd.DataFrame({"Problem": "q", "solution": column}))] == expected
    turns = np.array([{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}])
    assert texts(pd.DataFrame({"messages": [turns]})) == texts(pd.DataFrame([["q", "a"]]), problem="0", solution="1")


def test_a_datasets_transform_is_applied():
    data = datasets.Dataset.from_list([{"problem": "q", "solution": "a"}])
    assert texts(data.with_transform(lambda batch: batch | {"solution": ["A"]})) == [("q", "", "A")]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (7, "is a int"),
        ([], "has no rows"),
        (["a.jsonl", "b.jsonl"], "row 1 is a str"),
        ({"problem": "q", "solution": "a"}, "column 'problem' of it is a str"),
        ({"problem": ["q", "r"], "solution": {"a", "b"}}, "is a set"),
        ({"problem": pd.DataFrame({"q": ["q"]}), "solution": ["a"]}, "is a DataFrame"),
        (pd.Series(["a text", "another"]), "row 1 is a str"),
        ({"problem": ["q"], "solution": ["a", "b"]}, "columns of 1 and of 2 rows"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), "holds the splits train"),
        (pd.DataFrame([["q", "a", "b"]], columns=["problem", "solution", "solution"]), "two columns of one name"),
        ([{"problem": "q", "solution": np.arange(3)}], "a list of 3 texts"),
    ],
)
def test_what_is_no_table_is_refused_with_the_cause(rows, cause):
    with pytest.raises(semdec.SemdecError, match=cause):
        texts(rows)
