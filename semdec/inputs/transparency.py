"""These functions put a picture with transparent parts on a ground that it shows against.

The ground is white, unless that would hide whole shapes, such as white letters. A shape is a connected opaque area. One
that is light only in part, such as a printed page or a dark letter with a white fringe, shows against white.
"""

from typing import Any

import numpy as np

_MIN_CONTRAST = 40  # in gray levels
_MAX_HIDDEN_SHARE = 0.1  # of all opaque pixels


def put_on_ground(picture: Any) -> Any:
    """Composite an RGBA PIL image over white, or else over black, or else over gray."""
    from PIL import Image

    return Image.alpha_composite(Image.new("RGBA", picture.size, _choose_ground(picture)), picture)


def _choose_ground(picture: Any) -> str:
    alpha, gray = np.asarray(picture.getchannel("A")), np.asarray(picture.convert("L"))
    is_opaque = alpha > alpha.max() // 2
    if is_opaque.all() or not is_opaque.any():
        return "white"
    # Some programs darken a white shape's edge in step with its opacity.
    shows_on_white = gray < alpha * np.float32((255 - _MIN_CONTRAST) / alpha.max())
    if not _hides_shapes(is_opaque, shows_on_white):
        return "white"
    return "gray" if _hides_shapes(is_opaque, shows=gray > _MIN_CONTRAST) else "black"


def _hides_shapes(is_opaque: np.ndarray, shows: np.ndarray) -> bool:
    """Return whether a notable share of the opaque pixels are in shapes of which no pixel shows."""
    from scipy.ndimage import label  # type: ignore[import-untyped]

    shapes, _ = label(is_opaque, structure=np.ones((3, 3)))
    is_hidden = ~np.isin(shapes[is_opaque], shapes[is_opaque & shows])
    return bool(is_hidden.mean() > _MAX_HIDDEN_SHARE)
