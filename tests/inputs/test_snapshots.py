"""A program that overwrites one dict or buffer with each next row gives the rows that it meant."""

import io
from collections import deque

import datasets
import numpy as np
import pytest
import torch
from PIL import Image

import semdec
from semdec.inputs.arguments import as_media_rows
from semdec.inputs.in_memory import InMemoryInput
from semdec.inputs.snapshots import iter_snapshots
from tests.support import read_rows, train


def overwritten(buffer):
    row = {"nested": {"x": buffer}}
    for number in range(1, 4):
        buffer[0][0] = number
        row["solution"] = f"It is {number}."
        yield row


class LazyRows(list):
    def __iter__(self):
        return overwritten(np.ones((1, 2)))


@pytest.mark.parametrize(
    "make_rows",
    [
        lambda: overwritten([[1, 1]]),
        lambda: overwritten((np.ones(2),)),
        lambda: overwritten(np.ones((1, 2), "f4")),
        lambda: overwritten(torch.ones(1, 2)),
        lambda: datasets.IterableDataset.from_generator(lambda: overwritten(np.ones((1, 2), "f4"))),
        LazyRows,
    ],
    ids=["lists", "tuple", "array", "tensor", "IterableDataset", "sequence"],
)
def test_each_row_keeps_its_own_values_in_every_pass(make_rows):
    source = InMemoryInput.wrap(make_rows(), "it")
    for _ in range(2):
        rows = read_rows(source, data_b="nested.x")
        found = [(row.features.b.tolist(), row.text.solution) for row in rows]
        assert found == [([[number, 1]], f"It is {number}.") for number in range(1, 4)]


def test_pictures_and_buffers_are_copied():
    def items():
        picture, file, raw, window = Image.new("L", (1, 1)), io.BytesIO(), bytearray(1), deque(maxlen=1)
        for number in range(3):
            picture.putpixel((0, 0), number)
            file.seek(0)
            file.write(bytes([number]))
            raw[0] = number
            window.append(number)
            yield picture, file, raw, memoryview(raw), window

    for number, (picture, file, *buffers) in enumerate(list(iter_snapshots(items(), "item"))):
        assert picture.tobytes() == file.getvalue() == bytes([number])
        assert [buffer[0] for buffer in buffers] == [number] * 3


def test_a_damaged_picture_is_refused_by_its_number():
    file = io.BytesIO()
    Image.effect_noise((64, 64), 50).save(file, "PNG")
    with pytest.raises(semdec.SemdecError, match="the picture of item 1"):
        list(iter_snapshots(iter([Image.open(io.BytesIO(file.getvalue()[:200]))]), "item"))


@pytest.mark.slow
def test_decode_reads_a_generator_that_reuses_its_tensor(shards, tmp_path):
    def reusing(vectors):
        buffer = torch.empty_like(vectors[0])
        return (buffer.copy_(vector) for vector in vectors)

    model = semdec.load(train(shards, tmp_path, {"model.head": "copy"}), trust_remote_code=True)
    a, b = model.encode(["red fox", "green hen runs"])
    assert model.decode(reusing(a), iter(b), max_new_tokens=3) == model.decode(a, b, max_new_tokens=3)


def test_the_problems_of_a_generator_that_reuses_its_pixels_stay_apart():
    pixels = np.zeros((2, 2), np.uint8)
    rows = as_media_rows((np.add(pixels, 1, out=pixels) for _ in range(3)), "image")
    assert [row.media.decode().getpixel((0, 0))[0] for row in rows] == [1, 2, 3]
