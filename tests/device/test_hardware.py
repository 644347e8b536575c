"""What a run does about the machine that it finds: its kernels, its precision, and devices that do not work."""

import json
import os
import resource
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from semdec import SemdecError, YEncoder, load
from semdec.cluster import devices, process_group
from semdec.device import kernels
from semdec.device.kernels import fast_kernels, without_cudnn_attention
from semdec.frozen.text_backbone import TextBackbone
from semdec.models.head import Head
from semdec.training import ds_config
from tests.counting import Operations
from tests.ranks import Ranks, training
from tests.support import assert_same_curve, curve, refusal, semdec, train

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


def onednn_for_every_product():
    return patch.multiple(kernels, prefers_onednn=lambda _=False: True, _MIN_ONEDNN_MULTIPLICATIONS=0)


@needs_onednn
@given(st.lists(st.integers(1, 9), min_size=3, max_size=4), st.sampled_from(["bias", "no bias", "addmm"]))
def test_onednn_gives_the_outputs_and_gradients_of_torchs_own_product(sizes, kind):
    torch.manual_seed(0)
    *rows, inner, outer = sizes[-3:] if kind == "addmm" else sizes
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((*rows, inner), (outer, inner), outer)]
    inputs = inputs[: 2 + (kind != "no bias")]

    def results():
        out = torch.addmm(inputs[2], inputs[0], inputs[1].T) if kind == "addmm" else F.linear(*inputs)
        return out, *torch.autograd.grad(out, inputs, out.detach().sin())

    with onednn_for_every_product(), Operations() as seen, fast_kernels():
        ours = results()
    assert seen.counts[torch.ops.mkldnn._linear_pointwise.default] == 3
    torch.testing.assert_close(ours, results(), rtol=1e-4, atol=1e-4)


@needs_onednn
def test_a_run_through_onednn_has_the_same_curve_and_leaves_it_no_linear_layer(run, live_shards, tmp_path):
    with onednn_for_every_product(), Operations() as seen:
        train(live_shards, tmp_path, {"trust_remote_code": True})
    assert_same_curve(curve(tmp_path), curve(run), 5e-3)
    assert seen.counts[torch.ops.aten.mm.default] + seen.counts[torch.ops.aten.addmm.default] == 0


@pytest.mark.parametrize("callers_choice", [True, False])
def test_cudnn_attention_stays_off_until_the_last_thread_is_done(request, callers_choice):
    request.addfinalizer(lambda: torch.backends.cuda.enable_cudnn_sdp(True))
    torch.backends.cuda.enable_cudnn_sdp(callers_choice)
    first, second = without_cudnn_attention(), without_cudnn_attention()  # they overlap, as those of two threads may
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    second.__exit__(None, None, None)
    assert torch.backends.cuda.cudnn_sdp_enabled() == callers_choice


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_a_loaded_model_that_runs_out_of_memory_says_what_to_lower(run, error):
    model = load(run, trust_remote_code=True)
    in_the_encoder = [model.encode, model.embed_problems, model.generate, lambda text: list(model.stream(text))]
    cases = [(TextBackbone, "encode_padded", call) for call in in_the_encoder]
    cases += [(Head, "logits", lambda text: model.score(text, text)), (YEncoder, "embed_packed", model.embed_solutions)]
    for owner, name, call in cases:
        with patch.object(owner, name, side_effect=error), pytest.raises(SemdecError, match=r"memory.\n.*batch_size"):
            call("red fox")


def only_rank_0_has_bf16():
    ds_config.has_bf16 = lambda _: os.environ["RANK"] == "0"


@pytest.mark.slow
def test_a_cpu_with_bf16_is_told_of_it_once_and_only_if_all_ranks_have_it(shards, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(ds_config, "has_bf16", lambda _: True)
    for precision, hints, dtype in (("auto", 1, "float32"), ("bf16", 0, "bfloat16"), ("fastest", 0, "bfloat16")):
        train(shards, tmp_path / precision, {"train.precision": precision, "train.steps": 1})
        log = capsys.readouterr().err
        assert (log.count("pass --train.precision bf16"), f"cpu, {dtype}" in log) == (hints, True)
        assert "warning" not in log.lower()
    with training(2, shards, tmp_path / "two", {"train.precision": "bf16"}, prepare=only_rank_0_has_bf16) as job:
        assert "not every rank's CPU has bf16" in job.finish()[1][0]


def test_a_deepspeed_file_that_contradicts_the_precision_is_refused(shards, tmp_path, capsys):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}, "bf16": {"enabled": True}}))
    error = refusal(
        capsys, train, shards, tmp_path / "run", {"deepspeed": tmp_path / "ds.json", "train.precision": "fp32"}
    )
    assert "bf16.enabled true, but the run has --train.precision fp32" in error


