"""The choice of an encoder class for each kind of input. A new kind needs its class and one entry in `ENCODERS`."""

import torch

from semdec.encoders.base import Encoder, EncoderRecord, Outputs
from semdec.encoders.media import AudioEncoder, ImageEncoder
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
    record: EncoderRecord, outputs: Outputs, device: torch.device, backbone: Backbone | None = None
) -> Encoder:
    """Create the encoder that a shard set or a model folder records. Its weights are loaded on first use."""
    return ENCODERS[record.info.kind](record, outputs, device, backbone)
