"""A new set's encoder sees the whole of each picture, and a stored set keeps the way in which it was built."""

import json
import sys
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers as T
from PIL import Image

import semdec as library
from semdec.encoders.image import ImageEncoder
from semdec.frozen.image_backbone import resized_size
from semdec.shards.manifest import Manifest, Resize
from tests.media.made_up import write_table
from tests.oracle.step import read_split
from tests.support import MODERN, prep, refusal, semdec, slow, snapshot, train

NO_VAL = "--val_fraction=0"
SIZES = {"square": (90, 90), "photo": (160, 90), "line": (640, 48), "column": (20, 300)}
DINOV2_SIZES = {"square": (224, 224), "photo": (294, 168), "line": (742, 56), "column": (56, 840)}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    for name, (width, height) in SIZES.items():
        pixels = np.random.RandomState(0).randint(256, size=(height, width, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{name}.png")
    return write_table(folder, [("file_name", "text"), *((f"{name}.png", name) for name in SIZES)])


def samples_by_text(folder):
    return {sample["text.json"]["solution"]: sample for sample in read_split(folder, "train")}


def normalized(file, size, resample, mean, std):
    pixels = (np.asarray(Image.open(file).resize(size, resample)) / 255 - mean) / std
    return torch.tensor(pixels).float().permute(2, 0, 1)[None]


def assert_stored(stored, expected):
    np.testing.assert_allclose(stored, expected.detach(), atol=3e-3, rtol=3e-3)


def test_any_shape_keeps_its_aspect_ratio_within_the_budget():
    resize = Resize(224, 224, patch_size=14)
    for aspect_ratio in np.geomspace(1, 200, 500):
        width, height = resized_size(resize, aspect_ratio, 1)
        assert resized_size(resize, 1, aspect_ratio) == (height, width)
        assert width % 14 == height % 14 == 0
        assert 0.3 < width * height / 224**2 <= 1
        assert 0.75 < width / height / aspect_ratio < 1.04


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("dinov2", DINOV2_SIZES),
        ("convnext", {"square": (32, 32), "photo": (40, 24), "line": (104, 8), "column": (8, 120)}),
        ("clip", dict.fromkeys(SIZES, (32, 32))),
        slow("vit", dict.fromkeys(SIZES, (32, 32))),
        slow("swin", dict.fromkeys(SIZES, (32, 32))),
    ],
)
def test_stored_features_are_those_of_the_whole_picture(built, shapes, tmp_path, name, sizes):
    samples = samples_by_text(built(shapes, tmp_path, name, NO_VAL, "--grid=none", "--layer=-1"))
    model = T.AutoModel.from_pretrained(built.model(name))
    own = T.AutoImageProcessor.from_pretrained(built.model(name))
    for text, size in sizes.items():
        pixels = normalized(shapes / f"{text}.png", size, own.resample, own.image_mean, own.image_std)
        output = getattr(model, "vision_model", model)(pixels)
        b = output.last_hidden_state[0]
        assert_stored(samples[text]["b.npy"], b.flatten(1).T if b.ndim == 3 else b)
        assert_stored(samples[text]["a.npy"], output.pooler_output[0])
    assert Manifest.read(tmp_path).text.max_source_tokens == max(len(sample["b.npy"]) for sample in samples.values())


@pytest.mark.parametrize(
    ("name", "flags"), [("dinov2", []), ("dinov2", ["--grid=columns"]), ("convnext", ["--layer=1", "--grid=none"])]
)
def test_lengths_are_known_before_encoding(built, shapes, tmp_path, monkeypatch, name, flags):
    prepared, estimates = [], []
    encode, estimate = ImageEncoder.encode, ImageEncoder.estimate_b_length

    def record_problems(self, problems):
        prepared.extend(problems)
        return encode(self, problems)

    def record_estimate(*args, **kwargs):
        estimates.append(estimate(*args, **kwargs))
        return estimates[-1]

    monkeypatch.setattr(ImageEncoder, "encode", record_problems)
    monkeypatch.setattr(ImageEncoder, "estimate_b_length", record_estimate)
    lengths = [len(sample["b.npy"]) for sample in read_split(built(shapes, tmp_path, name, NO_VAL, *flags), "train")]
    assert [problem.length for problem in prepared] == lengths
    assert estimates[0] == pytest.approx(np.mean(lengths), abs=1)


def test_the_padding_of_siglip_2_is_neither_stored_nor_pooled(built, shapes, tmp_path):
    samples = samples_by_text(built(shapes, tmp_path, "siglip2", NO_VAL, "--pooling=mean"))
    tower = T.AutoModel.from_pretrained(built.model("siglip2")).vision_model
    processor = T.AutoImageProcessor.from_pretrained(built.model("siglip2"), use_fast=False)
    for text, sample in samples.items():
        inputs = processor(Image.open(shapes / f"{text}.png"), return_tensors="pt")
        output = tower(inputs["pixel_values"], inputs["pixel_attention_mask"], inputs["spatial_shapes"])
        real = output.last_hidden_state[0, : inputs["spatial_shapes"].prod()]
        assert_stored(sample["b.npy"], real)
        assert_stored(sample["a.npy"], real.mean(0))
    assert len(samples["square"]["b.npy"]) == 16
    assert Manifest.read(tmp_path).text.max_source_tokens == 20


