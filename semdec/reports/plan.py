"""`semdec plan` estimates a run's time, memory and storage from the sample lengths in its first batches."""

import math
from dataclasses import dataclass
from datetime import timedelta
from typing import NamedTuple

import numpy as np
import torch

from semdec.batches.assignment import assign_batch, plan_micro_batches
from semdec.batches.auto_settings import resolve_config
from semdec.batches.mixture import Mixture
from semdec.batches.reader import BatchReader
from semdec.cluster.world import World
from semdec.errors import pluralize
from semdec.models.flops import Flops
from semdec.models.joint import JointModel
from semdec.reports.memory import micro_batch_bytes, model_state_bytes
from semdec.settings.commands import ClusterConfig
from semdec.settings.run import Config
from semdec.shards.storage import Location
from semdec.training.flat_parameters import FlatParameters
from semdec.training.infonce import infonce_bytes, infonce_flops
from semdec.training.muon import muon_flops, muon_halo_size

# An estimate looks at no more than this many steps and samples.
_MAX_STEPS = 8
_MAX_SAMPLES = 1 << 15

_MATMUL_UTILIZATION = 0.75  # The share of the peak matmul rate that a step reaches, measured on a CPU at default sizes.
_LINK_UTILIZATION = 0.94  # The share of a link's bandwidth that is left after TCP's headers.
_FP32_SPEED_RELATIVE_TO_BF16 = 1 / 15  # From the data sheets of the H100 and the A100.
_SECONDS_PER_HOP = 10e-6  # A guess at the latency of each level of a tree-shaped collective.

RankBatch = list[np.ndarray]
"""One rank's part of a batch, as the index entries of each of its micro-batches."""


@dataclass(frozen=True)
class Estimate:
    """An `Estimate` is the predicted cost of a run. Times and traffic are means over the run's first steps."""

    parameters: int
    memory_bytes: int
    """The device memory that one rank needs."""
    shard_bytes: int
    run_folder_bytes: int
    read_bytes_per_s: float
    """The rate at which all ranks together read from the shards."""
    sent_bytes_per_step: float
    """The bytes that each rank sends to its neighbour in the ring."""
    passes: float
    """The number of micro-batches per step on the rank that has the most."""
    compute_seconds: float
    communication_seconds: float
    step_seconds: float
    tokens_per_s: float
    scaling_efficiency: float
    """The speedup over a single rank, divided by the number of ranks."""
    steps: int
    live_encoder: bool
    """Whether the encoder runs during training. The estimate does not include its cost."""


class _GatherCost(NamedTuple):
    """The cost of the all-gathers that InfoNCE and Muon add to a step."""

    gathered_bytes: int
    """The total size of the gathered tensors."""
    memory_bytes: int
    """The extra memory on each rank."""


