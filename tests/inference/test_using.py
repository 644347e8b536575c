"""Beams, samples, scores and embeddings of a trained model, and its BLEU."""

import json
import math
import re
import shutil

import numpy as np
import pytest
import sacrebleu
import torch
from safetensors.torch import load_file

from semdec import SemdecError, load
from semdec.training.configure import build_run_config, merge_config_layers
from tests.oracle.model import plain_model
from tests.oracle.step import plain_losses, plain_weights, read_split
from tests.support import MODERN, build, make_rows, metrics, refusal, scores, semdec, slow, snapshot, train, write_jsonl

PROBLEMS = ["red fox", "green hen runs runs runs", "Task 7: add 1 and 2."]


@pytest.fixture(scope="module")
def plain_shards(tmp_path_factory, encoder):
    """Without thinking."""
    folder, rows = tmp_path_factory.mktemp("plain"), [row | {"thinking": ""} for row in make_rows(60)]
    return build(
        write_jsonl(folder / "rows.jsonl", rows),
        folder / "shards",
        encoder,
        "--val_fraction=0.3",
        "--max_target_tokens=100",
    )


@pytest.fixture(scope="module", params=["tied", slow("copy"), "modern"])
def trained(tmp_path_factory, plain_shards, request):
    kind = MODERN if request.param == "modern" else {"model.head": request.param}
    return train(plain_shards, tmp_path_factory.mktemp("trained"), {"train.steps": 50, "train.lr": 0.01}, kind)


@pytest.fixture(scope="module")
def model(trained):
    return load(trained, trust_remote_code=True)


def test_scores_and_embeddings_are_the_oracles(trained, plain_shards, model):
    config = build_run_config(merge_config_layers({"config": trained / "config.yaml"}))
    plain = plain_model(config, json.loads((plain_shards / "manifest.json").read_text())["encoder"]["shape"])
    plain.pos_embed = torch.nn.Embedding(100, config.model.d_model)
    plain.load_state_dict(plain_weights(trained / "model"))
    samples, table = read_split(plain_shards, "val"), load_file(plain_shards / "table.safetensors")["table"]
    problems, solutions = ([s["text.json"][key] for s in samples] for key in ("problem", "solution"))

    expected = [-plain_losses(plain, [s], table)["ce"].item() * (len(s["target.npy"]) - 1) for s in samples]
    assert model.score(problems, solutions, batch_size=5) == pytest.approx(expected, abs=5e-3)
    ours = model.embed_problems(problems, batch_size=5), model.embed_solutions(solutions, batch_size=5)
    torch.testing.assert_close(ours, plain_losses(plain, samples, table)["pairs"], atol=1e-3, rtol=0)
    assert (model.score([], []), model.embed_problems([]).shape) == ([], (0, 20))


@pytest.mark.parametrize("options", [{"temperature": 0.5, "seed": 0}, {"beams": 4, "num_answers": 3}])
def test_an_answers_log_probability_is_its_score(model, options):
    answers = model.generate(PROBLEMS, **options)
    problems = np.repeat(PROBLEMS, options.get("num_answers", 1)).tolist()
    ended = [(problem, answer) for problem, answer in zip(problems, answers, strict=True) if answer.finished]
    expected = model.score([problem for problem, _ in ended], [answer.solution for _, answer in ended])
    assert len(ended) > len(answers) / 2
    assert [answer.log_probability for _, answer in ended] == pytest.approx(expected, abs=1e-3)
    assert answers == model.generate(PROBLEMS, batch_size=1, **options)


def test_bf16_answers_and_scores_are_near_those_of_fp32(trained, model, capsys):
    rounded = load(trained, trust_remote_code=True, precision="bf16")
    answers, theirs = (one.generate(PROBLEMS, beams=2, max_new_tokens=4) for one in (rounded, model))
    assert [a.log_probability for a in answers] == pytest.approx([a.log_probability for a in theirs], abs=0.25)
    solutions = ["It is 2. Yes. Yes."] * len(PROBLEMS)
    exact = model.score(PROBLEMS, solutions)
    assert exact != rounded.score(PROBLEMS, solutions) == pytest.approx(exact, abs=0.25)
    torch.testing.assert_close(rounded.embed_problems(PROBLEMS), model.embed_problems(PROBLEMS), atol=0.03, rtol=0)

    capsys.readouterr()
    flags = "--beams=2", "--max_new_tokens=4", "--precision=bf16", "--json", "--trust_remote_code"
    semdec("generate", trained, *PROBLEMS, *flags)
    printed = [json.loads(line)["log_probability"] for line in capsys.readouterr().out.splitlines()]
    assert printed == [answer.log_probability for answer in answers]
    with pytest.raises(SemdecError, match="'fp32' or 'bf16'"):
        load(trained, precision="fp16")


