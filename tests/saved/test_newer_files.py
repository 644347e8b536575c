"""A file that needs a newer release is refused with an error that names the unknown key or choice."""

import json
import shutil
from dataclasses import asdict
from unittest.mock import patch

import pytest

from semdec.saved import checkpoint
from semdec.saved.checkpoint import checkpoint_path, read_checkpoint, write_checkpoint
from tests.support import refusal, semdec, snapshot, train


def set_nested(values, path, value):
    """Set the entry of nested dicts at a dotted `path`, and return the outermost dict."""
    *outer, key = path.split(".")
    inner = values
    for name in outer:
        inner = inner[name]
    inner[key] = value
    return values


def edit_json(file, path, value):
    file.write_text(json.dumps(set_nested(json.loads(file.read_text()), path, value)))


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("adapters", [], "'adapters'"),
        ("config.model.rope", True, "'config.model.rope'"),
        ("config.model.head", "mixture", "config.model.head 'mixture'"),
        ("encoder.pooling", "max", "encoder.pooling 'max'"),
    ],
)
def test_a_model_with_an_unknown_key_or_choice_is_refused(run, tmp_path, capsys, path, value, named):
    model = shutil.copytree(run / "model", tmp_path / "model")
    edit_json(model / "config.json", path, value)
    error = refusal(capsys, semdec, "generate", model, "fox", "--trust_remote_code")
    assert named in error
    assert "Upgrade semdec" in error


def test_shards_with_an_unknown_kind_of_features_are_refused(shards, tmp_path, capsys):
    edit_json(shutil.copytree(shards, tmp_path / "shards") / "manifest.json", "b_dtype", "fp8")
    assert "b_dtype 'fp8'" in refusal(capsys, train, tmp_path / "shards", tmp_path / "run")


def test_a_checkpoint_with_an_unknown_key_is_not_taken_for_a_damaged_one(run, shards, tmp_path, capsys):
    out = shutil.copytree(run, tmp_path / "run")
    with patch.object(checkpoint, "asdict", lambda header: set_nested(asdict(header), "config.train.ema", 0.99)):
        write_checkpoint(checkpoint_path(out, 6), *read_checkpoint(checkpoint_path(run, 6)))
    before = snapshot(out)
    assert "'config.train.ema'" in refusal(capsys, train, shards, out, {"train.steps": 8})
    assert snapshot(out) == before
