"""Building a shard set, or one worker's share of it."""

import logging
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict
from itertools import islice
from typing import Any

import numpy as np
from safetensors.torch import save

from data_prep.config import BuildConfig
from data_prep.corpus import Corpus, row_hash
from data_prep.ledger import Ledger, tar_name
from data_prep.part import write_part
from data_prep.preparer import Preparer, make_preparer
from data_prep.replacement import discard, replacement_of, swap_in
from data_prep.round_trip import check_targets
from data_prep.survey import Survey, remove_surveys, shared_survey, survey
from semdec.errors import SemdecError
from semdec.inputs.rows import Row
from semdec.progress_bar import progress_bar
from semdec.schema import defining_settings
from semdec.shards.manifest import LEDGER, SPLITS, TABLE, Manifest, checksum
from semdec.shards.split import fingerprint
from semdec.shards.storage import Location

log = logging.getLogger("semdec")

_COUNTS = ("kept", "skipped", "repeated", "dropped", "cut", "cut_source", "cut_target", "cut_y")


def build(sources: list[str], config: BuildConfig, trust_remote_code: bool) -> bool:
    """Write this worker's parts that are not there yet. Returns whether the whole set is finished."""
    with ExitStack() as cleanup:
        return _build(Corpus(sources, config), config, trust_remote_code, cleanup)


