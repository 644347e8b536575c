"""These functions decode pictures, with Pillow.

Their `content` is a binary file object, a PIL image or an array of pixels. A bad picture raises a `ValueError`, whose
message `Media` puts into an error that names the row.
"""

import io
import warnings
from typing import Any

import numpy as np

from semdec.errors import SemdecError, first_line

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
    """Decode a picture only to raise if it is damaged."""
    picture = _open_picture(content)
    if isinstance(content, io.IOBase):
        picture.draft(None, (1, 1))  # a JPEG is then decoded at 1/8 scale, which still reads every byte
    picture.load()


def decode_picture(content: Any) -> Any:
    """Return a PIL image as a viewer shows it: upright, in RGB, and with any transparent parts on white."""
    from PIL import Image, ImageOps

    picture = ImageOps.exif_transpose(_open_picture(content))
    if picture.mode.startswith(("I", "F")):  # `convert` would clip these integer and float modes at 255
        picture = Image.fromarray(_scale_to_uint8(picture))
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    return picture.convert("RGB")


def _scale_to_uint8(picture: Any) -> np.ndarray:
    """Scale the pixels of a 16-bit, 32-bit or floating-point grayscale picture to the range 0 to 255."""
    pixels = np.nan_to_num(np.asarray(picture, np.float32)).clip(0)
    if picture.mode != "F":
        white_level = 65535
    elif pixels.max() <= 1:
        white_level = 1
    else:
        white_level = 255
    return (pixels * (255 / max(white_level, pixels.max()))).round().astype(np.uint8)


def _open_picture(content: Any) -> Any:
    """Return a PIL image after checking its size. For a file, only the header is read."""
    from PIL import Image, UnidentifiedImageError

    picture = Image.fromarray(content) if isinstance(content, np.ndarray) else content
    if isinstance(content, io.IOBase):
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                picture = Image.open(content, formats=_ALLOWED_PILLOW_FORMATS)  # type: ignore[arg-type]
        except UnidentifiedImageError:
            raise ValueError("it is no picture of a known format") from None
        except Image.DecompressionBombError as error:
            raise ValueError(first_line(error).partition(", could")[0]) from None
    width, height = picture.size
    if width * height > _MAX_PIXELS or max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        limits = f"{_MAX_PIXELS // 10**6} megapixels, and sides of {_MAX_ASPECT_RATIO} to 1"
        raise ValueError(f"it has {width:,} by {height:,} pixels, and the limits are {limits}")
    return picture