def estimate(config: Config, cluster: ClusterConfig) -> Estimate:
    """Estimate the cost of a run on a cluster. No samples are read and no weights are allocated."""
    ranks = cluster.ranks
    data = Mixture.of(config)
    config = resolve_config(config, data)
    train = config.train
    train.check_ranks(ranks)
    total_steps = train.total_steps(data.epoch_size)

    shape = data.manifest.encoder.shape
    flops = Flops(config.model, config.aligner, train, shape)
    with torch.device("meta"):
        model = JointModel(config.model, config.aligner, shape, data.manifest.text.max_target_tokens)
    flat = FlatParameters(model.parameter_groups(train.optimizer), ranks)
    num_parameters = sum(parameter.numel() for parameter in model.parameters())
    is_bf16 = (train.fixed_precision or cluster.precision) == "bf16"
    itemsize = 2 if is_bf16 else 4

    batches = _first_batches(data, config, total_steps)
    cluster_steps = [_split_batch(batch, flops, ranks) for batch in batches]
    single_rank_steps = [_split_batch(batch, flops, ranks=1) for batch in batches]
    compute_seconds = _compute_seconds(cluster_steps, flops, flat, cluster, is_bf16)
    single_rank_seconds = _compute_seconds(single_rank_steps, flops, flat, cluster, is_bf16)

    # In each step, ZeRO-2 all-reduces the fp32 gradient (two trips around the ring) and all-gathers the new weights.
    # The ranks also gather the batch's index entries.
    zero_bytes = num_parameters * (2 * 4 + itemsize)
    gathers = _gather_cost(config, cluster_steps, flat, num_parameters, itemsize)
    sent_bytes = (zero_bytes + gathers.gathered_bytes + batches[0].nbytes) * (ranks - 1) / ranks
    communication_seconds = _communication_seconds(sent_bytes, config, cluster)
    step_seconds = compute_seconds + communication_seconds

    memory_bytes = (
        model_state_bytes(flops, num_parameters, itemsize, ranks)
        + gathers.memory_bytes
        + _activation_bytes(data, config, flops, itemsize, ranks)
    )
    batch_bytes = float(np.mean([batch["size"].sum() for batch in batches]))
    batch_tokens = float(np.mean([(batch["target"] - 1).sum() for batch in batches]))
    return Estimate(
        parameters=model.count_trained_parameters(),
        memory_bytes=memory_bytes,
        shard_bytes=sum(sum(Location(folder).file_sizes().values()) for folder in data.folders),
        run_folder_bytes=_run_folder_bytes(num_parameters, train.keep_checkpoints),
        read_bytes_per_s=batch_bytes / step_seconds,
        sent_bytes_per_step=sent_bytes,
        passes=float(np.mean([max(map(len, rank_batches)) for rank_batches in cluster_steps])),
        compute_seconds=compute_seconds,
        communication_seconds=communication_seconds,
        step_seconds=step_seconds,
        tokens_per_s=batch_tokens / step_seconds,
        scaling_efficiency=single_rank_seconds / (step_seconds * ranks),
        steps=total_steps,
        live_encoder=data.manifest.features == "none",
    )


def _first_batches(data: Mixture, config: Config, total_steps: int) -> list[np.ndarray]:
    """Return the index entries of the first few batches that the run would train on."""
    batch_size = config.train.batch_size
    num_steps = min(total_steps, _MAX_STEPS, math.ceil(_MAX_SAMPLES / batch_size))
    sample_numbers = data.order(config.train.seed, batch_size).sample_numbers(np.arange(num_steps * batch_size))
    return np.split(data.train.entries(sample_numbers), num_steps)


def _split_batch(batch: np.ndarray, flops: Flops, ranks: int) -> list[RankBatch]:
    """Split a batch among the ranks and into micro-batches, as training would."""
    rank_batches = []
    for padded_indices in assign_batch(batch, flops, ranks):
        rank_entries = batch[padded_indices[padded_indices >= 0]]
        micro_batch_indices = plan_micro_batches(rank_entries, flops.train.micro_tokens, None).slots
        rank_batches.append([rank_entries[indices] for indices in micro_batch_indices])
    return rank_batches


def _compute_seconds(
    steps: list[list[RankBatch]], flops: Flops, flat: FlatParameters, cluster: ClusterConfig, is_bf16: bool
) -> float:
    """Return the mean compute time of the given steps. Each step takes as long as its busiest rank."""
    busiest_rank_flops = [
        max(_rank_flops(rank_batch, flops, is_bf16) for rank_batch in rank_batches) for rank_batches in steps
    ]
    optimizer_flops = muon_flops(flat, ranks=len(steps[0]))
    flops_per_second = cluster.tflops * 1e12 * _MATMUL_UTILIZATION
    return float(np.mean(busiest_rank_flops) + optimizer_flops) / flops_per_second


def _rank_flops(rank_batch: RankBatch, flops: Flops, is_bf16: bool) -> float:
    """Return the FLOPs of one rank in one step. Work that always runs in fp32 is weighted by its lower speed."""
    entries = np.concatenate(rank_batch)
    # InfoNCE needs all embeddings at once, so every micro-batch but the first runs the aligner's forward pass twice.
    # A forward pass is a third of the forward and backward total.
    recomputed = sum(flops.aligner_flops(micro_batch).sum() / 3 for micro_batch in rank_batch[1:])
    infonce = infonce_flops(len(entries), flops.train.batch_size, flops.y.embed_dim) if flops.y else 0
    infonce_speed = _FP32_SPEED_RELATIVE_TO_BF16 if is_bf16 else 1
    return flops.step_flops(entries) + recomputed + infonce / infonce_speed