def _build(corpus: Corpus, config: BuildConfig, trust_remote_code: bool, cleanup: ExitStack) -> bool:
    home = Ledger(Location(config.out))
    home.lock(config.workers > 1, cleanup)
    swap_in(home)
    home.check_is_ours()
    found = shared_survey(corpus, home.out) if config.workers > 1 and not home.finished() else survey(corpus)
    ledger = replacement_of(home) if home.finished() and config.overwrite else home
    request = {"rows": found.digest, **defining_settings(config)}
    begun = _same_build(ledger, {"request": request}, config)  # refuses what it can before the encoder loads

    log.info(f"Read {found.rows:,} rows. Loading the encoder.")
    preparer = make_preparer(config, found, trust_remote_code, begun["encoder"] if begun else None)
    check_targets(found.examples, preparer.vocabulary, preparer.info.name)
    files = preparer.tokenizers.files() | {TABLE: save({"table": preparer.table.detach().contiguous()})}
    checksums = {name: checksum(content) for name, content in files.items()}
    row_bytes = preparer.row_bytes(found.examples)
    part_rows = max(1, round(config.shard_megabytes * 2**20 / row_bytes))
    parts = range(-(-found.rows // part_rows))
    goal = {"request": request, "encoder": asdict(preparer.info), "checksums": checksums, "part_rows": part_rows}
    if not ledger.finished():
        _check_space(ledger.out, round(found.rows * row_bytes) + sum(map(len, files.values())), ledger is not home)
    if home.out.local:
        home.out.local.joinpath(LEDGER).mkdir(parents=True, exist_ok=True)
    home.lock(config.workers > 1, cleanup)
    resumes = _same_build(ledger, goal, config)
    if resumes and ledger.finished():
        log.info(f"{config.out} is built already, from the same rows, settings and encoder.")
        return True
    home.check_names_are_free(parts)
    if resumes:
        ledger.forget_lost_parts()
        log.info(f"Resuming: {len(ledger.done()):,} parts are done.")
    elif config.overwrite or ledger.goal() == {}:  # an empty goal is a clearing that was cut short
        ledger.clear()
    ledger.begin(goal)

    mine = set(np.array_split(parts, config.workers)[config.worker].tolist()) - ledger.done()
    if 0 in mine:  # so its receipt vouches for these too
        for name, content in files.items():
            (ledger.out / name).write_bytes(content)
    del files
    _write_parts(ledger, corpus, found, preparer, part_rows, mine)

    if left := len(set(parts) - ledger.done()):
        log.info(f"This worker is done. {left:,} of {len(parts):,} parts are left to the others.")
        return False
    try:
        _finish(ledger, parts, found, preparer, checksums)
    except _NoRowLeft:
        if ledger is not home:
            discard(ledger)
        raise
    remove_surveys(ledger.out)
    swap_in(home)
    return True


class _NoRowLeft(SemdecError):
    pass


def _same_build(ledger: Ledger, ours: dict[str, Any], config: BuildConfig) -> dict[str, Any] | None:
    """The folder's goal, if it has all that `ours` has. None if the folder is free to start in, or else an error."""
    # In this order, because a worker beside this one may begin and finish at any moment.
    finished, theirs = ledger.finished(), ledger.goal() or {}
    if all(theirs.get(key) == value for key, value in ours.items()):
        return theirs
    if finished:
        raise SemdecError(f"{config.out} holds another shard set.", "Pass another --out, or --overwrite to replace it.")
    if theirs and not config.overwrite:
        changed = [key for key, value in ours["request"].items() if theirs["request"].get(key) != value]
        names = ", ".join("input rows" if key == "rows" else f"--{key}" for key in changed) or "encoder files"
        raise SemdecError(
            f"{config.out} holds an unfinished build with other {names}.",
            "Repeat its command to resume it, or pass --overwrite to start again.",
        )
    return None


def _check_space(out: Location, size: int, beside_old: bool) -> None:
    log.info(f"The set will take about {size / 2**20:,.0f} MiB.")
    if not out.local:
        return
    disk = next(folder for folder in (out.local, *out.local.absolute().parents) if folder.exists())
    room = shutil.disk_usage(disk).free + sum(out.sizes().values())  # what is there is kept for a resume, or removed
    if size > room:
        raise SemdecError(
            f"the set needs about {size / 2**20:,.0f} MiB, and {out} has room for {room / 2**20:,.0f}.",
            "The disk cannot hold both sets, and the old one stays until the new one is whole. Remove it yourself.\n"
            * beside_old
            + "Pass an --out on a larger disk, or --b_dtype int8 for half the size, or --features none.",
        )


def _write_parts(
    ledger: Ledger, corpus: Corpus, found: Survey, preparer: Preparer, part_rows: int, mine: set[int]
) -> None:
    def checked(rows: Iterator[tuple[str, Row]], hashes: np.ndarray) -> Iterator[tuple[str, Row]]:
        for expected in hashes.tolist():
            if not (row := next(rows, None)) or row_hash(*row) != expected:
                raise SemdecError("the input changed while it was being read.", "Build again with --overwrite.")
            yield row

    at, total = min(mine, default=0) * part_rows, sum(min(part_rows, found.rows - part * part_rows) for part in mine)
    rows = corpus.rows_from(at, found.input_rows)
    with progress_bar("Writing", "rows", total) as bar:
        for part in sorted(mine):
            ledger.remove_partials(part)
            start, stop = part * part_rows, (part + 1) * part_rows
            its_rows, at = checked(islice(rows, start - at, None), found.hashes[start:stop]), stop
            receipt = write_part(ledger, part, its_rows, preparer, bar.update)
            ledger.record(part, receipt)


def _finish(ledger: Ledger, parts: range, found: Survey, preparer: Preparer, checksums: dict[str, str]) -> None:
    """Two workers may both get here. They write the same manifest."""
    ledger.check_still_ours()
    receipts = [ledger.receipt(part) for part in parts]
    shards = {
        split: {tar_name(part): count for part in parts if (count := receipts[part].samples.get(split))}
        for split in SPLITS
    }
    totals = sum((Counter(receipt.counts) for receipt in receipts), found.counts)
    if not totals["kept"]:
        raise _NoRowLeft(
            f"no row is left: {totals['dropped']:,} were too long, and {totals['skipped']:,} were empty.",
            "Raise --max_source_tokens and --max_target_tokens, or pass --overlong cut. Add --overwrite.",
        )
    ledger.remove_partials()
    text, counts = preparer.text, dict.fromkeys(_COUNTS, 0) | dict(sorted(totals.items()))
    digest = fingerprint(ledger.out, shards, preparer.info, text)
    Manifest(digest, preparer.info, text, preparer.features, preparer.b_dtype, counts, checksums, shards).write(
        ledger.out
    )
