"""Steps at static shapes, compiled or replayed, with the host one step ahead, and a job's parity check of them."""

import gc
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch

from semdec.batches import reader, static_shapes
from semdec.batches.assignment import assign_batch
from semdec.batches.order import Order
from semdec.models.joint import JointModel
from semdec.saved.checkpoint import checkpoint_path, checkpoint_steps, read_checkpoint
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split
from semdec.training import loop
from semdec.training.execution_mode import ExecutionMode, use_persistent_compile_cache
from semdec.training.step import Objective
from tests.as_on_a_gpu import Graph, as_on_a_gpu
from tests.oracle.step import TWO_STEPS, assert_plain_gradients
from tests.ranks import training
from tests.support import (
    BIN,
    COVERING_VARIANTS,
    DROPOUT,
    MODERN,
    SPANS,
    assert_same_curve,
    build,
    curve,
    make_rows,
    metrics,
    refusal,
    signalled_in,
    slow,
    train,
    train_flags,
    write_jsonl,
)

EVERYTHING = DROPOUT | MODERN | SPANS | {"train.sampled_rows": 64, "train.micro_tokens": 400}


@contextmanager
def forward_passes():
    """Yield a list that gets, for each step, the target length of every forward pass that Python runs in it."""
    steps = []

    def record(module, inputs, outputs):
        if isinstance(module, JointModel):
            steps[-1].append(len(outputs.token_losses["ce"]))

    def launch(*args, real=loop.launch_step):
        steps.append([])
        with torch.nn.modules.module.register_module_forward_hook(record):
            return real(*args)

    with patch.object(loop, "launch_step", launch):
        yield steps


@pytest.fixture
def fast(warnings):
    """Return a `train` as on a GPU, which asserts that all steps but `eager_steps` really ran at static shapes."""

    def run(*args, eager_steps=0, replays=True, packed=True):
        with as_on_a_gpu(packed, replays), forward_passes() as steps:
            out = train(*args)
        assert not [line for line in warnings if "does not work" in line]
        assert steps
        if replays:  # a replay runs no Python
            assert sum(map(bool, steps)) == eager_steps
        else:
            assert all(steps)
            assert len({length for lengths in steps for length in lengths}) == 1
        assert sum(line["eager_steps"] for line in metrics(out)) == eager_steps
        return out

    return run


@pytest.mark.parametrize("variant", COVERING_VARIANTS, ids=str)
def test_static_shapes_give_the_oracles_loss_and_every_gradient(fast, shards, tmp_path, variant):
    options = {"packed": COVERING_VARIANTS.index(variant) % 2 == 0, "replays": False}
    assert_plain_gradients(fast(shards, tmp_path, TWO_STEPS, variant, {"train.micro_tokens": 700}, **options), shards)


@pytest.mark.parametrize(
    ("settings", "packed"),
    [(DROPOUT, True), (EVERYTHING, False), slow({"model.head": "untied", "train.precision": "bf16"}, True)],
    ids=["default", "everything", "untied in bf16"],
)
def test_replays_follow_the_eager_curve(fast, shards, tmp_path, settings, packed):
    found, expected = (
        fast(shards, tmp_path / "fast", settings, packed=packed),
        train(shards, tmp_path / "eager", settings),
    )
    assert_same_curve(curve(found), curve(expected), 5e-2 if "train.precision" in settings else 1e-4)


@pytest.mark.slow
def test_three_ranks_replay_the_curve_of_one_that_does_not(shards, tmp_path):
    with training(3, shards, tmp_path / "three", EVERYTHING, {"train.micro_tokens": 300}, prepare=as_on_a_gpu) as job:
        codes, logs = job.finish()
    assert (codes, "does not work" in logs[0]) == ([0] * 3, False), logs
    assert_same_curve(curve(tmp_path / "three"), curve(train(shards, tmp_path / "one", EVERYTHING)))


@pytest.mark.slow
def test_live_features_and_a_mixture_with_int8_are_replayed_too(fast, source, encoder, shards, live_shards, tmp_path):
    rows = write_jsonl(tmp_path / "more.jsonl", make_rows(20, seed=1))
    int8 = build(rows, tmp_path / "int8", encoder, "--like", shards, "--b_dtype=int8")
    for name, data, more in (("live", live_shards, {"trust_remote_code": True}), ("mixed", shards, {"mix": int8})):
        more |= {"train.micro_tokens": 400, "train.steps": 3}
        assert_same_curve(*(curve(way(data, tmp_path / name / way.__name__, more)) for way in (fast, train)))


