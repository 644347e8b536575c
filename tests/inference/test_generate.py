import json
import re
import shutil
import subprocess
import sys
from unittest.mock import ANY

import pytest

from semdec import SemdecError, load
from tests.support import HEADS, build, prep, refusal, scores, semdec, slow, train, write_jsonl

ROWS = [
    {"problem": "red fox", "thinking": "So 1 plus 2.", "solution": "It is 3."},
    {"problem": "green hen runs runs runs", "thinking": "", "solution": "Yes."},
    {"problem": "Task 7: add", "thinking": "So 0 plus 0. So 2 plus 2.", "solution": "It is 4. Yes."},
]
PROBLEMS = [row["problem"] for row in ROWS]


@pytest.fixture(scope="module", params=[head if head == "tied" else slow(head) for head in HEADS])
def learned(tmp_path_factory, encoder, request):
    """The model folder of a run that knows its rows by heart. The run and its shards are gone."""
    folder = tmp_path_factory.mktemp("learned")
    shards = build(write_jsonl(folder / "rows.jsonl", ROWS), folder / "shards", encoder, "--val_fraction=0")
    run = train(
        shards,
        folder / "run",
        {
            "train.steps": 120,
            "train.batch_size": 3,
            "train.lr": 0.01,
            "train.infonce_weight": 0,
            "model.head": request.param,
        },
    )
    build(folder / "rows.jsonl", folder / "as val", encoder, "--like", shards, "--val_fraction=1")
    model = shutil.move(run / "model", folder / "copy")
    shutil.rmtree(run)
    shutil.rmtree(shards)
    return model


@pytest.mark.parametrize("batch_size", [1, 2, 32])
def test_a_model_writes_what_it_learned_in_any_batch(learned, batch_size):
    answers = load(learned, trust_remote_code=True).generate(PROBLEMS, batch_size=batch_size)
    assert [(a.thinking, a.solution, a.finished) for a in answers] == [
        (r["thinking"], r["solution"], True) for r in ROWS
    ]


def test_sampling_follows_its_seed(learned):
    model = load(learned, trust_remote_code=True)
    first, again, other = (model.generate(PROBLEMS, temperature=3, seed=s, max_new_tokens=9) for s in (1, 1, 2))
    assert first == again != other
    unseeded = [model.generate(PROBLEMS, temperature=99, num_answers=4, max_new_tokens=9) for _ in range(2)]
    assert unseeded[0] != unseeded[1]


def test_the_command_prints_answers_and_reports_a_cut_one(learned, capsys):
    semdec("generate", learned, "--trust_remote_code", "--seed", 1, PROBLEMS[0])
    assert capsys.readouterr().out == "So 1 plus 2.\n\nIt is 3.\n"
    semdec("generate", learned, *PROBLEMS, "a: {b}", "007", "--trust_remote_code", "--json", "--max_new_tokens=1")
    printed = capsys.readouterr()
    assert [json.loads(line)["problem"] for line in printed.out.splitlines()] == [*PROBLEMS, "a: {b}", "007"]
    assert json.loads(printed.out.splitlines()[0]) == {
        "problem": "red fox",
        "thinking": "So",
        "solution": "",
        "finished": False,
        "log_probability": ANY,
    }
    assert "5 of 5 answers reached the token limit" in printed.err


def test_exact_match_counts_the_answers_that_it_learned_and_no_others(learned, tmp_path, capsys):
    changed = write_jsonl(
        tmp_path / "rows.jsonl", [ROWS[0] | {"solution": "It is 33."}, ROWS[1] | {"solution": "yes"}, ROWS[2]]
    )
    prep(
        "build",
        changed,
        "--like",
        learned.parent / "as val",
        "--out",
        tmp_path / "val",
        "--val_fraction=1",
        "--trust_remote_code",
    )
    semdec("eval", learned, "--data", tmp_path / "val", "--exact_match", "--samples", tmp_path / "samples.jsonl")
    rows = map(json.loads, (tmp_path / "samples.jsonl").read_text().splitlines())
    assert [row["exact_match"] for row in rows] == [False, True, True]
    assert re.search(r"exact final answer +66.7%", capsys.readouterr().out)


@pytest.mark.parametrize("learned", ["tied"], indirect=True)
def test_eval_lets_a_model_think_before_a_bare_answer(learned, tmp_path, capsys):
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"problem": PROBLEMS[2], "solution": "4"}])
    prep("build", rows, "--like", learned, "--out", tmp_path / "val", "--val_fraction=1", "--trust_remote_code")
    assert scores(capsys, learned, "--data", tmp_path / "val", "--exact_match")["exact_match"] == 1


