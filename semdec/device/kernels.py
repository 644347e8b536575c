"""Choosing torch's fastest kernels. The choice depends on the hardware and never on timing, so it is repeatable."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# Below this many multiplications, building a oneDNN kernel for the shape costs more than it saves.
_MIN_ONEDNN_MULTIPLICATIONS = 1 << 26
# A matmul whose input has at most this many rows is memory-bound: it takes as long as reading the weight.
_FEW_ROWS = 32
# With a weight too large for the CPU's caches, MKL stays just as slow up to more rows.
_MIN_UNCACHED_WEIGHT_ELEMENTS = 1 << 22
_FEW_ROWS_IF_UNCACHED = 256


def has_bf16(device: torch.device) -> bool:
    """Return whether the device multiplies bf16 in hardware."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def fast_half_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type in which a frozen model runs faster than in fp32 on this device, if there is one."""
    if device.type == "cuda":
        return torch.float16
    # The second check is False if ONEDNN_MAX_CPU_ISA has turned off the CPU's bf16 instructions.
    return torch.bfloat16 if has_bf16(device) and torch.ops.mkldnn._is_mkldnn_bf16_supported() else None


@cache
def prefers_onednn(few_rows: bool = False) -> bool:
    """Return whether oneDNN is faster on this CPU than MKL, which is torch's default for fp32 matmuls.

    MKL is slow for inputs with few rows. It also does not use AVX-512 on AMD CPUs, which are the ones with SSE4a.
    """
    required = ["avx2"] if few_rows else ["sse4a", "avx512_f"]
    capabilities = torch.cpu.get_capabilities()
    return all(capabilities.get(name) for name in required) and torch.backends.mkldnn.is_available()


def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` of a 2-D input with this machine's fastest kernel. Use it only where no gradient is needed."""
    if x.dtype == torch.float32 and _uses_onednn(x, weight):
        # This op is private, but the public ways to call oneDNN copy their operands, which costs up to a fifth more.
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return F.linear(x, weight, bias)


def pad_rows(x: Tensor) -> Tensor:
    """Pad a 2-D CPU tensor with rows of zeros, so that only a few different row counts occur.

    oneDNN builds a kernel for each new shape, which takes milliseconds and keeps a megabyte of memory.
    """
    if torch.compiler.is_compiling() or not x.is_cpu or len(x) <= _FEW_ROWS:
        return x
    # Round up to a multiple of 64, and to at most six significant bits.
    multiple = max(64, 1 << max(0, len(x).bit_length() - 6))
    padding = -len(x) % multiple
    return torch.cat([x, x.new_zeros(padding, x.shape[1])]) if padding else x


def _uses_onednn(x: Tensor, weight: Tensor) -> bool:
    """Return whether this linear layer should run on oneDNN. For bf16, torch picks oneDNN by itself."""
    if not x.is_cpu or x.dtype != weight.dtype or torch.compiler.is_compiling():
        return False
    if x.dtype != torch.float32:
        return x.dtype == torch.bfloat16
    rows = x.numel() // x.shape[-1]
    if max(rows, _FEW_ROWS) * weight.numel() < _MIN_ONEDNN_MULTIPLICATIONS:
        return False
    row_limit = _FEW_ROWS_IF_UNCACHED if weight.numel() >= _MIN_UNCACHED_WEIGHT_ELEMENTS else _FEW_ROWS
    return prefers_onednn(rows <= row_limit)


_cudnn_lock = threading.Lock()
_saved_cudnn_settings: list[bool] = []
"""The setting on entry to each open `without_cudnn_attention` block. The first is the calling program's setting."""


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Turn off cuDNN's attention kernel, which builds a new execution plan for each new shape.

    The setting is global to the process, so it is restored only when the last thread leaves its block.
    """
    with _cudnn_lock:
        _saved_cudnn_settings.append(torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        with _cudnn_lock:
            torch.backends.cuda.enable_cudnn_sdp(_saved_cudnn_settings.pop())


@contextmanager
def fast_kernels(reroute_linear: bool = True) -> Iterator[None]:
    """Use the fastest kernels for any model's forward pass inside this block, and for the matching backward pass.

    On a CPU, this reroutes linear layers to oneDNN where that is faster. Pass `reroute_linear=False` around compiled
    code, which chooses its matmul kernels itself.
    """
    should_reroute = reroute_linear and not torch.cuda.is_initialized() and not torch.is_autocast_enabled("cpu")
    with without_cudnn_attention(), _RerouteLinear() if should_reroute else nullcontext():
        yield


class _RerouteLinear(TorchFunctionMode):
    """A torch function mode that sends the linear layers that suit oneDNN through `_PaddedLinear`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if kwargs:
            return function(*args, **kwargs)
        if function is F.linear:
            x, weight = args[:2]
            if _uses_onednn(x, weight):
                return _padded_linear(*args)
        elif function is torch.addmm:  # the linear layers of GPT-2 and similar models
            bias, x, transposed_weight = args[:3]
            if bias.dim() == 1 and _uses_onednn(x, transposed_weight.T):
                return _padded_linear(x, transposed_weight.T, bias)
        return function(*args)


def _padded_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply `_PaddedLinear` to an input with any number of leading dimensions."""
    if x.dim() == 2:
        return _PaddedLinear.apply(x, weight, bias)
    return _PaddedLinear.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


class _PaddedLinear(torch.autograd.Function):
    """A linear layer whose forward and backward passes both use `pad_rows` and `matmul`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padded_x = pad_rows(x)
        ctx.save_for_backward(padded_x, weight)
        # Without `detach` the result would be a view, which autograd would not let the caller modify.
        return matmul(padded_x, weight, bias)[: len(x)].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        padded_x, weight = ctx.saved_tensors
        needs_x_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        padded_grad = pad_rows(grad)
        x_grad = matmul(padded_grad, weight.T)[: len(grad)] if needs_x_grad else None
        weight_grad = matmul(padded_grad.T, padded_x.T) if needs_weight_grad else None
        bias_grad = grad.sum(0) if needs_bias_grad else None
        return x_grad, weight_grad, bias_grad