def test_a_step_with_a_sample_past_the_static_shapes_runs_eagerly_even_if_it_is_the_first(
    fast, encoder, tmp_path, monkeypatch
):
    monkeypatch.setattr(static_shapes, "_OUTLIER_FREE_SHARE", 0.5)
    long = Order(24, 0).batch_numbers(1, 4)[0]
    rows = [{"problem": f"Task {n}.", "solution": f"{n} is. " * (40 if n == long else 2)} for n in range(24)]
    shards = build(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "shards", encoder, "--val_fraction=0")
    settings = {"train.batch_size": 4, "train.steps": 5}
    with patch.object(Objective, "compute_gradient", autospec=True, side_effect=Objective.compute_gradient) as gradient:
        found = curve(fast(shards, tmp_path / "fast", settings, eager_steps=1))
    assert [bool(call.args[1].static_shapes) for call in gradient.call_args_list[3:6]] == [False, True, True]
    assert [line["eager_steps"] for line in metrics(tmp_path / "fast")] == [1, 0, 0, 0, 0]
    assert_same_curve(found, curve(train(shards, tmp_path / "eager", settings)))


@pytest.mark.slow
def test_a_step_that_is_eager_on_another_rank_alone_is_counted_on_the_next_logged_line(encoder, tmp_path):
    long = Order(100, 0).batch_numbers(2, 2)[0]
    rows = [{"problem": f"Task {n}.", "solution": "It is. " * (40 if n == long else 2)} for n in range(100)]
    shards = build(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "shards", encoder, "--val_fraction=0")
    settings = {"train.batch_size": 2, "train.log_every": 3}
    with training(2, shards, tmp_path / "run", settings, prepare=with_ranks_reversed) as job:
        assert job.finish()[0] == [0, 0]
    assert [line["eager_steps"] for line in metrics(tmp_path / "run")] == [1, 0]


def with_ranks_reversed():
    """Rank 0 would get the longest sample."""
    as_on_a_gpu().enter_context(patch.object(reader, "assign_batch", lambda *args: assign_batch(*args)[::-1].copy()))


def test_the_host_launches_a_step_before_it_reads_the_last_except_at_a_save(fast, shards, tmp_path):
    def launch(job, stop, real=loop.launch_step):
        read.append(len(metrics(tmp_path)))
        return real(job, stop)

    read = []
    with patch.object(loop, "launch_step", launch):
        fast(shards, tmp_path, {"train.steps": 9, "train.save_every": 5}, replays=False)
    assert read == [0, 1, 1, 2, 3, 5, 6, 6, 7]


@pytest.mark.parametrize("step", [slow(1), 3, slow(4)])
def test_a_signal_saves_every_step_that_was_launched_and_the_run_resumes_exactly(fast, shards, tmp_path, step):
    run = partial(fast, replays=False)
    with signalled_in(step, signal.SIGUSR1), pytest.raises(SystemExit):
        run(shards, tmp_path / "stopped", DROPOUT)
    assert checkpoint_steps(tmp_path / "stopped") == [len(metrics(tmp_path / "stopped"))]
    assert checkpoint_steps(tmp_path / "stopped")[0] in (step, step + 1)
    assert curve(run(shards, tmp_path / "stopped", DROPOUT)) == curve(run(shards, tmp_path / "whole", DROPOUT))


@pytest.mark.parametrize("step", [slow(2), 3, slow(5)])
def test_just_the_steps_before_a_damaged_sample_are_taken_and_saved(fast, shards, tmp_path, capsys, step):
    copy = shutil.copytree(shards, tmp_path / "copy")
    split = Split(copy, Manifest.read(copy), "train")
    (entry,) = split.entries(Order(len(split), 0).batch_numbers(step, 7)[:1])
    with split.locate_sample(entry["number"]).local.open("r+b") as file:
        file.seek(entry["offset"])
        file.write(b"damage")
    with patch(
        "semdec.training.normalization._MEASURED_SAMPLES", 1
    ):  # as in a set so large that its start does not meet it
        assert "is damaged" in refusal(capsys, partial(fast, replays=False), copy, tmp_path / "run")
    assert checkpoint_steps(tmp_path / "run") == [step - 1]


def test_a_replayed_update_skips_a_gradient_that_is_not_finite(fast, shards, tmp_path):
    def gradient(self, batch, *args, real=Objective.compute_gradient):
        found, losses = real(self, batch, *args)
        return found * (torch.nan if batch.step == 3 else 1), losses

    with patch.object(Objective, "compute_gradient", gradient):
        found, expected = fast(shards, tmp_path / "fast", MODERN), train(shards, tmp_path / "eager", MODERN)
    assert read_checkpoint(checkpoint_path(found, 6))[0].progress.skipped == 1
    assert_same_curve(curve(found), curve(expected))


