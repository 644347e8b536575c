"""`make test-gpu`: the GPU's path against the oracle on the CPU. It needs no network."""

import shutil
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from transformers import AutoModel

import semdec
from semdec.device.graphs import GraphRunner
from semdec.device.kernels import has_bf16
from semdec.frozen.hub import Pretrained
from semdec.frozen.loading import load_text_backbone
from semdec.frozen.vocabulary import embedding_matrix_of
from semdec.inference import graph_cache
from semdec.saved.checkpoint import checkpoint_path
from semdec.training import loop
from tests.ctc.made_up import LEARNED, build_frames, frames_of, save_language_model, sentences
from tests.oracle.step import plain_run, read_split
from tests.ranks import free_port
from tests.support import (
    BIN,
    DROPOUT,
    MODERN,
    ROOT,
    SPANS,
    assert_same_curve,
    build,
    curve,
    flags,
    make_rows,
    metrics,
    train,
    train_flags,
    write_jsonl,
)
from tests.support import semdec as command

pytestmark = pytest.mark.gpu
BF16 = 5e-2
FLASH = {"y_encoder.num_heads": 3}  # flash attention takes heads whose width is a multiple of 8
MODES = {
    "compiled": {},
    "graphs": {"train.compile": "false"},
    "eager": {"train.compile": "false", "train.graphs": "false"},
}


@pytest.fixture(autouse=True, scope="session")
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.exit("torch sees no GPU.", returncode=1)


@pytest.fixture(scope="session")
def long_shards(tmp_path_factory, encoder):
    """Past 128 tokens, torch has other attention kernels."""
    folder, rows = tmp_path_factory.mktemp("long"), make_rows(48)
    for row in rows[::3]:
        row |= {"problem": "red fox " * 90 + row["problem"], "solution": "So hen runs. " * 50 + row["solution"]}
    shards = build(write_jsonl(folder / "rows.jsonl", rows), folder / "shards", encoder, "--val_fraction=0.25")
    assert all(
        max(len(s[f"{ids}.npy"]) for s in read_split(shards, "train")) > 128 for ids in ("source", "target", "y")
    )
    return shards


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("micro_tokens", "sampled_rows"), [(16384, 0), (1200, 64)])
def test_each_execution_mode_follows_the_oracle(long_shards, tmp_path, capsys, mode, micro_tokens, sampled_rows):
    settings = {"train.micro_tokens": micro_tokens, "train.sampled_rows": sampled_rows}
    train(long_shards, tmp_path, settings, MODES[mode], FLASH)
    log = capsys.readouterr().err
    assert ("cuda, bfloat16" if has_bf16(torch.device("cuda")) else "cuda, float32") in log
    assert "does not work" not in log
    assert_same_curve(metrics(tmp_path), plain_run(tmp_path, long_shards)[0], BF16)


@pytest.mark.parametrize("mode", ["compiled", "graphs"])
@pytest.mark.parametrize("preset", ["small", "base"])
def test_a_preset_with_dropout_follows_its_eager_curve(long_shards, tmp_path, capsys, preset, mode):
    settings = {"config": preset, "data": long_shards, "train.steps": 4, "train.batch_size": 7, "model.dropout": 0.1}
    settings |= {"model.spans": "true", "train.sampled_rows": 64, "train.eval_samples": 2}
    for name in (mode, "eager"):
        command("train", *flags(settings | MODES[name] | {"out": tmp_path / name}))
    assert "does not work" not in capsys.readouterr().err
    assert not any(line["eager_steps"] for line in metrics(tmp_path / mode))
    assert_same_curve(curve(tmp_path / mode), curve(tmp_path / "eager"), BF16)


def test_launching_a_step_never_waits_for_the_gpu(long_shards, tmp_path):
    def launch(job, stop, real=loop.launch_step):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return real(job, stop)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with patch.object(loop, "launch_step", launch):
        assert len(metrics(train(long_shards, tmp_path, MODES["graphs"], FLASH, MODERN, DROPOUT))) == 6


@pytest.mark.parametrize("more", [{}, MODERN], ids=["classic", "modern"])
def test_fp32_equals_the_oracle(shards, tmp_path, more):
    train(shards, tmp_path / "run", {"train.precision": "fp32", "train.micro_tokens": 150}, more)
    assert_same_curve(metrics(tmp_path / "run"), plain_run(tmp_path / "run", shards)[0], 1e-3)


def test_live_features_follow_stored_ones(run, live_shards, tmp_path):
    train(live_shards, tmp_path, {"trust_remote_code": True, "train.micro_tokens": 150})
    assert_same_curve(curve(tmp_path), curve(run), BF16)


def test_the_doctor_finds_nothing(tmp_path):
    subprocess.run([BIN / "semdec", "doctor", "--out", tmp_path], check=True, timeout=300)


def test_a_resumed_run_gets_the_same_dropout(shards, tmp_path):
    expected = curve(train(shards, tmp_path, DROPOUT, {"train.save_every": 3}))
    checkpoint_path(tmp_path, 6).unlink()
    assert_same_curve(curve(train(shards, tmp_path, DROPOUT)), expected, 5e-3)


