"""These functions decode pictures, with Pillow.

Their `content` is a binary file object, a PIL image or an array of pixels. A bad picture raises a `ValueError`, whose
message `Media` puts into an error that names the row.
"""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from semdec.errors import SemdecError, first_line
from semdec.inputs.bit_depth import colour_to_8_bits, gray_to_8_bits, has_16_bit_colour
from semdec.inputs.transparency import put_on_ground

FORMATS = "JPEG, PNG, WebP, AVIF, GIF, BMP, TIFF or PPM"
_SUPPORTED_SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".avif",
    ".gif",
    ".bmp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
}
# These suffixes are recognized so that such a file gets an error, instead of being skipped silently.
_UNSUPPORTED_SUFFIXES = {".heic", ".svg"}
SUFFIXES = _SUPPORTED_SUFFIXES | _UNSUPPORTED_SUFFIXES

# Without this list, Pillow would also open EPS, for which it runs an external program.
_ALLOWED_PILLOW_FORMATS = "JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM"
_MAX_PIXELS = 150_000_000
# An image processor scales the short side up to a fixed size, which would make a very thin picture huge.
_MAX_ASPECT_RATIO = 200

_WARNINGS_LOCK = threading.Lock()

_EXIF_ORIENTATION = 274
_TRANSPOSITIONS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_TIFF_SUBFILE_TYPE = 254
_TIFF_REDUCED_OR_MASK = 0b101


def is_image_or_array(value: Any) -> bool:
    """Return whether a value looks like a PIL image or converts to an array, without importing Pillow."""
    if hasattr(value, "mode"):
        return hasattr(value, "__array_interface__")
    return hasattr(value, "__array__")


def validate_in_memory(value: Any, location: str) -> Any:
    """Return a PIL image unchanged. Convert any other value to an array, which must hold uint8 pixels."""
    if hasattr(value, "getbands"):
        return value
    array = np.asarray(value)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise SemdecError(
            f"{location} is an array of type {array.dtype} and shape {array.shape}.",
            "Give one of uint8, as (height, width) or (height, width, 3 or 4).",
        )
    return array


def check_decodes(content: Any) -> None:
    """Decode a picture only to raise if `decode_picture` would."""
    picture = _open_picture(content)
    if isinstance(content, io.IOBase):
        picture.draft(None, (1, 1))  # a JPEG is then decoded at 1/8 scale, which still reads every byte
    _render(picture, content)


def decode_picture(content: Any) -> Any:
    """Return an upright PIL image in 8-bit RGB, with any transparent parts on a ground that they show against."""
    return _render(_open_picture(content), content)


def upright_size(content: Any) -> tuple[int, int]:
    """Return an upright picture's width and height. For a file, only the header is read."""
    picture = _open_picture(content)
    transposition = _transposition(picture) if "exif" in picture.info else None
    is_on_its_side = transposition in ("TRANSPOSE", "TRANSVERSE", "ROTATE_90", "ROTATE_270")
    return (picture.height, picture.width) if is_on_its_side else (picture.width, picture.height)


def _render(picture: Any, content: Any) -> Any:
    """Decode a picture that has been opened from `content`."""
    from PIL import Image

    drops_low_bytes = isinstance(content, io.IOBase) and has_16_bit_colour(picture)
    picture.load()
    transposition = _transposition(picture)
    if picture.mode.startswith(("I", "F")):  # `convert` would clip these integer and float modes at 255
        picture = gray_to_8_bits(picture)
    elif drops_low_bytes:
        picture = colour_to_8_bits(picture, reopen=lambda: _open_picture(content))
    if picture.has_transparency_data:
        picture = put_on_ground(picture.convert("RGBA"))
    picture = picture.convert("RGB")
    if transposition:
        picture = picture.transpose(Image.Transpose[transposition])
    picture.info = {}  # the orientation is applied, and an image processor must not apply it again
    return picture


@contextmanager
def _without_warnings() -> Iterator[None]:
    """Hide Pillow's warnings about a picture's size or metadata. The filters are global, so threads take turns."""
    with _WARNINGS_LOCK, warnings.catch_warnings(action="ignore"):
        yield


def _transposition(picture: Any) -> str | None:
    """Name the transposition that makes a loaded picture upright. Like a viewer, it ignores EXIF that is damaged."""
    try:
        with _without_warnings():
            return _TRANSPOSITIONS.get(picture.getexif().get(_EXIF_ORIENTATION))
    except Exception:  # Pillow's parser raises errors of many types
        return None


def _open_picture(content: Any) -> Any:
    """Return a PIL image after checking its size and its number of pages. For a file, only headers are read."""
    from PIL import Image, UnidentifiedImageError

    picture = Image.fromarray(content) if isinstance(content, np.ndarray) else content
    if isinstance(content, io.IOBase):
        try:
            with _without_warnings():
                picture = Image.open(content, formats=_ALLOWED_PILLOW_FORMATS)  # type: ignore[arg-type]
        except UnidentifiedImageError:
            raise ValueError("it is no picture of a known format") from None
        except Image.DecompressionBombError as error:
            raise ValueError(first_line(error).partition(", could")[0]) from None
    _seek_only_page(picture)
    width, height = picture.size
    if not 0 < width * height <= _MAX_PIXELS or max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        limits = f"{_MAX_PIXELS // 10**6} megapixels, and sides of {_MAX_ASPECT_RATIO} to 1"
        raise ValueError(f"it has {width:,} by {height:,} pixels, and the limits are {limits}")
    return picture


def _seek_only_page(picture: Any) -> None:
    """Move to a file's one picture, or raise if it has several pages or frames.

    Two kinds of frame only accompany a picture: those after the first of an MPO, in which a phone stores a preview or a
    depth map, and those that a TIFF marks as a reduced copy or a mask.
    """
    if not getattr(picture, "is_animated", False) or picture.format == "MPO":
        return
    if picture.format != "TIFF":
        raise ValueError(f"it is an animation of {picture.n_frames:,} frames, and a row takes one still picture")
    pages = []
    for frame in range(picture.n_frames):
        picture.seek(frame)
        if not picture.tag_v2.get(_TIFF_SUBFILE_TYPE, 0) & _TIFF_REDUCED_OR_MASK:
            pages.append(frame)
    picture.seek(min(pages, default=0))
    if len(pages) > 1:
        raise ValueError(f"it has {len(pages):,} pages, and each needs a file and a row of its own")
