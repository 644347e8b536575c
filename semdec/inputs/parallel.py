"""This module spreads the decoding of files over the machine's cores."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

In = TypeVar("In")
Out = TypeVar("Out")


def map_on_all_cores(function: Callable[[In], Out], items: Iterable[In]) -> Iterator[Out]:
    """Work like `map`, with a thread for each core. Only two items for each thread are in memory at a time.

    Threads suffice because FFmpeg and Pillow release the GIL while they decode.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pending = deque[Future[Out]]()
    with ThreadPoolExecutor(cores) as threads:
        for item in items:
            pending.append(threads.submit(function, item))
            if len(pending) >= 2 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
