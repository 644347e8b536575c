"""What feeds a model from a shard set: a loader that knows its costs, and the encoder if features are not stored."""

from functools import partial

from semdec.config import Config
from semdec.data.encoder import FrozenEncoder
from semdec.data.hub import load_encoder
from semdec.data.loader import Loader
from semdec.data.manifest import Manifest
from semdec.data.shards import Split
from semdec.models.flops import sample_flops
from semdec.world import World


def make_loader(split: Split, config: Config, world: World, encoder: FrozenEncoder | None) -> Loader:
    cost = partial(sample_flops, config=config, shape=split.manifest.encoder.shape)
    return Loader(split, world, cost, config.train.micro_tokens, config.train.read_threads, encoder)


def live_encoder(
    data: str, manifest: Manifest, config: Config, trust_remote_code: bool, world: World
) -> FrozenEncoder | None:
    """The frozen encoder, if the model needs features that the shards do not hold."""
    if manifest.features == "ab" or config.model.conditioning == "none":
        return None
    return load_encoder(manifest.encoder, data, trust_remote_code, world.device)
