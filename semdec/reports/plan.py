"""`semdec plan`: what a run will cost, by arithmetic on some of its real batches."""

import math
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch

from semdec.batches.assignment import assign_batch, micro_batches
from semdec.batches.auto_settings import resolve_config
from semdec.batches.mixture import Mixture
from semdec.batches.reader import BatchReader
from semdec.cluster.world import World
from semdec.errors import counted
from semdec.models.flops import Flops
from semdec.models.joint import JointModel
from semdec.reports.memory import micro_batch_bytes, weights_bytes
from semdec.settings.commands import ClusterConfig
from semdec.settings.run import Config
from semdec.shards.storage import Location
from semdec.training.flat_parameters import FlatParameters
from semdec.training.infonce import infonce_bytes, infonce_flops
from semdec.training.muon import muon_flops, reach_of

_MOST_STEPS, _MOST_SAMPLES = 8, 1 << 15  # that an estimate looks at
_SHARE_OF_MATMUL_RATE = 0.75  # measured on a CPU at the default sizes
_SHARE_OF_LINE_RATE = 0.94  # what TCP's headers leave
_FP32_SHARE_OF_BF16_RATE = 1 / 15  # by the H100's and the A100's data sheets
_SECONDS_PER_HOP = 10e-6  # of a collective that runs as a tree. A guess

Share = list[np.ndarray]
"""One rank's part of a step: the index entries of each of its micro-batches."""


@dataclass(frozen=True)
class Estimate:
    """Memory is one rank's. Times and traffic are the means over some of the run's own steps."""

    parameters: int
    memory_bytes: int
    shard_bytes: int
    run_folder_bytes: int
    read_bytes_per_s: float
    sent_bytes_per_step: float
    """By each rank, to its neighbour in the ring."""
    passes: float
    """Micro-batches per step, on the rank that has most."""
    compute_seconds: float
    communication_seconds: float
    step_seconds: float
    tokens_per_s: float
    scaling_efficiency: float
    """One rank's time for the same steps, over this cluster's time and ranks."""
    steps: int
    live_encoder: bool


def estimate(config: Config, cluster: ClusterConfig) -> Estimate:
    data, ranks = Mixture(config.data, config.mix, config.aligns), cluster.ranks
    manifest, shape, config = data.manifest, data.manifest.encoder.shape, resolve_config(config, data)
    train, flops = config.train, Flops(config.model, config.aligner, config.train, shape)
    train.check_ranks(ranks)
    steps = train.total_steps(data.epoch)
    with torch.device("meta"):
        model = JointModel(config.model, config.aligner, shape, manifest.text.max_target_tokens)
    flat, precision = (
        FlatParameters(model.parameter_groups(train.optimizer), ranks),
        train.fixed_precision or cluster.precision,
    )
    size, item = sum(p.numel() for p in model.parameters()), 2 if precision == "bf16" else 4

    first_steps = min(steps, _MOST_STEPS, math.ceil(_MOST_SAMPLES / train.batch_size))
    numbers = data.order(train.seed, train.batch_size).at(np.arange(first_steps * train.batch_size))
    batches = np.split(data.train.entries(numbers), first_steps)
    shared, alone = ([_shares(batch, flops, count) for batch in batches] for count in (ranks, 1))
    rate, fp32_share = cluster.tflops * 1e12 * _SHARE_OF_MATMUL_RATE, _FP32_SHARE_OF_BF16_RATE if item == 2 else 1

    def computing(steps: list[list[Share]]) -> float:
        optimizer = muon_flops(flat, ranks=len(steps[0]))
        busiest = np.mean([max(_flops(share, flops, fp32_share) for share in shares) for shares in steps])
        return float(busiest + optimizer) / rate

    # In each step, ZeRO-2 all-reduces the fp32 gradient and gathers the new weights.
    compute = computing(shared)
    own = max(sum(map(len, share)) for shares in shared for share in shares)
    gathered, held = infonce_bytes(own, train.batch_size, config.y_encoder.embed_dim) if config.aligns else (0, 0)
    if train.optimizer == "muon":  # which gathers the edges of its direction's shards
        edges = item * min(size, 2 * ranks * reach_of(flat, ranks))
        gathered, held = gathered + edges, held + edges
    sent = (size * (2 * 4 + item) + gathered + batches[0].nbytes) * (ranks - 1) / ranks
    within = cluster.link_gbps if cluster.gpus_per_node > 1 else np.inf
    between = cluster.network_gbps if cluster.nodes > 1 else np.inf
    collectives = 8 if config.aligns else 6
    latency = collectives * math.log2(ranks) * _SECONDS_PER_HOP
    communication = 8 * sent / (min(within, between) * 1e9 * _SHARE_OF_LINE_RATE) + latency
    seconds = compute + communication

    reader = BatchReader(data.train, config.model, config.aligner, train, World(0, ranks, torch.device("cpu")))
    activations = micro_batch_bytes(flops, reader.measure_static_shapes(data.spaced), item)
    if train.graphs is not False:  # graphs keep their memory, and an eager step needs as much beside it
        activations *= 2

    return Estimate(
        parameters=model.trained_parameters(),
        memory_bytes=weights_bytes(flops, size, item, ranks) + held + activations,
        shard_bytes=sum(sum(Location(folder).sizes().values()) for folder in data.folders),
        run_folder_bytes=size * (12 * (train.keep_checkpoints + 2) + 8),  # with the best, and one being written
        read_bytes_per_s=float(np.mean([batch["size"].sum() for batch in batches])) / seconds,
        sent_bytes_per_step=sent,
        passes=float(np.mean([max(map(len, shares)) for shares in shared])),
        compute_seconds=compute,
        communication_seconds=communication,
        step_seconds=seconds,
        tokens_per_s=float(np.mean([(batch["target"] - 1).sum() for batch in batches])) / seconds,
        scaling_efficiency=computing(alone) / (seconds * ranks),
        steps=steps,
        live_encoder=manifest.features == "none",
    )


