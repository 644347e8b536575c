"""The likeliest tokens on a CPU, where reading the table is most of a token's time.

A first pass, mostly in int8, finds a few dozen of them, and those are scored exactly. The others count only towards
the softmax's sum. On Multi30k that sum's logarithm is seldom off by 0.001, and the head takes half the time.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 128
_SPARE = 26  # tokens beyond those that are wanted
_ROWS_FOR_EACH = 256  # of the table, for each token that is scored exactly. With fewer, a first pass gains nothing
_RARE = 0.025  # of the prior's probability. Only the tokens that share it are rounded, so the sum is nearly exact
_HIDDEN_LEVELS, _KEY_LEVELS = 127, 63  # each way. AVX2 adds products in 16 bits, which two of 8 bits would overflow
_DEVIATIONS = 6  # of its rounding, by which no logit is taken to be off
_BITS = 1 / math.log(2)  # the first pass works in base 2, since exp2 takes half the time of exp


class Shortlist:
    def __init__(self, keys: Tensor, bias: Tensor, frequent: int) -> None:
        self._keys, self._bias = keys, bias.float()
        self._centre = keys.mean(0, dtype=torch.float32)  # taking it away changes no softmax, and leaves less to round
        self._ids = self._bias.argsort(descending=True, stable=True)
        """Of the first pass's columns, the most frequent first."""
        self._columns, self._ordered_bias = self._ids.argsort(), self._bias[self._ids] * _BITS
        self._frequent = (keys[self._ids[:frequent]] - self._centre) * _BITS
        parts = [_rounded((keys[ids] - self._centre) * _BITS) for ids in self._ids.split(8192)]
        levels, self._steps, lengths = (torch.cat(part) for part in zip(*parts, strict=True))
        self._sums, self._zeros = levels.sum(1, dtype=torch.int32) * self._steps, torch.zeros_like(self._ids)
        self._longest, self._coarsest = lengths[frequent:].max(), self._steps[frequent:].max()
        self._packed = torch.ops.onednn.qlinear_prepack(levels, None)  # private: torch._int_mm needs AVX-512

    @staticmethod
    def of(keys: Tensor, bias: Tensor) -> "Shortlist | None":
        """For a head whose bias is a token prior. None if this machine has no use for one, or few tokens are rare."""
        if not (keys.is_cpu and torch.cpu.get_capabilities().get("avx2") and torch.backends.mkldnn.is_available()):
            return None
        frequent = int((bias.float().softmax(0).sort().values.cumsum(0) > _RARE).sum())
        return Shortlist(keys, bias, frequent) if frequent < len(keys) // 4 else None

    def __call__(self, hidden: Tensor, count: int, also: Tensor, banned: Tensor) -> tuple[Tensor, Tensor] | None:
        """Ascending ids (N, M), among them `also` and the `count` likeliest that are not `banned` (V,). And their exact
        logits, with -inf for a repeat, and as one more column the log-sum-exp of all others.

        None if those are too many to gain time, or if the first pass was too rough to be sure of them.
        """
        if len(self._keys) < _ROWS_FOR_EACH * (count + _SPARE + also.shape[1]):
            return None
        rough, error = self._first_pass(hidden := hidden.float())
        best, columns = largest(rough, count + _SPARE)
        last_wanted = best.masked_fill(banned[self._ids[columns]], -torch.inf).topk(count).values[:, -1]
        if not (last_wanted > best[:, -1] + error).all():
            return None
        ids, top = torch.cat([self._ids[columns], also], 1).sort(1).values, best[:, :1]
        others = rough.sub_(top).exp2_().scatter_(1, self._columns[ids], 0).sum(1, keepdim=True).log2() + top
        exact = (hidden[:, None] @ F.embedding(ids, self._keys).float().mT)[:, 0] + self._bias[ids]
        exact = exact.masked_fill(F.pad(ids.diff() == 0, (1, 0)), -torch.inf)
        return ids, torch.cat([exact, others / _BITS + hidden @ self._centre[:, None]], 1)

    def _first_pass(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (N, V), and by how much each row's may be off."""
        step = float(hidden.abs().max().nan_to_num(1, 1)) / _HIDDEN_LEVELS or 1.0
        levels = (hidden / step + _HIDDEN_LEVELS).round().byte()
        bias = self._ordered_bias - step * _HIDDEN_LEVELS * self._sums
        rough = torch.ops.onednn.qlinear_pointwise(
            levels, step, 0, self._packed, self._steps, self._zeros, bias, 1.0, 0, torch.float32, "none", [], ""
        )
        frequent = len(self._frequent)
        rough[:, :frequent] = F.linear(hidden, self._frequent, self._ordered_bias[:frequent])
        return rough, _DEVIATIONS * torch.hypot(step * self._longest, self._coarsest * hidden.norm(dim=1)) / 12**0.5


def _rounded(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's levels, their step, and its length."""
    steps = rows.abs().amax(1).clamp(min=1e-20) / _KEY_LEVELS
    return (rows / steps[:, None]).round().char(), steps, rows.norm(dim=1)


def largest(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`x.topk(count)` of (N, V), several times as fast: those lie in the blocks that have the highest maxima."""
    blocks, arange = x.shape[1] // _BLOCK, torch.arange(_BLOCK, device=x.device)
    if blocks <= count:
        return x.topk(count)
    best = x[:, : blocks * _BLOCK].unflatten(1, (blocks, _BLOCK)).amax(2).topk(count).indices
    rest = (blocks * _BLOCK + arange[: x.shape[1] % _BLOCK]).expand(len(x), -1)
    columns = torch.cat([(best[:, :, None] * _BLOCK + arange).flatten(1), rest], 1)
    values, at = x.gather(1, columns).topk(count)
    return values, columns.gather(1, at)
