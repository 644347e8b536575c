"""Clocks, memory and the machine's own limit."""

import multiprocessing
import os
import platform
import re
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from semdec.cluster.world import local_device
from semdec.device.kernels import fast_kernels, has_bf16, matmul, prefers_onednn

DEVICE = local_device()
ON_GPU = DEVICE.type == "cuda"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
DTYPE = DTYPES["bf16" if ON_GPU else "fp32"]
PRECISIONS = ["fp32"] * (not ON_GPU) + ["bf16"] * has_bf16(DEVICE)
LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 1e-2, "sampled": 0.1}
ROUNDS = 3


def hardware():
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{named[1] if named else platform.machine()}, {torch.get_num_threads()} threads"


def isolated(function, *args):
    """Call a function in a fresh process, so that no contender inherits another's memory or caches."""
    # Huge pages, as semdec's commands ask for them. The plain model is the fixed baseline, and gets no help.
    is_plain = any(getattr(value, "__name__", "") == "plain" for value in (function, *args))
    os.environ["THP_MEM_ALLOC_ENABLE"] = str(int(not is_plain))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=os.dup2, initargs=(2, 1)) as pool:
        return pool.submit(function, *args).result()


def in_turns(contenders, so_far=None):
    """ROUNDS results of each (function, *args), by name. They take turns, so that a machine's drift slows all."""
    results = {name: [so_far[name]] if name in (so_far or {}) else [] for name in contenders}
    for done in range(ROUNDS):
        for name, call in contenders.items():
            if len(results[name]) == done:
                results[name].append(isolated(*call))
    return results


def spread(values, style):
    """The median, and the range."""
    return f"{np.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


class _FasterProducts(TorchDispatchMode):
    """Below autograd, so that it also reaches the products inside torch's own attention layers."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.default:
            return matmul(args[0], args[1].T)
        if function is torch.ops.aten.addmm.default and not kwargs and args[0].dim() == 1:
            return matmul(args[1], args[2].T, args[0])
        return function(*args, **(kwargs or {}))


@contextmanager
def same_kernels(precision):
    """Give a rival the products and the attention kernels that semdec chooses."""
    with fast_kernels(), _FasterProducts() if precision == "fp32" and prefers_onednn() else nullcontext():
        yield


def clock():
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak_memory():
    """Returns the bytes in use now."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def peak_memory():
    return torch.cuda.max_memory_allocated() if ON_GPU else resident("VmHWM")


def total_memory():
    return torch.cuda.mem_get_info()[1] if ON_GPU else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def matmul_rates(precision, seconds=2):
    """FLOP/s of each of many large square products, by torch's default way and by semdec's."""
    side = 8192 if ON_GPU else 2048
    a, b = torch.randn(2, side, side, device=DEVICE).to(DTYPES[precision])
    times = []
    while sum(times) < seconds:
        for multiply in (torch.mm, torch.nn.functional.linear, matmul):
            started = clock()
            multiply(a, b)
            times.append(clock() - started)
    return [2 * side**3 / time for time in times]


def check_same_loss(losses, tolerance):
    if not max(losses.values()) - min(losses.values()) <= tolerance * min(losses.values()):
        raise SystemExit(f"The contenders do not compute the same loss: {losses}")


def gib(size):
    return f"{size / 2**30:.2f} GiB"