@pytest.mark.parametrize(
    ("env", "has_file", "warned"),
    [
        ({}, True, True),
        ({}, False, False),
        ({"CUDA_VISIBLE_DEVICES": ""}, True, False),
        ({"SLURM_JOB_ID": "1", "SLURM_GPUS_ON_NODE": "8"}, False, True),
        ({"SLURM_JOB_ID": "1"}, True, False),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_not_passed_over_in_silence(
    tmp_path, monkeypatch, warnings, env, has_file, warned
):
    (tmp_path / ("nvidia0" if has_file else "nvidiactl")).touch()
    monkeypatch.setattr(devices, "_DEVICE_FOLDER", tmp_path)
    assert not torch.cuda.is_available()
    with patch.dict(os.environ, env, clear=True):
        assert devices.local_device().type == "cpu"
    assert ["update the driver" in line for line in warnings] == [True] * warned


def test_a_gpu_is_not_looked_for_with_the_check_that_an_old_driver_passes(monkeypatch):
    monkeypatch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # as DeepSpeed's launcher leaves it
    with patch.multiple(torch.cuda, _is_compiled=lambda: True, device_count=lambda: 8):
        monkeypatch.setattr(torch._C, "_cuda_getDeviceCount", lambda: 0, raising=False)
        assert torch.cuda.is_available()
        assert devices.local_device().type == "cpu"


def test_under_open_mpi_a_rank_that_sees_one_gpu_takes_it_and_deepspeed_finds_no_contradiction():
    env = {
        f"OMPI_COMM_WORLD_{name}": n
        for name, n in {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "3", "LOCAL_SIZE": "4"}.items()
    }
    with (
        patch.dict(os.environ, env),
        patch.multiple(process_group, has_gpu=lambda: True, local_device=lambda index: torch.device("cuda", index)),
        patch.multiple(torch.cuda, device_count=lambda: 1, set_device=lambda _: None),
        patch.object(process_group.log, "setLevel"),
    ):
        found = process_group.find_world()
        assert (found.device.index, os.environ["LOCAL_RANK"], os.environ["OMPI_COMM_WORLD_LOCAL_RANK"]) == (0, "0", "0")
        with (
            patch.object(torch.distributed, "is_initialized"),
            pytest.raises(SemdecError, match="--gres"),
            process_group.join_process_group(found, 1),
        ):
            raise torch.distributed.DistBackendError("NCCL error: Cuda failure 101 'invalid device ordinal'")


def test_a_deepspeed_file_without_a_bucket_size_does_not_cost_gigabytes_in_each_step(shards, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}}))
    with patch.object(torch, "empty", wraps=torch.empty) as empty:
        train(shards, tmp_path / "run", {"deepspeed": tmp_path / "ds.json", "train.steps": 1})
    assert 1000 < max(call.args[0] for call in empty.call_args_list if call.args and type(call.args[0]) is int) < 10**7


def test_ranks_may_not_share_a_gpu_or_differ_in_having_one():
    store = torch.distributed.HashStore()
    for rank, gpu in ((0, "a"), (1, "b"), (0, "a")):  # a restarted rank claims its own again
        process_group.claim_device(store, rank, gpu)
    with pytest.raises(SemdecError, match="ranks 1 and 2 have the same GPU"):
        process_group.claim_device(store, 2, "b")
    with pytest.raises(SemdecError, match=r"rank 3 .* has no GPU"):
        process_group.claim_device(store, 3, None)


def test_the_doctor_passes_sound_ranks_and_leaves_nothing_behind(tmp_path):
    with Ranks(3, "doctor", "--out", tmp_path / "runs/new") as job:
        codes, logs = job.finish()
    assert codes == [0, 0, 0], logs
    subjects = [line[8:20].strip() for line in logs[0].splitlines() if line.startswith("ok")]
    assert subjects == ["rank 0", "rank 1", "rank 2", "folder", "all-reduce", "step"]
    assert not list(tmp_path.iterdir())


def rank_1_is_elsewhere_and_computes_wrongly():
    if os.environ["RANK"] == "1":
        os.chdir("/")
        F.gelu = lambda x, **_: F.silu(x)


def test_the_doctor_finds_a_folder_that_is_not_shared_and_a_rank_that_computes_wrongly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Ranks(2, "doctor", prepare=rank_1_is_elsewhere_and_computes_wrongly) as job:
        codes, logs = job.finish()
    assert codes == [1, 1], logs
    assert [line.split()[1] for line in logs[0].splitlines() if line.startswith("FAILED")] == ["folder", "step"]
    assert all("not seen by rank 1" in log and "storage that all nodes share" in log for log in logs)


def test_the_doctor_fails_on_a_gpu_that_torch_cannot_use(tmp_path, capsys, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr(devices, "_DEVICE_FOLDER", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert "update the driver" in refusal(capsys, semdec, "doctor", "--out", tmp_path)


def test_the_doctor_fails_where_only_a_small_file_fits(tmp_path, capsys):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        assert "that has room" in refusal(capsys, semdec, "doctor", "--out", tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
