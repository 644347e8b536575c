"""The arithmetic in a sample: to balance ranks, and to report the share of a GPU's peak."""

import numpy as np
import torch

from semdec.config import Config
from semdec.data.manifest import EncoderShape

# Dense bf16 TFLOP/s by NVIDIA's data sheets. The first name that matches counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def bf16_peak(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak * 1e12 for card, peak in _PEAKS.items() if card in name), None)


def sample_flops(entries: np.ndarray, config: Config, shape: EncoderShape, folded: bool = False) -> np.ndarray:
    """Matrix-product FLOPs, forward and backward, for each index entry. The frozen encoder's are not counted.

    A weight costs 6 per token, or 4 where one of its two gradients is not needed.
    """
    model, y = config.model, config.y_encoder
    d, table_width = model.d_model, shape.table.width
    target, y_tokens = entries["target"] - 1.0, entries["y"].astype(float)
    memory = entries["source"].astype(float) if model.uses_b else np.ones(len(entries))

    head = 2 * shape.table_rows * ((d if folded else table_width) + table_width)
    layer = 6 * (target * (6 * d + 2 * model.dim_feedforward) + memory * 2 * d) * d
    attention = 12 * d * target * (target / 2 + memory)
    flops = target * (head + 10 * d * table_width) + model.num_decoder_layers * (layer + attention)
    if model.uses_b:
        flops += memory * 4 * d * shape.b.width
    if config.aligns:
        flops += memory * 12 * d * d
        flops += y.num_blocks * y_tokens * (72 * y.hidden_dim + 12 * y_tokens) * y.hidden_dim
    return flops
