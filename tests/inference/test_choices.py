"""Answers from a closed list, and answers as a table."""

import csv
import io
import json

import pytest
import torch

import semdec as library
from semdec.inference import choices, scoring
from tests.support import MODERN, SPANS, refusal, semdec, train, write_jsonl

PROBLEMS = ["red fox", "Task 1: add 2 and 3.", "hen " * 9 + "runs"]
CHOICES = ["It is 2.", "It is 2. Yes.", "It is 5.", "fox", "It"]


@pytest.fixture(scope="module")
def model(run):
    return library.load(run, trust_remote_code=True)


def generated(capsys, *args):
    capsys.readouterr()
    semdec("generate", *args, "--trust_remote_code")
    return capsys.readouterr().out


@pytest.mark.parametrize("settings", [None, MODERN | SPANS], ids=["tied", "copy"])
def test_the_probabilities_are_the_softmax_of_the_choices_own_scores(model, shards, tmp_path, monkeypatch, settings):
    if settings:
        model = library.load(train(shards, tmp_path, settings), trust_remote_code=True)
    expected = torch.tensor([[model.score(problem, choice)[0] for choice in CHOICES] for problem in PROBLEMS])
    monkeypatch.setattr(choices, "_MAX_TARGETS_PER_PASS", 7)
    monkeypatch.setattr(scoring, "_MAX_CHUNK_TOKENS", 5)
    for answer, scores in zip(model.generate(PROBLEMS, choices=CHOICES * 2), expected, strict=True):
        assert answer.solution == next(iter(answer.choices)) == CHOICES[scores.argmax()]
        assert answer.log_probability == pytest.approx(float(scores.max()), abs=1e-4)
        assert answer.choices == pytest.approx(
            dict(zip(CHOICES, scores.double().softmax(0).tolist(), strict=True)), rel=1e-3
        )


def test_the_encoder_runs_once_and_several_answers_come_in_order(model):
    backbone = model._contexts.encoder.backbone.model.backbone
    before = backbone.micro_batches
    answers = model.generate(PROBLEMS[0], choices=CHOICES, num_answers=3)
    assert backbone.micro_batches - before == 1
    assert [answer.solution for answer in answers] == list(answers[0].choices)[:3]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"choices": []}, "0 choices"),
        ({"choices": "cat"}, "no list"),
        ({"choices": ["a"], "num_answers": 2}, "1 choice"),
        ({"choices": ["a"], "temperature": 1}, "a temperature has no use"),
        ({"choices": ["a"], "beams": 2}, "beams has no use"),
        ({"choices": ["a", "fox " * 3000]}, "choice 2 is past"),
    ],
)
def test_choices_that_cannot_be_used_are_refused(model, options, cause):
    with pytest.raises(library.SemdecError, match=cause):
        model.generate(PROBLEMS, **options)


def test_a_table_in_gives_a_table_out_whose_cells_stay_text(run, model, tmp_path, capsys):
    rows = [
        {"id": name, "solution": "kept", "problem": text}
        for name, text in zip(["007", "=1+1", "-3"], PROBLEMS, strict=True)
    ]
    (tmp_path / "choices.txt").write_text("\r\n".join(["", *CHOICES, ""]))
    flags = (
        "--file",
        write_jsonl(tmp_path / "rows.jsonl", rows),
        "--columns.keep=id+solution",
        "--choices",
        tmp_path / "choices.txt",
    )
    expected = model.generate(PROBLEMS, choices=CHOICES)

    table = list(csv.DictReader(io.StringIO(generated(capsys, run, *flags))))
    assert list(table[0]) == [
        "problem",
        "id",
        "kept_solution",
        "thinking",
        "solution",
        "probability",
        "log_probability",
        "error",
    ]
    assert [row["id"] for row in table] == ["007", "'=1+1", "-3"]
    assert [row["solution"] for row in table] == [answer.solution for answer in expected]
    assert float(table[0]["probability"]) == pytest.approx(max(expected[0].choices.values()))

    lines = list(map(json.loads, generated(capsys, run, *flags, "--json", "--num_answers=2").splitlines()))
    assert [line["id"] for line in lines[::2]] == ["007", "=1+1", "-3"]
    assert lines[0]["choices"] == pytest.approx(expected[0].choices)


def test_a_column_to_keep_needs_a_table(run, tmp_path, capsys):
    assert "no table with that column" in refusal(capsys, semdec, "generate", run, "fox", "--columns.keep=id")
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"problem": "fox"}])
    assert "'id'" in refusal(capsys, semdec, "generate", run, "--file", rows, "--columns.keep=id")
    assert "missing.txt" in refusal(capsys, semdec, "generate", run, "fox", "--choices", tmp_path / "missing.txt")
