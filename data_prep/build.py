"""Building a shard set, which is a folder of WebDataset tars.

Several workers can share one build, and an interrupted build resumes.

A build first scans all rows. It then chooses every setting that the flags leave open, and stores these choices in the
output folder as its *plan*. A worker that finds a stored plan loads it instead.

Each row is tokenized and encoded into a *sample*, which is one record of a tar. The rows are written in numbered
*parts*: a part is a range of consecutive rows, which becomes one tar for each split. The manifest is written last.
"""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from data_prep.config import BuildConfig
from data_prep.corpus import Corpus
from data_prep.finishing import write_manifest
from data_prep.folder import BuildFolder
from data_prep.job import BuildJob, scan_rows
from data_prep.like import LikeTarget
from data_prep.linking import nearby_sets
from data_prep.overwriting import discard_replacement, replacement_folder, swap_in_replacement_if_finished
from data_prep.parts import write_parts
from data_prep.plan import BuildPlan
from data_prep.planning import load_plan, make_plan
from data_prep.preflight import check_before_writing
from data_prep.report import describe
from data_prep.sample_maker import SampleMaker
from semdec.batches.order import random_sample
from semdec.errors import SemdecError
from semdec.inputs.in_memory import InMemoryInput
from semdec.shards.storage import Location

log = logging.getLogger("semdec")

_PROBE_CANDIDATES = 256  # the probe takes the first few of these random rows that are not too long


def build(
    data_sources: Sequence[str | InMemoryInput], config: BuildConfig, trust_remote_code: bool
) -> dict[str, Any] | None:
    """Write this worker's missing parts. Return the set's description, or None if other workers have parts left."""
    with ExitStack() as cleanup:
        # `--like` names an existing shard set or trained model, whose encoder and tokenizers the new set copies.
        like = LikeTarget.open(config.like) if config.like else None
        corpus = Corpus(data_sources, config, like, cleanup)
        output_folder = _open_output_folder(config, cleanup)
        scan = scan_rows(corpus, output_folder, config, like)
        job = BuildJob(config, corpus, scan, like, trust_remote_code)

        has_finished_set = output_folder.is_finished()
        if has_finished_set and not config.overwrite:
            _confirm_already_built(job, output_folder)
            return describe(config.out)

        # With --overwrite, the new set is built in a subfolder, so that the old set is usable until it is replaced.
        is_replacing = has_finished_set and config.overwrite
        work_folder = replacement_folder(output_folder) if is_replacing else output_folder
        plan, sample_maker, vocabulary_files = load_plan(job, work_folder) or make_plan(job, work_folder)
        folder_had_same_plan = _folder_has_same_plan(job, work_folder, plan)
        check_before_writing(job, plan, sample_maker, vocabulary_files, work_folder, is_replacing)

        all_parts = plan.part_numbers(scan.stats.rows)
        _claim_output_folder(output_folder, all_parts, is_replacing)
        _clean_up_and_store_plan(work_folder, plan, folder_had_same_plan)
        _store_vocabulary(job, work_folder, vocabulary_files, folder_had_same_plan)
        _write_worker_parts(job, work_folder, plan, sample_maker, all_parts)

        if unfinished_parts := set(all_parts) - work_folder.done_parts():
            log.info(
                f"This worker is done. {len(unfinished_parts):,} of {len(all_parts):,} parts are left to the others."
            )
            return None
        write_manifest(job, work_folder, plan, sample_maker, is_replacing)
        swap_in_replacement_if_finished(output_folder)
    return describe(config.out)


def _open_output_folder(config: BuildConfig, cleanup: ExitStack) -> BuildFolder:
    """Lock the output folder, complete an interrupted `--overwrite`, and refuse a folder that holds other files."""
    folder = BuildFolder(Location(config.out))
    folder.lock(is_shared=config.workers > 1, cleanup=cleanup)
    swap_in_replacement_if_finished(folder)
    folder.check_is_shard_set_or_empty()
    return folder


def _confirm_already_built(job: BuildJob, folder: BuildFolder) -> None:
    """Raise unless the finished set in this folder was built by the same command."""
    stored_plan = folder.read_plan()
    if not stored_plan or not job.matches(stored_plan):
        raise SemdecError(
            f"{job.config.out} holds another shard set.", "Pass another --out, or --overwrite to replace it."
        )
    discard_replacement(folder)  # an abandoned --overwrite may have left its subfolder behind
    log.info(f"{job.config.out} is built already, from the same rows, settings and encoder.")


def _folder_has_same_plan(job: BuildJob, folder: BuildFolder, plan: BuildPlan) -> bool:
    """Return whether the folder holds an unfinished build with this plan.

    Raise if it holds one with a different plan, unless the user has passed `--overwrite`.
    """
    stored_plan = folder.read_plan()
    if not stored_plan:
        return False
    if stored_plan.writes_same_parts_as(plan):
        return True
    if job.config.overwrite:
        return False
    differing_settings = stored_plan.describe_differences(plan)
    raise SemdecError(
        f"{job.config.out} holds an unfinished build that differs from this one in its {differing_settings}.",
        "Repeat its command to resume it, or pass --overwrite to start again.",
    )


def _claim_output_folder(folder: BuildFolder, parts: range, is_replacing: bool) -> None:
    """Check that the new tars will replace none of the user's files, and mark the folder as a shard set."""
    if not is_replacing:
        discard_replacement(folder)  # an abandoned --overwrite may have left its subfolder behind
    folder.check_tar_names_are_free(parts)
    folder.mark_as_shard_set()


def _clean_up_and_store_plan(folder: BuildFolder, plan: BuildPlan, folder_had_same_plan: bool) -> None:
    """Make the folder ready for writing parts, and store the plan in it.

    If the folder held this plan already, a part that is marked as done but has lost its files is unmarked, so that it
    will be written again. Otherwise the parts of any earlier build are deleted.
    """
    if folder_had_same_plan:
        folder.unmark_parts_with_missing_files()
        log.info(f"Resuming: {len(folder.done_parts()):,} parts are done.")
    else:
        folder.remove_stale_build(current_plan=plan)
    folder.write_plan(plan)


def _store_vocabulary(job: BuildJob, folder: BuildFolder, files: dict[str, bytes], folder_had_same_plan: bool) -> None:
    """Write the tokenizers and the decoder's frozen embedding matrix, which training reads from the shard set.

    The files are large, so most workers skip this. A worker writes them if the folder did not hold this plan yet, which
    means that it is the first to start. Worker 0 always writes them, in case that first worker was killed.
    """
    if not folder_had_same_plan or job.config.worker == 0:
        folder.write_vocabulary_files(files, nearby_sets(job.config.out, job.config.like))


def _write_worker_parts(
    job: BuildJob, folder: BuildFolder, plan: BuildPlan, sample_maker: SampleMaker, all_parts: range
) -> None:
    """Divide the parts evenly among the workers, and write those of this worker that are not done yet."""
    worker_parts = np.array_split(all_parts, job.config.workers)[job.config.worker].tolist()
    missing_parts = sorted(set(worker_parts) - folder.done_parts())
    if missing_parts:
        stats = job.scan.stats
        probe_numbers = random_sample(stats.rows, min(stats.rows, _PROBE_CANDIDATES)).tolist()
        sample_maker.use_half_precision_if_accurate(stats, job.corpus.iter_rows_at(probe_numbers))
        write_parts(job, folder, sample_maker, plan, missing_parts)
