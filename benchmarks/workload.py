"""The benchmarks train on random ids of realistic lengths, with a random encoder of Semantic-Lite-2's size."""

import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import NormalDist

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from torch import nn

from benchmarks.measure import DEVICE, DTYPE
from semdec.batches.order import random_sample
from semdec.batches.prefetcher import Prefetcher
from semdec.batches.reader import BatchReader
from semdec.cluster.stopping import StopRequest
from semdec.cluster.world import World
from semdec.frozen.tokens import Tokenizers
from semdec.models.flops import Flops
from semdec.models.joint import JointModel
from semdec.models.scaling import ScaleFactors
from semdec.settings.flags import flatten_sections
from semdec.settings.run import Y_MAX_TOKENS, Y_VOCAB_SIZE, Config, ModelConfig, TrainConfig, YEncoderConfig
from semdec.shards.manifest import (
    EMBEDDING_FILE,
    EncoderInfo,
    EncoderShape,
    FeatureSpec,
    Manifest,
    TextFormat,
    checksum,
)
from semdec.shards.samples import FEATURE_DTYPE, ID_DTYPE, Sample, Text, open_shard_writer
from semdec.shards.split import Split
from semdec.shards.storage import Location
from semdec.training.configure import build_run_config, merge_config_layers
from semdec.training.loop import run_steps
from semdec.training.normalization import fit_feature_norms
from semdec.training.start import start_job
from tests.oracle.step import pad


@dataclass(frozen=True)
class Size:
    """A `Size` scales the default model and its encoder down, for benchmarks that must run quickly."""

    shrink: int
    """Every width is divided by this factor, and the vocabulary size by its square."""
    table_rows: int = 131072

    @property
    def shape(self):
        a, b = FeatureSpec(256 // self.shrink, 1), FeatureSpec(2048 // self.shrink, 1)
        table = FeatureSpec(b.width, 2 ** round(np.log2(b.width) / 2))  # This makes the head's scale factor 1.
        return EncoderShape(a, b, table=table, table_rows=self.table_rows // self.shrink**2)

    def config(self, data="", out="", **train):
        """Return a config with no dropout and a learning rate of 0, so that all contenders get the same loss."""
        width, heads = 1024 // self.shrink, max(1, 16 // self.shrink)
        return Config(
            str(data),
            str(out),
            train=TrainConfig(**{"lr": 0, "infonce_weight": 0, "timeout": 3600} | train),
            model=ModelConfig(width, heads, 1, width, dropout=0),
            y_encoder=YEncoderConfig(768 // self.shrink, 1536 // self.shrink, max(1, 12 // self.shrink), dropout=0),
        )

    def flops(self, config):
        return Flops(config.model, config.aligner, config.train, self.shape)

    def model(self, config):
        """Return a model with a run's initial weights, in the form in which a model folder stores them."""
        torch.manual_seed(config.train.seed)
        model = JointModel(config.model, config.aligner, self.shape, 2048)
        if config.data:
            cpu, split = torch.device("cpu"), Split(config.data, Manifest.read(config.data), "train")
            fit_feature_norms(
                model.decoder,
                reader_of(split, config, World(0, 1, cpu)),
                Prefetcher(cpu, None),
                partial(random_sample, len(split)),
            )
        model.load_weights(
            ScaleFactors(self.shape.table.gain, self.shape.head_gain).fold(model.weights() | model.constants())
        )
        return model


def reader_of(split, config, world):
    return BatchReader(split, config.model, config.aligner, config.train, world)


SIZES = {"full": Size(1), "quick": Size(4), "tiny": Size(32)}

# A profile gives log-normal distributions of the source and target lengths, each as (median, sigma).
# GSM8K's was fitted with SmolLM2's tokenizer. Its mean lengths are 60 and 126, and the longest target in a batch is
# 1.95 times the mean with 16 samples, and 2.37 times with 64.
PROFILES = {"GSM8K": ((56, 0.35), (115, 0.42)), "long": ((120, 0.5), (480, 0.95))}
_SHORT_PROFILES = {
    "short": ((4, 0.2), (4, 0.2)),
    "Multi30k": ((20, 0.25), (21, 0.33)),
}  # with T5's tokenizer and prefix


def lengths(profile, count, rng):
    """Return source and target lengths at evenly spaced quantiles, so that even a small batch is typical."""
    z = np.array([NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)])
    return [
        rng.permutation((median * np.exp(sigma * z)).round().clip(3, 2048).astype(int))
        for median, sigma in (PROFILES | _SHORT_PROFILES)[profile]
    ]


class RandomEncoder(nn.Module):
    """A `RandomEncoder` has a two-layer causal backbone and a two-layer pooling head.

    At full size it has 470M parameters, including the embedding matrix.
    """

    def __init__(self, shape, embedding_matrix):
        super().__init__()
        torch.manual_seed(0)
        self.embedding_matrix = embedding_matrix
        width = shape.b.width
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 16, 4 * width, 0.0, batch_first=True) for _ in range(4)
        )
        self.pool = nn.Linear(width, shape.a.width)
        self.requires_grad_(False).eval().to(DEVICE, DTYPE)

    def backbone(self, ids):
        x = self.embedding_matrix[ids]
        causal_mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1], device=DEVICE, dtype=DTYPE)
        for layer in self.layers[:2]:
            x = layer(x, causal_mask, is_causal=True)
        return x

    def forward(self, ids, mask):
        x = self.backbone(ids)
        for layer in self.layers[2:]:
            x = layer(x, src_key_padding_mask=~mask)
        return nn.functional.normalize(self.pool((x * mask[..., None]).sum(1)))


