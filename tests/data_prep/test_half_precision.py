"""An encoder runs in 16 bits only where its features bear that. A CPU's fp16 stands in for a GPU's here."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from data_prep import sample_maker
from semdec.device import kernels
from semdec.frozen import probes
from semdec.frozen.text_backbone import TextBackbone
from tests.oracle.step import read_split
from tests.support import AS_SHARDS, build


def in_fp16(change):
    """What fp16 does to Data B, beyond its own rounding."""

    def padded(self, ids, mask, real=TextBackbone.encode_padded):
        a, b = real(self, ids, mask)
        return a, change(b) if torch.is_autocast_enabled("cpu") else b

    return patch.object(TextBackbone, "encode_padded", padded)


def data_b(shards):
    return np.concatenate([sample["b.npy"] for sample in read_split(shards, "train")])


@pytest.fixture(autouse=True)
def _has_fast_fp16(monkeypatch):
    monkeypatch.setattr(sample_maker, "fast_half_dtype", lambda _: torch.float16)


def test_features_that_hold_are_made_in_fp16(source, encoder, shards, tmp_path, capsys):
    with in_fp16(lambda b: b * 1.003):
        found = data_b(build(source, tmp_path, encoder, *AS_SHARDS))
    assert "The encoder runs in fp16" in capsys.readouterr().err
    assert 0.002 < np.linalg.norm((found - data_b(shards)).astype(float)) / np.linalg.norm(found.astype(float)) < 0.006


@pytest.mark.parametrize(
    "change", [lambda b: b * torch.nan, lambda b: b.index_fill(2, torch.tensor(3), 0), lambda b: b @ b]
)
def test_one_channel_that_does_not_keeps_all_in_fp32(source, encoder, shards, tmp_path, capsys, change):
    with in_fp16(change):
        np.testing.assert_array_equal(data_b(build(source, tmp_path, encoder, *AS_SHARDS)), data_b(shards))
    assert "so it runs in fp32" in capsys.readouterr().err


def test_a_window_that_overflows_after_the_trial_is_encoded_again(source, encoder, shards, tmp_path):
    with in_fp16(lambda b: b * torch.inf), patch.object(sample_maker, "is_accurate_in", return_value=True):
        np.testing.assert_array_equal(data_b(build(source, tmp_path, encoder, *AS_SHARDS)), data_b(shards))


@pytest.mark.parametrize(("tolerance", "line"), [(1, "The encoder runs in bf16"), (1e-4, "bf16 would blur")])
def test_a_cpu_with_bf16_has_the_same_trial(source, encoder, shards, tmp_path, capsys, monkeypatch, tolerance, line):
    monkeypatch.setattr(sample_maker, "fast_half_dtype", kernels.fast_half_dtype)
    monkeypatch.setattr(kernels, "has_bf16", lambda _: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: True)
    monkeypatch.setattr(probes, "_MAX_HALF_PRECISION_ERROR", tolerance)
    with torch.backends.mkldnn.flags(enabled=False):
        found = data_b(build(source, tmp_path, encoder, *AS_SHARDS)).astype(float)
    assert line in capsys.readouterr().err
    error = np.linalg.norm(found - data_b(shards)) / np.linalg.norm(found)
    assert 1e-4 < error < 2e-2 if tolerance == 1 else error == 0
