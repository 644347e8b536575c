"""A run with a CTC head: its loss against the oracle's, its automatic settings, and what it says of its failures."""

import json
import shutil
import signal
from dataclasses import replace

import numpy as np
import pytest
import yaml

import semdec as library
from semdec.saved.checkpoint import ErrorRates, Progress, ValidationResult, checkpoint_path
from semdec.saved.model_folder import ModelFolder
from semdec.settings.search_weights import DECODER_ALONE, SearchWeights
from semdec.training.search_tuning import Candidate, tune_search
from tests.as_on_a_gpu import as_on_a_gpu
from tests.ctc.made_up import LEARNED, build_frames, frames_of, sentences
from tests.oracle.step import TWO_STEPS, assert_plain_gradients, plain_run
from tests.ranks import train_on
from tests.support import (
    DROPOUT,
    MODERN,
    assert_same_curve,
    curve,
    flags,
    metrics,
    refusal,
    semdec,
    signalled_in,
    slow,
    train,
)

CTC = {"train.ctc_weight": 0.7}
# With one output for every three frames, the texts with a double letter or an é do not fit.
TIGHT = CTC | {"model.ctc_stride": 3, "model.ctc_outputs": 1, "model.block": "modern"}
POOLED = CTC | {"model.ctc_stride": 2, "model.ctc_outputs": 2, "train.micro_tokens": 150}


def settings_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


@pytest.mark.parametrize("settings", [CTC, TIGHT, POOLED], ids=["automatic", "tight", "pooled"])
def test_the_loss_and_every_gradient_are_the_oracles(frame_shards, tmp_path, settings):
    assert_plain_gradients(train(frame_shards, tmp_path, TWO_STEPS, settings), frame_shards)
    assert any(line["ctc_left_out"] for line in metrics(tmp_path)) == (settings is TIGHT)


@pytest.mark.parametrize("settings", [TIGHT, slow(POOLED)], ids=["tight", "pooled"])
def test_so_they_are_on_three_ranks(frame_shards, tmp_path, settings):
    assert_plain_gradients(train_on(3, frame_shards, tmp_path, TWO_STEPS, settings), frame_shards)


def test_muon_trains_the_blocks_as_the_oracle_does(frame_shards, tmp_path):
    train(frame_shards, tmp_path, MODERN, CTC, {"train.steps": 3})
    assert_same_curve(metrics(tmp_path), plain_run(tmp_path, frame_shards)[0], 1e-3)


@pytest.mark.parametrize("settings", [POOLED | DROPOUT, TIGHT], ids=["pooled", "tight"])
def test_replayed_graphs_with_the_loss_between_them_follow_the_eager_curve(frame_shards, tmp_path, warnings, settings):
    with as_on_a_gpu():
        train(frame_shards, tmp_path / "fast", settings)
    assert not [line for line in warnings if "does not work" in line]
    assert not any(line["eager_steps"] for line in metrics(tmp_path / "fast"))
    assert_same_curve(curve(tmp_path / "fast"), curve(train(frame_shards, tmp_path / "eager", settings)))


@pytest.mark.parametrize(
    ("mode", "tolerance"),
    [
        pytest.param({"train.compile": "true"}, 1e-4, marks=pytest.mark.compiler),
        slow({"train.precision": "bf16"}, 5e-2),
    ],
    ids=["compiled", "bf16"],
)
def test_compiled_code_and_bf16_follow_the_eager_curve(frame_shards, tmp_path, warnings, mode, tolerance):
    settings = TIGHT | {"train.infonce_weight": 0, "model.num_decoder_layers": 1}
    found = metrics(train(frame_shards, tmp_path / "found", settings, mode))
    assert not [line for line in warnings if "does not work" in line]
    assert_same_curve(found, curve(train(frame_shards, tmp_path / "eager", settings))[:-1], tolerance)


@pytest.mark.slow
def test_three_ranks_choose_the_search_of_one(speller, frame_shards, tmp_path):
    shutil.copytree(speller, tmp_path / "run")
    checkpoint_path(tmp_path / "run", 70).unlink()
    train_on(3, frame_shards, tmp_path / "run", LEARNED, {"train.eval_every": 35})
    assert ModelFolder(tmp_path / "run").info.search == ModelFolder(speller).info.search
    assert metrics(tmp_path / "run", "val_cer")[-1]["val_cer"] == metrics(speller, "val_cer")[-1]["val_cer"]


def test_a_run_that_is_stopped_at_its_last_step_ends_as_one_that_is_not(speller, frame_shards, tmp_path):
    run = shutil.copytree(speller, tmp_path / "run")
    checkpoint_path(run, 70).unlink()
    with signalled_in(70, signal.SIGTERM), pytest.raises(SystemExit):
        train(frame_shards, run, LEARNED, {"train.eval_every": 35})
    assert len(metrics(run, "val_cer")) == 1
    train(frame_shards, run, LEARNED, {"train.eval_every": 35})
    assert curve(run) == curve(speller)
    for name in ("model.safetensors", "README.md"):
        assert (run / "model" / name).read_bytes() == (speller / "model" / name).read_bytes()


def test_validation_logs_the_error_rate_and_the_card_has_the_answers_score(speller):
    _, last = metrics(speller, "val_cer")
    assert last["val_cer"] < 0.05
    assert "Its answers have WER 0.0%" in (speller / "model/README.md").read_text()
    assert json.loads((speller / "model/config.json").read_text())["search"]["uses_ctc"]


def test_the_best_step_is_that_with_the_fewest_errors_unless_the_head_spells_nothing():
    early = ValidationResult(1, 9, nll=1.0, nll_shuffled=None, greedy=ErrorRates(0.5, 0.2))
    late = replace(early, nll=2.0, greedy=ErrorRates(0.4, 0.1))
    assert late.is_better_than(early)
    assert not replace(late, greedy=ErrorRates(1, 0.8)).is_better_than(replace(early, greedy=ErrorRates(1, 0.9)))


