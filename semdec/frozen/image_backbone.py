"""The backbone for pictures."""

import math
from typing import Any

import numpy as np

from semdec.frozen.backbone import accepts_argument
from semdec.frozen.media_backbone import MediaBackbone, ModelInputs
from semdec.frozen.timm_models import has_channels_last
from semdec.shards.manifest import MediaInfo, Resize

_GEOMETRY_STEPS = "do_resize", "do_center_crop", "do_crop_margin", "do_thumbnail", "do_align_long_axis", "do_pad"
_PATCH_MASK = "pixel_attention_mask"


class ImageBackbone(MediaBackbone):
    """A frozen vision model. Its inputs are RGB pictures, which its processor sizes until `follow` says otherwise."""

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor)
        self._resize: Resize | None = None
        self._drops_padding = False

    def follow(self, preprocessing: MediaInfo) -> None:
        """Prepare pictures from here on as a shard set records."""
        self._resize = preprocessing.resize
        self._drops_padding = bool(preprocessing.drops_padding)
        replaced_steps = _GEOMETRY_STEPS if self._resize else ()
        self._processor_options = {step: False for step in replaced_steps if getattr(self._processor, step, False)}

    def dummy_input(self, seed: int = 0) -> Any:
        from PIL import Image

        pixels = np.random.RandomState(seed).randint(256, size=(12, 12, 3), dtype=np.uint8)
        return Image.fromarray(pixels).resize((224, 224))

    def pixel_values(self, picture: Any) -> Any:
        """Return the tensor in which the model gets this picture."""
        return self._preprocess(picture)[self._processor.model_input_names[0]]

    def pads_patches(self) -> bool:
        """Return whether the processor cuts a picture into patches and pads their number, as SigLIP 2's does."""
        return _has_patch_mask(self._run_processor(self.dummy_input()))

    def _preprocess(self, item: Any) -> ModelInputs:
        tensors = dict(self._run_processor(item))
        if self._drops_padding:
            is_real = tensors[_PATCH_MASK][0].bool()
            tensors |= {name: tensors[name][:, is_real] for name in ("pixel_values", _PATCH_MASK)}
        if _has_patch_mask(tensors) and not accepts_argument(self.model, _PATCH_MASK):
            tensors["attention_mask"] = tensors[_PATCH_MASK]  # its name in SigLIP 2's vision tower in transformers 4
        return self._accepted_by_model(tensors)

    def _run_processor(self, item: Any) -> ModelInputs:
        from PIL import Image

        if self._resize:
            resample = getattr(self._processor, "resample", Image.Resampling.BICUBIC)
            item = item.resize(resized_size(self._resize, *item.size), resample)
        return super()._run_processor(item)

    def _run(self, inputs: ModelInputs) -> Any:
        output = super()._run(inputs)
        if has_channels_last(self.model):
            output.last_hidden_state = output.last_hidden_state.movedim(-1, 1)
        return output


def resized_size(resize: Resize, width: float, height: float) -> tuple[int, int]:
    """Return the width and the height to which a picture of this size is resized."""
    if not resize.patch_size:
        return resize.width, resize.height
    max_patches = resize.width * resize.height // resize.patch_size**2
    aspect_ratio = max(width, height) / min(width, height)
    # The short side is rounded up if it lacks under a quarter of a patch. The long side is then squeezed a little.
    short_patches = max(1, math.floor(math.sqrt(max_patches / aspect_ratio) + 0.25))
    long_patches = min(round(short_patches * aspect_ratio), max_patches // short_patches)
    short_side, long_side = short_patches * resize.patch_size, long_patches * resize.patch_size
    return (long_side, short_side) if width >= height else (short_side, long_side)


def _has_patch_mask(tensors: ModelInputs) -> bool:
    """Return whether a processor's output has a (1, patches) mask that tells real patches from padding."""
    return _PATCH_MASK in tensors and tensors[_PATCH_MASK].ndim == 2
