"""The copy head: each token is either written from the table or copied from the problem, as a learned gate decides."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semdec.models.attention import Buckets, weight_on_equal_ids

_TINY = 1e-30


class CopyHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.gate = nn.Linear(width, width), nn.Linear(width, width, False), nn.Linear(width, 1)

    def nll(
        self, written_nll: Tensor, hidden: Tensor, labels: Tensor, memory: Tensor, source: Tensor, buckets: Buckets
    ) -> Tensor:
        """The mixture's loss (N,), from the table's own. `source` (M,) are the ids behind the memory's rows."""
        copied = weight_on_equal_ids(buckets, self.query(hidden), self.key(memory), labels, source)
        gate = self.gate(hidden)[:, 0].float()
        # Where the label is not in the problem, a true log(0) would give a gradient of NaN.
        log_copied = copied.clamp(min=_TINY).log().masked_fill(copied == 0, -torch.inf)
        return -torch.logaddexp(F.logsigmoid(gate) - written_nll, F.logsigmoid(-gate) + log_copied)

    def log_probabilities(self, logits: Tensor, hidden: Tensor, keys: Tensor, source: Tensor, real: Tensor) -> Tensor:
        """The mixture (N, V), where each token has its own problem's keys (N, S, D), and ids and mask (N, S)."""
        scores = (keys @ self.query(hidden)[..., None])[..., 0].float() / keys.shape[-1] ** 0.5
        gate = self.gate(hidden).float().sigmoid()
        copied = (1 - gate) * scores.masked_fill(~real, -torch.inf).softmax(1)
        return (gate * logits.float().softmax(1)).scatter_add_(1, source.long(), copied).log_()
