"""A run is defined by its data, config and seed, and never by the ranks that compute it."""

import json
import signal

import pytest

from semdec.saved.checkpoint import checkpoint_steps
from tests.oracle.step import TWO_STEPS, assert_plain_gradients, plain_run
from tests.ranks import Ranks, logged_steps, train_on, training, wait_until
from tests.support import COVERING_VARIANTS, DROPOUT, assert_same_curve, curve, metrics, semdec, slow, train

LONG = {"train.steps": 24, "train.eval_every": 9, "train.eval_samples": 2}


@pytest.fixture(scope="module")
def run_with_dropout(tmp_path_factory, shards):
    return train(shards, tmp_path_factory.mktemp("dropout"), DROPOUT)


def stop_after(step, count, data, out, *overrides, rank=0, number=signal.SIGTERM):
    with training(count, data, out, *overrides) as job:
        wait_until(lambda: logged_steps(out) >= step or not job.running())
        job.signal(rank, number)
        codes, logs = job.finish()
    assert codes == [128 + number] * count, "\n".join(logs)
    assert checkpoint_steps(out)[-1] == logged_steps(out)


# Seven samples never divide evenly. At 60 tokens most samples run alone, and the ranks have unequal numbers of passes.
@pytest.mark.parametrize(("ranks", "micro_tokens"), [(2, 16384), slow(4, 60)])
def test_any_number_of_ranks_and_passes_gives_the_curve_of_one_and_of_adamw(run, shards, tmp_path, ranks, micro_tokens):
    train_on(ranks, shards, tmp_path, {"train.micro_tokens": micro_tokens})
    assert_same_curve(curve(tmp_path), curve(run))
    assert_same_curve(metrics(tmp_path), plain_run(tmp_path, shards)[0])


@pytest.mark.parametrize(("ranks", "micro_tokens"), [(1, 60), (3, 150)])
def test_so_it_does_with_dropout(run, run_with_dropout, shards, tmp_path, ranks, micro_tokens):
    train_on(ranks, shards, tmp_path, DROPOUT, {"train.micro_tokens": micro_tokens})
    assert_same_curve(curve(tmp_path), curve(run_with_dropout))
    assert metrics(tmp_path)[0]["infonce"] != pytest.approx(metrics(run)[0]["infonce"], rel=1e-2)


@pytest.mark.parametrize("variant", [*COVERING_VARIANTS[:2], *map(slow, COVERING_VARIANTS[2:])], ids=str)
def test_three_ranks_get_every_gradient_of_the_oracle(shards, tmp_path, variant):
    assert_plain_gradients(train_on(3, shards, tmp_path, TWO_STEPS, variant, {"train.micro_tokens": 120}), shards)


# By default the vector of all weights is larger than a bucket. DeepSpeed reduces one that fits by another way.
@pytest.mark.parametrize(
    ("zero", "precision", "tolerance"),
    [
        slow({"reduce_bucket_size": 16_000_000}, "fp32", 1e-4),
        slow({"reduce_bucket_size": 16_000_000}, "bf16", 5e-2),
        ({}, "bf16", 5e-2),
        slow({"overlap_comm": True, "reduce_scatter": False}, "fp32", 1e-4),
        slow({"contiguous_gradients": False}, "fp32", 1e-4),
    ],
)
def test_zeros_own_settings_do_not_change_the_run(run, shards, tmp_path, zero, precision, tolerance):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2} | zero}))
    settings = {"deepspeed": tmp_path / "ds.json", "train.precision": precision, "train.micro_tokens": 150}
    assert_same_curve(curve(train_on(3, shards, tmp_path / "run", settings)), curve(run), tolerance)


@pytest.mark.slow
def test_live_features_on_two_ranks_give_the_curve_of_one(live_shards, tmp_path):
    train(live_shards, tmp_path / "one", {"trust_remote_code": True})
    train_on(2, live_shards, tmp_path / "two", {"trust_remote_code": True})
    assert_same_curve(curve(tmp_path / "two"), curve(tmp_path / "one"))


@pytest.mark.slow
def test_eval_gives_one_result_on_any_number_of_ranks(brief_run, capsys):
    capsys.readouterr()
    semdec("eval", brief_run, "--json", "--exact_match")
    with Ranks(3, "eval", brief_run, "--json", "--exact_match") as job:
        codes, logs = job.finish()
    assert codes == [0] * 3
    three, one = json.loads(logs[0]), json.loads(capsys.readouterr().out)
    assert three.pop("intervals")["nll"] == pytest.approx(one.pop("intervals")["nll"], rel=1e-5)
    assert three == {k: v if isinstance(v, str) else pytest.approx(v, rel=1e-4, abs=1e-6) for k, v in one.items()}
    assert logs[1:] == ["", ""]


def test_a_signal_to_any_rank_stops_all_and_the_resumed_run_is_bit_identical(shards, tmp_path):
    settings = LONG | DROPOUT | {"train.batch_size": 4, "train.micro_tokens": 150}
    whole, stopped = train_on(2, shards, tmp_path / "whole", settings), tmp_path / "stopped"
    for rank, number in ((1, signal.SIGTERM), (0, signal.SIGUSR1), (1, signal.SIGINT)):
        stop_after(logged_steps(stopped) + 2, 2, shards, stopped, settings, rank=rank, number=number)
    train_on(2, shards, stopped, settings)

    assert curve(stopped) == curve(whole)
    assert (stopped / "model/model.safetensors").read_bytes() == (whole / "model/model.safetensors").read_bytes()


@pytest.mark.parametrize("head", ["tied", slow("untied")])
def test_a_run_moved_from_two_ranks_to_three_to_one_matches_one_never_moved(shards, tmp_path, head):
    moved, long = tmp_path / "moved", LONG | {"model.head": head}
    stop_after(5, 2, shards, moved, long)
    stop_after(logged_steps(moved) + 5, 3, shards, moved, long, {"train.micro_tokens": 100})
    train(shards, moved, long)

    assert_same_curve(curve(moved), curve(train(shards, tmp_path / "whole", long)))
    assert_same_curve(metrics(moved), plain_run(moved, shards)[0])
