"""A sample whose solution is empty, such as a clip of silence, is trained on and scored like any other."""

import math
from dataclasses import replace

import pytest
import torch

from data_prep.sample_maker import SampleMaker
from semdec.models.y_encoder import YEncoder
from tests.as_on_a_gpu import as_on_a_gpu
from tests.oracle.step import read_split
from tests.ranks import train_on
from tests.support import DROPOUT, assert_same_curve, build, curve, make_rows, prep, scores, train, write_jsonl


@pytest.fixture(scope="module")
def silent_shards(tmp_path_factory, encoder):
    def tokenize(self, splits, rows, counts, real=SampleMaker.tokenize):
        for index in range(0, len(rows := list(rows)), 2):
            rows[index] = replace(rows[index], text=replace(rows[index].text, thinking="", solution=""))
        return real(self, splits, rows, counts)

    folder = tmp_path_factory.mktemp("silent")
    source = write_jsonl(folder / "rows.jsonl", make_rows(24))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SampleMaker, "tokenize", tokenize)
        return build(source, folder / "shards", encoder, "--val_fraction=0.3", "--max_target_tokens=40")


def test_an_empty_text_has_one_embedding_in_any_batch_and_every_parameter_gets_a_gradient():
    model = YEncoder(hidden_dim=8, embed_dim=4, num_heads=2, num_blocks=1, dropout=0)
    ids = torch.tensor([[0, 0], [5, 6], [0, 0]])
    mixed, alone = model(ids, ids > 0), model(ids[::2], ids[::2] > 0)
    torch.testing.assert_close(alone, mixed[::2])
    torch.testing.assert_close(mixed[1:2], model(ids[1:2]))
    alone.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_run_is_finite_and_the_same_in_micro_batches_that_have_only_empty_solutions(silent_shards, tmp_path, capsys):
    empty = [sample for sample in read_split(silent_shards, "train") if not sample["text.json"]["solution"]]
    assert {(len(sample["target.npy"]), len(sample["y.npy"])) for sample in empty} == {(2, 0)}
    prep("verify", silent_shards)
    settings = DROPOUT | {"train.steps": 3}
    whole = train(silent_shards, tmp_path / "whole", settings)
    single = train(silent_shards, tmp_path / "single", settings, {"train.micro_tokens": 1})
    assert all(math.isfinite(value) for line in curve(whole) for value in line.values())
    assert_same_curve(curve(single), curve(whole))
    assert scores(capsys, single)["nll"] == pytest.approx(scores(capsys, whole)["nll"], rel=1e-4)


@pytest.mark.slow
def test_a_run_is_the_same_on_three_ranks_and_at_static_shapes(silent_shards, tmp_path, warnings):
    settings = DROPOUT | {"train.batch_size": 4, "model.head": "copy"}
    expected = curve(train(silent_shards, tmp_path / "one", settings))
    assert_same_curve(curve(train_on(3, silent_shards, tmp_path / "three", settings)), expected)
    for packed in (True, False):
        with as_on_a_gpu(packed):
            assert_same_curve(curve(train(silent_shards, tmp_path / f"static-{packed}", settings)), expected)
    assert not [line for line in warnings if "does not work" in line]
