"""A set stores several layers side by side, and a run trains on some of them."""

import json
import re
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers as T
from transformers.models.bert.modeling_bert import BertLayer

import semdec as api
from semdec.frozen import layer_choice
from semdec.shards.manifest import Manifest
from tests.as_on_a_gpu import as_on_a_gpu
from tests.oracle.step import read_split
from tests.ranks import train_on
from tests.support import (
    DROPOUT,
    assert_same_curve,
    build,
    curve,
    metrics,
    prep,
    refusal,
    scores,
    semdec,
    slow,
    train,
    train_flags,
)

WIDTH = 16


@pytest.fixture(scope="module")
def built(tmp_path_factory, source, bert, encoder):
    """Builds a set of the three-layer BERT, once for each list of flags."""
    folder = tmp_path_factory.mktemp("layers")

    def built(*flags):
        out = folder / ("set" + "".join(flags))
        common = "--val_fraction=0.25", "--max_target_tokens=40", f"--vocabulary={encoder}"
        return out if out.exists() else build(source, out, bert, *common, *flags)

    return built


@pytest.mark.parametrize(
    ("flags", "numbers"), [([], [1, 2, 3]), (["--layer=all"], [0, 1, 2, 3]), (["--layer=-1,0,3"], [0, 3])]
)
def test_stored_layers_are_the_models_hidden_states_side_by_side(built, bert, flags, numbers):
    model = T.AutoModel.from_pretrained(bert)
    prep("verify", shards := built(*flags))
    assert Manifest.read(shards).format_version == 6
    for sample in read_split(shards, "train")[::9]:
        states = model(torch.tensor(sample["source.npy"])[None], output_hidden_states=True).hidden_states
        expected = torch.cat([states[number][0] for number in numbers], 1).detach()
        np.testing.assert_allclose(sample["b.npy"], expected, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(("width", "numbers"), [(3 * WIDTH - 1, [2, 3]), (WIDTH - 1, None)])
def test_a_wider_encoder_gets_fewer_default_layers(source, bert, encoder, tmp_path, width, numbers):
    with patch.object(layer_choice, "_MAX_DEFAULT_WIDTH", width):
        layers = Manifest.read(build(source, tmp_path, bert, f"--vocabulary={encoder}")).encoder.layers
    assert (layers and layers.numbers) == numbers


def test_a_layer_that_would_overflow_fp16_is_no_default(source, bert, encoder, tmp_path):
    model = T.AutoModel.from_pretrained(bert)
    model.encoder.layer[0].output.LayerNorm.weight.data *= 1e5
    model.save_pretrained(shutil.copytree(bert, tmp_path / "large"))
    shards = build(source, tmp_path / "out", tmp_path / "large", f"--vocabulary={encoder}")
    assert Manifest.read(shards).encoder.layers.numbers == [2, 3]


@pytest.mark.parametrize(
    ("choice", "alone", "storage"),
    [
        (None, "-1", []),
        ("1", "1", ["--b_dtype=int8"]),
        ("0,2", "0,2", []),
        slow("3+1", "1,3", ["--b_dtype=int8"]),
        slow("0,2", "0,2", ["--features=none"]),
    ],
)
def test_a_run_on_some_layers_is_the_run_on_a_set_of_those_alone(built, tmp_path, capsys, choice, alone, storage):
    whole, part = built("--layer=all", *storage), built(f"--layer={alone}", *storage)
    expected = train(part, tmp_path / "part", DROPOUT, {"model.layers": "all"})
    run = train(whole, tmp_path / "whole", DROPOUT, {"model.layers": choice} if choice else {})
    assert_same_curve(curve(run), curve(expected))

    nll = scores(capsys, expected, "--trust_remote_code")["nll"]
    for model, data in ((run, whole), (run, part), (expected, whole)):
        assert scores(capsys, model, "--data", data, "--trust_remote_code")["nll"] == pytest.approx(nll, rel=1e-4)
    model, expected_model = (api.load(folder, trust_remote_code=True) for folder in (run, expected))
    score = expected_model.score("Task 1", "It is 2.")
    assert model.score("Task 1", "It is 2.") == pytest.approx(score, rel=1e-4)
    assert model.score_features("It is 2.", *model.encode("Task 1")) == pytest.approx(score, rel=1e-4)


@pytest.mark.slow
def test_a_mixture_of_some_layers_is_the_same_on_three_ranks_and_at_static_shapes(built, tmp_path):
    settings = DROPOUT | {"model.layers": "0,2", "mix": built("--layer=all", "--b_dtype=int8")}
    shards = built("--layer=all")
    expected = curve(train(shards, tmp_path / "one", settings))
    assert_same_curve(curve(train_on(3, shards, tmp_path / "three", settings)), expected)
    with as_on_a_gpu(packed=True):
        assert_same_curve(curve(train(shards, tmp_path / "static", settings)), expected)
    alone = {"model.layers": "all", "mix": built("--layer=0,2", "--b_dtype=int8")}
    losses = [line["loss"] for line in metrics(train(built("--layer=0,2"), tmp_path / "alone", settings, alone))]
    assert losses == pytest.approx([line["loss"] for line in metrics(tmp_path / "one")], rel=1e-4)


def test_a_run_keeps_its_layers_when_it_is_resumed_tuned_or_exported(built, source, tmp_path, capsys):
    shards = built("--layer=all")
    run = train(shards, tmp_path / "run", {"model.layers": "1,2", "train.save_every": 3})
    expected = curve(run)
    (run / "checkpoints/step-00000006.safetensors").unlink()
    assert curve(train(shards, run, {"model.layers": "-2,1", "train.save_every": 3})) == expected
    for other in ({"model.layers": "0,1"}, {}):
        assert "--model.layers 1,2" in refusal(capsys, train, shards, run, other)

    prep("build", source, "--like", run, "--out", tmp_path / "like", "--trust_remote_code")
    assert Manifest.read(tmp_path / "like").encoder.layers.numbers == [1, 2]
    for data in (shards, tmp_path / "like"):
        tuned = tmp_path / f"tuned-{data.name}"
        semdec("train", "--config=small", "--train.steps=1", "--data", data, "--out", tuned, "--init_from", run)
        assert json.loads((tuned / "model/config.json").read_text())["encoder"]["layers"]["numbers"] == [1, 2]

    semdec("export", run, tmp_path / "exported", "--trust_remote_code")
    score = api.load(run, trust_remote_code=True).score("Task 1", "It is 2.")
    assert api.load(tmp_path / "exported").score("Task 1", "It is 2.") == pytest.approx(score)

    other = train(shards, tmp_path / "other", {"model.layers": "0,1", "train.steps": 1})
    stray = shutil.copy(run / "checkpoints/step-00000003.safetensors", other / "checkpoints")
    assert "has no model of its run" in refusal(capsys, semdec, "generate", stray, "Task 1")


def test_a_preset_trains_on_all_stored_layers(built, tmp_path):
    api.train(config="small", data=built(), out=tmp_path, train={"steps": 1})
    assert api.load(tmp_path, trust_remote_code=True).encode("Task 1")[1][0].shape[1] == 3 * WIDTH


def test_a_model_without_data_a_stops_above_its_deepest_layer(built, tmp_path):
    run = train(built("--layer=all"), tmp_path, {"model.layers": "0,1", "model.conditioning": "b_only"})
    model = api.load(run, trust_remote_code=True)
    expected = model.score_features("It is 2.", *model.encode("Task 1"))
    assert model.score("Task 1", "It is 2.") == pytest.approx(expected)
    with patch.object(BertLayer, "forward", autospec=True, side_effect=BertLayer.forward) as forward:
        model.score("Task 1", "It is 2.")
    assert forward.call_count == 2


def test_a_layer_study_is_one_command_with_a_table_and_a_plot(built, tmp_path, capsys):
    flags = train_flags(built("--layer=all"), tmp_path, {"train.steps": 1})
    capsys.readouterr()
    semdec("ablate", *flags, "--vary", "model.layers=0,3,1+2,all", "--trust_remote_code")
    assert re.findall(r"^layer=(\S+) ", capsys.readouterr().out, re.M) == ["0", "last", "1+2", "all"]
    first_plot = re.search(r"<svg.*?</svg>", (tmp_path / "report.html").read_text(), re.S)[0]
    assert {"layer", "0", "last", "1+2", "all"} <= set(re.findall(r">([^<>]+)</text>", first_plot))


@pytest.mark.parametrize(
    ("flags", "choice", "cause"),
    [
        ([], "0", "stores only layers 1,2,3"),
        ([], "4", "the encoder has 3 layers"),
        ([], "1;2", "several such as 4,8,12"),
        (["--layer=-1"], "1,2", "stores only the last layer"),
    ],
)
def test_a_layer_that_the_set_lacks_is_refused(built, tmp_path, capsys, flags, choice, cause):
    assert cause in refusal(capsys, train, built(*flags), tmp_path, {"model.layers": choice})


def test_a_set_that_lacks_a_models_layer_is_refused(built, tmp_path, capsys):
    run = train(built("--layer=all"), tmp_path, {"model.layers": "0,1", "train.steps": 1})
    for data in (built(), built("--layer=0,2")):
        assert "another --layer" in refusal(capsys, semdec, "eval", run, "--data", data)
