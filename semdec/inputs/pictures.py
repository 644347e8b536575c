"""Decoding pictures, with Pillow. A `ValueError` says what is wrong with one."""

import io
import warnings
from typing import Any

import numpy as np

from semdec.errors import SemdecError, summary

FORMATS = "JPEG, PNG, WebP, AVIF, GIF, BMP, TIFF or PPM"
# The last two are known only so that their rows get an error, where they would otherwise be passed over.
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm"}
SUFFIXES |= {".heic", ".svg"}
_OPENED = "JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM"  # Pillow would hand EPS to another program
_MOST_PIXELS = 150_000_000
_MOST_ASPECT = 200  # a processor scales the short side up, whatever that makes of the long one


def from_object(value: Any, where: str) -> Any:
    """A PIL image as it is, or one from an array of bytes."""
    if hasattr(value, "getbands"):
        return value
    array = np.asarray(value)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise SemdecError(
            f"{where} is an array of type {array.dtype} and shape {array.shape}.",
            "Give one of uint8, as (height, width) or (height, width, 3 or 4).",
        )
    return array


def check(content: Any) -> None:
    """Decode all of it. A JPEG file is decoded at an eighth of its size, which reads all its bytes too."""
    picture = _opened(content)
    if isinstance(content, io.IOBase):
        picture.draft(None, (1, 1))
    picture.load()


def read(content: Any) -> Any:
    """As a viewer shows it: upright, in RGB, and on white where it is transparent."""
    from PIL import Image, ImageOps

    picture = ImageOps.exif_transpose(_opened(content))
    if picture.mode.startswith(("I", "F")):  # `convert` would clip these at 255
        values = np.nan_to_num(np.asarray(picture, np.float32)).clip(0)
        white = 65535 if picture.mode != "F" else 1 if values.max() <= 1 else 255
        picture = Image.fromarray((values * (255 / max(white, values.max()))).round().astype(np.uint8))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _opened(content: Any) -> Any:
    """It reads only the header."""
    from PIL import Image, UnidentifiedImageError

    picture = Image.fromarray(content) if isinstance(content, np.ndarray) else content
    if isinstance(content, io.IOBase):
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                picture = Image.open(content, formats=_OPENED)  # type: ignore[arg-type]
        except UnidentifiedImageError:
            raise ValueError("it is no picture of a known format") from None
        except Image.DecompressionBombError as error:
            raise ValueError(summary(error).partition(", could")[0]) from None
    width, height = picture.size
    if width * height > _MOST_PIXELS or max(width, height) > _MOST_ASPECT * min(width, height):
        limits = f"{_MOST_PIXELS // 10**6} megapixels, and sides of {_MOST_ASPECT} to 1"
        raise ValueError(f"it has {width:,} by {height:,} pixels, and the limits are {limits}")
    return picture
