"""Pictures as people have them."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from semdec import SemdecError
from semdec.inputs.media import Media
from tests.media.made_up import picture


def media(value, kind):
    return Media.from_value(value, kind, Path(), "row 7")


def picture_bytes(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def test_every_kind_of_picture_is_read_as_a_viewer_shows_it():
    shown = Image.new("RGB", (30, 20), "white")
    shown.paste((90, 90, 90), (0, 0, 10, 8))
    clear = Image.new("RGBA", shown.size, (255, 0, 0, 0))
    clear.paste((90, 90, 90, 255), (0, 0, 10, 8))
    (turned := Image.Exif())[0x0112] = 6
    files = [
        picture_bytes(shown.convert("L")),
        picture_bytes(Image.fromarray(np.asarray(shown.convert("L"), np.uint16) * 257)),
        picture_bytes(clear),
        picture_bytes(clear.convert("LA")),
        picture_bytes(clear, "GIF"),
        picture_bytes(shown.convert("CMYK"), "JPEG", quality=100),
        picture_bytes(shown.rotate(90, expand=True), "JPEG", quality=100, exif=turned),
    ]
    for form in [*files, Image.open(io.BytesIO(files[-1])), clear, np.asarray(shown)]:
        assert media(form, "image").seconds == 0
        np.testing.assert_allclose(np.asarray(media(form, "image").decode(0), int), np.asarray(shown), atol=3)


def png_header(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return picture_bytes(picture("red"))[:12] + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


PHOTO = Image.fromarray(np.random.RandomState(0).randint(256, size=(200, 200, 3), dtype=np.uint8))
DAMAGED = {
    "half a JPEG": (lambda: picture_bytes(PHOTO, "JPEG")[:9000], "truncated"),
    "half a PNG": (lambda: picture_bytes(PHOTO)[:9000], "truncated"),
    "PostScript": (lambda: picture_bytes(PHOTO, "EPS"), "no picture of a known format"),
    "large": (lambda: png_header(13000, 13000), "13,000 by 13,000"),
    "huge": (lambda: png_header(10**5, 10**5), "exceeds limit"),
    "a sliver": (lambda: png_header(1, 9000), "200 to 1"),
    "normalized": (lambda: np.zeros((3, 8, 8), np.float32), "uint8"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_a_damaged_or_huge_one_is_refused_by_its_row(case):
    make, cause = DAMAGED[case]
    with pytest.raises(SemdecError, match=f"row 7.*\n?.*{cause}"):
        _ = media(make(), "image").seconds
