"""With --keep_empty, a clip whose text is empty is trained on and scored like any other."""

import math

import pytest
import soundfile

from semdec import load
from tests.as_on_a_gpu import as_on_a_gpu
from tests.media.conftest import LEARNED
from tests.media.made_up import RATE, tone, write_table
from tests.oracle.step import read_split
from tests.ranks import train_on
from tests.support import DROPOUT, assert_same_curve, curve, prep, scores, train


@pytest.fixture(scope="module")
def silent_shards(tmp_path_factory, built):
    folder = tmp_path_factory.mktemp("silent")
    for number in range(24):
        soundfile.write(folder / f"{number}.wav", tone(300, 0.2 + number / 100) * (number % 2), RATE)
    write_table(folder, [("file_name", "text"), *((f"{number}.wav", "low" * (number % 2)) for number in range(24))])
    return built(folder, folder / "shards", "wav2vec2", "--val_fraction=0.3", "--keep_empty")


def test_a_model_learns_to_answer_silence_with_nothing(silent_shards, tmp_path, capsys):
    run = train(silent_shards, tmp_path, LEARNED)
    answers = load(run, trust_remote_code=True).generate([(0 * tone(300), RATE), (tone(300), RATE)])
    assert [answer.solution for answer in answers] == ["", "low"]
    assert scores(capsys, run)["wer"] == 0


def test_a_run_is_finite_and_the_same_in_micro_batches_that_have_only_empty_solutions(silent_shards, tmp_path, capsys):
    empty = [sample for sample in read_split(silent_shards, "train") if not sample["text.json"]["solution"]]
    assert {(len(sample["target.npy"]), len(sample["y.npy"])) for sample in empty} == {(2, 1)}
    prep("verify", silent_shards)
    settings = DROPOUT | {"train.steps": 3}
    whole = train(silent_shards, tmp_path / "whole", settings)
    single = train(silent_shards, tmp_path / "single", settings, {"train.micro_tokens": 1})
    assert all(math.isfinite(value) for line in curve(whole) for value in line.values())
    assert_same_curve(curve(single), curve(whole))
    assert scores(capsys, single)["nll"] == pytest.approx(scores(capsys, whole)["nll"], rel=1e-4)


@pytest.mark.slow
def test_a_run_is_the_same_on_three_ranks_and_at_static_shapes(silent_shards, tmp_path, warnings):
    # The silent clips are nearly identical, so Adam magnifies rounding. The order of a sum moves a loss by 1e-4.
    settings = DROPOUT | {"train.batch_size": 4}
    tolerance = 1e-3
    expected = curve(train(silent_shards, tmp_path / "one", settings))
    assert_same_curve(curve(train_on(3, silent_shards, tmp_path / "three", settings)), expected, tolerance)
    for packed in (True, False):
        with as_on_a_gpu(packed):
            static = train(silent_shards, tmp_path / f"static-{packed}", settings)
        assert_same_curve(curve(static), expected, tolerance)
    assert not [line for line in warnings if "does not work" in line]
