"""The dropout, the weight decay and the spans that a preset chooses."""

import pytest
import yaml

from tests.support import TINY, build, curve, flags, refusal, semdec, write_jsonl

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


@pytest.mark.parametrize(("repeating", "spans"), [(2, False), (5, True)])
def test_spans_are_on_only_where_targets_repeat_their_problems_and_a_run_keeps_its_own(
    encoder, tmp_path, repeating, spans
):
    def spans_of(out, *more):
        chosen(shards, tmp_path / out, *more)
        return yaml.safe_load((tmp_path / out / "config.yaml").read_text())["model"]["spans"]

    rows = [
        {"problem": f"{n}: red fox runs", "solution": "So fox runs" if n < repeating else "So runs"} for n in range(20)
    ]
    shards = build(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "shards", encoder, "--val_fraction=0")
    assert spans_of("chosen", 1) == spans
    assert spans_of("given", 1, f"--model.spans={not spans}") == spans_of("given", 2) == (not spans)
