"""Files in every earlier format still load. The stored files are never rewritten: a new format adds a new folder."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from semdec import load
from semdec.saved.model_folder import ModelFolder
from tests.support import assert_same_curve, curve, metrics, prep, refusal, scores, semdec

STORED = Path(__file__).with_name("format1")
EXPECTED = json.loads((STORED / "expected.json").read_text())
CHECKPOINT = Path("run/checkpoints/step-00000090.safetensors")


@pytest.fixture(autouse=True)
def work_in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


@pytest.mark.parametrize("shards", ["shards", "shards-int8", "shards-live"])
def test_a_shard_set_passes_verification_and_gives_its_recorded_loss(shards, capsys):
    shutil.copytree("encoder", f"{shards}/encoder")
    prep("verify", shards)
    assert "is whole: 8 samples" in capsys.readouterr().out
    assert scores(capsys, "run", "--data", shards)["nll"] == pytest.approx(EXPECTED["run"]["nll"], rel=3e-3)


def test_a_checkpoint_resumes_to_its_recorded_curve_and_weights(capsys):
    semdec("train", "--config", "run/config.yaml")
    assert "after step 90" in capsys.readouterr().err
    assert metrics(Path("run"))[-1]["step"] == 93
    assert_same_curve(curve(Path("run")), curve(STORED / "run"))
    weights = load_file("run/model/model.safetensors")
    for name, expected in load_file(STORED / "run/model/model.safetensors").items():
        # The gradient of attention's key bias is pure rounding error, which Adam scales up to a full-size update.
        if "in_proj_bias" not in name:
            torch.testing.assert_close(weights[name], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "folder"), [("run", "run/model"), ("untied", "untied")])
def test_a_model_folder_gives_its_recorded_scores_and_answers(name, folder, capsys):
    shutil.copytree("encoder", f"{folder}/encoder")
    answers = load(folder).generate(EXPECTED["problems"], max_new_tokens=16)
    assert [str(answer) for answer in answers] == EXPECTED[name]["answers"]
    assert scores(capsys, folder)["nll"] == pytest.approx(EXPECTED[name]["nll"], rel=1e-4)


def test_a_resumed_run_keeps_its_order_and_its_head_through_later_checkpoints(capsys):
    semdec("train", "--config", "run/config.yaml", "--train.save_every=1")
    Path("run/checkpoints/step-00000093.safetensors").unlink()
    semdec("train", "--config", "run/config.yaml")
    assert "after step 92" in capsys.readouterr().err
    assert_same_curve(curve(Path("run")), curve(STORED / "run"))
    lowest = min(line["val_nll"] for line in metrics(Path("run"), "val_nll"))
    for best in (["run", "--best"], ["run/model-best"]):
        assert scores(capsys, *best)["nll"] == pytest.approx(lowest, rel=1e-4)


def test_a_checkpoint_of_format_2_resumes_with_its_order_and_its_dropout():
    shutil.copytree(STORED.with_name("format2"), "new")
    semdec("train", "--config", "new/config.yaml")
    assert_same_curve(curve(Path("new")), curve(STORED.with_name("format2")))


def test_format_3_keeps_its_fp32_features_its_feature_norms_and_its_short_warm_up(capsys, monkeypatch):
    stored = STORED.with_name("format3")
    monkeypatch.chdir(shutil.copytree(stored, "new"))
    prep("verify", "shards")
    assert scores(capsys, "run")["nll"] == pytest.approx(metrics(stored / "run", "val_nll")[0]["val_nll"], rel=1e-3)
    shutil.rmtree("run/model")
    semdec("train", "--config", "run/config.yaml")
    assert "after step 1" in capsys.readouterr().err
    assert_same_curve(curve(Path("run")), curve(stored / "run"))


def test_a_copy_head_without_spans_gives_its_answers_and_resumes_under_its_preset(capsys):
    """copying/ is a run of `--config small` at step 22 of 24, from before that preset had spans or dropout."""
    stored = STORED.with_name("copying")
    shutil.copytree(stored, "new")
    shutil.copytree("encoder", "new/model/encoder")
    expected = json.loads((stored / "expected.json").read_text())
    answers = load("new/model").generate(EXPECTED["problems"], max_new_tokens=16)
    assert [str(answer) for answer in answers] == expected["answers"]
    assert load("new/model").score(EXPECTED["problems"], EXPECTED["problems"]) == pytest.approx(expected["scores"])

    semdec("train", "--data=shards", "--out=tuned", "--init_from=new/model", "--config=small", "--train.steps=1")
    assert "with new" not in capsys.readouterr().err
    semdec("train", "--data=shards", "--out=new", *expected["flags"])
    assert "after step 22" in capsys.readouterr().err
    assert_same_curve(curve(Path("new")), curve(stored), 1e-3)


def test_format_4_keeps_its_retokenized_sources_and_its_match_features(capsys, monkeypatch):
    stored = STORED.with_name("format4")
    monkeypatch.chdir(shutil.copytree(stored, "new"))
    prep("verify", "shards")
    expected = metrics(stored / "run", "val_nll")[-1]["val_nll"]
    assert scores(capsys, "run/model", "--data=shards")["nll"] == pytest.approx(expected, rel=1e-4)


def test_format_5_keeps_its_files_its_columns_and_its_exported_encoder(capsys, monkeypatch):
    stored = STORED.with_name("format5")
    monkeypatch.chdir(shutil.copytree(stored, "new"))
    prep("verify", "shards")
    expected = json.loads((stored / "expected.json").read_text())
    groups = scores(capsys, "exported", "--data=shards", "--by=speaker")["groups"]
    assert {name: group["nll"] for name, group in groups.items()} == pytest.approx(expected["groups"], rel=1e-4)
    assert load("exported").score(["0.wav"], ["low"]) == pytest.approx(expected["scores"], rel=1e-3)


def test_format_6_keeps_its_layers_its_shared_features_and_its_window(capsys, monkeypatch):
    stored = STORED.with_name("format6")
    monkeypatch.chdir(shutil.copytree(stored, "new"))
    prep("verify", "shards")
    expected = json.loads((stored / "expected.json").read_text())
    assert scores(capsys, "exported", "--data=shards")["nll"] == pytest.approx(expected["nll"], rel=1e-4)
    assert load("exported").score(["0.wav"], ["low"]) == pytest.approx(expected["scores"], rel=1e-3)


def test_an_old_model_finds_its_shards_at_the_absolute_path_that_it_stores(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))  # Other tests have cached paths of the same shards.
    moved_shards = Path("shards").rename("moved").absolute()
    config_file = Path("run/model/config.json")
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | {"shards": str(moved_shards)}))
    assert list(ModelFolder(Path("run")).find_shard_sets()) == [str(moved_shards)]


def test_a_model_whose_encoder_has_moved_says_where_to_put_it(capsys):
    assert "or in untied/encoder" in refusal(capsys, semdec, "generate", "untied", "a problem")
    shutil.copytree("encoder", "untied/encoder")
    shutil.copy("untied/model.safetensors", "untied/encoder")
    assert "is not the one" in refusal(capsys, semdec, "generate", "untied", "a problem")


@pytest.mark.parametrize("file", ["shards/manifest.json", "run/model/config.json"])
def test_newer_shards_and_models_are_refused(file, capsys):
    Path(file).write_text('{"format_version": 7}')
    error = refusal(capsys, semdec, "eval", "run")
    assert "has format version 7" in error
    assert "Upgrade semdec" in error


def test_a_newer_checkpoint_is_refused_and_not_taken_for_damage(capsys):
    with safe_open(STORED / CHECKPOINT, "pt") as file:
        metadata = file.metadata() | {"format_version": "4"}
    newer = CHECKPOINT.with_name("step-00000091.safetensors")
    save_file(load_file(STORED / CHECKPOINT), newer, metadata)
    assert "Upgrade semdec" in refusal(capsys, semdec, "train", "--config", "run/config.yaml")
    assert newer.exists()
