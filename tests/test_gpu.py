"""`make test-gpu`: the GPU's path against the oracle on the CPU. It needs no network."""

import shutil
import subprocess

import pytest
import torch
from transformers import AutoModel

import semdec
from semdec.frozen.hub import Pretrained
from semdec.frozen.vocabulary import table_of
from semdec.kernels import has_bf16
from semdec.saved.checkpoint import checkpoint_path
from tests.oracle import plain_run
from tests.ranks import free_port
from tests.support import BIN, DROPOUT, MODERN, ROOT, assert_same_curve, curve, metrics, train, train_flags

pytestmark = pytest.mark.gpu
BF16 = 5e-2


@pytest.fixture(autouse=True, scope="session")
def _needs_a_gpu():
    if not torch.cuda.is_available():
        pytest.exit("torch sees no GPU.", returncode=1)


@pytest.mark.parametrize("compiled", ["true", "false"])
@pytest.mark.parametrize("micro_tokens", [16384, 150])
@pytest.mark.parametrize("sampled_rows", [0, 64])
def test_the_fast_paths_run_and_follow_the_oracle(shards, tmp_path, capsys, compiled, micro_tokens, sampled_rows):
    settings = {"train.compile": compiled, "train.micro_tokens": micro_tokens, "train.sampled_rows": sampled_rows}
    train(shards, tmp_path, settings, {"y_encoder.num_heads": 3})  # flash attention takes heads in multiples of 8
    log = capsys.readouterr().err
    assert ("cuda, bfloat16" if has_bf16(torch.device("cuda")) else "cuda, float32") in log
    assert "does not work here" not in log
    assert_same_curve(metrics(tmp_path), plain_run(tmp_path, shards)[0], BF16)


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


def test_greedy_answers_are_those_of_a_cpu(run):
    gpu, cpu = (semdec.load(run, trust_remote_code=True, device=device) for device in ("cuda", "cpu"))
    assert gpu.generate(["red fox", "add 1 and 2"], max_new_tokens=8) == cpu.generate(
        ["red fox", "add 1 and 2"], max_new_tokens=8
    )


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_follow_one(run, shards, tmp_path):
    launcher = [BIN / "deepspeed", "--num_gpus=2", f"--master_port={free_port()}", "launch/train.py"]
    subprocess.run([*launcher, *train_flags(shards, tmp_path)], cwd=ROOT, check=True, timeout=300)
    assert_same_curve(curve(tmp_path), curve(run), BF16)


def test_long_sequences_never_reach_cudnn(shards, tmp_path):
    """Its attention builds a plan for each new shape."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(shards, tmp_path, {"y_encoder.num_heads": 3, "train.compile": "false"})
    assert not [event.key for event in profile.key_averages() if "cudnn" in event.key]


def test_a_bf16_encoder_stays_so_only_where_the_gpu_has_bf16(encoder, tmp_path):
    folder = shutil.copytree(encoder, tmp_path / "encoder")
    AutoModel.from_pretrained(folder, trust_remote_code=True).bfloat16().save_pretrained(folder)
    loaded, stored = Pretrained.find(str(folder), None, True).encoder(None, torch.device("cuda"))
    computed = torch.bfloat16 if has_bf16(torch.device("cuda")) else torch.float32
    assert (stored, table_of(loaded.model).dtype) == (torch.bfloat16, computed)
