"""Settings are validated alike whether they come from flags, from a stored record or from Python."""

import json
import math
import pickle
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch

from data_prep.config import BuildConfig
from semdec.errors import SemdecError
from semdec.settings.commands import ClusterConfig
from semdec.settings.decoding import Decoding
from semdec.settings.flags import from_flags
from semdec.settings.run import Config, ModelConfig, TrainConfig
from semdec.settings.schema import from_record, to_record


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("steps", 0, "--train.steps is 0.\nIt must be greater than or equal to 1."),
        ("seed", 2**32, "--train.seed is 4294967296.\nIt must be less than 4294967296."),
        ("lr", -0.5, "--train.lr is -0.5.\nIt must be greater than or equal to 0."),
        ("lr", math.nan, "--train.lr is nan.\nIt must be a finite number."),
        ("timeout", math.inf, "--train.timeout is inf.\nIt must be a finite number."),
    ],
)
def test_a_number_out_of_range_gets_the_same_error_from_a_flag_and_from_python(name, value, message):
    for make in (
        lambda: from_flags(Config, {f"train.{name}": str(value)}),
        lambda: TrainConfig(**{name: value}),
        lambda: replace(TrainConfig(), **{name: value}),
    ):
        with pytest.raises(SemdecError) as refusal:
            make()
        assert str(refusal.value) == message


@pytest.mark.parametrize(
    ("cls", "prefix", "name", "value"),
    [
        (ClusterConfig, "cluster.", "cluster.nodes", "0"),
        (Config, "", "mix", ["a", {}]),
        (BuildConfig, "", "val", []),
        (BuildConfig, "", "worker", "1"),
        (BuildConfig, "", "columns.problem", []),
    ],
)
def test_an_error_names_the_whole_flag(cls, prefix, name, value):
    with pytest.raises(SemdecError, match=f"^--{name} is"):
        from_flags(cls, {name: value}, prefix)


def test_a_flag_makes_a_float_of_an_integer_but_a_default_and_a_constructor_do_not():
    config = from_flags(Config, {"train.lr": "1", "model.dropout": 0})
    numbers = [config.train.lr, config.model.dropout, config.train.epochs, ModelConfig(dropout=0).dropout]
    assert json.dumps(numbers) == "[1.0, 0.0, 3, 0]"


@pytest.mark.parametrize("number", [0, 0.0])
def test_a_stored_record_is_read_back_to_the_same_json(number):
    record = to_record(Config(train=TrainConfig(weight_decay=number), model=ModelConfig(dropout=number, pace=number)))
    assert json.dumps(to_record(from_record(Config, record, "file"))) == json.dumps(record)


def test_a_stored_record_with_a_bad_value_is_damaged_unless_it_also_has_an_unknown_key():
    with pytest.raises(ValueError, match=r"'train\.steps'"):
        from_record(Config, {"train": {"steps": [1]}}, "file")
    with pytest.raises(SemdecError, match=r"file has the key 'model\.rope'"):
        from_record(Config, {"train": {"steps": [1]}, "model": {"rope": True}}, "file")


def test_decoding_turns_numpy_and_torch_scalars_into_python_numbers():
    decoding = Decoding(np.int32(5), torch.tensor(2), np.float32(0.5), np.uint64(2**64 - 1), 1.0, torch.tensor(3))
    assert json.dumps(list(asdict(decoding).values())) == f"[5, 2.0, 0.5, {2**64 - 1}, 1, 3]"


@pytest.mark.parametrize("name", ["max_new_tokens", "temperature", "top_p", "seed", "beams", "num_answers"])
@pytest.mark.parametrize("value", [True, np.True_, "1", math.nan, math.inf, 1e50j, torch.ones(2)], ids=repr)
def test_decoding_refuses_what_is_not_a_finite_number(name, value):
    with pytest.raises(SemdecError, match=f"^{name} is"):
        Decoding(**{name: value})


@pytest.mark.parametrize("settings", [from_flags(Config, {"train.steps": "5"}), Decoding(beams=2)])
def test_settings_survive_pickling(settings):
    assert pickle.loads(pickle.dumps(settings)) == settings
