"""A new run chooses a preset's automatic settings, and a resumed run keeps them."""

from unittest.mock import patch

import pytest
import yaml

from semdec.batches import auto_settings
from tests.support import TINY, build, curve, flags, refusal, semdec, write_jsonl

SIZES = {name: value for name, value in TINY.items() if name.startswith("model.") and "dropout" not in name}


def train_preset(shards, out, epochs, *more, preset="small"):
    """Train for one step per epoch, and return the dropout and the weight decay that the run recorded."""
    samples = yaml.safe_load((shards / "manifest.json").read_text())["shards"]["train"]
    settings = SIZES | {"data": shards, "out": out, "train.batch_size": sum(samples.values()), "train.steps": epochs}
    semdec("train", "--config", preset, *flags(settings), "--train.precision=fp32", *more)
    config = yaml.safe_load((out / "config.yaml").read_text())
    return config["model"]["dropout"], config["train"]["weight_decay"]


@pytest.mark.parametrize(
    ("preset", "epochs", "expected"), [("small", 1, (0, 0.05)), ("base", 4, (0.1, 0.17)), ("small", 9, (0.2, 0.3))]
)
def test_dropout_and_weight_decay_grow_with_the_epochs_and_are_used_in_training(
    shards, tmp_path, preset, epochs, expected
):
    assert train_preset(shards, tmp_path / "chosen", epochs, preset=preset) == expected
    given = f"--model.dropout={expected[0]}", f"--train.weight_decay={expected[1]}"
    train_preset(shards, tmp_path / "given", epochs, *given, preset=preset)
    assert curve(tmp_path / "chosen") == curve(tmp_path / "given")


def test_an_extended_run_keeps_its_dropout_and_weight_decay_and_fine_tuning_chooses_new_ones(shards, tmp_path, capsys):
    run = tmp_path / "run"
    first = train_preset(shards, run, 3, "--train.weight_decay=0.5")
    assert train_preset(shards, run, 8) == first == (0.06, 0.5)
    assert "--model.dropout 0.06 (not 0.2)" in refusal(capsys, train_preset, shards, run, 9, "--model.dropout=0.2")
    assert train_preset(shards, tmp_path / "tuned", 1, "--init_from", run) == (0, 0.05)


@pytest.mark.parametrize(("repeating", "spans"), [(2, False), (5, True)])
def test_spans_are_on_only_where_targets_repeat_their_problems_and_a_resumed_run_keeps_its_choice(
    encoder, tmp_path, repeating, spans
):
    def spans_of(out, *more):
        train_preset(shards, tmp_path / out, *more)
        return yaml.safe_load((tmp_path / out / "config.yaml").read_text())["model"]["spans"]

    rows = [
        {"problem": f"{n}: red fox runs", "solution": "So fox runs" if n < repeating else "So runs"} for n in range(20)
    ]
    shards = build(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "shards", encoder, "--val_fraction=0")
    assert spans_of("chosen", 1) == spans
    assert spans_of("given", 1, f"--model.spans={not spans}") == spans_of("given", 2) == (not spans)


def test_a_resumed_run_loads_its_batch_size_and_spans_and_does_not_measure_them_again(shards, tmp_path):
    def train_to(steps):
        train_preset(shards, tmp_path, steps, "--train.batch_size=0")
        config = yaml.safe_load((tmp_path / "config.yaml").read_text())
        return config["train"]["batch_size"], config["model"]["spans"]

    batch_size, spans = train_to(1)
    assert batch_size > 0
    assert spans is not None
    with (
        patch.object(auto_settings, "_choose_batch_size", side_effect=AssertionError),
        patch.object(auto_settings, "_targets_copy_spans", side_effect=AssertionError),
    ):
        assert train_to(2) == (batch_size, spans)
