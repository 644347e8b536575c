"""Probes that choose how a new shard set shows its encoder the whole of each picture."""

import copy
import math
from dataclasses import replace
from typing import Any

import torch

from semdec.errors import SemdecError
from semdec.frozen.image_backbone import ImageBackbone, resized_size
from semdec.shards.manifest import MediaInfo, Resize

_WIDE, _TALL = (400, 100), (100, 400)
_CORNER_PIXELS = 2


def choose_preprocessing(backbone: ImageBackbone, own: MediaInfo) -> MediaInfo:
    """Return the first of three ways that suits the model, given the settings of its `own` processor.

    1. A model that takes any size gets each picture in its aspect ratio, with no more patches than the processor gives.
    2. A processor that crops nothing is left to size the picture, as the model was trained.
    3. Otherwise the picture is stretched to the size that the processor would crop it to.
    """
    stretch = _stretch_to_own_size(backbone, own)
    if stretch and (keep_aspect_ratio := _keep_aspect_ratio(backbone, own, stretch)):
        return replace(own, resize=keep_aspect_ratio)
    if _shows_every_corner(backbone) and _gives_one_length(backbone):
        return replace(own, drops_padding=backbone.pads_patches() or None)
    if stretch:
        return replace(own, resize=stretch)
    raise SemdecError(
        "the encoder's processor crops or tiles a picture, and that cannot be turned off.",
        "Pass another --encoder, or compute the features yourself and pass them as --columns.data_b.",
    )


def _stretch_to_own_size(backbone: ImageBackbone, own: MediaInfo) -> Resize | None:
    """Return the size that the processor gives a square picture, or None if it accepts no size but its own."""
    picture = backbone.dummy_input()
    pixels = backbone.pixel_values(picture)
    if pixels.ndim != 4:  # it has been cut into patches or tiles
        return None
    height, width = pixels.shape[2:]
    trial = _following(backbone, own, Resize(2 * width, height, patch_size=None))
    accepts_size = trial.pixel_values(picture).shape[2:] == (height, 2 * width)
    return Resize(width, height, patch_size=None) if accepts_size else None


def _keep_aspect_ratio(backbone: ImageBackbone, own: MediaInfo, size: Resize) -> Resize | None:
    """Measure the model's patch size. Return None unless it gives a vector for each patch of a picture of any shape."""
    backbone = copy.copy(backbone)
    backbone.model = copy.deepcopy(backbone.model)  # a low picture shrinks the windows of some Swin models for good

    def count_vectors(width: int, height: int) -> int:
        """Return the length of Data B at this size, or 0 if the model does not take the size."""
        trial = _following(backbone, own, Resize(width, height, patch_size=None))
        try:
            return _b_length(trial, trial.dummy_input())
        except Exception as error:  # each model raises a different error for a size that it does not take
            if isinstance(error.__cause__, torch.OutOfMemoryError):
                raise
            return 0

    patches = count_vectors(2 * size.width, size.height) - count_vectors(size.width, size.height)
    if patches <= 0:
        return None
    patch_size = round(math.sqrt(size.width * size.height / patches))
    side = round(math.sqrt(size.width * size.height) / patch_size) * patch_size
    resize = Resize(side, side, patch_size)  # it is square, so that the square dummy input has the longest Data B

    class_tokens = count_vectors(side, side) - (side // patch_size) ** 2
    for shape in ((side**2, 1), (1, side**2), (16, 9)):
        width, height = resized_size(resize, *shape)
        if class_tokens < 0 or count_vectors(width, height) != class_tokens + width * height // patch_size**2:
            return None
    return resize


def _shows_every_corner(backbone: ImageBackbone) -> bool:
    """Return whether a mark in any corner of a wide or a tall picture changes what the model gets."""
    for width, height in (_WIDE, _TALL):
        picture = backbone.dummy_input().resize((width, height))
        for left in (0, width - _CORNER_PIXELS):
            for top in (0, height - _CORNER_PIXELS):
                corner = left, top, left + _CORNER_PIXELS, top + _CORNER_PIXELS
                dark, light = picture.copy(), picture.copy()
                dark.paste("black", corner)
                light.paste("white", corner)
                if torch.equal(backbone.pixel_values(dark), backbone.pixel_values(light)):
                    return False
    return True


def _gives_one_length(backbone: ImageBackbone) -> bool:
    """Return whether Data B, with any padding, is as long for a wide or a tall picture as for a square one."""
    square = backbone.dummy_input()
    return len({_b_length(backbone, square.resize(size)) for size in (square.size, _WIDE, _TALL)}) == 1


def _following(backbone: ImageBackbone, own: MediaInfo, resize: Resize) -> ImageBackbone:
    """Return a backbone that shares this one's model, and resizes pictures in another way."""
    trial = copy.copy(backbone)
    trial.follow(replace(own, resize=resize))
    return trial


def _b_length(backbone: ImageBackbone, picture: Any) -> int:
    return int(backbone([picture], with_b=False).lengths[0])
