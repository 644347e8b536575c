"""Sharing one scan among the workers of a build, through files in the build's state folder."""

import fcntl
import json
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from data_prep.corpus import Corpus
from data_prep.folder import SCAN_PREFIX, BuildFolder
from data_prep.scan import Scan, file_version, scan_corpus
from data_prep.splits import SplitHint
from semdec.encoders.stats import FeatureStats, ProblemStats
from semdec.shards.samples import Text
from semdec.shards.storage import Location

log = logging.getLogger("semdec")


def shared_scan(corpus: Corpus, may_choose_fp32: bool, folder: BuildFolder) -> Scan:
    """Load the scan that another worker has made of the same input, or else make it and store it for the others."""
    name = SCAN_PREFIX + corpus.cache_key()
    json_file = folder.state_folder / f"{name}.json"
    hashes_file = folder.state_folder / f"{name}.hashes"
    with _exclusive(folder.state_folder / name):
        scan = _read(json_file, hashes_file) if json_file.is_file() else None
        if not scan or any(file_version(path) != version for path, version in scan.feature_files.items()):
            scan = scan_corpus(corpus, may_choose_fp32)
            hashes_file.write_bytes(scan.row_hashes.tobytes() + scan.problem_keys.tobytes())
            json_file.write_bytes(
                json.dumps(vars(scan) | {"row_hashes": None, "problem_keys": None}, default=vars).encode()
            )
            return scan

    log.info("Another worker has read the input.")
    corpus.select(scan.hint_counts)
    corpus.columns = replace(corpus.columns, store_in_fp32=scan.in_fp32)
    corpus.val_groups = None if scan.val_groups is None else set(scan.val_groups)
    return scan


@contextmanager
def _exclusive(lock_file: Location) -> Iterator[None]:
    """Let one worker at a time into the block. Without file locks, as in an object store, all get in at once."""
    if not lock_file.local:
        yield
        return
    lock_file.local.parent.mkdir(parents=True, exist_ok=True)
    with lock_file.local.open("a") as file:
        with suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _read(json_file: Location, hashes_file: Location) -> Scan:
    values = json.loads(json_file.read_bytes())
    stats = values["stats"]
    stats["examples"] = [Text(**text) for text in stats["examples"]]
    stats["features"] = {role: FeatureStats(**features) for role, features in stats["features"].items()}
    values["stats"] = ProblemStats(**stats)
    values["hint_counts"] = [
        [(SplitHint(stated, tuple(folders), *others), count) for (stated, folders, *others), count in counts]
        for counts in values["hint_counts"]
    ]
    values["counts"] = Counter(values["counts"])
    hashes = (
        np.memmap(hashes_file.local, "<u8", "r")
        if hashes_file.local
        else np.frombuffer(hashes_file.read_bytes(), "<u8")
    )
    values["row_hashes"], values["problem_keys"] = hashes.reshape(2, -1)
    return Scan(**values)
