"""Counting what torch dispatches."""

from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

from torch.utils._python_dispatch import TorchDispatchMode

from semdec.training import loop

_NO_KERNEL = "empty", "new_empty", "_unsafe_view", "_record_function", "lift_fresh"


class Counting(TorchDispatchMode):
    @classmethod
    @contextmanager
    def in_steps(cls):
        """Only while a run launches its steps."""

        def launch(*args, real=loop.launch_step):
            with counting:
                return real(*args)

        counting = cls()
        with patch.object(loop, "launch_step", launch):
            yield counting


class Operations(Counting):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function] += 1
        return function(*args, **(kwargs or {}))

    def kernels(self):
        """Those that compute or copy. The rest make views or allocate."""
        return sum(n for op, n in self.counts.items() if not (op.is_view or op.__name__.startswith(_NO_KERNEL)))


class Products(Counting):
    """The FLOPs of all matrix products but those inside the attention kernel."""

    flops = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.overloadpacket.__name__
        if name in ("mm", "bmm", "_linear_pointwise", "addmm", "addmm_", "baddbmm"):
            self.flops += 2 * result.numel() * args["add" in name].shape[-1]
        return result
