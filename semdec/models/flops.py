"""Estimates of the FLOPs of training, which are used to balance the ranks and to report GPU utilization (MFU)."""

from dataclasses import dataclass

import numpy as np
import torch

from semdec.models.ctc import weights_per_frame
from semdec.models.head import MAX_GPU_CHUNK_LOGITS, is_folding_cheaper
from semdec.settings.run import ModelConfig, TrainConfig, YEncoderConfig
from semdec.shards.manifest import EncoderShape

# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first name that matches is used.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def bf16_peak(device: torch.device) -> float | None:
    """Return the device's peak FLOP/s in bf16, or None if it is not a known GPU."""
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    for gpu_name, tflops in _PEAK_TFLOPS.items():
        if gpu_name in device_name:
            return tflops * 1e12
    return None


@dataclass(frozen=True)
class Flops:
    """A counter of the matmul FLOPs in the forward and backward passes, given the lengths in samples' index entries.

    A weight costs 6 FLOPs per token: 2 for the forward pass, 2 for its own gradient and 2 for its input's gradient.
    It costs 4 if one of the gradients is not needed, and 8 if the forward pass is recomputed. The frozen encoder is
    not counted.
    """

    model: ModelConfig
    y: YEncoderConfig | None
    train: TrainConfig
    shape: EncoderShape

    def sample_flops(self, entries: np.ndarray, folded: bool = False) -> np.ndarray:
        """Return the FLOPs of each sample. `folded` says whether the head is folded (see `is_folding_cheaper`)."""
        model = self.model
        d_model = model.d_model
        target_lengths = entries["target"] - 1.0
        memory_lengths = model.memory_lengths(entries["source"]).astype(float)
        embedding_flops = 4 * d_model * self.shape.table.width  # to project one frozen embedding

        flops = target_lengths * (embedding_flops + self._head_flops_per_token(folded))
        if model.has_memory:
            feature_width = self.shape.b.width if model.uses_b else self.shape.a.width
            flops += memory_lengths * 4 * d_model * feature_width
        if model.ctc_outputs:
            flops += memory_lengths * 6 * weights_per_frame(d_model, model.ctc_outputs)

        if model.has_copy_head:
            # After that projection, the memory has the length of the retokenized source, if the sample has one.
            memory_lengths = np.where(entries["spelling"] > 0, entries["spelling"], memory_lengths)
            flops += 6 * d_model * (d_model * (target_lengths + memory_lengths) + target_lengths * memory_lengths)
        if model.has_match_features:
            flops += memory_lengths * embedding_flops

        flops += model.num_decoder_layers * self._layer_flops(target_lengths, memory_lengths)
        return flops + self.aligner_flops(entries)

    def aligner_flops(self, entries: np.ndarray) -> np.ndarray:
        """Return the part of each sample's FLOPs that is spent in the predictor and the Y-Encoder."""
        if not self.y:
            return np.zeros(len(entries))
        lengths = entries["y"].astype(float)
        width = self.y.hidden_dim
        block_weights = 12 * width**2
        flops = self.y.num_blocks * lengths * (6 * block_weights + 12 * lengths * width)
        if self.model.has_memory:  # the predictor's key and value projections
            flops += 12.0 * self.model.memory_lengths(entries["source"]) * self.model.d_model**2
        return flops

    def step_flops(self, entries: np.ndarray, ranks: int = 1) -> float:
        """Return the total FLOPs of a batch that is split among `ranks`, each of which may fold the head for itself."""
        model = self.model
        embedding_dim = self.shape.table.width
        folding_flops = 2 * self.train.softmax_size(self.shape.table_rows) * embedding_dim * model.d_model * ranks
        if model.has_prior:  # such a head is always folded, and its folding has a backward pass too
            return float(self.sample_flops(entries).sum()) + 2 * folding_flops
        tokens_per_rank = int((entries["target"] - 1).sum()) // ranks
        if model.head != "untied" and is_folding_cheaper(tokens_per_rank, embedding_dim, model.d_model):
            return float(self.sample_flops(entries, folded=True).sum()) + folding_flops
        return float(self.sample_flops(entries).sum())

    def _layer_flops(self, target_lengths: np.ndarray, memory_lengths: np.ndarray) -> np.ndarray:
        d_model = self.model.d_model
        target_weights = d_model * (6 * d_model + 2 * self.model.dim_feedforward)
        memory_weights = 2 * d_model**2  # the key and value projections of the cross-attention
        linear_flops = 6 * (target_lengths * target_weights + memory_lengths * memory_weights)
        keys_per_query = target_lengths / 2 + memory_lengths  # a causal query sees half of the target on average
        return linear_flops + 12 * d_model * target_lengths * keys_per_query

    def _head_flops_per_token(self, folded: bool) -> int:
        d_model = self.model.d_model
        embedding_dim = self.shape.table.width
        num_keys = self.train.softmax_size(self.shape.table_rows)
        recomputes_logits = num_keys * self.train.micro_tokens > MAX_GPU_CHUNK_LOGITS
        flops_per_trained_weight = 8 if recomputes_logits else 6
        if self.model.head == "untied":
            return flops_per_trained_weight * self.shape.table_rows * d_model
        if self.model.has_prior:
            return flops_per_trained_weight * num_keys * d_model + 4 * d_model * embedding_dim
        key_width = d_model if folded else embedding_dim
        return 2 * num_keys * (key_width + embedding_dim) + 6 * d_model * embedding_dim
