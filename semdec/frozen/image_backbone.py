"""The backbone for pictures."""

from typing import Any

import numpy as np
from torch import Tensor

from semdec.errors import SemdecError
from semdec.frozen.backbone import accepts_argument
from semdec.frozen.media_backbone import MediaBackbone, ModelInputs, Preprocessed, as_vectors
from semdec.frozen.patch_grid import as_columns, average_patches, find_patch_grid, fit_cells
from semdec.frozen.timm_models import has_channels_last
from semdec.shards.manifest import MediaInfo, Resize

_GEOMETRY_STEPS = "do_resize", "do_center_crop", "do_crop_margin", "do_thumbnail", "do_align_long_axis", "do_pad"
_PATCH_MASK = "pixel_attention_mask"


class ImageBackbone(MediaBackbone):
    """A frozen vision model. Its inputs are RGB pictures, which its processor sizes until `follow` says otherwise."""

    values_per_position = 3 * 14**2

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__(model, processor)
        self._resize: Resize | None = None
        self._drops_padding = False
        self._grid: int | None = None
        self._has_columns = False

    def follow(self, preprocessing: MediaInfo) -> None:
        self._grid = preprocessing.grid
        self._has_columns = bool(preprocessing.columns)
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
            item = item.resize(resized_size(self._resize, item.width, item.height, self._has_columns), resample)
        return super()._run_processor(item)

    def _b_vectors(self, hidden: Tensor, item: Preprocessed) -> Tensor:
        if self._has_columns:
            return as_columns(self._split_patches(hidden, item.tensors)[1])
        if self._grid:
            return average_patches(*self._split_patches(hidden, item.tensors), self._grid)
        return as_vectors(hidden)

    def _split_patches(self, hidden: Tensor, inputs: ModelInputs) -> tuple[Tensor, Tensor]:
        """Split a picture's hidden state into its class tokens (N, C), and its patches (C, rows, columns)."""
        if hidden.ndim == 3:
            return as_vectors(hidden)[:0], hidden
        pixels = inputs[self._processor.model_input_names[0]]
        size: tuple[int, int] | None = None
        if "spatial_shapes" in inputs:  # SigLIP 2's processor has cut the patches
            rows, columns = inputs["spatial_shapes"][0].tolist()
            size = columns, rows
        elif pixels.ndim == 4:
            patch_size = getattr(self.model.config, "patch_size", None)
            size = find_patch_grid(len(hidden), pixels.shape[3], pixels.shape[2], patch_size)
        if not size:
            raise SemdecError("the encoder's vectors do not form a grid of patches.", "Pass --grid none.")
        columns, rows = size
        class_tokens = len(hidden) - columns * rows
        return hidden[:class_tokens], hidden[class_tokens:].T.unflatten(1, (rows, columns))

    def _run(self, inputs: ModelInputs) -> Any:
        output = super()._run(inputs)
        if has_channels_last(self.model):
            output.last_hidden_state = output.last_hidden_state.movedim(-1, 1)
        return output


def resized_size(resize: Resize, width: float, height: float, has_columns: bool = False) -> tuple[int, int]:
    """Return the width and the height to which a picture of this size is resized."""
    if not resize.patch_size:
        return resize.width, resize.height
    if has_columns:
        columns = max(1, round(width / height * resize.height / resize.patch_size))
        return min(resize.width, columns * resize.patch_size), resize.height
    columns, rows = fit_cells(resize.width * resize.height // resize.patch_size**2, width, height)
    return columns * resize.patch_size, rows * resize.patch_size


def _has_patch_mask(tensors: ModelInputs) -> bool:
    """Return whether a processor's output has a (1, patches) mask that tells real patches from padding."""
    return _PATCH_MASK in tensors and tensors[_PATCH_MASK].ndim == 2
