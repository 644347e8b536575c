"""The dropout and the weight decay that a preset chooses."""

import pytest
import yaml

from tests.support import TINY, curve, flags, refusal, semdec

SIZES = {name: value for name, value in TINY.items() if name.startswith("model.") and "dropout" not in name}


def chosen(shards, out, epochs, *more, preset="small"):
    """In one step for each epoch."""
    samples = yaml.safe_load((shards / "manifest.json").read_text())["shards"]["train"]
    settings = SIZES | {"data": shards, "out": out, "train.batch_size": sum(samples.values()), "train.steps": epochs}
    semdec("train", "--config", preset, *flags(settings), "--train.precision=fp32", *more)
    config = yaml.safe_load((out / "config.yaml").read_text())
    return config["model"]["dropout"], config["train"]["weight_decay"]


@pytest.mark.parametrize(
    ("preset", "epochs", "expected"), [("small", 1, (0, 0.05)), ("base", 4, (0.1, 0.17)), ("small", 9, (0.2, 0.3))]
)
def test_they_grow_with_the_epochs_and_are_those_that_train(shards, tmp_path, preset, epochs, expected):
    assert chosen(shards, tmp_path / "chosen", epochs, preset=preset) == expected
    given = f"--model.dropout={expected[0]}", f"--train.weight_decay={expected[1]}"
    chosen(shards, tmp_path / "given", epochs, *given, preset=preset)
    assert curve(tmp_path / "chosen") == curve(tmp_path / "given")


def test_an_extension_keeps_them_a_flag_beats_them_and_fine_tuning_chooses_anew(shards, tmp_path, capsys):
    first = chosen(shards, run := tmp_path / "run", 3, "--train.weight_decay=0.5")
    assert chosen(shards, run, 8) == first == (0.06, 0.5)
    assert "--model.dropout 0.06 (not 0.2)" in refusal(capsys, chosen, shards, run, 9, "--model.dropout=0.2")
    assert chosen(shards, tmp_path / "tuned", 1, "--init_from", run) == (0, 0.05)
