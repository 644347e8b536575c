import weakref

import numpy as np
import torch

from semdec.batches import feeder
from semdec.batches.feeder import Feeder
from semdec.batches.reader import Reader
from semdec.config import Config, TrainConfig
from semdec.frozen.hub import load_encoder
from semdec.packed import map_tensors, moved
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split
from semdec.world import World

CPU, META = torch.device("cpu"), torch.device("meta")


def passes_of(shards):
    split, config = Split(shards, Manifest.read(shards), "train"), Config(train=TrainConfig(micro_tokens=1))
    return Reader(split, config, World(0, 1, CPU)).read(split.entries(np.arange(6))).micro_batches


def test_the_device_holds_the_pass_that_runs_and_the_next_with_all_their_indexes(shards, monkeypatch):
    copies, passes, feeding = [], passes_of(shards), Feeder(META, None)

    def noted(*args):
        copies.append(weakref.ref(copy := moved(*args)))
        return copy

    monkeypatch.setattr(feeder, "moved", noted)
    feeding.stage(passes[0])
    held, devices = [], set()
    for micro in feeding.feed(passes):
        held.append([number for number, copy in enumerate(copies) if copy()])
        map_tensors(lambda tensor: devices.add(tensor.device), micro)
    assert held == [[0, 1], [1, 2], [2, 3], [3, 4], [4, 5], [5]]
    assert devices == {META}
    assert micro.y_layout.to_self.unpad.is_meta


def test_a_pass_that_is_fed_twice_is_encoded_once(live_shards):
    encoder = load_encoder(Manifest.read(live_shards).encoder, live_shards, True, CPU)
    first, second, *_ = passes_of(live_shards)
    before = encoder.model.backbone.micro_batches
    fed = list(Feeder(CPU, encoder).feed([first, second, first]))
    assert encoder.model.backbone.micro_batches - before == 2
    assert torch.equal(fed[2].b.values, encoder(first.source)[1].values)


def test_the_encoder_runs_on_a_device_that_is_neither_a_cpu_nor_cuda(live_shards):
    encoder = load_encoder(Manifest.read(live_shards).encoder, live_shards, True, torch.device("cpu"))
    encoder.model.to(META)
    a, b = encoder(passes_of(live_shards)[0].source)
    assert (a.device, b.values.device) == (META, META)
