"""`semdec plan`: what a run will cost, by arithmetic on the shards' index and the real batch plan."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import torch

from semdec.config import ClusterConfig, Config
from semdec.data.manifest import EncoderShape, Manifest
from semdec.data.plan import plan_passes, step_samples
from semdec.data.shards import Split
from semdec.data.storage import Location
from semdec.models.flops import alignment_flops, head_rows, sample_flops, step_flops
from semdec.models.head import CHUNK_LOGITS
from semdec.models.joint import JointModel

_STEPS_TO_PLAN = 8
_SHARE_OF_MATMUL_RATE = 0.75  # measured on a CPU at the default sizes
_SHARE_OF_LINE_RATE = 0.94  # what TCP's headers leave


@dataclass(frozen=True)
class Estimate:
    """Memory is one rank's. Times, passes and traffic are the means over some of the run's own steps."""

    parameters: int
    memory_bytes: int
    shard_bytes: int
    run_folder_bytes: int
    read_bytes_per_s: float
    sent_bytes_per_step: float
    """By each rank, to its neighbour in the ring."""
    passes: float
    compute_seconds: float
    communication_seconds: float
    step_seconds: float
    tokens_per_s: float
    scaling_efficiency: float
    """One rank's time for the same steps, over this cluster's time and ranks."""
    steps: int
    live_encoder: bool


def estimate(config: Config, cluster: ClusterConfig) -> Estimate:
    train, data, ranks = config.train, Location(config.data), cluster.ranks
    manifest = Manifest.read(data)
    split, shape = Split(data, manifest, "train"), manifest.encoder.shape
    train.check_ranks(ranks)
    steps = train.total_steps(len(split))
    with torch.device("meta"):
        model = JointModel(config, shape, manifest.text.max_target_tokens)
    precision = cluster.precision if train.precision == "auto" else train.precision
    size, item = sum(p.numel() for p in model.parameters()), 2 if precision == "bf16" else 4

    first_steps = range(1, min(steps, _STEPS_TO_PLAN) + 1)
    batches = [split.entries(step_samples(step, len(split), train.batch_size, train.seed)) for step in first_steps]
    plans = [_plan(batch, config, shape, ranks) for batch in batches]
    rate = cluster.tflops * 1e12 * _SHARE_OF_MATMUL_RATE
    compute = float(np.mean([max(_flops(share, config, shape) for share in plan) for plan in plans])) / rate
    alone = float(np.mean([step_flops(batch, config, shape) for batch in batches])) / rate

    # ZeRO-2 all-reduces the fp32 gradient after every pass, and gathers the new weights after the step.
    passes = float(np.mean([len(plan[0]) for plan in plans]))
    sent = size * (2 * 4 * passes + item) * (ranks - 1) / ranks
    within = cluster.link_gbps if cluster.gpus_per_node > 1 else np.inf
    between = cluster.network_gbps if cluster.nodes > 1 else np.inf
    communication = 8 * sent / (min(within, between) * 1e9 * _SHARE_OF_LINE_RATE)
    seconds = compute + communication

    return Estimate(
        parameters=model.trained_parameters(),
        memory_bytes=_fixed_memory(config, shape, size, item, ranks)
        + max(item * _activations(entries, config, shape) for plan in plans for share in plan for entries in share),
        shard_bytes=sum(data.sizes().values()),
        run_folder_bytes=size * (12 * (train.keep_checkpoints + 2) + 4),  # with the best, and one being written
        read_bytes_per_s=float(np.mean([batch["size"].sum() for batch in batches])) / seconds,
        sent_bytes_per_step=sent,
        passes=passes,
        compute_seconds=compute,
        communication_seconds=communication,
        step_seconds=seconds,
        tokens_per_s=float(np.mean([(batch["target"] - 1).sum() for batch in batches])) / seconds,
        scaling_efficiency=alone / (seconds * ranks),
        steps=steps,
        live_encoder=manifest.features == "none",
    )


def _plan(batch: np.ndarray, config: Config, shape: EncoderShape, ranks: int) -> list[list[np.ndarray]]:
    """Index entries, by rank and pass."""
    costs, tokens = sample_flops(batch, config, shape), batch["source"] + batch["target"]
    return [[batch[rows] for rows in share] for share in plan_passes(costs, tokens, ranks, config.train.micro_tokens)]


def _flops(passes: list[np.ndarray], config: Config, shape: EncoderShape) -> float:
    """One rank's work. The embeddings of all its passes but the last take a second forward pass."""
    repeated = sum(alignment_flops(entries, config).sum() / 3 for entries in passes[:-1])
    return step_flops(np.concatenate(passes), config, shape) + repeated


