"""`--grid` averages a picture's patches, or turns a line of text into columns."""

import numpy as np
import pytest
import torch
import transformers as T
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from semdec import load
from semdec.frozen.patch_grid import averaged_size
from semdec.shards.manifest import Manifest
from tests.media.made_up import write_table
from tests.oracle.step import read_split
from tests.support import MODERN, refusal, slow, train

NO_VAL = "--val_fraction=0"


def write_noise(folder, sizes, **options):
    folder.mkdir()
    for number, (width, height) in enumerate(sizes):
        pixels = np.random.RandomState(number).randint(256, size=(height, width, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png", **options)
    return write_table(folder, [("file_name", "text"), *((f"{n}.png", f"noise {n}") for n in range(len(sizes)))])


def data_b(shards):
    return [sample["b.npy"].astype(np.float32) for sample in read_split(shards, "train")]


@pytest.mark.parametrize(
    ("name", "size", "flags", "class_tokens", "patches", "cells"),
    [
        ("dinov2", (224, 224), ["--grid=4"], 1, (16, 16), (4, 4)),
        ("dinov2", (112, 448), ["--grid=4", "--layer=all"], 1, (32, 8), (8, 2)),
        ("vit", (50, 20), ["--grid=2"], 1, (4, 4), (2, 2)),
        ("convnext", (64, 16), ["--grid=2"], 0, (2, 8), (1, 4)),
        slow("swin", (32, 32), ["--grid=1"], 0, (4, 4), (1, 1)),
        slow("siglip2", (64, 64), ["--grid=2"], 0, (4, 4), (2, 2)),
    ],
)
def test_a_cell_is_the_mean_of_its_patches(built, tmp_path, name, size, flags, class_tokens, patches, cells):
    source = write_noise(tmp_path / "noise", [size])
    (whole,) = data_b(built(source, tmp_path / "whole", name, NO_VAL, "--grid=none", *flags[1:]))
    (averaged,) = data_b(built(source, tmp_path / "grid", name, NO_VAL, *flags))
    blocks = whole[class_tokens:].reshape(cells[0], patches[0] // cells[0], cells[1], patches[1] // cells[1], -1)
    expected = np.concatenate([whole[:class_tokens], blocks.mean((1, 3)).reshape(cells[0] * cells[1], -1)])
    np.testing.assert_allclose(averaged, expected, atol=2e-3, rtol=2e-3)
    assert Manifest.read(tmp_path / "grid").text.max_source_tokens == len(expected)


@given(grid=st.integers(1, 20), columns=st.integers(1, 300), rows=st.integers(1, 300))
def test_a_grid_never_has_more_cells_than_asked_for_or_than_patches(grid, columns, rows):
    cell_columns, cell_rows = averaged_size(grid, columns, rows)
    assert 1 <= cell_columns <= columns
    assert 1 <= cell_rows <= rows
    assert min(grid**2, columns * rows) / 2 <= cell_columns * cell_rows <= grid**2


@torch.no_grad()
def test_lines_of_text_become_columns_of_patches(built, tmp_path, capsys):
    source = write_noise(tmp_path / "lines", [(280, 56), (700, 56), (14, 56), (9000, 56)])
    shards = built(source, tmp_path / "shards", "dinov2", NO_VAL, "--layer=1,2")
    assert "sequence of columns" in capsys.readouterr().err
    stored = data_b(shards)
    assert [len(b) for b in stored] == [20, 50, 1, 256]

    model = T.AutoModel.from_pretrained(built.model("dinov2"))
    process = T.AutoImageProcessor.from_pretrained(built.model("dinov2"), do_resize=False, do_center_crop=False)
    output = model(**process(Image.open(source / "0.png"), return_tensors="pt"), output_hidden_states=True)
    layers = output.hidden_states[1][0], output.last_hidden_state[0]
    for column in (0, 7, 19):
        expected = torch.cat([layer[1 + 20 * row + column] for layer in layers for row in range(4)])
        np.testing.assert_allclose(stored[0][column], expected, atol=2e-3, rtol=2e-3)

    with torch.enable_grad():
        run = train(shards, tmp_path / "run", {"train.steps": 1, "model.layers": 1})
    _, (b,) = load(run, trust_remote_code=True).encode([source / "1.png"])
    np.testing.assert_allclose(b, stored[1][:, :64], atol=2e-3, rtol=2e-3)

    by_default = built(source, tmp_path / "default", "dinov2", NO_VAL)
    np.testing.assert_allclose(data_b(by_default)[1], stored[1][:, :64], atol=2e-3, rtol=2e-3)
    assert Manifest.read(by_default).encoder.pooled_layer == 1


def test_a_preset_reads_lines_with_a_ctc_head_and_places_words_in_pixels(built, tmp_path):
    source = write_noise(tmp_path / "lines", [(700, 28), (280, 56)])
    shards = built(source, tmp_path / "shards", "dinov2", NO_VAL)
    settings = MODERN | {"train.ctc_weight": "auto", "train.steps": 40, "train.lr": 0.02, "train.batch_size": 2}
    with torch.enable_grad():
        run = train(shards, tmp_path / "run", settings)
    (answer,) = load(run, trust_remote_code=True).generate(source / "0.png")
    assert answer.words
    for word in answer.words:  # the line has 100 columns of 7 pixels
        assert 0 <= word.start < word.end <= 700
        assert word.start % 7 == word.end % 7 == 0


def rotated():
    exif = Image.Exif()
    exif[274] = 6
    return {"exif": exif}


@pytest.mark.parametrize(
    ("sizes", "options", "flags", "has_columns"),
    [
        ([(56, 280)], {}, [], False),
        ([(56, 280)], rotated(), [], True),
        ([(280, 56), (90, 60), (60, 90)], {}, [], False),
        ([(280, 56)], {}, ["--grid=none"], False),
        ([(60, 60)], {}, ["--grid=columns"], True),
    ],
)
def test_a_set_gets_columns_if_most_pictures_are_wide_or_by_a_flag(built, tmp_path, sizes, options, flags, has_columns):
    shards = built(write_noise(tmp_path / "noise", sizes, **options), tmp_path / "out", "dinov2", NO_VAL, *flags)
    assert bool(Manifest.read(shards).encoder.media.columns) == has_columns


@pytest.mark.parametrize(
    ("name", "flag", "cause"),
    [
        ("vit", "--grid=columns", "fixed size"),
        ("resnet", "--layer=all", "differ in shape"),
        ("vit", "--grid=0", "is 0"),
    ],
)
def test_what_the_encoder_cannot_give_is_refused(built, pictures, tmp_path, capsys, name, flag, cause):
    assert cause in refusal(capsys, built, pictures, tmp_path, name, flag)