def _gather_cost(
    config: Config, steps: list[list[RankBatch]], flat: FlatParameters, num_parameters: int, itemsize: int
) -> _GatherCost:
    gathered_bytes = memory_bytes = 0
    if config.has_aligner:
        max_rank_samples = max(sum(map(len, rank_batch)) for rank_batches in steps for rank_batch in rank_batches)
        embed_dim = config.y_encoder.embed_dim
        gathered_bytes, memory_bytes = infonce_bytes(max_rank_samples, config.train.batch_size, embed_dim)
    if config.train.optimizer == "muon":
        # Muon needs whole matrices, so the ranks gather both ends of each partition of the update.
        ranks = len(steps[0])
        boundary_bytes = itemsize * min(num_parameters, 2 * ranks * muon_halo_size(flat, ranks))
        gathered_bytes += boundary_bytes
        memory_bytes += boundary_bytes
    return _GatherCost(gathered_bytes, memory_bytes)


def _communication_seconds(sent_bytes: float, config: Config, cluster: ClusterConfig) -> float:
    """Return the time that a step's collectives take on the slowest link of the ring, including their latency."""
    intra_node_gbps = cluster.link_gbps if cluster.gpus_per_node > 1 else np.inf
    inter_node_gbps = cluster.network_gbps if cluster.nodes > 1 else np.inf
    bits_per_second = min(intra_node_gbps, inter_node_gbps) * 1e9 * _LINK_UTILIZATION
    collectives_per_step = 8 if config.has_aligner else 6
    latency = collectives_per_step * math.log2(cluster.ranks) * _SECONDS_PER_HOP
    return 8 * sent_bytes / bits_per_second + latency


def _activation_bytes(data: Mixture, config: Config, flops: Flops, itemsize: int, ranks: int) -> int:
    world = World(rank=0, size=ranks, device=torch.device("cpu"))
    reader = BatchReader(data.train, config.model, config.aligner, config.train, world)
    activation_bytes = micro_batch_bytes(flops, reader.measure_static_shapes(data.pick_samples), itemsize)
    if config.train.graphs is not False:
        # CUDA graphs keep their memory, and a step that falls back to eager mode needs the same amount again.
        activation_bytes *= 2
    return activation_bytes


def _run_folder_bytes(num_parameters: int, keep_checkpoints: int) -> int:
    checkpoint_bytes = 3 * 4 * num_parameters  # The weights and two moments, in fp32.
    model_bytes = 4 * num_parameters
    # Besides the recent checkpoints, the folder holds the best one and one that is being written.
    return (keep_checkpoints + 2) * checkpoint_bytes + 2 * model_bytes


def render(cost: Estimate, cluster: ClusterConfig) -> str:
    """Format an estimate for the terminal."""
    duration = timedelta(seconds=round(cost.steps * cost.step_seconds))
    micro_batch_noun = "micro-batches" if cost.passes > 1 else "micro-batch"
    values = {
        "trainable parameters": f"{cost.parameters:,}",
        "memory per GPU": f"~{cost.memory_bytes / 2**30:,.1f} GiB",
        "storage": f"{cost.shard_bytes / 2**30:,.2f} GiB of shards, ~{cost.run_folder_bytes / 2**30:,.2f} GiB of run",
        "reading, all ranks": f"~{cost.read_bytes_per_s / 1e6:,.0f} MB/s",
        "step": (
            f"~{cost.step_seconds:.3g} s: {cost.compute_seconds:.3g} computing in {cost.passes:.3g} "
            f"{micro_batch_noun}, {cost.communication_seconds:.3g} communicating"
        ),
        "speed": f"~{cost.tokens_per_s:,.0f} target tokens/s",
        "scaling efficiency": f"~{cost.scaling_efficiency:.0%}",
        "whole run": f"~{duration} for {pluralize(cost.steps, 'step')}",
    }
    lines = [f"Estimates for {cluster.nodes} x {cluster.gpus_per_node} ranks at {cluster.tflops:g} TFLOP/s each"]
    lines += [f"  {label:<22}{value}" for label, value in values.items()]
    if cost.live_encoder:
        lines.append("The encoder runs in the job. Its time and memory come on top.")
    if cost.communication_seconds > cost.compute_seconds:
        lines.append("Communication takes longer than computing: raise --train.batch_size, or use fewer GPUs.")
    return "\n".join(lines)
