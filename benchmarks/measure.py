"""The benchmarks share these tools for measuring time, memory and the machine's peak matmul rate."""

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

from semdec.cluster.devices import local_device
from semdec.device.kernels import fast_kernels, has_bf16, matmul, prefers_onednn

DEVICE = local_device()
ON_GPU = DEVICE.type == "cuda"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
DTYPE = DTYPES["bf16" if ON_GPU else "fp32"]
PRECISIONS = [] if ON_GPU else ["fp32"]
if has_bf16(DEVICE):
    PRECISIONS.append("bf16")
LOSS_TOLERANCE = {"fp32": 1e-4, "bf16": 1e-2, "sampled": 0.1}
ROUNDS = 3


def hardware():
    """Return the name of the GPU, or the name of the CPU with its number of threads."""
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return f"{match[1] if match else platform.machine()}, {torch.get_num_threads()} threads"


def isolated(function, *args):
    """Call a function in a fresh process, so that no contender inherits another's memory or caches."""
    # Enable huge pages, as semdec's commands do. The contenders called `plain` are the unoptimized baseline.
    is_plain = any(getattr(value, "__name__", "") == "plain" for value in (function, *args))
    os.environ["THP_MEM_ALLOC_ENABLE"] = str(int(not is_plain))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=os.dup2, initargs=(2, 1)) as pool:
        return pool.submit(function, *args).result()


def run_interleaved(contenders, first_results=None):
    """Run each contender `ROUNDS` times, and return its list of results by name.

    `contenders` maps a name to (function, *args). They take turns, so that drift in the machine's speed affects all
    of them equally. A contender that has an entry in `first_results` skips the first round.
    """
    first_results = first_results or {}
    results = {name: [first_results[name]] if name in first_results else [] for name in contenders}
    for round_index in range(ROUNDS):
        for name, call in contenders.items():
            if len(results[name]) == round_index:
                results[name].append(isolated(*call))
    return results


def median_and_range(values, format_spec):
    """Format the median of the values, followed by their range."""
    return f"{np.median(values):{format_spec}} ({min(values):{format_spec}} to {max(values):{format_spec}})"


class _FastMatmulMode(TorchDispatchMode):
    """This mode sends matmuls to semdec's kernel. It works below autograd, so it also covers torch's attention."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.mm.default:
            return matmul(args[0], args[1].T)
        if function is torch.ops.aten.addmm.default and not kwargs and args[0].dim() == 1:
            return matmul(args[1], args[2].T, args[0])
        return function(*args, **(kwargs or {}))


@contextmanager
def same_kernels(precision):
    """Make a baseline use the same matmul and attention kernels as semdec."""
    matmul_mode = _FastMatmulMode() if precision == "fp32" and prefers_onednn() else nullcontext()
    with fast_kernels(), matmul_mode:
        yield


def clock():
    """Wait for the device to finish its work, and return the time in seconds."""
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def process_memory(field):
    """Return a memory field of /proc/self/status in bytes: VmRSS is the current use, and VmHWM the peak."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def reset_peak_memory():
    """Reset the peak memory counter, and return the bytes that are in use."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    Path("/proc/self/clear_refs").write_text("5")
    return process_memory("VmRSS")


def peak_memory():
    return torch.cuda.max_memory_allocated() if ON_GPU else process_memory("VmHWM")


def total_memory():
    return torch.cuda.mem_get_info()[1] if ON_GPU else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def matmul_rates(precision, seconds=2):
    """Time many large square matmuls, with torch's kernels and with semdec's, and return the FLOP/s of each."""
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