@pytest.mark.parametrize("learned", ["tied"], indirect=True)
def test_answers_line_up_with_a_file_that_has_blank_lines(learned, tmp_path, capsys):
    (tmp_path / "gaps.txt").write_text(f"\n{PROBLEMS[0]}\n \n{PROBLEMS[1]}\n\n")
    semdec("generate", learned, PROBLEMS[2], "--file", tmp_path / "gaps.txt", "--trust_remote_code", "--json")
    solutions = [json.loads(line)["solution"] for line in capsys.readouterr().out.splitlines()]
    assert solutions == ["It is 4. Yes.", "", "It is 3.", "", "Yes.", ""]


@pytest.mark.parametrize("learned", ["tied"], indirect=True)
def test_escape_codes_are_printed_as_text(learned, capsys):
    semdec("generate", learned, "red \x1b[2J", "fox\x9b", "--trust_remote_code", "--max_new_tokens=1")
    assert re.findall("> (.*)", capsys.readouterr().out) == [r"red \x1b[2J", r"fox\x9b"]
    assert r"\x1b[2J holds no" in refusal(capsys, semdec, "generate", "\x1b[2J", "fox")


def test_problems_come_from_a_file_too(learned, tmp_path, capsys):
    (tmp_path / "problems.txt").write_bytes(("\ufeff" + "\r\n".join(PROBLEMS)).encode())
    (tmp_path / "problems.csv").write_text("\n".join(["Week 1", "id;Prompt", *(f"1;{p}" for p in PROBLEMS)]))
    nested = write_jsonl(tmp_path / "nested.jsonl", [{"q": {"en": p}} for p in PROBLEMS])
    chats = write_jsonl(tmp_path / "chats.jsonl", [{"messages": [{"role": "user", "content": p}]} for p in PROBLEMS])
    files = tmp_path / "problems.txt", tmp_path / "problems.csv", write_jsonl(tmp_path / "rows.jsonl", ROWS), chats
    for file in (*([file] for file in files), [nested, "--columns.problem=q.en"]):
        semdec("generate", learned, "--file", *file, "--trust_remote_code", "--json", "--temperature=9", "--top_p=1e-6")
        assert [json.loads(line) for line in capsys.readouterr().out.splitlines()] == [
            r | {"finished": True, "log_probability": ANY} for r in ROWS
        ]
    assert "no problem" in refusal(capsys, semdec, "generate", learned)


@pytest.mark.parametrize("learned", ["tied"], indirect=True)
@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["caf\udce9"], "half of a character"),
        (["fox", "--temperature=1e-50"], "fit in fp32"),
        (["fox", "--temperature=1e50"], "fit in fp32"),
        (["fox", "--top_p=0.9"], "no temperature"),
        (["fox", f"--seed={10**22}"], "64 bits"),
        (["--file", b"caf\xe9"], "not UTF-8"),
        (["--file", b'{"problem": "\\ud83d"}'], "half of a character"),
        (["--file", b'{"problem": "p"}\n{"problem": ""}'], "line 2 has no problem"),
        (["--file", b'{"problem": "%s"}' % (b"x" * 1_000_001)], "1,000,001 characters"),
        (["--file", b"[" * 100_000], "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_to_the_command_gets_a_short_error(learned, tmp_path, capsys, args, cause):
    if args[0] == "--file":
        (tmp_path / "problems.jsonl").write_bytes(args[1])
        args = ["--file", tmp_path / "problems.jsonl"]
    assert cause in refusal(capsys, semdec, "generate", learned, "--trust_remote_code", *args)


def test_trust_is_never_inherited_from_the_model_folder(learned, capsys):
    assert "--trust_remote_code" in refusal(capsys, semdec, "generate", learned, "a problem")


def test_an_empty_problem_or_a_negative_temperature_is_refused(learned):
    model = load(learned, trust_remote_code=True)
    with pytest.raises(SemdecError, match="problem 2 is empty"):
        model.generate(["fine", " "])
    with pytest.raises(SemdecError, match="temperature is -1"):
        model.generate("fine", temperature=-1)


@pytest.mark.parametrize("learned", ["tied"], indirect=True)
@pytest.mark.slow
def test_loading_needs_no_deepspeed(learned):
    script = (
        "import sys, semdec; print(semdec.load(sys.argv[1], trust_remote_code=True).generate('red fox')[0].solution);"
        "assert 'deepspeed' not in sys.modules"
    )
    assert subprocess.check_output([sys.executable, "-c", script, learned], text=True) == "It is 3.\n"
