"""The backbone for pictures."""

from typing import Any

import numpy as np

from semdec.frozen.media_backbone import MediaBackbone


class ImageBackbone(MediaBackbone):
    """A frozen vision model. Its inputs are RGB pictures, and each gives the same number of patches."""

    def dummy_input(self, seed: int = 0) -> Any:
        from PIL import Image

        pixels = np.random.RandomState(seed).randint(256, size=(12, 12, 3), dtype=np.uint8)
        return Image.fromarray(pixels).resize((224, 224))
