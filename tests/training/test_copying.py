"""The copy head across two vocabularies, from the shards to the answers."""

import random
import string
from functools import partial
from unittest.mock import patch

import pytest
import torch

import semdec as library
from tests.as_on_a_gpu import as_on_a_gpu
from tests.oracle.step import TWO_STEPS, assert_plain_gradients, read_split
from tests.ranks import training
from tests.support import (
    AS_SHARDS,
    MODERN,
    SPANS,
    build,
    make_rows,
    metrics,
    refusal,
    scores,
    semdec,
    slow,
    train,
    write_jsonl,
)

COPY = MODERN | SPANS | {"train.optimizer": "adamw", "model.layers": "all"}


@pytest.fixture(scope="module")
def retokenized(tmp_path_factory, bert, encoder):
    """The encoder has no token for a line break, one for several of the vocabulary's, and several for one."""
    folder = tmp_path_factory.mktemp("retokenized")
    rows = [row | {"problem": row["problem"].replace(": ", ":\n\nÄ北 ")} for row in make_rows(48)]
    return build(write_jsonl(folder / "rows.jsonl", rows), folder / "shards", bert, "--vocabulary", encoder, *AS_SHARDS)


@pytest.mark.parametrize(
    "more", [{"model.block": "classic"}, slow({"model.conditioning": "b_only"}), slow({"model.spans": False})]
)
def test_every_gradient_is_the_oracles(retokenized, tmp_path, more):
    assert_plain_gradients(
        train(retokenized, tmp_path, TWO_STEPS, COPY, more, {"train.micro_tokens": 200}), retokenized
    )


@pytest.mark.parametrize("micro_tokens", [250, slow(16384)])
def test_static_shapes_and_graphs_give_the_oracles_gradients(retokenized, tmp_path, warnings, micro_tokens):
    with as_on_a_gpu():
        train(retokenized, tmp_path, TWO_STEPS, COPY, {"train.micro_tokens": micro_tokens})
    assert warnings == []
    assert_plain_gradients(tmp_path, retokenized)


@pytest.mark.parametrize("backend", [slow("eager"), pytest.param("inductor", marks=pytest.mark.compiler)])
def test_the_compiled_loss_gives_the_oracles_gradients(retokenized, tmp_path, warnings, backend):
    small = {"model.num_decoder_layers": 1, "train.infonce_weight": 0}
    with patch.object(torch, "compile", partial(torch.compile, backend=backend)):
        train(retokenized, tmp_path, TWO_STEPS, COPY, small, {"train.compile": "true"})
    assert warnings == []
    assert_plain_gradients(tmp_path, retokenized)


@pytest.mark.slow
def test_three_ranks_get_the_oracles_gradients(retokenized, tmp_path):
    with training(3, retokenized, tmp_path, TWO_STEPS, COPY, {"train.micro_tokens": 150}) as job:
        assert job.finish()[0] == [0] * 3
    assert_plain_gradients(tmp_path, retokenized)


def name(rng, rare="ÉīñßŁ北京海"):
    return "".join(rng.choices([*string.ascii_letters, *rare, "-9", " K", "\nB"], k=rng.randint(3, 9))).strip()


@pytest.fixture(scope="module")
def copier(tmp_path_factory, bert, encoder):
    rng, folder = random.Random(0), tmp_path_factory.mktemp("copier")
    rows = [{"problem": f"Greet ({one})", "solution": f"Hi,\n{one}!"} for one in (name(rng) for _ in range(1500))]
    shards = build(write_jsonl(folder / "rows.jsonl", rows), folder / "shards", bert, "--vocabulary", encoder)
    settings = {"train.steps": 150, "train.batch_size": 12, "train.lr": 0.01, "train.infonce_weight": 0}
    return train(shards, folder / "run", SPANS, MODERN, settings)


def test_it_copies_names_that_it_has_not_seen_with_all_that_the_encoder_loses(copier):
    rng, model = random.Random(1), library.load(copier, trust_remote_code=True)
    names = [f"{name(rng)}\n{name(rng, 'ØÜřá')}上島" for _ in range(40)]
    answers = model.generate([f"Greet ({one})" for one in names], max_new_tokens=50)
    assert sum(answer.solution == f"Hi,\n{one}!" for answer, one in zip(answers, names, strict=True)) >= 30
    assert "".join(model.stream(f"Greet ({names[0]})", max_new_tokens=50)) == answers[0].solution


def test_score_beams_decode_and_validation_agree(copier, capsys):
    model, samples = library.load(copier, trust_remote_code=True), read_split(copier.parent / "shards", "val")
    problems, solutions = ([one["text.json"][key] for one in samples] for key in ("problem", "solution"))
    nll = -sum(model.score(problems, solutions)) / sum(len(one["target.npy"]) - 1 for one in samples)
    assert nll == pytest.approx(metrics(copier, "val_nll")[-1]["val_nll"], rel=1e-2)
    assert nll == pytest.approx(scores(capsys, copier)["nll"], rel=1e-2)

    answers = model.generate(problems, beams=3, max_new_tokens=40)
    assert model.decode(*model.encode(problems), beams=3, max_new_tokens=40) == answers
    right = [at for at, answer in enumerate(answers) if answer.solution == solutions[at]]
    expected = model.score([problems[at] for at in right], [solutions[at] for at in right])
    assert len(right) > len(problems) / 2
    assert [answers[at].log_probability for at in right] == pytest.approx(expected, abs=1e-3)


def test_a_set_without_retokenized_sources_is_not_taken_for_one_with(copier, bert, encoder, tmp_path, capsys):
    alone = build(copier.parent / "rows.jsonl", tmp_path, bert, "--vocabulary", encoder, "--features=a")
    assert "another way to copy" in refusal(capsys, semdec, "eval", copier, "--data", alone)
