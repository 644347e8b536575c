"""What feeds a model from a shard set: a loader that knows its costs, and the encoder if features are not stored."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

from semdec.config import Config
from semdec.data.batch import Batch, Collator
from semdec.data.encoder import FrozenEncoder
from semdec.data.feeder import Feeder
from semdec.data.hub import load_encoder
from semdec.data.layout import Buckets, Pattern
from semdec.data.loader import Loader
from semdec.data.manifest import Manifest
from semdec.data.shards import Split
from semdec.errors import SemdecError
from semdec.models.flops import sample_flops
from semdec.world import World


def make_loader(split: Split, config: Config, world: World, pattern: type[Pattern] = Buckets) -> Loader:
    cost = partial(sample_flops, config=config, shape=split.manifest.encoder.shape)
    collate = Collator(config, pattern, pins=world.device.type == "cuda")
    return Loader(split, world, cost, collate, config.train.micro_tokens, config.train.read_threads)


def live_encoder(
    data: str, manifest: Manifest, config: Config, trust_remote_code: bool, world: World
) -> FrozenEncoder | None:
    """The frozen encoder, if the model needs features that the shards do not hold."""
    if manifest.features == "ab" or config.model.conditioning == "none":
        return None
    return load_encoder(manifest.encoder, data, trust_remote_code, world.device)


class Lookahead:
    """Fetches each step's batch while the device still computes the step before.

    Only the rank that reads a damaged sample knows of it. Found so early, the news can travel with that step's figures,
    and needs no collective of its own that would wait for the device.
    """

    def __init__(self, batches: Iterator[Batch], feeder: Feeder, world: World) -> None:
        self._batches, self._feeder, self._world = batches, feeder, world
        self._next: Batch | Exception | None = None
        self.all_fetched = False
        """Whether every rank is known to have its next batch."""
        self.waited = 0.0
        """Seconds spent on reads that were not ready, since the last batch was asked for."""

    def fetch(self) -> bool:
        """Returns whether it went well."""
        started = time.perf_counter()
        try:
            self._next = self._next or next(self._batches)
        except (SemdecError, OSError) as error:
            self._next = error
        self.waited += time.perf_counter() - started
        if isinstance(self._next, Batch):
            self._feeder.stage(self._next.passes[0])
        return isinstance(self._next, Batch)

    def take(self) -> Batch:
        self.waited = 0.0
        with nullcontext() if self.all_fetched else self._world.together():
            self.fetch()
            batch, self._next, self.all_fetched = self._next, None, False
            if isinstance(batch, Exception):
                raise batch
        assert batch is not None
        return batch
