"""InfoNCE between the predictor's embeddings and the Y-Encoder's."""

import torch
import torch.nn.functional as F
from torch import Tensor

TEMPERATURE = 0.07


def infonce(predicted: Tensor, actual: Tensor, problems: Tensor, solutions: Tensor) -> Tensor:
    """The symmetric loss over unit vectors (B, E).

    `problems` and `solutions` (B,) identify the texts: samples that share either are not each other's negatives.
    """
    related = (problems[:, None] == problems) | (solutions[:, None] == solutions)
    logits = (predicted @ actual.T / TEMPERATURE).masked_fill(related.fill_diagonal_(False), -torch.inf)
    own = torch.arange(len(logits), device=logits.device)
    return (F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)) / 2
