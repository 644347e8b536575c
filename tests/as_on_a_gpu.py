"""Run a step on the CPU as a GPU would: static shapes, graphs, packed attention, and a host that is one step ahead.

It imitates what torch documents of the parts that only CUDA has, so it cannot show their speed or their faults.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from semdec.batches.stream import BatchStream
from semdec.inference import generator
from semdec.models import attention
from semdec.training import start
from semdec.training.execution_mode import ExecutionMode

_NEED_THE_HOST = "_local_scalar_dense", "nonzero", "masked_select", "is_nonzero", "equal"


class Graph(TorchDispatchMode):
    """A list of operations. A replay has the memory and the Python numbers of the capture, which changes nothing."""

    replays = 0

    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in _NEED_THE_HOST, f"{function} would wait for the GPU"
        assert function.namespace != "c10d", "a collective is in a graph"
        if function.is_view or function.namespace == "profiler":
            return function(*args, **(kwargs or {}))
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        for at, argument in enumerate(function._schema.arguments):
            if argument.is_write:
                given = inputs[0][at] if at < len(args) else inputs[1][argument.name]
                self.overwritten += [(x.data, x.clone()) for x in tree_leaves(given)]
        result = function(*args, **(kwargs or {}))
        outputs = [] if function._schema.is_mutable else tree_leaves(result)
        self.operations.append((function, *inputs, [x.data if torch.is_tensor(x) else None for x in outputs]))
        return result

    @torch.no_grad()
    def replay(self):
        Graph.replays += 1
        for function, args, kwargs, outputs in self.operations:
            for there, result in zip(outputs, tree_leaves(function(*args, **kwargs)), strict=False):
                if there is not None:
                    there.copy_(result)


@contextmanager
def capture(graph, pool, stream, capture_error_mode):
    with graph:
        yield
    for tensor, before in reversed(graph.overwritten):
        tensor.copy_(before)


class _Unwritten(torch.autograd.Function):
    """NaN from this row on, forward or backward."""

    @staticmethod
    def forward(ctx, x, end, backward):
        ctx.past, ctx.is_backward = (torch.arange(len(x)) >= end)[:, None, None], backward
        return x.clone() if backward else x.masked_fill(ctx.past, torch.nan)

    @staticmethod
    def backward(ctx, grad):
        return grad.masked_fill(ctx.past, torch.nan if ctx.is_backward else 0), None, None


def varlen_attn(q, k, v, q_bounds, k_bounds, longest_q, longest_k, *, window_size):
    """It leaves the rows past the last sequence unwritten, and a sequence past the longest that it is told of."""
    assert (q_bounds.dtype, k_bounds.dtype) == (torch.int32, torch.int32)
    assert window_size != (-1, -1), "on an H100, torch 2.14 would build cuDNN plans"
    owners, to_end = [], []
    for x, bounds in ((q, q_bounds), (k, k_bounds)):
        owners.append((torch.arange(len(x))[:, None] >= bounds[1:]).sum(1))
        to_end.append(torch.cat([bounds[1:], bounds[-1:]])[owners[-1]] - torch.arange(len(x)))
    ahead = to_end[0][:, None] - to_end[1]  # the last query stands at the last key
    left, right = (torch.inf if reach < 0 else reach for reach in window_size)
    seen = (owners[0][:, None] == owners[1]) & (-left <= ahead) & (ahead <= right)
    sides = (q, q_bounds), (k, k_bounds), (v, k_bounds)
    q, k, v = (_Unwritten.apply(x, bounds[-1], True).transpose(0, 1) for x, bounds in sides)
    out = ((q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~seen, -1e30).softmax(-1) @ v).transpose(0, 1)
    fits = (q_bounds.diff().max() <= longest_q) & (k_bounds.diff().max() <= longest_k)
    return _Unwritten.apply(out, q_bounds[-1] * fits, False)


def packed_attention():
    return patch.multiple(attention, has_flash_attention=lambda *_: True, varlen_attn=varlen_attn)


def as_on_a_gpu(packed=True, replays=True):
    """Until the result is closed. As `prepare` for `Ranks`, it lasts as long as the process."""
    changes = ExitStack()
    for change in (
        patch.multiple(torch.cuda, CUDAGraph=Graph, graph=capture, graph_pool_handle=tuple, Stream=str),
        patch.multiple(torch.cuda, device=nullcontext, stream=nullcontext, current_stream=str),
        patch.object(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 << 30)),
        patch.object(ExecutionMode, "from_config", lambda *_: ExecutionMode(uses_graphs=replays)),
        patch.object(start, "BatchStream", lambda *args: BatchStream(*args[:-1], lead=1)),
        patch.object(generator, "supports_graphs", lambda _: replays),
        *[packed_attention()] * packed,
    ):
        changes.enter_context(change)
    return changes
