"""The encoder for pictures."""

import math
from typing import Any

from xxhash import xxh3_64_intdigest

from semdec.encoders.base import PreparedProblem
from semdec.encoders.media import MediaEncoder
from semdec.encoders.stats import ProblemStats
from semdec.frozen.image_backbone import ImageBackbone, resized_size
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

    def _hash_input(self, content: Any) -> int:
        """Hash a picture after any resizing and cropping. A blank one is hashed by its colour, whatever its shape."""
        if all(low == high for low, high in content.getextrema()):
            return xxh3_64_intdigest(bytes(content.getpixel((0, 0))))
        return xxh3_64_intdigest(self.backbone.pixel_values(content).float().numpy().tobytes())

    def _prepare_file(self, file: Media) -> PreparedProblem:
        return super()._prepare_file(file)._replace(length=self._b_length(file.aspect_ratio))

    def estimate_b_length(self, stats: ProblemStats, drops_overlong: bool) -> int:
        total = sum(count * self._b_length(aspect_ratio) for aspect_ratio, count in stats.aspect_ratio_counts)
        return math.ceil(total / stats.rows)

    def _b_length(self, aspect_ratio: float) -> int:
        """Return the length of a picture's Data B, or its upper limit if the processor chooses the patches."""
        resize = self._preprocessing.resize
        if not resize or not resize.patch_size:
            return self.max_b_length
        # An early layer of a convolutional model has several vectors for each patch of its last.
        max_patches = resize.width * resize.height // resize.patch_size**2
        vectors_per_patch, class_tokens = divmod(self.max_b_length, max_patches)
        patches = math.prod(resized_size(resize, aspect_ratio, 1)) // resize.patch_size**2
        return class_tokens + vectors_per_patch * patches

    @classmethod
    def _apply_length_limit(
        cls, backbone: ImageBackbone, preprocessing: MediaInfo, limit: int | None
    ) -> tuple[MediaInfo, int | None]:
        preprocessing = choose_preprocessing(backbone, preprocessing)
        # A square picture may not fill the length that the processor pads to, so that is measured with its padding.
        padded_length = int(backbone([backbone.dummy_input()]).lengths[0]) if preprocessing.drops_padding else None
        backbone.follow(preprocessing)
        return preprocessing, padded_length
