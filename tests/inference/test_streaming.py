"""Answers in pieces, stop texts and starts, from Python and from the command."""

import json
import os
import pty
import select
import subprocess

import pytest

from semdec import SemdecError, load
from tests.support import BIN, MODERN, build, refusal, semdec, slow, train, write_jsonl

ROWS = [
    {"problem": "red fox", "thinking": "So 1 plus 2. Yes.", "solution": "It is 3. Yes. 狐狸 runs."},
    {"problem": "green hen", "thinking": "", "solution": "Hen 🐔 runs. Yes. So it is."},
]
PROBLEMS = [row["problem"] for row in ROWS]


@pytest.fixture(scope="module", params=["thinks", "plain"])
def learned(tmp_path_factory, encoder, request):
    folder = tmp_path_factory.mktemp("learned")
    rows = write_jsonl(folder / "rows.jsonl", ROWS)
    thinking = ["--columns.thinking="] * (request.param == "plain")
    shards = build(rows, folder / "shards", encoder, "--val_fraction=0", "--max_target_tokens=60", *thinking)
    settings = {"train.steps": 100, "train.batch_size": 2, "train.lr": 0.02, "train.infonce_weight": 0}
    return train(shards, folder / "run", MODERN, settings)


@pytest.fixture(scope="module")
def model(learned):
    return load(learned, trust_remote_code=True)


@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_new_tokens": 9},
        {"stop": ["Yes!", "s. S", "狸"]},
        {"start": "So hen"},
        {"start": "So "},
        {"temperature": 4, "seed": 0, "stop": "e."},
        *(slow({"temperature": 4, "seed": seed, "stop": "e."}) for seed in (1, 2, 3)),
    ],
    ids=str,
)
def test_the_pieces_add_up_to_the_answer(model, problem, options):
    assert "".join(model.stream(problem, **options)) == str(model.generate(problem, **options)[0])


def test_pieces_come_as_they_are_written_and_hold_whole_characters(model):
    pieces = list(model.stream(PROBLEMS[0]))
    assert len(pieces) > 8
    assert "狐" in "".join(pieces)
    assert "\ufffd" not in "".join(pieces)


@pytest.mark.parametrize("beams", [1, 3])
def test_a_solution_ends_before_its_first_stop_text_and_the_thinking_does_not(model, beams):
    whole, cut = (model.generate(PROBLEMS, beams=beams, stop=stop) for stop in (None, ["So it", " Ye"]))
    assert [answer.solution for answer in whole] == [row["solution"] for row in ROWS]
    assert [(a.thinking, a.solution, a.finished) for a in cut] == [
        (whole[0].thinking, "It is 3.", True),
        (whole[1].thinking, "Hen 🐔 runs.", True),
    ]
    assert cut[0].log_probability > whole[0].log_probability


