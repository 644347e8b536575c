"""Which of torch's kernels run on this machine. The hardware decides, and never a timing."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_SMALLEST_ONEDNN_PRODUCT = 1 << 26  # multiplications. Below this, building a kernel for the shape costs more
_FEW_ROWS = 32  # a product with fewer takes as long as reading its weight does
_SOME_ROWS, _UNCACHED_WEIGHT = 256, 1 << 22  # MKL is as slow with these against a weight that fits no cache


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 in hardware."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def has_fast_fp16(device: torch.device) -> bool:
    return device.type == "cuda"


@cache
def prefers_onednn(few_rows: bool = False) -> bool:
    """torch's fp32 products are MKL's: slow on few rows, and without AVX-512 on AMD's CPUs (those with SSE4a)."""
    needed = ["avx2"] if few_rows else ["sse4a", "avx512_f"]
    return all(map(torch.cpu.get_capabilities().get, needed)) and torch.backends.mkldnn.is_available()


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of (N, K) at this machine's best rate, where no gradient is needed."""
    if x.dtype == torch.float32 and _goes_to_onednn(x, weight):
        # Private. The public ways into oneDNN copy their operands, which costs up to a fifth.
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def rounded_up(x: Tensor) -> Tensor:
    """On a CPU, (N, K) with rows of zeros added up to one of a few sizes.

    oneDNN builds a kernel for each new shape, which takes milliseconds and keeps a megabyte.
    """
    if torch.compiler.is_compiling():
        return x
    missing = -len(x) % max(64, 1 << max(0, len(x).bit_length() - 6))
    return torch.cat([x, x.new_zeros(missing, x.shape[1])]) if x.is_cpu and missing and len(x) > _FEW_ROWS else x


def _goes_to_onednn(x: Tensor, weight: Tensor) -> bool:
    if not x.is_cpu or x.dtype != weight.dtype or torch.compiler.is_compiling():
        return False
    if x.dtype != torch.float32:
        return x.dtype == torch.bfloat16
    rows = x.numel() // x.shape[-1]
    few_rows = rows <= (_SOME_ROWS if weight.numel() >= _UNCACHED_WEIGHT else _FEW_ROWS)
    return max(rows, _FEW_ROWS) * weight.numel() >= _SMALLEST_ONEDNN_PRODUCT and prefers_onednn(few_rows)


_cudnn_lock = threading.Lock()
_cudnn_before: list[bool] = []
"""What each block that is still open found. The first is the caller's own setting."""


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Turn off cuDNN's attention, which builds a plan for each new shape.

    The switch is the whole process's, so it goes back only when the last thread has left.
    """
    with _cudnn_lock:
        _cudnn_before.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _cudnn_lock:
            torch.backends.cuda.enable_cudnn_sdp(_cudnn_before.pop())


@contextmanager
def fast_kernels(reroute: bool = True) -> Iterator[None]:
    """Any model's forward pass inside this block gets the fastest kernels, and so does its backward pass.

    Compiled code chooses its own products, and is not to be rerouted.
    """
    reroutes = reroute and not torch.cuda.is_initialized() and not torch.is_autocast_enabled("cpu")
    with without_cudnn_attention(), _RerouteLinear() if reroutes else nullcontext():
        yield


class _RerouteLinear(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs and _goes_to_onednn(*args[:2]):
            return _linear(*args)
        # The linear layers of GPT-2 and its kin.
        if function is torch.addmm and not kwargs and args[0].dim() == 1 and _goes_to_onednn(args[1], args[2].T):
            return _linear(args[1], args[2].T, args[0])
        return function(*args, **(kwargs or {}))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.dim() == 2:
        return _Linear.apply(x, weight, bias)
    return _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(padded := rounded_up(x), weight)
        return matmul(padded, weight, bias)[: len(x)].detach()  # autograd would not let a view be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias), padded = ctx.saved_tensors, ctx.needs_input_grad, rounded_up(grad)
        return (
            matmul(padded, weight.T)[: len(grad)] if for_x else None,
            matmul(padded.T, x.T) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )
