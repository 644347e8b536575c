"""The arithmetic in a sample: to balance ranks, and to report the share of a GPU's peak."""

import numpy as np
import torch

from semdec.config import Config
from semdec.models.head import CHUNK_LOGITS, folding_pays
from semdec.shards.manifest import EncoderShape

# Dense bf16 TFLOP/s by NVIDIA's data sheets. The first name that matches counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def bf16_peak(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak * 1e12 for card, peak in _PEAKS.items() if card in name), None)


def head_rows(config: Config, shape: EncoderShape) -> int:
    """How many rows of the table a training step's softmax is over."""
    return min(config.train.sampled_rows or shape.table_rows, shape.table_rows)


def sample_flops(entries: np.ndarray, config: Config, shape: EncoderShape, folded: bool = False) -> np.ndarray:
    """Matrix-product FLOPs, forward and backward, for each index entry. The frozen encoder's are not counted.

    A weight costs 6 per token: 4 where one of its two gradients is not needed, and 8 where its output is made twice.
    """
    model = config.model
    d, table_width = model.d_model, shape.table.width
    target, memory = entries["target"] - 1.0, model.memory_lengths(entries["source"]).astype(float)

    tied = 2 * head_rows(config, shape) * ((d if folded else table_width) + table_width) + 6 * d * table_width
    trained = 8 if head_rows(config, shape) * config.train.micro_tokens > CHUNK_LOGITS else 6
    if model.has_prior:
        tied = trained * head_rows(config, shape) * d + 4 * d * table_width
    head = {"tied": tied, "copy": tied, "untied": trained * shape.table_rows * d}[model.head]
    layer = 6 * (target * (6 * d + 2 * model.dim_feedforward) + memory * 2 * d) * d
    attention = 12 * d * target * (target / 2 + memory)
    flops = target * (head + 4 * d * table_width) + model.num_decoder_layers * (layer + attention)
    if model.copies:
        flops += 6 * d * (d * (target + memory) + target * memory)
    if model.has_memory:
        flops += memory * 4 * d * (shape.b if model.uses_b else shape.a).width
    return flops + alignment_flops(entries, config)


def alignment_flops(entries: np.ndarray, config: Config) -> np.ndarray:
    """The predictor's and the Y-Encoder's part of `sample_flops`."""
    if not config.aligns:
        return np.zeros(len(entries))
    model, y, tokens = config.model, config.y_encoder, entries["y"].astype(float)
    predictor = 12.0 * model.memory_lengths(entries["source"]) * model.d_model**2 if model.has_memory else 0
    return predictor + y.num_blocks * tokens * (72 * y.hidden_dim + 12 * tokens) * y.hidden_dim


def step_flops(entries: np.ndarray, config: Config, shape: EncoderShape, ranks: int = 1) -> float:
    """The FLOPs of a batch that these ranks share, each with its own folding of the head where that pays."""
    d, table_width = config.model.d_model, shape.table.width
    if config.model.has_prior:  # which is always folded, and with a gradient
        return (
            float(sample_flops(entries, config, shape).sum()) + 4 * head_rows(config, shape) * table_width * d * ranks
        )
    folded = config.model.head != "untied" and folding_pays(int((entries["target"] - 1).sum()) // ranks, table_width, d)
    folding = 2 * head_rows(config, shape) * table_width * d * ranks if folded else 0
    return float(sample_flops(entries, config, shape, folded).sum()) + folding
