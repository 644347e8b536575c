"""The encoder for pictures."""

from typing import Any

from semdec.encoders.media import MediaEncoder
from semdec.frozen.image_backbone import ImageBackbone
from semdec.frozen.whole_picture import choose_preprocessing
from semdec.inputs.media import Media
from semdec.shards.manifest import MediaInfo


class ImageEncoder(MediaEncoder[ImageBackbone]):
    """Encodes pictures. The number of patches may depend on a picture's shape, and is at most `max_b_length`."""

    kind = "image"
    backbone_class = ImageBackbone
    default_model = "facebook/dinov2-small"
    refused_flags = "prefix", "language", "max_source_tokens"

    @property
    def _preprocessing(self) -> MediaInfo:
        assert self.record.info.media
        return self.record.info.media

    def _load_backbone(self) -> ImageBackbone:
        backbone = super()._load_backbone()
        backbone.follow(self._preprocessing)
        return backbone

    def _read_file(self, file: Media) -> Any:
        return file.decode()

    @classmethod
    def _apply_length_limit(
        cls, backbone: ImageBackbone, preprocessing: MediaInfo, limit: int | None
    ) -> tuple[MediaInfo, int | None]:
        preprocessing = choose_preprocessing(backbone, preprocessing)
        # A square picture may not fill the length that the processor pads to, so that is measured with its padding.
        padded_length = int(backbone([backbone.dummy_input()]).lengths[0]) if preprocessing.drops_padding else None
        backbone.follow(preprocessing)
        return preprocessing, padded_length
