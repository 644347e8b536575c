"""These functions put a picture with transparent parts on a ground: white, or black if white would hide it."""

from typing import Any

import numpy as np

_LIGHT = 216  # a gray level from which a pixel hardly shows against white
_MIN_LIGHT_SHARE_OF_FIGURE = 1 / 3
_MIN_LIGHT_SHARE_OF_OUTLINE = 1 / 2
_MAX_FIGURE_SHARE_OF_PICTURE = 3 / 4


def put_on_ground(picture: Any) -> Any:
    """Composite an RGBA PIL image over its ground."""
    from PIL import Image

    ground = "black" if _is_lost_on_white(picture) else "white"
    return Image.alpha_composite(Image.new("RGBA", picture.size, ground), picture)


def _is_lost_on_white(picture: Any) -> bool:
    """Return whether the figure, which is the opaque part, is light and is told from the ground only by its shape.

    That is not so for a white figure with a dark outline, for dark letters with a light fringe, or for a printed page
    with transparent corners.
    """
    alpha = np.asarray(picture.getchannel("A"))
    figure = alpha > alpha.max() // 2
    is_light = np.asarray(picture.convert("L")) >= _LIGHT
    padded = np.pad(figure, 1, mode="edge")
    interior = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
    outline = figure & ~interior
    if not outline.any():
        return False
    light_share = is_light[figure].mean()
    if figure.mean() > _MAX_FIGURE_SHARE_OF_PICTURE:
        return bool(light_share == 1)  # such as a white sheet with letters cut out of it
    return bool(light_share > _MIN_LIGHT_SHARE_OF_FIGURE and is_light[outline].mean() > _MIN_LIGHT_SHARE_OF_OUTLINE)
