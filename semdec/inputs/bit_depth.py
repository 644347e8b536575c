"""These functions reduce a picture of more than 8 bits a channel to 8 bits.

A file seldom says how much of its type's range it uses: a camera of 10 bits writes a PNG of 16. So a picture keeps the
scale of its type only if its values are not negative and span a quarter of that scale. Any other is stretched, so that
its darkest value is black and its brightest is white.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

_MIN_SHARE_OF_SCALE = 0.25
_VALUES_PER_OUTLIER = 10_000  # one value in this many is ignored at each end, such as a sensor's stuck pixel
_TIFF_SAMPLE_FORMAT = 339
_TIFF_UNSIGNED = (1,)

# Pillow keeps the high byte of a 16-bit colour. Told that the file has the other byte order, it keeps the low byte.
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTE_RAW_MODES = {
    f"{channels};16{order}": f"{channels};16{other_order}"
    for channels in ("RGB", "RGBA", "RGBX")
    for order, other_order in _OTHER_BYTE_ORDER.items()
}
_GRAY_WITH_ALPHA = "LA;16B"
_LOW_BYTE_RAW_MODES[_GRAY_WITH_ALPHA] = "ARGB"  # this has no other order, but "ARGB" reads its second byte as red


def gray_to_8_bits(picture: Any) -> Any:
    """Convert a grayscale PIL image of 16-bit, 32-bit or floating-point pixels."""
    from PIL import Image

    pixels = np.asarray(picture)
    is_32_bit_tiff = picture.mode == "I" and picture.format == "TIFF"
    if is_32_bit_tiff and picture.tag_v2.get(_TIFF_SAMPLE_FORMAT, _TIFF_UNSIGNED) == _TIFF_UNSIGNED:
        pixels = pixels.view(np.uint32)  # Pillow reads them as signed

    finite = pixels[np.isfinite(pixels)]
    if not finite.size:
        raise ValueError("none of its pixels is a finite number")
    brightest = float(finite.max())
    full_scale = 65535
    if picture.mode == "F":
        full_scale = 1 if brightest <= 1 else 255
    white = max(full_scale, brightest)
    darkest_shown, brightest_shown = _range_to_stretch(finite, white) or (0, white)
    return Image.fromarray(_scale(pixels, darkest_shown, brightest_shown))


def has_16_bit_colour(picture: Any) -> bool:
    """Return whether a file that is open, and not yet loaded, has 16 bits in each of several channels."""
    return any(_raw_mode(tile) in _LOW_BYTE_RAW_MODES for tile in picture.tile)


def colour_to_8_bits(picture: Any, reopen: Callable[[], Any]) -> Any:
    """Stretch a picture of 16-bit colour if it needs that. Pillow has kept only its high bytes, so it is read again."""
    from PIL import Image

    pixels = np.array(picture)
    colours = pixels[..., :3].astype(np.uint16) << 8 | _read_low_bytes(reopen())
    shown_range = _range_to_stretch(colours.ravel(), white=65535)
    if not shown_range:
        return picture
    pixels[..., :3] = _scale(colours, *shown_range)
    return Image.fromarray(pixels)


def _read_low_bytes(picture: Any) -> np.ndarray:
    """Load the low bytes of a file's 16-bit colours, as (height, width, 3), or (height, width, 1) if it is gray."""
    raw_mode = _raw_mode(picture.tile[0])
    low_byte_mode = _LOW_BYTE_RAW_MODES[raw_mode]
    picture.tile = [
        tile._replace(args=low_byte_mode if isinstance(tile.args, str) else (low_byte_mode, *tile.args[1:]))
        for tile in picture.tile
    ]
    return np.asarray(picture)[..., : 1 if raw_mode == _GRAY_WITH_ALPHA else 3]


def _raw_mode(tile: Any) -> Any:
    """Return Pillow's name for the layout of the bytes in one stretch of a file."""
    return tile.args[0] if isinstance(tile.args, tuple) else tile.args


def _range_to_stretch(values: np.ndarray, white: float) -> tuple[float, float] | None:
    """Return the values to show as black and as white, or None if the scale from 0 to `white` suits the picture."""
    outliers = len(values) // _VALUES_PER_OUTLIER
    ranks = [0, outliers, len(values) - 1 - outliers, len(values) - 1]
    minimum, low, high, maximum = map(float, np.partition(values, ranks)[ranks])
    if low == high:  # the outliers are all that the picture shows
        low, high = minimum, maximum
    suits_scale = low >= 0 and high - low >= _MIN_SHARE_OF_SCALE * white
    return None if suits_scale or low == high else (low, high)


def _scale(pixels: np.ndarray, black: float, white: float) -> np.ndarray:
    """Map the range from `black` to `white` onto 0 to 255. A pixel that is NaN becomes black."""
    scaled = (pixels.astype(np.float64) - black) * (255 / (white - black))
    return np.nan_to_num(scaled.clip(0, 255)).round().astype(np.uint8)
