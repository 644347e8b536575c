"""These tests cover training on a mixture of shard sets (`--mix`), and early stopping (`--train.patience`)."""

import shutil
import signal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from semdec.batches.order import MixedOrder, Order
from tests.oracle.step import read_split
from tests.ranks import train_on
from tests.support import (
    DROPOUT,
    MODERN,
    assert_same_curve,
    build,
    curve,
    metrics,
    prep,
    refusal,
    scores,
    semdec,
    signalled_in,
    train,
    train_flags,
    write_jsonl,
)


@given(
    st.lists(st.tuples(st.integers(1, 30), st.floats(0.001, 1)), min_size=2, max_size=6),
    st.integers(1, 70),
    st.sampled_from([0, 65500, 10**9]),
)
def test_each_set_fills_its_share_of_a_step_to_within_a_sample_and_keeps_its_order(sets, batch_size, first_step):
    sizes, weights = map(np.array, zip(*sets, strict=True))
    weights = weights / weights.sum()
    orders = [Order(size, 3) for size in sizes.tolist()]
    positions = first_step * batch_size + np.arange(100 * batch_size)
    numbers = MixedOrder(orders, weights, batch_size).sample_numbers(positions)
    set_ids = np.searchsorted(sizes.cumsum(), numbers, "right")
    positions_in_sets = MixedOrder([IdentityOrder()] * len(sets), weights, batch_size).sample_numbers(positions)
    for i, order in enumerate(orders):
        in_set = set_ids == i
        counts_per_step = in_set.reshape(100, -1).sum(1)
        assert np.abs(counts_per_step - batch_size * weights[i]).max() < 1
        assert abs(counts_per_step.sum() - 100 * batch_size * weights[i]) < 5

        set_positions = positions_in_sets[in_set]
        first_position = set_positions[0] if first_step and len(set_positions) else 0
        assert np.array_equal(set_positions, first_position + np.arange(len(set_positions)))
        assert np.array_equal(numbers[in_set] - sizes[:i].sum(), order.sample_numbers(set_positions))


class IdentityOrder:
    """An order that returns the positions it is asked for, which shows what `MixedOrder` asks of each set."""

    samples = 0

    def sample_numbers(self, positions):
        return positions


@pytest.fixture(scope="module")
def extra_set(tmp_path_factory, shards):
    folder = tmp_path_factory.mktemp("extra")
    rows = write_jsonl(folder / "rows.jsonl", [{"problem": f"hen {n}", "solution": "@" * 30} for n in range(24)])
    prep("build", rows, "--like", shards, "--out", folder / "set", "--val_fraction=0.25", "--trust_remote_code")
    return folder / "set"


def test_without_a_weight_an_epoch_is_both_sets_once(shards, extra_set, tmp_path):
    samples = read_split(shards, "train") + read_split(extra_set, "train")
    settings = {"mix": extra_set, "train.batch_size": len(samples), "train.steps": "null", "train.epochs": 2}
    train(shards, tmp_path, settings)
    epoch_tokens = sum(len(sample["target.npy"]) - 1 for sample in samples)
    assert [line["tokens"] for line in metrics(tmp_path)] == [epoch_tokens] * 2


def test_validation_reports_each_set_as_eval_scores_it(shards, extra_set, tmp_path, capsys):
    train(shards, tmp_path, {"mix": f"{extra_set}=0.25"})
    (line,) = metrics(tmp_path, "val_nll")
    main_nll = scores(capsys, tmp_path)["nll"]
    extra_nll = scores(capsys, tmp_path, "--data", extra_set)["nll"]
    assert line[f"val_nll/{shards}"] == pytest.approx(main_nll)
    assert line[f"val_nll/{extra_set}"] == pytest.approx(extra_nll)
    assert line["val_nll"] == pytest.approx(0.75 * main_nll + 0.25 * extra_nll)


def test_a_mixed_run_is_the_same_on_other_ranks_and_resumes_only_with_its_mixture(shards, extra_set, tmp_path, capsys):
    settings = DROPOUT | MODERN | {"mix": f"{extra_set}=0.3", "train.sampled_rows": 50, "train.save_every": 3}
    finished = train(shards, tmp_path / "finished", settings)
    unfinished = shutil.copytree(finished, tmp_path / "unfinished")
    (unfinished / "checkpoints/step-00000006.safetensors").unlink()
    for other_mix in ({"mix": f"{extra_set}=0.4"}, {"mix": extra_set}):
        assert f"--mix {extra_set}=0.3" in refusal(capsys, train, shards, unfinished, settings, other_mix)
    assert_same_curve(curve(train_on(2, shards, unfinished, settings)), curve(finished), 1e-3)
    copied_set = shutil.copytree(extra_set, tmp_path / "copy")
    semdec("train", "--config", finished / "config.yaml", "--mix", f"{copied_set}=0.3")


def test_incompatible_sets_and_bad_weights_are_refused(shards, extra_set, live_shards, encoder, tmp_path, capsys):
    other = build(extra_set.parent / "rows.jsonl", tmp_path / "other", encoder, "--prefix=Q: ")
    for mix, cause in (
        ([other], "another --prefix and another BPE"),
        ([live_shards], "other --features"),
        ([f"{extra_set}=0.6", f"{extra_set}=0.4"], "sum below 1"),
        ([f"{extra_set}=nan"], "above 0"),
    ):
        flags = [*train_flags(shards, tmp_path / "run"), *(part for argument in mix for part in ("--mix", argument))]
        assert cause in refusal(capsys, semdec, "train", *flags)
    assert "as --mix" in refusal(capsys, semdec, "plan", "--data", extra_set, "--data", shards)


def test_patience_ends_a_run_at_the_same_step_across_a_requeue(overfitted_run, tmp_path, capsys):
    losses = [line["val_nll"] for line in metrics(overfitted_run, "val_nll")]
    last = next(step for step in range(1, 13) if step - 1 - np.argmin(losses[:step]) == 3)
    shards = overfitted_run.parent / "shards"
    settings = {"train.steps": 12, "train.eval_every": 1, "train.patience": 3}

    with signalled_in(last - 1, signal.SIGUSR1), pytest.raises(SystemExit):
        train(shards, tmp_path / "train.seed=0", settings)
    for _ in range(2):
        semdec("ablate", *train_flags(shards, tmp_path, settings), "--vary=train.seed=0")
        assert [line["val_nll"] for line in metrics(tmp_path / "train.seed=0", "val_nll")] == losses[:last]
    assert last < 12
    assert (tmp_path / "report.html").exists()
    early = tmp_path / f"train.seed=0/checkpoints/step-{last - 1:08}.safetensors"
    capsys.readouterr()
    semdec("compare", early, tmp_path / "train.seed=0", "--out", tmp_path / "page.html")
    assert "repeat" not in capsys.readouterr().out
    assert "eval_every is 0" in refusal(capsys, train, shards, tmp_path / "never", settings, {"train.eval_every": 0})
