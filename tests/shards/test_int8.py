import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from semdec.shards.int8 import dequantize, quantize
from semdec.shards.manifest import Manifest
from tests.oracle.step import read_split
from tests.support import assert_same_curve, build, curve, train


@given(st.integers(1, 40), st.lists(st.sampled_from([0, 1e-7, 0.01, 1, 167, 65504]), min_size=1, max_size=6))
def test_the_error_in_a_channel_depends_only_on_that_channels_range(tokens, magnitudes):
    noise = np.random.default_rng(tokens).normal(size=(tokens, len(magnitudes))).clip(-1, 1)
    b = (noise * magnitudes).astype(np.float32)
    values, scale = map(torch.from_numpy, quantize(b, np.dtype("<f2")))
    error = np.abs(dequantize(values, *scale).float().numpy() - b).max(0)
    assert (error <= np.ptp(b, axis=0) / 500 + np.abs(b).max(0) / 2000 + 1e-7).all()


def test_int8_shards_decode_by_the_documented_formula_and_train_like_fp16(source, encoder, shards, run, tmp_path):
    int8_shards = build(source, tmp_path / "int8", encoder, "--val_fraction=0.25", "--b_dtype=int8")
    assert Manifest.read(int8_shards).fingerprint == Manifest.read(shards).fingerprint
    for sample, exact in zip(read_split(int8_shards, "train"), read_split(shards, "train"), strict=True):
        centre, step = sample["b_scale.npy"].astype(np.float32)
        assert sample["b.npy"].dtype == np.int8
        np.testing.assert_allclose(
            centre + sample["b.npy"] * step, exact["b.npy"], atol=np.abs(exact["b.npy"]).max() / 200
        )
    assert_same_curve(curve(train(int8_shards, tmp_path / "run")), curve(run), 2e-2)


def test_a_constant_channel_has_a_step_that_is_not_flushed_to_zero():
    _, (_, step) = quantize(np.ones((3, 2), np.float32), np.dtype("<f4"))
    assert (step >= np.finfo(np.float32).smallest_normal).all()
