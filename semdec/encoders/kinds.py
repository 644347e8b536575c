"""The choice of an encoder class for each kind of input.

A new encoder is one subclass of `Encoder` and one entry in `ENCODERS`. If it reads a new type of file, such as video,
that type also needs a name in `InputKind`, and code in `semdec.inputs` that reads it.
"""

import torch

from semdec.encoders.audio import AudioEncoder
from semdec.encoders.base import Encoder, EncoderRecord, NeededOutputs
from semdec.encoders.image import ImageEncoder
from semdec.encoders.precomputed import PrecomputedEncoder
from semdec.encoders.text import TextEncoder
from semdec.frozen.backbone import Backbone
from semdec.shards.manifest import InputKind

ENCODERS: dict[InputKind, type[Encoder]] = {
    "text": TextEncoder,
    "audio": AudioEncoder,
    "image": ImageEncoder,
    "precomputed": PrecomputedEncoder,
}


def open_encoder(
    record: EncoderRecord, needs: NeededOutputs, device: torch.device | None = None, backbone: Backbone | None = None
) -> Encoder:
    """Create an encoder from its saved description. Its backbone is loaded on first use."""
    return ENCODERS[record.info.kind](record, needs, device, backbone)
