"""Weights are judged by what they are, and not by their step or by where they lie."""

import shutil

import pytest
from safetensors.torch import save_file

from semdec.saved.checkpoint import checkpoint_path, read_checkpoint
from tests.support import metrics, refusal, scores, semdec, snapshot, train

WEIGHTS = "model.safetensors"
AS_OVERFITTED = {"train.steps": 12, "train.eval_every": 1, "train.save_every": 1, "train.keep_checkpoints": 2}


@pytest.fixture(scope="module")
def data(overfitted_run):
    return overfitted_run.parent / "shards"


@pytest.fixture(scope="module")
def other(tmp_path_factory, data):
    """Another seed, whose best step is its last."""
    return train(data, tmp_path_factory.mktemp("other"), {"train.steps": 12, "train.seed": 1})


@pytest.fixture
def copy(overfitted_run, tmp_path):
    return shutil.copytree(overfitted_run, tmp_path / "run")


def losses(run):
    return {line["step"]: line["val_nll"] for line in metrics(run, "val_nll")}


def test_best_weights_that_are_all_that_is_left_are_used_and_not_trained_over(data, copy, capsys):
    shutil.rmtree(copy / "checkpoints")
    assert scores(capsys, copy, "--best")["nll"] == pytest.approx(min(losses(copy).values()), rel=1e-5)
    shutil.rmtree(copy / "model")
    before = snapshot(copy)
    assert "move model-best/ away" in refusal(capsys, train, data, copy, {"train.seed": 1})
    assert snapshot(copy) == before
    assert scores(capsys, copy, "--best")["nll"] == pytest.approx(min(losses(copy).values()), rel=1e-5)


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "tokenizer.json"])
def test_a_resume_rewrites_a_damaged_best_model(overfitted_run, data, copy, name):
    (copy / "model-best" / name).write_bytes(b"{")
    train(data, copy, AS_OVERFITTED)
    assert snapshot(copy / "model-best")[WEIGHTS] == snapshot(overfitted_run / "model-best")[WEIGHTS]
    semdec("eval", copy / "model-best")
    assert not list(copy.glob("model-step-*"))


def test_another_runs_model_keeps_its_own_weights_and_is_never_overwritten(overfitted_run, data, copy, other, capsys):
    guest = shutil.copytree(other / "model", copy / "guest")
    assert "is not beside its run's weights" in refusal(capsys, semdec, "eval", guest, "--best")
    assert scores(capsys, guest)["nll"] == pytest.approx(losses(other)[12], rel=1e-5)
    for name in ("model", "model-best"):
        shutil.copytree(other / name, copy / name, dirs_exist_ok=True)
    train(data, copy, AS_OVERFITTED)
    assert [snapshot(kept)[WEIGHTS] for kept in copy.glob("model-step-12*")] == [snapshot(guest)[WEIGHTS]] * 2
    assert snapshot(copy / "model-best")[WEIGHTS] == snapshot(overfitted_run / "model-best")[WEIGHTS]


def test_the_best_models_of_two_seeds_are_one_variant(overfitted_run, other, tmp_path, capsys):
    shared = [shutil.copytree(run / "model-best", tmp_path / str(at)) for at, run in enumerate((overfitted_run, other))]
    capsys.readouterr()
    semdec("compare", *shared, "--out", tmp_path / "a.html")
    assert capsys.readouterr().out.splitlines()[1].split()[:3] == ["all", "runs", "2"]


def test_a_checkpoint_is_used_by_its_name_and_refused_as_a_models_weights(copy, capsys):
    path = checkpoint_path(copy, 11)
    save_file(read_checkpoint(path)[1].weights, copy / "model" / WEIGHTS, {"format": "pt"})
    assert "name that file itself" in refusal(capsys, semdec, "eval", copy)
    assert scores(capsys, path)["nll"] == pytest.approx(losses(copy)[11], rel=1e-5)


def test_paths_mean_the_same_however_they_are_spelled_and_from_any_folder(run, shards, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shards.parent)
    for steps, spelling in enumerate([run, f"{run}/"], 1):
        train(shards.name, tmp_path / "tuned", {"init_from": spelling, "train.steps": steps})
    monkeypatch.chdir(tmp_path)
    assert scores(capsys, "tuned")["nll"] == pytest.approx(losses(tmp_path / "tuned")[2], rel=1e-5)


def test_a_run_that_patience_ends_gives_its_best_weights_until_it_goes_on(data, tmp_path, capsys):
    run = train(data, tmp_path / "run", AS_OVERFITTED, {"train.patience": 2})
    best, last = min(losses(run).items(), key=lambda pair: pair[1]), max(losses(run).items())
    assert best[0] == last[0] - 2
    for path in (run, shutil.copytree(run / "model", tmp_path / "shared")):
        assert scores(capsys, path)["nll"] == pytest.approx(best[1], rel=1e-5)
    train(data, run, AS_OVERFITTED)
    assert scores(capsys, run)["nll"] == pytest.approx(losses(run)[12], rel=1e-5)
    assert not list(run.glob("model-step-*"))


def test_a_patience_that_could_never_end_the_run_is_refused(data, tmp_path, capsys):
    settings = {"train.steps": 12, "train.patience": 2, "train.eval_every": 4}
    assert "Pass --train.eval_every 1 or less" in refusal(capsys, train, data, tmp_path, settings)


@pytest.mark.slow
def test_a_seed_that_patience_ends_and_one_that_runs_out_are_one_variant(data, tmp_path, capsys):
    ended = train(data, tmp_path / "0", AS_OVERFITTED, {"train.patience": 2})
    whole = train(
        data, tmp_path / "1", {"train.steps": 12, "train.seed": 1, "train.patience": 2, "train.eval_every": 3}
    )
    assert max(losses(ended)) < max(losses(whole))
    capsys.readouterr()
    semdec("compare", ended, whole, "--out", tmp_path / "a.html")
    assert capsys.readouterr().out.splitlines()[1].split()[:3] == ["all", "runs", "2"]