def test_a_sample_depends_on_neither_the_batch_nor_the_other_problems_and_takes_one_encoding(model):
    options = {"temperature": 1.5, "max_new_tokens": 12, "seed": 5}
    before = model._contexts.encoder.backbone.model.backbone.micro_batches
    alone = model.generate(PROBLEMS[2], num_answers=10, **options)
    assert model._contexts.encoder.backbone.model.backbone.micro_batches - before == 1
    assert len(set(alone)) > 5
    assert model.generate(PROBLEMS, num_answers=10, batch_size=2, **options)[20:] == alone
    assert model.generate([PROBLEMS[2], PROBLEMS[0], PROBLEMS[2]], **options)[::2] == alone[:2]


@pytest.mark.parametrize("options", [{"beams": 3}, {"temperature": 1.0, "top_p": 0.9, "seed": 2}])
def test_eval_writes_the_answers_of_generate_and_gives_sacrebleus_scores(trained, model, tmp_path, capsys, options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    found = scores(capsys, trained, *flags, "--num_answers=2", "--exact_match", "--samples", tmp_path / "a.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    written = [answer["solution"] for row in rows for answer in (row["generated"], *row["other_answers"])]
    expected = model.generate([row["problem"] for row in rows], num_answers=2, **options)
    assert written == [answer.solution for answer in expected]
    for name, metric in (("bleu", sacrebleu.BLEU()), ("chrf", sacrebleu.CHRF())):
        expected = metric.corpus_score(written[::2], [[row["solution"] for row in rows]]).score
        assert 0 < found[name] == pytest.approx(expected)
        assert found[f"{name}_signature"] == str(metric.get_signature())


@pytest.mark.parametrize("trained", ["tied"], indirect=True)
@pytest.mark.slow
def test_compare_pairs_bleu_by_sample(trained, plain_shards, tmp_path, capsys, no_shortcuts):
    worse = train(plain_shards, tmp_path / "worse", {"train.steps": 3})
    ours, theirs = (scores(capsys, run, "--beams=2")["bleu"] for run in (trained, worse))
    semdec(
        "compare",
        trained,
        worse,
        shutil.copytree(trained, tmp_path / "same"),
        "--beams=2",
        "--out",
        tmp_path / "a.html",
    )
    lines = capsys.readouterr().out.splitlines()
    cells = [
        re.match(r"(\S+) \[(\S+), (\S+)\]", line[lines[0].index("BLEU against") :]).groups() for line in lines[2:4]
    ]
    (difference, low, high), same = np.array(cells, float)
    assert low < difference == pytest.approx(theirs - ours, abs=0.06)
    assert (high < 0, same.tolist()) == (True, [0, 0, 0])


@pytest.mark.parametrize("trained", ["tied"], indirect=True)
def test_what_cannot_be_done_gets_its_remedy(trained, model, plain_shards, tmp_path, capsys):
    lacking = load(train(plain_shards, tmp_path, {"train.infonce_weight": 0, "train.steps": 1}), trust_remote_code=True)
    for embed in (lacking.embed_problems, lacking.embed_solutions):
        with pytest.raises(SemdecError, match="infonce_weight above 0"):
            embed("fox")
    with pytest.raises(SemdecError, match="3 problems and 1 solutions"):
        model.score(PROBLEMS, "It is 3.")
    with pytest.raises(SemdecError, match="solution 1 is past"):
        model.score("fox", "@ " * 3000)
    for flags in (["--beams=0"], ["--beams=33"], ["--beams=2", "--temperature=1"], ["--num_answers=2"]):
        assert "beam" in refusal(capsys, semdec, "eval", trained, *flags)


def test_the_best_weights_are_a_model_folder_to_share_and_to_start_from(overfitted_run, tmp_path, capsys):
    copy, lowest = (
        shutil.copytree(overfitted_run, tmp_path / "run"),
        min(line["val_nll"] for line in metrics(overfitted_run, "val_nll")),
    )
    shared, shards = shutil.move(copy / "model-best", tmp_path / "shared"), overfitted_run.parent / "shards"
    assert scores(capsys, shared)["nll"] == pytest.approx(lowest, rel=1e-5)
    tuned = train(shards, tmp_path / "tuned", {"init_from": shared, "train.lr": 0, "train.steps": 1})
    assert metrics(tuned, "val_nll")[0]["val_nll"] == pytest.approx(lowest, rel=1e-5)

    semdec("train", "--config", copy / "config.yaml", "--out", copy)  # a run that lacks the folder gets it
    assert snapshot(copy / "model-best")["model.safetensors"] == snapshot(shared)["model.safetensors"]


def test_only_a_run_that_ends_worse_than_a_uniform_guess_says_so(shards, tmp_path, capsys):
    for lr, is_worse in ((0.003, False), (3, True)):
        (last,) = metrics(train(shards, tmp_path / str(lr), {"train.lr": lr}), "val_nll")
        assert (last["val_nll"] > math.log(400), "worse than a uniform guess" in capsys.readouterr().err) == (
            is_worse,
        ) * 2
