"""Building a shard set, or one worker's share of it."""

import logging
import math
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
from safetensors.torch import save

from data_prep.assembly import make_preparer
from data_prep.checks import check_targets, check_writable
from data_prep.config import BuildConfig
from data_prep.corpus import Corpus
from data_prep.ledger import Ledger, discard, replacement_of, swap_in, tar_name
from data_prep.like import Like
from data_prep.parts import write_parts
from data_prep.preparer import Preparer
from data_prep.report import describe
from data_prep.survey import Survey, remove_surveys, shared_survey, survey
from semdec.errors import SemdecError
from semdec.frozen.media import MediaBackbone
from semdec.inputs.in_memory import InMemory
from semdec.settings.schema import defining_settings, stored
from semdec.shards.manifest import BUILD_STATE, EMBEDDING_FILE, SPLITS, Manifest, checksum
from semdec.shards.split import fingerprint
from semdec.shards.storage import Location

log = logging.getLogger("semdec")

_COUNTS = ("kept", "skipped", "repeated", "dropped", "cut", "cut_source", "cut_target", "cut_y")


def build(sources: Sequence[str | InMemory], config: BuildConfig, trust_remote_code: bool) -> dict[str, Any] | None:
    """Write this worker's parts that are not there yet. Returns the set's description if that finishes it."""
    with ExitStack() as cleanup:
        like = Like(config.like) if config.like else None
        is_finished = _build(Corpus(sources, config, like, cleanup), config, like, trust_remote_code, cleanup)
    return describe(config.out) if is_finished else None