@pytest.mark.parametrize("learned", ["plain"], indirect=True)
@pytest.mark.parametrize("options", [{}, {"beams": 3, "num_answers": 2}, {"temperature": 0.1, "num_answers": 2}])
def test_an_answer_has_its_start_and_the_score_of_its_whole_text(model, options):
    starts, each = ["It is 3. Yes", "Hen"], options.get("num_answers", 1)
    answers = model.generate(PROBLEMS, start=starts, **options)
    assert all(answer.solution.startswith(starts[at // each]) for at, answer in enumerate(answers))
    firsts = answers[::each]
    expected = model.score(PROBLEMS, [answer.solution for answer in firsts])
    assert [answer.log_probability for answer in firsts] == pytest.approx(expected, abs=1e-3)
    assert model.generate(PROBLEMS[0], start="It is", max_new_tokens=1)[0].solution == "It is 3"


@pytest.mark.parametrize("learned", ["plain"], indirect=True)
@pytest.mark.parametrize("options", [{}, {"beams": 3}, {"temperature": 0.1, "seed": 0}])
def test_a_start_may_end_in_a_space(model, options):
    answers = model.generate([*PROBLEMS, PROBLEMS[0]], start=["It is ", "Hen", "It is 3 "], **options)
    assert [answer.solution for answer in answers[:2]] == [row["solution"] for row in ROWS]
    assert answers[0].log_probability == pytest.approx(model.score(PROBLEMS[0], ROWS[0]["solution"])[0], abs=1e-3)
    assert answers[2].solution.startswith("It is 3 ")
    assert model.generate(PROBLEMS[0], start="It is ", max_new_tokens=1)[0].solution == "It is 3"


@pytest.mark.parametrize("learned", ["plain"], indirect=True)
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"stop": ""}, "is empty"),
        ({"stop": [7]}, "stop text 1 is 7"),
        ({"start": ["a", "b", "c"]}, "2 problems and 3 starts"),
        ({"start": "a. b", "stop": "."}, "holds the stop text"),
        ({"start": "狐" * 60}, "past the model's limit"),
    ],
)
def test_a_bad_stop_or_start_is_refused(model, options, cause):
    with pytest.raises(SemdecError, match=cause):
        model.generate(PROBLEMS, **options)


@pytest.mark.parametrize("learned", ["thinks"], indirect=True)
def test_a_terminal_gets_the_text_that_a_file_does(learned, capsys, monkeypatch):
    args = "generate", learned, *PROBLEMS, "--trust_remote_code", "--stop", "Yes", "--max_new_tokens=12"
    capsys.readouterr()
    semdec(*args)
    expected, (ours, theirs) = capsys.readouterr(), pty.openpty()
    with open(theirs, "w") as terminal, monkeypatch.context() as changes:
        changes.setattr("sys.stdout", terminal)
        changes.setattr(terminal, "flush", lambda real=terminal.flush: flushes.append(real()))
        flushes = []
        semdec(*args)
        assert os.read(ours, 4096).decode().replace("\r\n", "\n") == expected.out
    assert len(flushes) > 12
    assert capsys.readouterr().err == expected.err


@pytest.mark.parametrize("learned", ["plain"], indirect=True)
@pytest.mark.parametrize("as_line", [str, lambda text: json.dumps({"problem": text})], ids=["text", "JSONL"])
@pytest.mark.slow
def test_a_pipe_is_answered_line_by_line_as_a_file_would_be(learned, model, as_line):
    flags = "--json", "--temperature=3", "--seed=1", "--max_new_tokens=6", "--trust_remote_code"
    problems, found = [*PROBLEMS, PROBLEMS[0]], []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [BIN / "python", "-m", "semdec", "generate", learned, "--file", "-", *flags], **pipes
    ) as command:
        for problem in problems:
            print(as_line(problem), file=command.stdin, flush=True)
            assert select.select([command.stdout], [], [], 120)[0], "it waits for more input"
            found.append(json.loads(command.stdout.readline())["solution"])
    assert found == [answer.solution for answer in model.generate(problems, temperature=3, seed=1, max_new_tokens=6)]
    assert (command.returncode, len(set(found))) == (0, 3)


@pytest.mark.parametrize("learned", ["plain"], indirect=True)
@pytest.mark.parametrize(
    ("piped", "cause"),
    [
        (b"", "no problem to answer"),
        (b"\n \n", "no problem to answer"),
        (b"caf\xe9", "not UTF-8"),
        (b'{"problem": "a"}\n{"problem": ""}', "line 2 has no problem"),
        (b'{"problem": "a"}\n\nfox', "line 3 is not JSON"),
    ],
)
def test_a_bad_pipe_is_refused_by_its_line(learned, piped, cause, capsys, monkeypatch, tmp_path):
    (tmp_path / "piped").write_bytes(piped)
    monkeypatch.setattr("sys.stdin", (tmp_path / "piped").open())
    assert cause in refusal(capsys, semdec, "generate", learned, "--file", "-", "--trust_remote_code")
