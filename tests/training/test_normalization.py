"""Features on any scale are learned as well as plain ones, and decoded as the user has them."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import semdec as library
from semdec.models.scaling import FeatureNorm
from semdec.shards.channels import centre_and_scale
from tests.oracle.step import plain_centre_and_scale, read_split
from tests.support import assert_same_curve, curve, flags, prep, refusal, scores, semdec, slow, train, write_jsonl

WORDS = "red", "green", "fox", "hen"
RNG = np.random.default_rng(0)
PICKS = RNG.integers(len(WORDS), size=160)
CLOUD = 0.03 * (RNG.normal(size=(len(WORDS), 12))[PICKS] + 0.1 * RNG.normal(size=(len(PICKS), 12)))
ROW, CHANNEL = np.arange(len(PICKS))[:, None], np.arange(12)
# Each with the type that it needs.
SCALES = {
    "offset": (CLOUD - 5, "f4"),
    "far": (CLOUD + 2500 * (CHANNEL - 4), "f4"),
    "year": (np.where(CHANNEL == 3, 1990 + RNG.integers(30, size=ROW.shape), CLOUD), "f2"),
    "wild row": (np.where(ROW == 40, 1e5 * CLOUD, CLOUD), "f2"),
    "tiny": (CLOUD * 1e-9, "f4"),
    "huge": (CLOUD * 1e9, "f4"),
}


def build(folder, vectors, encoder, *more, role="data_a"):
    folder.mkdir(exist_ok=True)
    rows = [{"x": vector.tolist(), "solution": WORDS[pick]} for vector, pick in zip(vectors, PICKS, strict=True)]
    options = f"--columns.{role}=x", "--vocabulary", encoder, "--trust_remote_code", "--max_target_tokens=8"
    prep("build", write_jsonl(folder / "rows.jsonl", rows), "--out", folder / "shards", *options, *more)
    return folder / "shards"


def learn(shards, steps=40):
    settings = {"config": "small", "data": shards, "out": shards.parent / "run", "train.steps": steps}
    settings["model.d_model"] = 32
    semdec("train", *flags(settings | {"model.dim_feedforward": 32, "train.batch_size": 16, "train.lr": 0.02}))
    return settings["out"]


@pytest.mark.parametrize("name", [name if name in ("far", "wild row") else slow(name) for name in SCALES])
def test_every_word_is_learned_and_decoded_in_either_precision(encoder, tmp_path, name):
    vectors, dtype = SCALES[name]
    shards = build(tmp_path, vectors, encoder, "--val_fraction=0")
    assert np.array_equal([s["a.npy"] for s in read_split(shards, "train")], vectors.astype("f4").astype(dtype))
    prep("verify", shards)
    run = learn(shards)
    for precision in ("fp32", "bf16"):
        answers = library.load(run, trust_remote_code=True, precision=precision).decode(vectors[:40])
        assert [answer.solution for answer in answers] == [WORDS[pick] for pick in PICKS[:40]]


@pytest.mark.parametrize("storage", [[], slow(["--b_dtype=int8"])])
def test_data_b_with_an_offset_trains_the_run_that_it_does_without(encoder, tmp_path, storage):
    frames = np.stack([CLOUD, CLOUD[::-1], -CLOUD], 1)
    plain = build(tmp_path / "plain", frames, encoder, "--val_fraction=0", role="data_b")
    moved = build(tmp_path / "moved", 7 * frames + 300, encoder, "--val_fraction=0", *storage, role="data_b")
    assert_same_curve(*(curve(train(shards, shards.parent / "run")) for shards in (moved, plain)), 3e-2)


def test_rows_that_fp16_would_merge_stay_apart_also_for_workers_and_like(encoder, tmp_path, capsys):
    options = "--val_fraction=0.3", "--shard_megabytes=0.3"
    whole = build(tmp_path / "whole", CLOUD + 2500, encoder, *options)
    for worker in range(2):
        shared = build(tmp_path / "shared", CLOUD + 2500, encoder, *options, "--workers=2", f"--worker={worker}")
    like = build(tmp_path / "like", CLOUD + 2500, encoder, "--like", whole)
    manifests = [json.loads((shards / "manifest.json").read_text()) for shards in (whole, shared, like)]
    assert len({manifest["fingerprint"] for manifest in manifests}) == 1
    found = scores(capsys, train(whole, tmp_path / "run"), "--beams=1")
    assert 30 < found["problems"] == found["samples"] < 70


@pytest.mark.parametrize("value", [-9999, 1e20, -1])
def test_a_sentinel_row_is_refused_by_its_line(encoder, tmp_path, capsys, value):
    error = refusal(capsys, build, tmp_path, np.where(ROW == 40, value, CLOUD), encoder)
    assert f"line 41 is {value:g} throughout" in error


def test_a_vector_is_brought_to_the_one_length_of_training(encoder, tmp_path):
    vectors = 3 * CLOUD / np.linalg.norm(CLOUD, axis=1, keepdims=True)
    for name, given_, is_same in (("one", vectors, True), ("many", vectors * (1 + ROW % 2), False)):
        run = train(build(tmp_path / name, given_, encoder), tmp_path / name / "run")
        answers = library.load(run, trust_remote_code=True).decode([vectors[0], 0.6 * vectors[0]], max_new_tokens=3)
        assert (abs(answers[0].log_probability - answers[1].log_probability) < 1e-4) == is_same


@given(
    st.integers(1, 60),
    st.lists(st.sampled_from([0, 1e-9, 0.01, 1, 500]), min_size=1, max_size=6),
    st.sampled_from([0.1, 0.5, 1]),
)
def test_the_statistics_are_the_plain_ones_for_sparse_and_constant_channels_too(count, sizes, share):
    rng = np.random.default_rng(count)
    vectors = rng.normal(size=(count, 1 + len(sizes))) * [1, *sizes] * (rng.random((count, 1 + len(sizes))) < share)
    vectors = np.vstack([vectors, np.eye(2, 1 + len(sizes))]).astype("f4")
    expected = plain_centre_and_scale(list(torch.tensor(vectors)))
    np.testing.assert_allclose(centre_and_scale(vectors), torch.stack(expected), rtol=1e-4, atol=1e-12)


NOISE = RNG.normal(size=CLOUD.shape)
SIGNAL = PICKS[:, None] - 1.5 + 0.05 * NOISE
# Only channel 3 tells the words apart.
LONE_SIGNALS = {
    "tiny": np.where(CHANNEL == 3, 1e-5 * SIGNAL, NOISE),
    "tinier": np.where(CHANNEL == 3, 1e-20 * SIGNAL, NOISE),
    "tiny with an offset": np.where(CHANNEL == 3, 1 + 1e-5 * SIGNAL, NOISE),
    "tiny with a wild row": np.where(CHANNEL == 3, np.where(ROW == 90, 1, 1e-5 * SIGNAL), NOISE),
    "huge": np.where(CHANNEL == 3, 1e9 * SIGNAL, NOISE),
    "among huge ones": np.where(CHANNEL == 3, SIGNAL, 1e9 * NOISE),
    "huge offset": np.where(CHANNEL == 3, 1e6 + SIGNAL, NOISE),
    "among dead ones": np.select([CHANNEL == 3, CHANNEL < 3, CHANNEL < 9], [SIGNAL, 7e4, 0.1 + 1e-8 * NOISE], NOISE),
}


def words(run, *features, precision="fp32"):
    answers = library.load(run, trust_remote_code=True, precision=precision).decode(*features)
    return np.array([answer.solution for answer in answers])


@pytest.mark.parametrize(
    ("name", "role", "storage"),
    [
        ("tiny", "data_a", []),
        slow("tiny", "data_b", []),
        slow("tinier", "data_b", ["--b_dtype=int8"]),
        slow("huge offset", "data_b", ["--b_dtype=int8"]),
        *(slow(name, "data_a", []) for name in list(LONE_SIGNALS)[1:]),
    ],
)
def test_the_one_channel_that_matters_is_learned_on_any_scale(encoder, tmp_path, name, role, storage):
    vectors = LONE_SIGNALS[name]
    fresh_noise = np.where(CHANNEL == 3, vectors, vectors[::-1])  # so that no row is known by heart
    features = [fresh_noise]
    if role == "data_b":
        vectors, features = np.stack([vectors, fresh_noise], 1), [None, np.stack([fresh_noise, fresh_noise], 1)]
    run = learn(build(tmp_path, vectors, encoder, "--val_fraction=0", *storage, role=role), steps=80)
    for precision in ("fp32", "bf16"):
        assert (words(run, *features, precision=precision) == np.array(WORDS)[PICKS]).mean() > 0.9


@pytest.mark.slow
def test_noise_in_a_dead_channel_may_be_of_another_size_when_decoding(encoder, tmp_path):
    def with_noise(size):
        return np.select([CHANNEL == 0, CHANNEL == 1], [size * NOISE, 0.1 + 1e-8 * NOISE], CLOUD)

    run = learn(build(tmp_path, with_noise(1e-17), encoder, "--val_fraction=0"), steps=80)
    for vectors in (with_noise(1e-8), with_noise(0).astype("f2")):
        assert (words(run, vectors) == np.array(WORDS)[PICKS]).mean() > 0.9


@given(st.lists(st.integers(-25, 25), min_size=2, max_size=6))
def test_a_channel_of_ones_own_is_normalized_alike_in_any_unit(exponents):
    plain = np.random.default_rng(0).uniform(size=(100, len(exponents)))
    vectors = (plain * 10.0 ** np.array(exponents)).astype("f4")
    centre, scale = centre_and_scale(vectors, has_mixed_units=True)
    expected = (plain - np.median(plain, 0)) / (1.4826 * np.median(np.abs(plain - np.median(plain, 0)), 0))
    np.testing.assert_allclose((vectors - centre) / scale, expected, rtol=0.05, atol=1e-4)


@given(st.lists(st.sampled_from([0, 1e-9, 1e-4, 0.3, 1, 500]), min_size=1, max_size=6))
def test_no_channel_is_clipped_under_the_floor_that_stored_models_have(sizes):
    vectors = np.random.default_rng(0).normal(size=(50, 1 + len(sizes))) * [1, *sizes]
    centre, scale = plain_centre_and_scale(list(torch.tensor(vectors)))
    norm = FeatureNorm(len(centre))
    norm.load_state_dict({"centre": centre, "scale": scale, "length": torch.zeros(())})
    assert torch.equal(norm(centre + 1e6), (centre + 1e6 - centre) / scale)


def test_a_channel_whose_offset_is_too_large_for_fp32_is_refused(encoder, tmp_path):
    def build_from(vectors):
        rows = {"x": vectors, "solution": [WORDS[pick] for pick in PICKS]}
        library.build(rows, columns={"data_a": "x"}, vocabulary=encoder, trust_remote_code=True, out=tmp_path)

    with pytest.raises(library.SemdecError, match="in data_a, channel 3 varies by about"):
        build_from(np.where(CHANNEL == 3, 1e9 + SIGNAL, NOISE))
    build_from(np.select([CHANNEL == 3, CHANNEL == 4], [1e9 + 1, 0.3 + 1e-9 * NOISE], NOISE))


@pytest.mark.slow
def test_data_b_is_measured_at_every_position(encoder, tmp_path):
    is_first_column = np.arange(64)[:, None] % 4 == 0
    patches = np.random.default_rng(0).normal(size=(len(PICKS), 64, 2)) + 50 * is_first_column
    run = train(build(tmp_path, patches, encoder, role="data_b"), tmp_path / "run", {"train.steps": 1})
    centre = load_file(run / "model/model.safetensors")["standard_b.centre"]
    np.testing.assert_allclose(centre, np.median(patches, (0, 1)), atol=0.4)
