"""The encoder for pictures."""

from typing import Any

from semdec.encoders.media import MediaEncoder
from semdec.frozen.image_backbone import ImageBackbone
from semdec.inputs.media import Media


class ImageEncoder(MediaEncoder[ImageBackbone]):
    """Encodes pictures. Every picture gives the same number of patches."""

    kind = "image"
    backbone_class = ImageBackbone
    default_model = "facebook/dinov2-small"
    refused_flags = "prefix", "language", "max_source_tokens"

    def _read_file(self, file: Media) -> Any:
        return file.decode()