def assert_model_encodes_as_its_set(shards, shapes, tmp_path):
    """Train on the set, and check the run's model and its exported copy."""
    run = train(shards, tmp_path / "run", MODERN, {"train.steps": 1, "train.batch_size": 4})
    semdec("export", run, tmp_path / "exported", "--trust_remote_code")
    files, samples = [shapes / f"{text}.png" for text in SIZES], samples_by_text(shards)
    for folder in (run, tmp_path / "exported"):
        model = library.load(folder, trust_remote_code=True)
        a, b = model.encode(files)
        for text, vectors in zip(SIZES, b, strict=True):
            assert_stored(samples[text]["b.npy"], vectors)
        assert model.decode(a, b, temperature=3, seed=1) == model.generate(files, temperature=3, seed=1)


def test_a_model_sees_pictures_of_every_shape_as_its_set_did(built, shapes, tmp_path):
    assert_model_encodes_as_its_set(built(shapes, tmp_path / "set", "convnext", NO_VAL), shapes, tmp_path)


@pytest.mark.parametrize("name", ["convnext", slow("siglip2")])
def test_a_set_that_records_only_its_processor_keeps_to_it(built, shapes, tmp_path, capsys, name):
    with patch("semdec.encoders.image.choose_preprocessing", lambda backbone, own: own):
        stored = built(shapes, tmp_path / "stored", name, NO_VAL)
    assert json.loads((stored / "manifest.json").read_text())["encoder"]["media"].keys() == {"kind", "processor"}
    assert len({len(sample["b.npy"]) for sample in read_split(stored, "train")}) == 1

    built(shapes, stored, name, NO_VAL)
    assert "is built already" in capsys.readouterr().err
    prep("build", shapes, "--like", stored, NO_VAL, "--out", tmp_path / "like", "--trust_remote_code")
    for text, sample in samples_by_text(tmp_path / "like").items():
        np.testing.assert_array_equal(sample["b.npy"], samples_by_text(stored)[text]["b.npy"])
    assert_model_encodes_as_its_set(stored, shapes, tmp_path)


def test_a_build_that_began_with_a_crop_ends_with_it(built, shapes, tmp_path):
    flags = NO_VAL, "--shard_megabytes=0.005", "--workers=2"
    with patch("semdec.encoders.image.choose_preprocessing", lambda backbone, own: own):
        for out, worker in (("whole", 0), ("whole", 1), ("begun", 0)):
            built(shapes, tmp_path / out, "convnext", *flags, f"--worker={worker}")
    plan_file = tmp_path / "begun/.semdec-build/plan.json"
    plan = json.loads(plan_file.read_text())
    plan_file.write_text(json.dumps({key: plan[key] for key in plan.keys() - {"text", "features", "b_dtype"}}))
    assert not (tmp_path / "begun/manifest.json").exists()
    assert snapshot(built(shapes, tmp_path / "begun", "convnext", *flags, "--worker=1")) == snapshot(tmp_path / "whole")


def test_a_timm_model_without_timm_names_the_package(built, shapes, tmp_path, capsys, monkeypatch):
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "pip install timm" in refusal(capsys, built, shapes, tmp_path / "set", "vit", "--encoder", tmp_path)


@pytest.mark.parametrize(
    ("architecture", "options", "line_size"),
    [
        ("test_resnet", {}, (416, 32)),
        ("test_vit", {"dynamic_img_size": False}, (160, 160)),
        ("swin_tiny_patch4_window7_224", {"embed_dim": 12, "depths": (1, 1, 1, 1)}, (224, 224)),
    ],
)
def test_a_timm_model_gives_its_own_features(built, shapes, tmp_path, architecture, options, line_size):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    model = timm.create_model(architecture, **options).eval()
    timm.models._hub.save_for_hf(model, tmp_path / "timm", model_args=options, safe_serialization=True)
    shards = built(shapes, tmp_path / "set", "vit", NO_VAL, "--grid=none", "--encoder", tmp_path / "timm")

    own = model.pretrained_cfg
    resample = Image.Resampling[own["interpolation"].upper()]
    b = model.forward_features(normalized(shapes / "line.png", line_size, resample, own["mean"], own["std"]))
    vectors = b[0].flatten(1).T if "resnet" in architecture else b[0].flatten(0, -2)
    assert_stored(samples_by_text(shards)["line"]["b.npy"], vectors)
    assert_stored(samples_by_text(shards)["line"]["a.npy"], model.forward_head(b, pre_logits=True)[0])
    assert_model_encodes_as_its_set(shards, shapes, tmp_path)
