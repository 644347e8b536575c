"""Jobs of several real processes, with no launcher that could end one rank on another's behalf.

They are forked from a server that has done the imports, which would otherwise take most of each test.
"""

import multiprocessing
import os
import socket
import tempfile
import time
from pathlib import Path

from tests.support import metrics, train_flags

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout=120, pause=0.005):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)


def logged_steps(run):
    return len(metrics(run)) if (run / "metrics.jsonl").exists() else 0


def _rank(env, log, args, prepare):
    import torch

    from data_prep.cli import main as prep
    from semdec.cli import main

    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    os.environ.update(env)
    torch.set_num_threads(1)
    if prepare:
        prepare()
    (prep if args[0] == "build" else main)(args)


class Ranks:
    """Runs a command of either program in `count` processes. `own` gives some more flags; `prepare` runs first."""

    def __init__(self, count, *args, own=None, prepare=None):
        self._logs = tempfile.TemporaryDirectory()
        env = {**os.environ, "WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.processes = []
        for rank in range(count):
            mine = env | {"RANK": str(rank), "LOCAL_RANK": str(rank), "OMP_NUM_THREADS": "1"}
            flags = [str(arg) for arg in (*args, *(own or {}).get(rank, ()))]
            self.processes.append(FORKS.Process(target=_rank, args=(mine, self._log(rank), flags, prepare)))
            self.processes[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
        self._logs.cleanup()

    def running(self):
        return any(process.is_alive() for process in self.processes)

    def signal(self, rank, number):
        os.kill(self.processes[rank].pid, number)

    def finish(self):
        """Each rank's exit code, and each rank's output."""
        wait_until(lambda: not self.running(), timeout=300)
        return [p.exitcode for p in self.processes], [self._log(r).read_text() for r in range(len(self.processes))]

    def _log(self, rank):
        return Path(self._logs.name) / str(rank)


def training(count, data, out, *overrides, **options):
    """`data` may be a list, with a shard set for each rank."""
    sets = data if isinstance(data, list) else [data] * count
    own = {rank: train_flags(mine, out, *overrides) for rank, mine in enumerate(sets)}
    return Ranks(count, "train", own=own, **options)


def train_on(count, data, out, *overrides):
    with training(count, data, out, *overrides) as job:
        codes, logs = job.finish()
    assert codes == [0] * count, "\n".join(logs)
    return out
