"""Clocks, memory and the machine's own limit."""

import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from semdec.world import local_device

DEVICE = local_device()
ON_GPU = DEVICE.type == "cuda"
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
LOSS_TOLERANCE = 1e-2 if ON_GPU else 1e-4


def isolated(function, *args):
    """Call a function in a fresh process, so that no contender inherits another's memory or caches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=os.dup2, initargs=(2, 1)) as pool:
        return pool.submit(function, *args).result()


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


def matmul_rates(seconds=4):
    """FLOP/s of each of many large square products. On a shared machine, the best is well above the median."""
    side = 8192 if ON_GPU else 3072
    a, out = torch.randn(2, side, side, device=DEVICE, dtype=DTYPE)
    times = []
    while sum(times) < seconds:
        started = clock()
        torch.mm(a, a, out=out)
        times.append(clock() - started)
    return [2 * side**3 / time for time in times]


def check_same_loss(losses):
    if max(losses.values()) - min(losses.values()) > LOSS_TOLERANCE * min(losses.values()):
        raise SystemExit(f"The contenders do not compute the same loss: {losses}")


def gib(size):
    return f"{size / 2**30:.2f} GiB"
