"""Which of torch's kernels run on this machine. The hardware decides and never a timing, so a run repeats exactly."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from semdec.errors import summary

log = logging.getLogger("semdec")

_SMALLEST_ONEDNN_PRODUCT = 1 << 26  # multiplications. Below this, building a kernel for the shape costs more
_FEW_ROWS = 32  # a product with fewer takes as long as reading its weight does


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 in hardware."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


@cache
def prefers_onednn() -> bool:
    """torch gives fp32 products to MKL, which is slow on AMD's processors. Only those have SSE4a."""
    return bool(torch.cpu.get_capabilities().get("sse4a")) and torch.backends.mkldnn.is_available()


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` at this machine's best rate, where no gradient is needed."""
    if _suits_onednn(x, weight):
        # Private. The public ways into oneDNN copy their operands, which costs up to a fifth.
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    if x.is_cpu and x.dim() == 2 and len(x) <= _FEW_ROWS and bias is None:
        return (weight @ x.T).T.contiguous()  # as in generation, where this way round is a fifth faster
    return F.linear(x, weight, bias)


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and max(x.numel() * len(weight), _FEW_ROWS * weight.numel()) >= _SMALLEST_ONEDNN_PRODUCT
        and prefers_onednn()
    )


@contextmanager
def fast_kernels() -> Iterator[None]:
    """Any model's forward pass inside this block gets the fastest kernels, and so does its backward pass."""
    # cuDNN's attention builds a plan for each new shape, and ours keep changing.
    attention = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    reroutes = prefers_onednn() and not torch.cuda.is_initialized() and not torch.is_autocast_enabled("cpu")
    with attention, _RerouteLinear() if reroutes else nullcontext():
        yield


class _RerouteLinear(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear and not kwargs and _suits_onednn(*args[:2]):
            return _Linear.apply(*args)
        # The linear layers of GPT-2 and its kin.
        if function is torch.addmm and not kwargs and args[0].dim() == 1 and _suits_onednn(args[1], args[2].T):
            return _Linear.apply(args[1], args[2].T, args[0])
        return function(*args, **(kwargs or {}))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, grad.flatten(0, -2)
        ways = lambda: product(grad, weight.T), lambda: product(rows.T, x.flatten(0, -2).T), lambda: rows.sum(0)
        return tuple(way() if needed else None for way, needed in zip(ways, ctx.needs_input_grad, strict=False))


def agrees(name: str, fast: Callable[[], Sequence[Tensor]], plain: Callable[[], Sequence[Tensor]]) -> bool:
    """Whether a fused or compiled path runs here and gives the plain one's results. If not, one line says why."""
    try:
        for ours, expected in zip(fast(), plain(), strict=True):
            tolerance = 3e-2 if ours.dtype == torch.bfloat16 else 1e-4
            if not (ours.float() - expected.float()).norm() <= tolerance * expected.float().norm():
                raise ArithmeticError("its result differs")
    except Exception as error:  # a compiler or a kernel can raise anything
        log.warning(f"{name} does not work here ({summary(error)[:200]}). Using the plain one, which is slower.")
        return False
    return True
