"""The encoder for pictures."""

import logging
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from xxhash import xxh3_64_intdigest

from semdec.encoders.base import EncoderOptions, PreparedProblem
from semdec.encoders.media import MediaEncoder, PreprocessingChoice
from semdec.encoders.stats import ProblemStats
from semdec.errors import SemdecError
from semdec.frozen.image_backbone import ImageBackbone, resized_size
from semdec.frozen.media_backbone import Preprocessed
from semdec.frozen.patch_grid import averaged_size
from semdec.frozen.whole_picture import choose_preprocessing
from semdec.inputs.media import Media
from semdec.shards.manifest import MediaInfo, Resize

log = logging.getLogger("semdec")

_DEFAULT_GRID = 8
_DEFAULT_LAYERS = 1

_MIN_LINE_ASPECT_RATIO = 4  # a set is taken for lines of text if most of its pictures are this wide for their height
_LINE_HEIGHT = 56  # in pixels
_MAX_COLUMNS = 256  # a longer line is squeezed


class ImageEncoder(MediaEncoder[ImageBackbone]):
    """Encodes pictures. The number of patches may depend on a picture's shape, and is at most `max_b_length`."""

    kind = "image"
    backbone_class = ImageBackbone
    default_model = "facebook/dinov2-small"
    refused_flags = "prefix", "language", "max_source_tokens", "window"

    @property
    def _preprocessing(self) -> MediaInfo:
        assert self.record.info.media
        return self.record.info.media

    def _read_file(self, file: Media) -> Any:
        return file.decode()

    def _hash_input(self, content: Any, preprocessed: Preprocessed) -> int:
        """Hash a picture after any resizing and cropping. A blank one is hashed by its colour, whatever its shape."""
        if all(low == high for low, high in content.getextrema()):
            return xxh3_64_intdigest(bytes(content.getpixel((0, 0))))
        return xxh3_64_intdigest(b"".join(tensor.float().numpy().tobytes() for tensor in preprocessed.tensors.values()))

    def _prepare_file(self, file: Media) -> PreparedProblem:
        return super()._prepare_file(file)._replace(length=self._b_length(file.aspect_ratio), bounds=(0, file.size[0]))

    def estimate_b_length(self, stats: ProblemStats, drops_overlong: bool) -> int:
        total = sum(count * self._b_length(aspect_ratio) for aspect_ratio, count in stats.aspect_ratio_counts)
        return math.ceil(total / stats.rows)

    def _b_length(self, aspect_ratio: float) -> int:
        """Return the length of a picture's Data B, or its upper limit if the processor chooses the patches."""
        preprocessing = self._preprocessing
        resize = preprocessing.resize
        if not resize or not resize.patch_size:
            return self.max_b_length

        def count_cells(aspect_ratio: float) -> int:
            size = resized_size(resize, aspect_ratio, 1, bool(preprocessing.columns))
            columns, rows = (side // (resize.patch_size or 1) for side in size)
            if preprocessing.columns:
                return columns
            return math.prod(averaged_size(preprocessing.grid, columns, rows)) if preprocessing.grid else columns * rows

        # An early layer of a convolutional model has several vectors for each patch of its last.
        vectors_per_cell, class_tokens = divmod(self.max_b_length, count_cells(resize.width / resize.height))
        return class_tokens + vectors_per_cell * count_cells(aspect_ratio)

    @classmethod
    def _choose_preprocessing(
        cls, backbone: ImageBackbone, own: MediaInfo, options: EncoderOptions, stats: ProblemStats
    ) -> PreprocessingChoice:
        whole = choose_preprocessing(backbone, own)
        patch_size = whole.resize.patch_size if whole.resize else None
        wide_rows = sum(count for ratio, count in stats.aspect_ratio_counts if ratio >= _MIN_LINE_ASPECT_RATIO)
        if options.grid is None and patch_size and wide_rows > stats.rows / 2:
            log.info(
                "Most pictures are long and low, so each is stored as a sequence of columns. --grid overrides that."
            )
            return _choose_columns(whole, patch_size)
        if options.grid == "columns":
            return _choose_columns(whole, patch_size)

        if options.grid != "none":
            grid = int(options.grid or _DEFAULT_GRID)
            gridded = replace(whole, grid=grid)
            # An explicit grid may be meant for an earlier --layer, which can have more patches than the last.
            if options.grid or _shortens_data_b(backbone, whole, gridded):
                whole = gridded
        return PreprocessingChoice(whole, _max_length_with_padding(backbone, whole), _DEFAULT_LAYERS)


def _choose_columns(whole: MediaInfo, patch_size: int | None) -> PreprocessingChoice:
    if not patch_size:
        raise SemdecError(
            "--grid columns needs an encoder that takes pictures of any size, and this one has a fixed size.",
            f"Pass an --encoder such as {ImageEncoder.default_model}.",
        )
    height = max(1, round(_LINE_HEIGHT / patch_size)) * patch_size
    resize = Resize(_MAX_COLUMNS * patch_size, height, patch_size)
    return PreprocessingChoice(replace(whole, resize=resize, columns=True), _MAX_COLUMNS, _DEFAULT_LAYERS)


def _dummy_length(backbone: ImageBackbone, preprocessing: MediaInfo) -> int:
    backbone.follow(preprocessing)
    return int(backbone([backbone.dummy_input()], with_b=False).lengths[0])


def _shortens_data_b(backbone: ImageBackbone, whole: MediaInfo, gridded: MediaInfo) -> bool:
    with suppress(SemdecError):  # the encoder's vectors form no grid
        return _dummy_length(backbone, gridded) < _dummy_length(backbone, whole)
    return False


def _max_length_with_padding(backbone: ImageBackbone, preprocessing: MediaInfo) -> int | None:
    """Return the most vectors of Data B if the processor pads its patches. A square picture may have fewer."""
    if not preprocessing.drops_padding:
        return None
    padded_length = _dummy_length(backbone, replace(preprocessing, drops_padding=None, grid=None))
    return min(padded_length, preprocessing.grid**2) if preprocessing.grid else padded_length
