import json
import re
import socket

import pytest

import semdec
from tests.oracle.step import read_split
from tests.ranks import train_on, training
from tests.support import curve, metrics, slow, train

WANDB = {"wandb.project": "tests"}


def test_metrics_have_the_documented_keys(run):
    step = {"step", "loss", "ce", "infonce", "grad_norm", "lr", "lr_y", "tokens", "tokens_per_s", "data_wait"}
    assert [set(line) for line in metrics(run, "step")] == [step] * 6 + [{"step", "val_nll", "val_nll_shuffled"}]


def test_progress_goes_to_standard_error_and_wandb_is_off(shards, tmp_path, capfd):
    train(shards, tmp_path)
    out, err = capfd.readouterr()
    assert out == ""
    assert re.search(r"step 6/6  loss [\d.]+ .* [\d,]+ tokens/s  0:00:00 left", err)
    assert not list(tmp_path.glob("wandb*"))


@pytest.mark.slow
def test_one_wandb_run_gets_every_step_from_rank_0_across_a_resume(shards, tmp_path):
    train_on(2, shards, tmp_path, WANDB, {"train.steps": 2})
    train_on(1, shards, tmp_path, WANDB, {"train.steps": 4})

    parts = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert [part.name for part in parts] == [f"run-{(tmp_path / 'wandb_id').read_text()}.wandb"] * 2
    for line in metrics(tmp_path):
        assert json.dumps(line["ce"]).encode() in parts[line["step"] > 2].read_bytes()
    tables = [json.loads(path.read_text()) for path in tmp_path.glob("wandb/offline-run-*/files/media/table/answers*")]
    assert [(table["columns"], len(table["data"])) for table in tables] == [(["problem", "reference", "answer"], 3)] * 2


def test_the_callers_own_wandb_run_goes_on(shards, tmp_path):
    import wandb

    with wandb.init(project="own", dir=tmp_path, mode="offline") as own:
        train(shards, tmp_path / "run", WANDB, {"train.steps": 1})
        own.log({"after": 1})
        assert wandb.run is own
    wandb.teardown()
    assert len(list(tmp_path.glob("run/wandb/offline-run-*"))) == 1


def test_a_validation_shows_the_answers_that_generate_gives(shards, tmp_path, capsys, no_shortcuts):
    train(shards, tmp_path, {"train.micro_tokens": 90})
    shown = re.findall(r"problem +(.*)\n  reference +(.*)\n  answer +(.*)", capsys.readouterr().err)
    texts = [sample["text.json"] for sample in read_split(shards, "val")[:3]]
    answers = semdec.load(tmp_path, trust_remote_code=True).generate([t["problem"] for t in texts], max_new_tokens=64)
    assert len(shown) == 3
    for cells, text, answer in zip(shown, texts, answers, strict=True):
        expected = text["problem"], f"{text['thinking']}\n\n{text['solution']}".strip(), str(answer)
        assert [cell.rstrip("…") for cell in cells] == [repr(part[:200]) for part in expected]


@pytest.mark.parametrize("fault", ["refuses", slow("is silent")])
def test_training_goes_on_when_wandb_fails(run, shards, tmp_path, monkeypatch, fault):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("WANDB_MODE", "online" if fault == "is silent" else "no such mode")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        with training(2, shards, tmp_path, WANDB, {"train.timeout": 16}) as job:
            codes, logs = job.finish()
    assert codes == [0, 0]
    assert "warning: wandb" in logs[0]
    assert len(curve(tmp_path)) == len(curve(run))