def _build(corpus: Corpus, config: BuildConfig, like: Like | None, trust_remote_code: bool, cleanup: ExitStack) -> bool:
    home = Ledger(Location(config.out))
    home.lock(config.workers > 1, cleanup)
    swap_in(home)
    home.check_is_ours()
    if not config.overwrite and (begun := home.goal()) and not begun.get("inherits_splits"):
        corpus.inherited = {}
    was_fp16 = home.finished() and not config.overwrite and not Manifest.read(home.out).encoder.dtype
    is_shared, may_widen = config.workers > 1 and not home.finished(), not like and not was_fp16
    found = shared_survey(corpus, may_widen, home.out) if is_shared else survey(corpus, may_widen)
    ledger = replacement_of(home) if home.finished() and config.overwrite else home
    request = {"rows": found.digest, **defining_settings(config)}
    earlier = ledger.goal() or {}
    begun_with = earlier["encoder"] if earlier.get("request") == request else None

    if found.media:
        config.check_suits(found.media)
    log.info(f"Read {found.rows:,} rows. Loading the {'vocabulary' if found.features else 'encoder'}.")
    preparer = make_preparer(config, like, found, trust_remote_code, begun_with)
    files = preparer.tokenizers.files() | {EMBEDDING_FILE: save({"table": preparer.table.detach().contiguous()})}
    checksums = {name: checksum(content) for name, content in files.items()}
    row_bytes = preparer.row_bytes(found)
    part_rows = max(1, round(config.shard_megabytes * 2**20 / row_bytes))
    parts = range(-(-found.rows // part_rows))
    goal = {"request": request, "encoder": stored(preparer.info), "checksums": checksums, "part_rows": part_rows}
    goal |= {"inherits_splits": True} if corpus.inherited else {}
    resumes = _resumes(ledger, goal, config)
    if not ledger.finished():
        if found.solutions:  # which a set for validation alone lacks
            check_writable(found.examples, preparer.vocabulary, preparer.info.vocabulary_name, like is not None)
        check_targets(found.examples, preparer.vocabulary, preparer.info.vocabulary_name)
        _tell_of_clips(found, preparer, like is None and not config.max_source_tokens)
        _check_space(ledger.out, round(found.rows * row_bytes) + sum(map(len, files.values())), ledger is not home)
    if ledger is home:
        discard(replacement_of(home))  # what an --overwrite has abandoned
    if resumes and ledger.finished():
        log.info(f"{config.out} is built already, from the same rows, settings and encoder.")
        return True
    home.check_names_are_free(parts)
    if home.out.local:  # which marks the folder as a build's, also while only a replacement is written in it
        home.out.local.joinpath(BUILD_STATE).mkdir(parents=True, exist_ok=True)
    if resumes:
        ledger.forget_lost_parts()
        log.info(f"Resuming: {len(ledger.done()):,} parts are done.")
    elif config.overwrite or ledger.goal() == {}:  # an empty goal is a clearing that was cut short
        ledger.clear()
    ledger.begin(goal)

    mine = set(np.array_split(parts, config.workers)[config.worker].tolist()) - ledger.done()
    if 0 in mine:  # the table and the tokenizers go with part 0: once that is done, they are there
        for name, content in files.items():
            (ledger.out / name).write_bytes(content)
    del files
    first_rows = (row for _, row in corpus.rows_from(0, found.input_rows))
    write_parts(ledger, corpus, found, preparer.at_its_fastest(found.examples, first_rows), part_rows, mine)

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


def _resumes(ledger: Ledger, ours: dict[str, Any], config: BuildConfig) -> bool:
    """Whether the folder has this goal already. If it has another, that is an error unless it may be overwritten."""
    # In this order, because a worker beside this one may begin and finish at any moment.
    finished, theirs = ledger.finished(), ledger.goal() or {}
    if theirs == ours or (finished and theirs and _given(theirs) == _given(ours)):
        return True
    if finished:
        raise SemdecError(f"{config.out} holds another shard set.", "Pass another --out, or --overwrite to replace it.")
    if theirs and not config.overwrite:
        then, now = theirs["request"], ours["request"]
        changed = [key for key in now | then if then.get(key) != now.get(key)]
        names = ", ".join("input rows" if key == "rows" else f"--{key}" for key in changed) or "encoder files"
        raise SemdecError(
            f"{config.out} holds an unfinished build with other {names}.",
            "Repeat its command to resume it, or pass --overwrite to start again.",
        )
    return False


def _given(goal: dict[str, Any]) -> list[Any]:
    """What of it the user has chosen. The rest is worked out, which another release may do differently."""
    derived = {"shape"} | ({"y_tokenizer.json"} if not goal["request"].get("like") else set())
    return [goal["request"], {key: x for key, x in (goal["encoder"] | goal["checksums"]).items() if key not in derived}]


def _tell_of_clips(found: Survey, preparer: Preparer, has_default_limit: bool) -> None:
    encoder, limit = preparer.encoder, preparer.longest_clip
    if found.media != "audio" or not isinstance(encoder, MediaBackbone):
        return
    longest = max(map(int, found.clips)) / 10
    if longest > limit:
        remedy = "" if limit == encoder.window else " A higher --max_source_tokens would keep them."
        log.warning(f"clips of over {limit:.3g} seconds are dropped, since their texts would stay whole.{remedy}")
    elif encoder.is_like_whisper and has_default_limit and longest < limit / 4:
        seconds = math.ceil(2 * longest)
        log.info(
            f"The encoder pads each clip to {limit:.3g} seconds, and the longest has {longest:g}. "
            f"--max_source_tokens {round(seconds * encoder.frame_rate)} pads to {seconds}, which is far quicker."
        )


def _check_space(out: Location, size: int, beside_old: bool) -> None:
    log.info(f"The set will take about {size / 2**20:,.0f} MiB.")
    if not out.local:
        return
    disk = next(folder for folder in (out.local, *out.local.absolute().parents) if folder.exists())
    room = shutil.disk_usage(disk).free + sum(out.sizes().values())  # what is there is kept for a resume, or removed
    if size <= room:
        return
    remedy = "Pass an --out on a larger disk, or --b_dtype int8 for half the size, or --features none."
    if beside_old:
        both = "The disk cannot hold both sets, and the old one stays until the new one is whole. Remove it yourself."
        remedy = f"{both}\n{remedy}"
    raise SemdecError(
        f"the set needs about {size / 2**20:,.0f} MiB, and {out} has room for {room / 2**20:,.0f}.", remedy
    )


def _finish(ledger: Ledger, parts: range, found: Survey, preparer: Preparer, checksums: dict[str, str]) -> None:
    """Two workers may both get here. They write the same manifest."""
    ledger.check_still_ours()
    receipts = [ledger.receipt(part) for part in parts]
    if not all(receipt.counts for receipt in receipts):
        raise SemdecError(f"a receipt in {ledger.out / BUILD_STATE} is damaged.", "Run the same command again.")
    shards = {
        split: {tar_name(part): count for part in parts if (count := receipts[part].samples.get(split))}
        for split in SPLITS
    }
    totals = sum((Counter(receipt.counts) for receipt in receipts), found.counts)
    if not totals["kept"]:
        raise _NoRowLeft(
            f"no row is left: {totals['dropped']:,} were too long, and {totals['skipped']:,} were empty.",
            "Cut the clips and their texts into shorter ones. Add --overwrite."
            if found.media
            else "Raise --max_source_tokens and --max_target_tokens, or pass --overlong cut. Add --overwrite.",
        )
    ledger.remove_partials()
    text, counts = preparer.text, dict.fromkeys(_COUNTS, 0) | dict(sorted(totals.items()))
    digest = fingerprint(ledger.out, shards, preparer.info, text)
    storage = preparer.features, preparer.b_dtype
    Manifest(digest, preparer.info, text, *storage, counts, checksums, shards, found.kept or None).write(ledger.out)
