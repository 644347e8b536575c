"""The fused and compiled kernels that a run uses: those that suit its device, and give the right result on it."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from semdec.config import Config
from semdec.data.layout import Buckets, Pattern, Spans
from semdec.models.attention import spans_work
from semdec.models.head import compiled_softmax_works
from semdec.world import World

log = logging.getLogger("semdec")


@dataclass(frozen=True)
class FastPaths:
    pattern: type[Pattern]
    compiled: bool

    @staticmethod
    def check(config: Config, rows: int, like: Tensor, world: World) -> "FastPaths":
        """For a softmax over this many rows, on the device and in the precision of `like`. All ranks agree."""

        def everywhere(name: str, works: bool) -> bool:
            if (failed := world.max(-1 if works else world.rank)) >= 0 and works:
                log.warning(f"{name} does not work on rank {failed}. Using the plain one, which is slower.")
            return failed < 0

        model, y = config.model, config.y_encoder
        head_widths = {model.d_model // model.nhead, *[y.hidden_dim // y.num_heads] * config.aligns}
        spans = like.is_cuda and like.dtype == torch.bfloat16
        spans = spans and everywhere("Variable-length attention", spans_work(head_widths, like))
        compiled = like.is_cuda if config.train.compile is None else config.train.compile
        compiled = compiled and everywhere("The compiled softmax", compiled_softmax_works(rows, like))
        return FastPaths(Spans if spans else Buckets, compiled)