def test_the_best_step_takes_a_later_search_only_from_a_head_that_still_spells():
    best = ValidationResult(1, 9, 1.0, None, greedy=ErrorRates(0.5, 0.2), search=SearchWeights())
    tuned = replace(best, step=2, greedy=ErrorRates(0.6, 0.3), search=SearchWeights(decoder=0.3))
    degraded = replace(best, step=2, greedy=ErrorRates(1, 0.9), search=DECODER_ALONE)
    assert Progress(best=best, latest=tuned).best_with_latest_search == replace(best, search=tuned.search)
    assert Progress(best=best, latest=degraded).best_with_latest_search == best


def test_a_head_that_writes_only_blanks_says_so_and_is_not_used(frame_shards, tmp_path, capsys, encoder):
    train(frame_shards, tmp_path, CTC, {"train.steps": 1})
    assert "The CTC head writes only blanks, so the decoder answers alone" in capsys.readouterr().err
    model = library.load(tmp_path, trust_remote_code=True)
    (answer,) = model.decode(None, [frames_of("fox")], temperature=1)
    assert answer.words is None
    assert "decoder answers alone" in refusal(capsys, semdec, "eval", tmp_path, "--lm", encoder)


def test_samples_that_do_not_fit_are_counted_in_a_warning(frame_shards, tmp_path, warnings):
    train(frame_shards, tmp_path, TIGHT, {"train.log_every": 4})
    left_out = sum(line["ctc_left_out"] for line in metrics(tmp_path))
    assert [line for line in warnings if f"CTC left out {left_out} of this job's 42 samples" in line]


@pytest.mark.parametrize(("frames_per_letter", "stride", "outputs"), [(1, 1, 2), (3, 1, 1), (9, 2, 1)])
def test_the_heads_size_follows_the_texts(tmp_path, encoder, frames_per_letter, stride, outputs):
    texts = sentences(20)
    all_frames = [frames_of(text, seed, frames_per_letter) for seed, text in enumerate(texts)]
    run = train(
        build_frames(tmp_path / "shards", encoder, all_frames, texts), tmp_path / "run", CTC, {"train.steps": 2}
    )
    assert (settings_of(run)["model"]["ctc_stride"], settings_of(run)["model"]["ctc_outputs"]) == (stride, outputs)
    assert not any(line["ctc_left_out"] for line in metrics(run))


def test_a_preset_has_a_head_and_a_longer_run_for_sound_alone(musician, frame_shards, shards, capsys):
    def plan(data, **more):
        capsys.readouterr()
        semdec("plan", "--config=small", "--json", "--cluster.gpus_per_node=1", *flags({"data": data, **more}))
        return json.loads(capsys.readouterr().out)["estimates"]

    off = {"train.ctc_weight": 0}
    assert plan(shards) == plan(shards, **off)
    assert plan(frame_shards) == plan(frame_shards, **off)
    with_head, without = plan(musician.parent / "shards"), plan(musician.parent / "shards", **off)
    assert with_head["parameters"] - without["parameters"] == 2 * (16 * 256 + 4 * 256**2) + 257 * 257
    assert with_head["steps"] > 5 * without["steps"]


def test_a_head_is_refused_where_it_cannot_work_or_the_run_has_none(shards, frame_shards, speller, tmp_path, capsys):
    assert "are not sound" in refusal(capsys, train, shards, tmp_path, CTC)
    assert "does not read Data B" in refusal(
        capsys, train, frame_shards, tmp_path, CTC, {"model.conditioning": "a_only"}
    )
    train(frame_shards, tmp_path, {"train.steps": 1})
    assert "--train.ctc_weight 0 (not 0.7)" in refusal(capsys, train, frame_shards, tmp_path, CTC)
    train(frame_shards, tmp_path, {"train.steps": 2, "train.ctc_weight": "auto"})
    assert "ctc_weight 1.0 (not 0)" in refusal(capsys, train, frame_shards, speller, LEARNED, {"train.ctc_weight": 0})


def test_tuning_a_model_keeps_its_head_even_with_more_outputs(speller, frame_shards, tmp_path):
    settings = {"init_from": speller, "data": frame_shards, "out": tmp_path, "train.steps": 1, "train.lr": 0}
    semdec("train", *flags(settings | {"model.ctc_outputs": 2}))
    assert metrics(tmp_path, "val_cer")[0]["val_cer"] == metrics(speller, "val_cer")[-1]["val_cer"]


def made_up_search(rows):
    """Return a search in which each row's texts have fixed log-probabilities by CTC, the decoder and the unigram."""

    def find(weights):
        def score(candidate):
            return np.dot([1, weights.decoder, weights.unigram], candidate.log_probs)

        return [sorted(candidates, key=score, reverse=True) for candidates in rows]

    return find


def test_the_search_leaves_its_defaults_only_for_a_clear_gain():
    misled = [Candidate("ab", (-1, -9, -1)), Candidate("xy", (-2, -1, -1))]  # the decoder prefers the wrong text
    weights, answers = tune_search(made_up_search([misled] * 20), ["zz"] * 20, ["ab"] * 20)
    assert weights.decoder < 1 / 8
    assert answers == ["ab"] * 20
    assert tune_search(made_up_search([misled, misled[:1]]), ["zz"] * 2, ["ab"] * 2)[0] == SearchWeights()
    assert tune_search(made_up_search([misled] * 9), ["zz"] * 9, ["zz"] * 9) == (DECODER_ALONE, ["zz"] * 9)
