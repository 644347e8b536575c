"""`--mix` and `--train.patience`."""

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
def test_a_step_has_each_share_to_a_sample_and_each_set_goes_through_its_own_order(sets, batch_size, first_step):
    sizes, weights = map(np.array, zip(*sets, strict=True))
    shares, orders = weights / weights.sum(), [Order(size, 3) for size in sizes.tolist()]
    positions = first_step * batch_size + np.arange(100 * batch_size)
    owners = np.searchsorted(sizes.cumsum(), numbers := MixedOrder(orders, shares, batch_size).at(positions), "right")
    places = MixedOrder([Counting()] * len(sets), shares, batch_size).at(positions)
    for at, order in enumerate(orders):
        counts, own = (owners == at).reshape(100, -1).sum(1), places[owners == at]
        assert np.abs(counts - batch_size * shares[at]).max() < 1
        assert abs(counts.sum() - 100 * batch_size * shares[at]) < 5
        assert np.array_equal(own, (own[:1].sum() if first_step else 0) + np.arange(len(own)))
        assert np.array_equal(numbers[owners == at] - sizes[:at].sum(), order.at(own))


class Counting:
    samples = 0

    def at(self, positions):
        return positions


@pytest.fixture(scope="module")
def more(tmp_path_factory, shards):
    folder = tmp_path_factory.mktemp("more")
    rows = write_jsonl(folder / "rows.jsonl", [{"problem": f"hen {n}", "solution": "@" * 30} for n in range(24)])
    prep("build", rows, "--like", shards, "--out", folder / "set", "--val_fraction=0.25", "--trust_remote_code")
    return folder / "set"


def test_without_a_share_an_epoch_is_both_sets_once(shards, more, tmp_path):
    samples = read_split(shards, "train") + read_split(more, "train")
    train(shards, tmp_path, {"mix": more, "train.batch_size": len(samples), "train.steps": "null", "train.epochs": 2})
    assert [line["tokens"] for line in metrics(tmp_path)] == [sum(len(s["target.npy"]) - 1 for s in samples)] * 2


def test_validation_reports_each_set_as_eval_scores_it(shards, more, tmp_path, capsys):
    train(shards, tmp_path, {"mix": f"{more}=0.25"})
    (line,), each = metrics(tmp_path, "val_nll"), [scores(capsys, tmp_path, *d)["nll"] for d in ((), ("--data", more))]
    assert [line[f"val_nll/{folder}"] for folder in (shards, more)] == pytest.approx(each)
    assert line["val_nll"] == pytest.approx(0.75 * each[0] + 0.25 * each[1])


def test_a_mixed_run_is_the_same_on_other_ranks_and_resumes_only_with_its_mixture(shards, more, tmp_path, capsys):
    settings = DROPOUT | MODERN | {"mix": f"{more}=0.3", "train.sampled_rows": 50, "train.save_every": 3}
    whole = train(shards, tmp_path / "whole", settings)
    moved = shutil.copytree(whole, tmp_path / "moved")
    (moved / "checkpoints/step-00000006.safetensors").unlink()
    for other in ({"mix": f"{more}=0.4"}, {"mix": more}):
        assert f"--mix {more}=0.3" in refusal(capsys, train, shards, moved, settings, other)
    assert_same_curve(curve(train_on(2, shards, moved, settings)), curve(whole), 1e-3)
    semdec("train", "--config", whole / "config.yaml", "--mix", f"{shutil.copytree(more, tmp_path / 'copy')}=0.3")


def test_unsuited_sets_and_bad_shares_are_refused(shards, more, live_shards, encoder, tmp_path, capsys):
    other = build(more.parent / "rows.jsonl", tmp_path / "other", encoder, "--prefix=Q: ")
    for mix, cause in (
        ([other], "another --prefix and another BPE"),
        ([live_shards], "other --features"),
        ([f"{more}=0.6", f"{more}=0.4"], "sum below 1"),
        ([f"{more}=nan"], "above 0"),
    ):
        flags = [*train_flags(shards, tmp_path / "run"), *(arg for one in mix for arg in ("--mix", one))]
        assert cause in refusal(capsys, semdec, "train", *flags)
    assert "as --mix" in refusal(capsys, semdec, "plan", "--data", more, "--data", shards)


def test_patience_ends_a_run_at_the_same_step_across_a_requeue(overfitted_run, tmp_path, capsys):
    losses = [line["val_nll"] for line in metrics(overfitted_run, "val_nll")]
    last = next(step for step in range(1, 13) if step - 1 - np.argmin(losses[:step]) == 3)
    shards, settings = overfitted_run.parent / "shards", {"train.steps": 12, "train.eval_every": 1, "train.patience": 3}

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