def _fixed_memory(config: Config, shape: EncoderShape, size: int, item: int, ranks: int) -> int:
    rows, width = head_rows(config, shape), shape.table.width
    table = shape.table_rows * width + rows * (width * (rows < shape.table_rows) + config.model.d_model)  # and folded
    logits = 2 * min(CHUNK_LOGITS, rows * config.train.micro_tokens)
    sharded = 4 * size // ranks  # weights, two moments and the gradient, all in fp32
    # The weights, and a pass's gradient in parts, joined, and twice on its way to the other ranks.
    return item * (table + logits + 4 * size) + 4 * (sharded + size)


def _activations(entries: np.ndarray, config: Config, shape: EncoderShape) -> int:
    """Roughly how many numbers a pass keeps for its backward pass."""
    model, y = config.model, config.y_encoder
    target = 4 * shape.table.width + model.num_decoder_layers * (20 * model.d_model + 3 * model.dim_feedforward)
    source = (2 * shape.b.width + (4 * model.num_decoder_layers + 5) * model.d_model) * model.uses_b
    answer = 20 * y.hidden_dim * y.num_blocks * config.aligns
    return sum(
        width * int(entries[ids].sum()) for ids, width in (("target", target), ("source", source), ("y", answer))
    )


def render(found: Estimate, cluster: ClusterConfig) -> str:
    lines = {
        "trainable parameters": f"{found.parameters:,}",
        "memory per GPU": f"~{found.memory_bytes / 2**30:,.1f} GiB",
        "storage": f"{found.shard_bytes / 2**30:,.2f} GiB of shards, ~{found.run_folder_bytes / 2**30:,.2f} GiB of run",
        "reading, all ranks": f"~{found.read_bytes_per_s / 1e6:,.0f} MB/s",
        "step": f"~{found.step_seconds:.3g} s: {found.compute_seconds:.3g} computing in {found.passes:.3g} "
        f"pass{'es' * (found.passes > 1)}, {found.communication_seconds:.3g} communicating",
        "speed": f"~{found.tokens_per_s:,.0f} target tokens/s",
        "scaling efficiency": f"~{found.scaling_efficiency:.0%}",
        "whole run": f"~{timedelta(seconds=round(found.steps * found.step_seconds))} for {found.steps:,} steps",
    }
    notes = {
        "The encoder runs in the job. Its time and memory come on top.": found.live_encoder,
        "Latency and kernel launches are left out, and will slow a step this short.": found.step_seconds < 0.05,
        "Communication takes longer than computing: raise --train.batch_size, or use fewer GPUs.": (
            found.communication_seconds > found.compute_seconds
        ),
        "Each pass sends the whole gradient: raise --train.micro_tokens if memory allows.": (
            found.passes > 1 and cluster.ranks > 1
        ),
    }
    title = f"Estimates for {cluster.nodes} x {cluster.gpus_per_node} ranks at {cluster.tflops:g} TFLOP/s each"
    rows = (f"  {name:<22}{line}" for name, line in lines.items())
    return "\n".join([title, *rows, *(note for note, applies in notes.items() if applies)])
