"""The arithmetic in a sample: to balance ranks, and to report the share of a GPU's peak."""

from dataclasses import dataclass

import numpy as np
import torch

from semdec.models.head import CHUNK_LOGITS, folding_pays
from semdec.settings.run import ModelConfig, TrainConfig, YEncoderConfig
from semdec.shards.manifest import EncoderShape

# Dense bf16 TFLOP/s by NVIDIA's data sheets. The first name that matches counts.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def bf16_peak(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((peak * 1e12 for card, peak in _PEAKS.items() if card in name), None)


@dataclass(frozen=True)
class Flops:
    """Of matrix products, forward and backward, from index entries. The frozen encoder's are not counted."""

    model: ModelConfig
    y: YEncoderConfig | None
    train: TrainConfig
    shape: EncoderShape

    def of_samples(self, entries: np.ndarray, folded: bool = False) -> np.ndarray:
        """A weight costs 6 per token: 4 where one of its two gradients is not needed, and 8 where it is run twice."""
        model, shape, rows = self.model, self.shape, self.train.head_rows(self.shape.table_rows)
        d, table_width = model.d_model, shape.table.width
        target, memory = entries["target"] - 1.0, model.memory_lengths(entries["source"]).astype(float)

        reading = memory * 4 * d * (shape.b if model.uses_b else shape.a).width * model.has_memory
        memory = np.where(entries["spelling"] * model.copies, entries["spelling"], memory)

        tied = 2 * rows * ((d if folded else table_width) + table_width) + 6 * d * table_width
        trained = 8 if rows * self.train.micro_tokens > CHUNK_LOGITS else 6
        if model.has_prior:
            tied = trained * rows * d + 4 * d * table_width
        head = {"tied": tied, "copy": tied, "untied": trained * shape.table_rows * d}[model.head]
        layer = 6 * (target * (6 * d + 2 * model.dim_feedforward) + memory * 2 * d) * d
        attention = 12 * d * target * (target / 2 + memory)
        flops = target * (head + 4 * d * table_width) + model.num_decoder_layers * (layer + attention)
        if model.copies:
            flops += 6 * d * (d * (target + memory) + target * memory)
        return flops + reading + memory * 4 * d * table_width * model.has_match_features + self.of_alignment(entries)

    def of_alignment(self, entries: np.ndarray) -> np.ndarray:
        """The predictor's and the Y-Encoder's part of `of_samples`."""
        if not self.y:
            return np.zeros(len(entries))
        model, y, tokens = self.model, self.y, entries["y"].astype(float)
        predictor = 12.0 * model.memory_lengths(entries["source"]) * model.d_model**2 if model.has_memory else 0
        return predictor + y.num_blocks * tokens * (72 * y.hidden_dim + 12 * tokens) * y.hidden_dim

    def of_step(self, entries: np.ndarray, ranks: int = 1) -> float:
        """Of a batch that these ranks share, each with its own folding of the head where that pays."""
        model, table_width = self.model, self.shape.table.width
        folding = 2 * self.train.head_rows(self.shape.table_rows) * table_width * model.d_model * ranks
        if model.has_prior:  # which is always folded, and with a gradient
            return float(self.of_samples(entries).sum()) + 2 * folding
        tokens = int((entries["target"] - 1).sum()) // ranks
        folded = model.head != "untied" and folding_pays(tokens, table_width, model.d_model)
        return float(self.of_samples(entries, folded).sum()) + folding * folded