def _shares(batch: np.ndarray, flops: Flops, ranks: int) -> list[Share]:
    shares = (batch[rows[rows >= 0]] for rows in assign_batch(batch, flops, ranks))
    return [[share[rows] for rows in micro_batches(share, flops.train.micro_tokens, None)[0]] for share in shares]


def _flops(share: Share, flops: Flops, fp32_share: float) -> float:
    """The embeddings of all micro-batches but the first take a second forward pass."""
    entries, repeated = np.concatenate(share), sum(flops.of_alignment(some).sum() / 3 for some in share[1:])
    infonce = infonce_flops(len(entries), flops.train.batch_size, flops.y.embed_dim) if flops.y else 0
    return flops.of_step(entries) + repeated + infonce / fp32_share


def render(found: Estimate, cluster: ClusterConfig) -> str:
    duration = timedelta(seconds=round(found.steps * found.step_seconds))
    lines = {
        "trainable parameters": f"{found.parameters:,}",
        "memory per GPU": f"~{found.memory_bytes / 2**30:,.1f} GiB",
        "storage": f"{found.shard_bytes / 2**30:,.2f} GiB of shards, ~{found.run_folder_bytes / 2**30:,.2f} GiB of run",
        "reading, all ranks": f"~{found.read_bytes_per_s / 1e6:,.0f} MB/s",
        "step": f"~{found.step_seconds:.3g} s: {found.compute_seconds:.3g} computing in {found.passes:.3g} "
        f"{'micro-batches' if found.passes > 1 else 'micro-batch'}, {found.communication_seconds:.3g} communicating",
        "speed": f"~{found.tokens_per_s:,.0f} target tokens/s",
        "scaling efficiency": f"~{found.scaling_efficiency:.0%}",
        "whole run": f"~{duration} for {counted(found.steps, 'step')}",
    }
    notes = {
        "The encoder runs in the job. Its time and memory come on top.": found.live_encoder,
        "Communication takes longer than computing: raise --train.batch_size, or use fewer GPUs.": (
            found.communication_seconds > found.compute_seconds
        ),
    }
    title = f"Estimates for {cluster.nodes} x {cluster.gpus_per_node} ranks at {cluster.tflops:g} TFLOP/s each"
    rows = (f"  {name:<22}{line}" for name, line in lines.items())
    return "\n".join([title, *rows, *(note for note, applies in notes.items() if applies)])
