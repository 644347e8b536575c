"""CTC's prefix probabilities (Graves, 2008): how likely it is that the text starts with a beam's bytes.

Shapes use N for problems, M for the beams of all problems together, and T for the CTC head's outputs.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.inference.ctc.utf8 import END
from semdec.models.ctc import BLANK

NEVER = -1e4
"""The log-probability of what cannot happen. It is finite, so that differences of cumulative sums are defined."""


class CtcPrefixes:
    """`CtcPrefixes` holds CTC's forward variables for each beam, in fp64. It starts with an empty beam per problem."""

    def __init__(self, log_probs: Tensor) -> None:
        """`log_probs` (N, T, 257) comes from `CtcHead.padded_log_probs`."""
        log_probs = log_probs.double().clamp(min=NEVER)
        self._byte_probs = log_probs[:, :, :BLANK].exp()
        self._cumulative = F.pad(log_probs.mT.cumsum(2), (1, 0))
        """The log-probability that the first t outputs are all one class, (N, 257, T + 1)."""

        self._problems = torch.arange(len(log_probs), device=log_probs.device)
        self._last_bytes = torch.full_like(self._problems, BLANK)
        self._in_blank = self._cumulative[:, BLANK]
        """The log-probability that the first t outputs spell a beam's text, and end in a blank, (M, T + 1)."""
        self._in_either = self._in_blank
        """The same, whether they end in a blank or in the text's last byte."""

    def next_log_probs(self, ranks: Tensor) -> Tensor:
        """Return (M, 257): for a byte, the log-probability that the text starts with the beam and that byte.

        For `END`, it is the log-probability that the text is the beam. `ranks` (M,) numbers each problem's beams.
        """
        # The sum over the time at which the next byte starts is a matmul, with a problem's beams side by side.
        peaks = self._in_either.amax(1, keepdim=True)
        before = peaks.new_zeros(len(self._byte_probs), int(ranks.max()) + 1, self._byte_probs.shape[1])
        before[self._problems, ranks] = (self._in_either[:, :-1] - peaks).exp()
        result = F.pad((before @ self._byte_probs)[self._problems, ranks].log() + peaks, (0, 1))

        # A byte that repeats the last one must follow a blank.
        repeated = (self._in_blank[:, :-1] + self._cumulative[self._problems, self._last_bytes].diff()).logsumexp(1)
        result.scatter_(1, self._last_bytes[:, None], repeated[:, None])
        result[:, END] = self._in_either[:, -1]
        return result

    def advance(self, parents: Tensor, new_bytes: Tensor) -> None:
        """Replace the beams with those at `parents`, each extended by a byte."""
        is_repeat = self._last_bytes[parents] == new_bytes
        before = torch.where(is_repeat[:, None], self._in_blank[parents], self._in_either[parents])
        self._problems = self._problems[parents]
        self._last_bytes = new_bytes
        in_byte = _enter_and_stay(before, self._cumulative[self._problems, new_bytes])
        self._in_blank = _enter_and_stay(in_byte, self._cumulative[self._problems, BLANK])
        self._in_either = torch.logaddexp(in_byte, self._in_blank)


def _enter_and_stay(before: Tensor, cumulative: Tensor) -> Tensor:
    """Solve x[t] = logaddexp(x[t - 1], before[t - 1]) + log_prob[t], given the cumulative sums of `log_prob`.

    The recursion is linear in probabilities, so it is one more cumulative sum, and needs no loop over time.
    """
    return F.pad(cumulative[:, 1:] + (before - cumulative)[:, :-1].logcumsumexp(1), (1, 0), value=NEVER)
