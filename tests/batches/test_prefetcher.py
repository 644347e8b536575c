import weakref

import numpy as np
import torch

from semdec.batches.prefetcher import Prefetcher
from semdec.batches.reader import BatchReader
from semdec.cluster.world import World
from semdec.settings.run import Config, TrainConfig
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split

CPU, META = torch.device("cpu"), torch.device("meta")


def passes_of(shards):
    split, config = Split(shards, Manifest.read(shards), "train"), Config(train=TrainConfig(micro_tokens=1))
    return (
        BatchReader(split, config.model, config.aligner, config.train, World(0, 1, CPU))
        .read(split.entries(np.arange(6)))
        .packed_batches
    )


def test_a_micro_batch_reaches_the_device_only_when_its_turn_comes(shards):
    held, copies = [], []
    for packed in Prefetcher(META, None).feed(passes_of(shards)):
        copies.append(weakref.ref(packed.buffer))
        held.append([number for number, copy in enumerate(copies) if copy() is not None])
        assert packed.unpack().b.is_meta
    assert held == [[number] for number in range(6)]


def live_prefetcher(shards):
    return Prefetcher.of(shards, Manifest.read(shards), Config().model, True, CPU)


def test_a_pass_that_is_fed_twice_is_encoded_once(live_shards):
    prefetcher = live_prefetcher(live_shards)
    backbone = prefetcher.encoder.backbone
    first, second, *_ = passes_of(live_shards)
    before = backbone.model.backbone.micro_batches
    fed = list(prefetcher.feed([first, second, first]))
    assert backbone.model.backbone.micro_batches - before == 2
    assert torch.equal(fed[2].unpack().b, backbone([first.source_ids().numpy()]).b)


def test_the_encoder_runs_on_a_device_that_is_neither_a_cpu_nor_cuda(live_shards):
    backbone = live_prefetcher(live_shards).encoder.backbone
    backbone.model.to(META)
    features = backbone([np.arange(2), np.arange(3)])
    assert (features.a.device, features.b.device) == (META, META)
