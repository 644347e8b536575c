"""Pictures as people have them."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps, TiffImagePlugin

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


def decoded(value):
    """Return the pixels as integers, after the check that a build makes first."""
    assert media(value, "image").seconds == 0
    return np.asarray(media(value, "image").decode(), int)


def word():
    """Return how much ink each pixel has, from 0 to 1."""
    ImageDraw.Draw(page := Image.new("L", (160, 80))).text((10, 20), "seven", 255, font_size=36)
    return np.asarray(page) / 255


INK = word()


def assert_shows(value, expected, tolerance=1):
    np.testing.assert_allclose(
        decoded(value), np.broadcast_to(np.atleast_3d(expected), (*INK.shape, 3)), atol=tolerance
    )


def png_16(pixels):
    """Write 16-bit channels, which Pillow cannot."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, {2: 4, 3: 2, 4: 6}[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = b"IHDR" + header, b"IDAT" + rows, b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def unsigned_tiff(pixels, order="<", compressed=False):
    """Write (height, width, 1 or 3) unsigned integers of any size as one strip."""
    height, width, channels = pixels.shape
    strip = pixels.astype(pixels.dtype.newbyteorder(order)).tobytes()
    strip = zlib.compress(strip) if compressed else strip
    tags = {256: width, 257: height, 258: 8 * pixels.itemsize, 259: 8 if compressed else 1, 262: min(channels, 2)}
    tags |= {273: 8, 277: channels, 278: height, 279: len(strip)}
    entries = b"".join(struct.pack(f"{order}HHII", tag, 4, 1, value) for tag, value in tags.items())
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    return header + strip + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize(
    ("dtype", "ground", "ink"),
    [
        (np.uint16, 300, 1000),
        (np.uint16, 0, 255),
        (np.uint16, 0, 4095),
        (np.uint16, 0, 16383),
        (np.uint16, 40000, 40600),
        (np.int32, -1024, 3000),
        (np.int32, 2**30, 2**30 + 1000),
        (np.float32, -80, -10),
        (np.float32, -1, 1),
        (np.float32, -0.02, 1.03),
        (np.float32, 0, 1e-6),
        (np.float32, 280, 300),
    ],
)
def test_deep_pixels_that_use_little_of_their_scale_are_stretched(dtype, ground, ink):
    image = Image.fromarray((ground + (ink - ground) * INK).astype(dtype))
    for form in (image, picture_bytes(image, "PNG" if dtype == np.uint16 else "TIFF")):
        assert_shows(form, 255 * INK)


@pytest.mark.parametrize(
    ("dtype", "white"), [(np.uint16, 65535), (np.int32, 65535), (np.float32, 1), (np.float32, 255)]
)
def test_deep_pixels_that_use_their_scale_keep_it(dtype, white):
    for levels in (0.3 + 0.4 * INK, np.full_like(INK, 0.5)):
        assert_shows(picture_bytes(Image.fromarray((white * levels).astype(dtype)), "TIFF"), 255 * levels)


@pytest.mark.parametrize("outlier", [65535, -3e38, np.inf, np.nan])
def test_one_wild_pixel_does_not_hide_the_rest(outlier):
    pixels = (1000 * INK).astype(np.float32)
    pixels[0, 0] = outlier
    np.testing.assert_allclose(decoded(Image.fromarray(pixels))[1:, :, 0], 255 * INK[1:], atol=1)


def test_unsigned_32_bit_pixels_do_not_wrap_around():
    assert_shows(unsigned_tiff((INK[..., None] * (2**32 - 1)).astype(np.uint32)), 255 * INK)


@pytest.mark.parametrize(("white", "shown_white"), [(255, 255), (1023, 255), (32767, 127)])
def test_16_bit_colour_follows_the_rule_of_gray(white, shown_white):
    levels = INK[..., None] * [1, 0.5, 0.2]
    pixels, opaque = (white * levels).round().astype(np.uint16), np.full(INK.shape, 65535)
    tiffs = [unsigned_tiff(pixels, order, compressed) for order in "<>" for compressed in (False, True)]
    for file in (png_16(pixels), png_16(np.dstack([pixels, opaque])), *tiffs):
        assert_shows(file, shown_white * levels)
    assert_shows(png_16(np.dstack([pixels[..., 0], opaque])), shown_white * INK)


def with_alpha(gray, alpha):
    return Image.fromarray(np.dstack(np.broadcast_arrays(gray, 255 * alpha)).round().astype(np.uint8))