def spoil_replays(how):
    """On the last rank."""

    def replay(graph, real=Graph.replay):
        if torch.distributed.get_rank() < torch.distributed.get_world_size() - 1:
            return real(graph)
        if how == "memory":
            raise torch.OutOfMemoryError("CUDA out of memory")
        graph.operations = [op for op in graph.operations if how not in op[0].__name__]
        return real(graph)

    changes = as_on_a_gpu()
    changes.enter_context(patch.object(Graph, "replay", replay))
    return changes


@pytest.mark.parametrize(("how", "cause"), [("add_", "its gradient differs"), slow("adamw", "its update differs")])
def test_a_wrong_replay_is_found_and_the_check_leaves_no_trace(run, shards, tmp_path, warnings, how, cause):
    with spoil_replays(how):
        train(shards, tmp_path, {"train.save_every": 2})
    assert [(cause in line, "Going on eagerly" in line) for line in warnings if "not work" in line] == [(True, True)]
    assert_same_curve(curve(tmp_path), curve(run), 1e-5)


def test_after_a_capture_that_fails_no_other_is_tried(run, shards, tmp_path, warnings):
    with (
        as_on_a_gpu(),
        patch.object(ExecutionMode, "from_config", lambda *_: ExecutionMode(uses_compiler=True, uses_graphs=True)),
        patch.object(torch, "compile", lambda function, **_: function),
        patch.object(torch.cuda, "graph", side_effect=RuntimeError("capture was invalidated")) as capture,
    ):
        train(shards, tmp_path)
    assert (capture.call_count, gc.isenabled()) == (1, True)
    assert ["Going on eagerly" in line for line in warnings if "not work" in line] == [True]
    assert_same_curve(curve(tmp_path), curve(run), 1e-5)


def test_a_mode_that_fails_on_one_rank_is_given_up_on_all(run, shards, tmp_path):
    with training(2, shards, tmp_path, prepare=partial(spoil_replays, "memory")) as job:
        assert "does not work on rank 1: the GPU ran out of memory. Going on eagerly" in job.finish()[1][0]
    assert_same_curve(curve(tmp_path), curve(run))


@pytest.mark.parametrize(
    ("settings", "backend"),
    [
        slow(DROPOUT | {"train.micro_tokens": 400}, "eager"),
        pytest.param(EVERYTHING | {"train.infonce_weight": 0}, "inductor", marks=pytest.mark.compiler),
    ],
    ids=["default", "everything"],
)
def test_the_whole_loss_is_compiled_once_and_follows_the_eager_curve(shards, tmp_path, warnings, settings, backend):
    settings = settings | {"model.num_decoder_layers": 1, "y_encoder.num_blocks": 1}

    def launch(*args, real=loop.launch_step):
        with torch.compiler.set_stance("fail_on_recompile"):
            return real(*args)

    with (
        patch.object(loop, "launch_step", launch),
        patch.object(torch, "compile", side_effect=partial(torch.compile, backend=backend)) as compile,
    ):
        train(shards, tmp_path / "compiled", settings, {"train.compile": "true"})
    assert compile.call_args.kwargs["fullgraph"]
    assert not [line for line in warnings if "does not work" in line]
    assert_same_curve(curve(tmp_path / "compiled"), curve(train(shards, tmp_path / "eager", settings)))


@pytest.mark.compiler
def test_a_missing_compiler_costs_one_line_and_not_the_run(shards, tmp_path):
    env, small = (
        os.environ | {"CXX": "no-such-compiler", "XDG_CACHE_HOME": str(tmp_path)},
        {"train.infonce_weight": 0, "model.num_decoder_layers": 1},
    )
    del env["TORCHINDUCTOR_CACHE_DIR"]
    command = [BIN / "semdec", "train", *train_flags(shards, tmp_path / "run", small, {"train.compile": "true"})]
    log = subprocess.run(command, env=env, capture_output=True, text=True, check=True).stderr
    assert log.count("warning: a step with compiled code does not work") == 1
    assert len([line for line in log.splitlines() if not line.startswith("  ")]) < 12  # without the answers
    assert curve(tmp_path / "run") == curve(train(shards, tmp_path / "eager", small))


def test_compiled_code_is_kept_in_the_users_cache_unless_they_chose_a_folder(tmp_path):
    with patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path), TORCHINDUCTOR_CACHE_DIR="/chosen"):
        use_persistent_compile_cache()
        assert os.environ.pop("TORCHINDUCTOR_CACHE_DIR") == "/chosen"
        use_persistent_compile_cache()
        assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "semdec/compiled")
