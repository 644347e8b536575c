"""What feeds a model from a shard set: a reader that knows its costs, and the encoder if features are not stored."""

from functools import partial

import numpy as np

from semdec.config import Config
from semdec.data.assignment import Assignment, assign
from semdec.data.batch import Collator
from semdec.data.encoder import FrozenEncoder
from semdec.data.hub import load_encoder
from semdec.data.layout import Buckets, Pattern
from semdec.data.manifest import EncoderShape, Manifest
from semdec.data.reader import Reader
from semdec.data.shards import Split
from semdec.models.flops import sample_flops
from semdec.world import World


def assign_batch(entries: np.ndarray, config: Config, shape: EncoderShape, ranks: int) -> Assignment:
    costs, tokens = sample_flops(entries, config, shape), entries["source"] + entries["target"]
    return assign(costs, tokens, ranks, config.train.micro_tokens)


def make_reader(split: Split, config: Config, world: World, pattern: type[Pattern] = Buckets) -> Reader:
    assign_entries = partial(assign_batch, config=config, shape=split.manifest.encoder.shape, ranks=world.size)
    collate = Collator(config, pattern, pins=world.device.type == "cuda")
    return Reader(split, world, assign_entries, collate, config.train.read_threads)


def live_encoder(
    data: str, manifest: Manifest, config: Config, trust_remote_code: bool, world: World
) -> FrozenEncoder | None:
    """The frozen encoder, if the model needs features that the shards do not hold."""
    if manifest.features == "ab" or config.model.conditioning == "none":
        return None
    return load_encoder(manifest.encoder, data, trust_remote_code, world.device)