def test_what_white_would_hide_is_put_on_black():
    for opacity in (INK, INK / 2, 1 - INK):
        for mode in ("LA", "RGBA"):
            assert_shows(picture_bytes(with_alpha(255, opacity).convert(mode)), 255 * opacity)
    assert_shows(picture_bytes(with_alpha(255, INK > 0.5).convert("RGBA"), "GIF"), 255 * (INK > 0.5))


def test_white_letters_show_beside_other_shapes_and_with_darkened_edges():
    is_logo = np.zeros(INK.shape, bool)
    is_logo[:, 125:] = True
    for logo, ground in ((100, 0), (0, 128)):
        gray, alpha = np.where(is_logo, logo, 255), np.where(is_logo, 1, INK)
        assert_shows(with_alpha(gray, alpha), alpha * gray + (1 - alpha) * ground)
    assert_shows(with_alpha(255 * INK, INK), 255 * INK**2)


def test_what_shows_on_white_stays_on_white():
    card, inside, without_corner = np.zeros_like(INK), np.zeros_like(INK), np.ones_like(INK)
    card[20:60, 40:120], inside[22:58, 42:118], without_corner[:5, :5] = 1, 1, 0
    for gray, alpha in [
        (0, INK),
        (180, INK),
        (255 * inside, card),  # white with a dark outline
        (255 * (1 - inside), card),  # dark with a white outline
        (255 * (1 - INK), INK > 0),  # dark with a light fringe
        (255 * (1 - INK), without_corner),
        (255, 0 * INK),
    ]:
        assert_shows(picture_bytes(with_alpha(gray, alpha)), alpha * gray + (1 - alpha) * 255)


def frames(format):
    return picture_bytes(picture("red"), format, save_all=True, append_images=[picture("blue")])


def test_a_preview_is_no_second_page():
    np.testing.assert_array_equal(decoded(frames("MPO")), decoded(picture_bytes(picture("red"), "JPEG")))
    page, preview = (picture("red"), 0), (picture("blue").resize((8, 8)), 1)
    for order in ((page, preview, preview), (preview, page)):
        with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as tiff:
            for image, subfile_type in order:
                image.save(tiff, "TIFF", tiffinfo={254: subfile_type})
                tiff.newFrame()
            content = file.getvalue()
        np.testing.assert_array_equal(decoded(content), picture("red"))


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WEBP", "AVIF"])
def test_every_orientation_is_undone_once(format):
    for orientation in range(10):
        (exif := Image.Exif())[0x0112] = orientation
        file = picture_bytes(PHOTO.crop((0, 0, 24, 16)), format, exif=exif)
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        np.testing.assert_array_equal(decoded(file), upright)
        np.testing.assert_array_equal(ImageOps.exif_transpose(media(file, "image").decode()), upright)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_damaged_exif_does_not_stop_a_picture(format, recwarn):
    orientation, resolution_as_text = struct.pack("<HHII", 274, 3, 1, 6), struct.pack("<HHI4s", 282, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation + resolution_as_text + bytes(4)
    photo = PHOTO.crop((0, 0, 24, 16))
    plain = decoded(picture_bytes(photo, format))
    np.testing.assert_array_equal(decoded(picture_bytes(photo, format, exif=exif)), np.rot90(plain, -1))
    for damaged in (exif[:20], b"Exif\0\0not a TIFF header"):
        np.testing.assert_array_equal(decoded(picture_bytes(photo, format, exif=damaged)), plain)
    assert not recwarn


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
    "two pages": (lambda: frames("TIFF"), "2 pages"),
    "two pages in memory": (lambda: Image.open(io.BytesIO(frames("TIFF"))), "2 pages"),
    "a GIF that moves": (lambda: frames("GIF"), "animation of 2 frames"),
    "a WebP that moves": (lambda: frames("WEBP"), "animation of 2 frames"),
    "a PNG that moves": (lambda: frames("PNG"), "animation of 2 frames"),
    "no numbers": (lambda: picture_bytes(Image.new("F", (8, 8), np.nan), "TIFF"), "finite"),
    "no pixels": (lambda: Image.new("L", (0, 0)), "0 by 0"),
    "normalized": (lambda: np.zeros((3, 8, 8), np.float32), "uint8"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_a_damaged_or_huge_one_is_refused_by_its_row(case):
    make, cause = DAMAGED[case]
    with pytest.raises(SemdecError, match=f"row 7.*\n?.*{cause}"):
        _ = media(make(), "image").seconds