def load_embedding_matrix(folder, dtype=DTYPE):
    return load_file(folder / EMBEDDING_FILE)["table"].to(DEVICE, dtype)


def random_embedding_matrix(shape):
    values = torch.randn(shape.table_rows, shape.table.width, generator=torch.Generator().manual_seed(0))
    # At this scale the logits differ enough for a wrong loss to show.
    return values.mul_(2 / shape.table.width**0.5).bfloat16()


def write_shards(size, folder, profile, count, encode=True):
    """Write a shard set of `count` training samples unless it exists, and return its folder.

    With `encode`, the features come from a `RandomEncoder`. Otherwise they are noise.
    """
    out = folder / f"{profile}-{count}-{encode}"
    shape = size.shape
    rng = np.random.default_rng(0)
    if out.exists():
        return out
    (out / "train").mkdir(parents=True)
    if not (folder / EMBEDDING_FILE).exists():
        save_file({"table": random_embedding_matrix(shape)}, folder / EMBEDDING_FILE)
    (out / EMBEDDING_FILE).hardlink_to(folder / EMBEDDING_FILE)
    encoder = RandomEncoder(shape, load_embedding_matrix(out)) if encode else None
    noise = rng.standard_normal((2048, shape.b.width)).astype(FEATURE_DTYPE)

    with open_shard_writer(Location(out / "train"), "000000.tar") as writer:
        for number, (source_length, target_length) in enumerate(zip(*lengths(profile, count, rng), strict=True)):
            source, target = (
                rng.integers(3, shape.table_rows, n, dtype=ID_DTYPE) for n in (source_length, target_length)
            )
            y = rng.integers(1, Y_VOCAB_SIZE, min(Y_MAX_TOKENS, target_length * 3 // 4), dtype=ID_DTYPE)
            a, b = noise[0, : shape.a.width], noise[:source_length]
            if encoder:
                ids, mask = (tensor.to(DEVICE) for tensor in pad([source], torch.long))
                a, b = (features[0].half().cpu().numpy() for features in (encoder(ids, mask), encoder.backbone(ids)))
            writer.add(Sample(Text(str(number), "", str(number)), source, target, y, a, b))

    text = TextFormat(0, 1, None, 2048, 2048)
    for name, content in Tokenizers(Tokenizer(models.BPE()), Tokenizer(models.BPE())).files().items():
        (out / name).write_bytes(content)
    checksums = {path.name: checksum(path.read_bytes()) for path in out.glob("*.*")}
    shards = {"train": {"000000.tar": count}, "val": {}}
    Manifest(out.name, EncoderInfo("random", "", "mean", shape), text, "ab", "fp16", {}, checksums, shards).write(out)
    return out


def preset(name, data, **train):
    """Return the config of `--config NAME`, or the default config if `name` is None."""
    return build_run_config(merge_config_layers({"config": name, "data": data, **flatten_sections(train, "train.")}))


@contextmanager
def running(config, keeps_out=False):
    """Start a real training job, and yield it with a function that takes its next steps."""

    def step(count=1):
        nonlocal progress
        progress, _ = run_steps(job, progress, StopRequest(), progress.step + count)
        return progress

    with tempfile.TemporaryDirectory() as out, ExitStack() as cleanup:
        job, progress = start_job(replace(config, out=config.out if keeps_out else out), None, False, cleanup)
        yield job, step