@pytest.mark.parametrize("more", [{}, MODERN | SPANS], ids=["classic", "modern"])
def test_replayed_answers_are_those_of_a_cpu(shards, tmp_path, warnings, more):
    run, problems = train(shards, tmp_path, MODES["eager"], more), ["red fox", "add 1 and 2", "hen " * 50]
    gpu, cpu = (semdec.load(run, trust_remote_code=True, device=device) for device in ("cuda", "cpu"))
    for options in ({}, {"beams": 3, "start": "So"}, {"temperature": 0.5, "top_p": 0.9, "seed": 0, "stop": "."}):
        ours, theirs = (model.generate(problems, max_new_tokens=40, **options) for model in (gpu, cpu))
        assert ours == theirs
    with patch.object(graph_cache, "_MAX_GRAPHS", 2):  # so that the graph of the first call outlives 40 others
        for temperature in range(1, 41):
            assert gpu.generate(problems, max_new_tokens=3) == cpu.generate(problems, max_new_tokens=3)
            gpu.generate(problems, max_new_tokens=3, temperature=temperature)
    assert "".join(gpu.stream(problems[0], max_new_tokens=9)) == str(cpu.generate(problems[0], max_new_tokens=9)[0])
    assert gpu._model.answerer(None)._graph_cache._replays
    assert not warnings


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_the_second_gpu_captures_and_replays_there(shards, tmp_path, warnings):
    run = train(shards, tmp_path, MODES["eager"])
    gpu, cpu = (semdec.load(run, trust_remote_code=True, device=device) for device in ("cuda:1", "cpu"))
    assert gpu.generate("red fox", max_new_tokens=20) == cpu.generate("red fox", max_new_tokens=20)
    assert (gpu._model.answerer(None)._graph_cache._graphs._stream.device.index, torch.cuda.current_device()) == (1, 0)
    assert gpu._model.answerer(None)._graph_cache._replays
    assert not warnings


def fail_a_capture():
    x, stream = torch.ones(4, device="cuda"), torch.cuda.current_stream()
    with pytest.raises(RuntimeError):
        GraphRunner(x.device).capture(lambda: x.sum().item())
    assert torch.cuda.current_stream() == stream
    assert (x + 1).sum().item() == 8


def test_a_capture_that_fails_leaves_the_stream_as_it_was():
    """In a process of its own, which is then unfit for another capture."""
    command = [sys.executable, "-c", "from tests.device.test_gpu import fail_a_capture; fail_a_capture()"]
    subprocess.run(command, cwd=ROOT, check=True, timeout=300)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("mode", MODES)
def test_two_gpus_follow_one(run, shards, tmp_path, capfd, mode):
    launcher = [BIN / "deepspeed", "--num_gpus=2", f"--master_port={free_port()}", "launch/train.py"]
    subprocess.run([*launcher, *train_flags(shards, tmp_path, MODES[mode])], cwd=ROOT, check=True, timeout=900)
    assert "does not work" not in capfd.readouterr().err
    assert_same_curve(curve(tmp_path), curve(run), BF16)


@pytest.mark.parametrize("mode", ["graphs", "eager"])
def test_long_sequences_never_reach_cudnn(long_shards, tmp_path, mode):
    """Its attention builds a plan for each new shape."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(long_shards, tmp_path, FLASH, MODES[mode])
    assert not [event.key for event in profile.key_averages() if "cudnn" in event.key]


def test_a_bf16_encoder_stays_so_only_where_the_gpu_has_bf16(encoder, tmp_path):
    folder = shutil.copytree(encoder, tmp_path / "encoder")
    AutoModel.from_pretrained(folder, trust_remote_code=True).bfloat16().save_pretrained(folder)
    loaded, stored = load_text_backbone(Pretrained.latest(str(folder), True), None, torch.device("cuda"))
    computed = torch.bfloat16 if has_bf16(torch.device("cuda")) else torch.float32
    assert (stored, embedding_matrix_of(loaded.model).dtype) == (torch.bfloat16, computed)


@pytest.mark.parametrize("mode", MODES)
def test_a_ctc_head_follows_the_oracle_in_each_mode(encoder, tmp_path, capsys, mode):
    texts = sentences(40)
    shards = build_frames(tmp_path / "shards", encoder, list(map(frames_of, texts)), texts)
    run = train(shards, tmp_path / "run", MODES[mode], FLASH, {"train.ctc_weight": 1, "model.ctc_stride": 2})
    assert "does not work" not in capsys.readouterr().err
    assert_same_curve(metrics(run), plain_run(run, shards)[0], BF16)


def test_the_joint_search_gives_a_cpus_answers(encoder, tmp_path):
    texts = sentences(80)
    shards = build_frames(tmp_path / "shards", encoder, list(map(frames_of, texts)), texts)
    run = train(shards, tmp_path / "run", LEARNED, MODES["graphs"], {"train.precision": "fp32", "train.steps": 40})
    save_language_model(tmp_path / "lm", encoder)
    gpu, cpu = (semdec.load(run, trust_remote_code=True, device=device) for device in ("cuda", "cpu"))
    frames = [frames_of(text, seed=1) for text in ("red fox runs", "é")]
    for options in ({}, {"lm": tmp_path / "lm"}, {"choices": ["é", "red fox"]}):
        assert gpu.decode(None, frames, **options) == cpu.decode(None, frames, **options)
    assert [word.text for word in gpu.decode(None, frames)[0].words] == ["red", "fox", "runs"]
