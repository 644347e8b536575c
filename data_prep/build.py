"""Building a shard set, or one worker's part of it.

A build scans all rows, resolves its settings into a plan, and stores the plan in the output folder. It then writes the
rows in numbered parts, and the manifest last. A build that resumes, or a worker that joins late, loads the stored plan.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from data_prep.config import BuildConfig
from data_prep.corpus import Corpus
from data_prep.job import BuildJob
from data_prep.overwriting import discard, replacement_for, swap_in_replacement
from data_prep.parts import write_parts
from data_prep.plan import BuildPlan
from data_prep.preflight import check_before_writing
from data_prep.recipe import Recipe, load_recipe, resolve_recipe
from data_prep.reference import Reference
from data_prep.report import describe
from data_prep.sample_maker import SampleMaker
from data_prep.scan import Scan, scan_corpus
from data_prep.shared_scan import shared_scan
from data_prep.state import BuildState, tar_name
from semdec.encoders.kinds import ENCODERS
from semdec.errors import SemdecError
from semdec.inputs.in_memory import InMemoryInput
from semdec.shards.manifest import SPLITS, Manifest
from semdec.shards.split import fingerprint
from semdec.shards.storage import Location

log = logging.getLogger("semdec")

_COUNTS_IN_EVERY_MANIFEST = "kept", "skipped", "repeated", "dropped", "cut", "cut_source", "cut_target", "cut_y"


def build(
    data_sources: Sequence[str | InMemoryInput], config: BuildConfig, trust_remote_code: bool
) -> dict[str, Any] | None:
    """Write this worker's missing parts. Return the set's description, or None if other workers have parts left."""
    with ExitStack() as cleanup:
        reference = Reference.open(config.like) if config.like else None
        corpus = Corpus(data_sources, config, reference, cleanup)
        output = _open_output(config, cleanup)
        scan = _scan_rows(corpus, output, config, reference)
        job = BuildJob(config, corpus, scan, reference, trust_remote_code)
        ENCODERS[scan.stats.kind].check_options(job.encoder_options)

        if output.is_finished() and not config.overwrite:
            _confirm_already_built(job, output)
            return describe(config.out)

        # With --overwrite, the new set is built beside the old one, which stays usable until the swap.
        state = replacement_for(output) if output.is_finished() else output
        plan, recipe = _load_plan(job, state) or _resolve_plan(job)
        resumes = _can_resume(job, state, plan)
        check_before_writing(job, recipe, state.folder, keeps_old_set=state is not output)
        _start_writing(output, state, plan, recipe, _part_numbers(job, plan), resumes)
        _write_worker_parts(job, state, plan, recipe)
        if not _all_parts_are_done(job, state, plan):
            return None
        _write_manifest(job, state, plan, recipe, discards_if_empty=state is not output)
        swap_in_replacement(output)
    return describe(config.out)


def _open_output(config: BuildConfig, cleanup: ExitStack) -> BuildState:
    """Lock the output folder, complete an interrupted `--overwrite`, and refuse a folder that holds other files."""
    output = BuildState(Location(config.out))
    output.lock(is_shared=config.workers > 1, cleanup=cleanup)
    swap_in_replacement(output)
    output.check_is_shard_set_or_empty()
    return output


def _scan_rows(corpus: Corpus, output: BuildState, config: BuildConfig, reference: Reference | None) -> Scan:
    """Read all rows once. If the folder has a plan, the rows are split and hashed as they were for that plan."""
    stored_plan = None if config.overwrite else output.read_plan()
    if stored_plan and not stored_plan.inherits_splits:
        corpus.inherited_splits = {}
    plan_is_fp16 = stored_plan is not None and stored_plan.encoder.dtype != "fp32"
    may_choose_fp32 = not reference and not plan_is_fp16
    if config.workers > 1 and not output.is_finished():
        return shared_scan(corpus, may_choose_fp32, output)
    return scan_corpus(corpus, may_choose_fp32)


def _confirm_already_built(job: BuildJob, output: BuildState) -> None:
    """Accept a finished set that the same command has built, and refuse any other."""
    stored_plan = output.read_plan()
    if not stored_plan or not job.matches(stored_plan):
        raise SemdecError(
            f"{job.config.out} holds another shard set.", "Pass another --out, or --overwrite to replace it."
        )
    discard(replacement_for(output))  # an abandoned --overwrite may have left one
    log.info(f"{job.config.out} is built already, from the same rows, settings and encoder.")


def _load_plan(job: BuildJob, state: BuildState) -> tuple[BuildPlan, Recipe] | None:
    """Load the plan that the same command has stored in this folder, or return None if there is no usable one."""
    plan = state.read_plan()
    if not plan or not job.matches(plan):
        return None
    recipe = load_recipe(job, plan, state)
    return (plan, recipe) if recipe else None


def _resolve_plan(job: BuildJob) -> tuple[BuildPlan, Recipe]:
    """Choose every setting that the command leaves open, including the number of rows in a part."""
    recipe = resolve_recipe(job)
    row_bytes = SampleMaker(recipe).estimate_row_bytes(job.scan.stats)
    plan = BuildPlan(
        request=job.request,
        encoder=recipe.info,
        checksums=recipe.checksums(),
        part_rows=max(1, round(job.config.shard_megabytes * 2**20 / row_bytes)),
        inherits_splits=True if job.corpus.inherited_splits else None,
        text=recipe.text,
        features=recipe.features,
        b_dtype=recipe.b_dtype,
    )
    return plan, recipe


def _can_resume(job: BuildJob, state: BuildState, plan: BuildPlan) -> bool:
    """Return whether the folder's parts were written under this plan. Another plan is an error without --overwrite."""
    stored_plan = state.read_plan()  # read again, because another worker may have started in the meantime
    if not stored_plan:
        return False
    if stored_plan.writes_same_parts_as(plan):
        return True
    if job.config.overwrite:
        return False
    raise SemdecError(
        f"{job.config.out} holds an unfinished build with other {stored_plan.describe_difference(plan)}.",
        "Repeat its command to resume it, or pass --overwrite to start again.",
    )


def _start_writing(
    output: BuildState, state: BuildState, plan: BuildPlan, recipe: Recipe, parts: range, resumes: bool
) -> None:
    """Prepare the folder for the parts. Up to here, a failed build has changed nothing."""
    if state is output:
        discard(replacement_for(output))  # an abandoned --overwrite may have left one
    output.check_tar_names_are_free(parts)
    output.mark_as_build_folder()
    if resumes:
        state.forget_lost_parts()
        log.info(f"Resuming: {len(state.done_parts()):,} parts are done.")
    else:
        state.remove_other_build(plan)
    state.write_plan(plan)
    if not recipe.is_stored:
        state.write_files(recipe.files)


def _write_worker_parts(job: BuildJob, state: BuildState, plan: BuildPlan, recipe: Recipe) -> None:
    """Write the missing parts of this worker's contiguous range."""
    worker_parts = np.array_split(_part_numbers(job, plan), job.config.workers)[job.config.worker]
    missing_parts = set(worker_parts.tolist()) - state.done_parts()
    maker = SampleMaker(recipe)
    maker.use_fp16_if_accurate(job.scan.stats, (row for _, row in job.rows_from(0)))
    write_parts(job, state, maker, plan.part_rows, sorted(missing_parts))


def _all_parts_are_done(job: BuildJob, state: BuildState, plan: BuildPlan) -> bool:
    parts = _part_numbers(job, plan)
    if unfinished := set(parts) - state.done_parts():
        log.info(f"This worker is done. {len(unfinished):,} of {len(parts):,} parts are left to the others.")
    return not unfinished


def _write_manifest(job: BuildJob, state: BuildState, plan: BuildPlan, recipe: Recipe, discards_if_empty: bool) -> None:
    """Finish the set. Two workers may both get here, and they write the same manifest."""
    state.check_plan_is_unchanged()
    markers = {part: state.read_marker_or_fail(part) for part in _part_numbers(job, plan)}
    counts = sum((Counter(marker.counts) for marker in markers.values()), start=job.scan.counts)
    if not counts["kept"]:
        if discards_if_empty:
            discard(state)
        raise _no_row_left(counts)

    state.remove_partial_files()
    shards = {
        split: {tar_name(part): marker.samples[split] for part, marker in markers.items() if split in marker.samples}
        for split in SPLITS
    }
    manifest = Manifest(
        fingerprint=fingerprint(state.folder, shards, recipe.info, recipe.text),
        encoder=recipe.info,
        text=recipe.text,
        features=recipe.features,
        b_dtype=recipe.b_dtype,
        counts=dict.fromkeys(_COUNTS_IN_EVERY_MANIFEST, 0) | dict(sorted(counts.items())),
        checksums=plan.checksums,
        shards=shards,
        kept=job.scan.kept_columns or None,
    )
    manifest.write(state.folder)
    state.remove_scratch_files()


def _no_row_left(counts: Counter[str]) -> SemdecError:
    if counts["long_clips"]:
        remedy = "Cut the clips and their texts into shorter ones."
    else:
        remedy = "Raise --max_source_tokens and --max_target_tokens, or pass --overlong cut."
    cause = f"no row is left: {counts['dropped']:,} were too long, and {counts['skipped']:,} were empty."
    return SemdecError(cause, f"{remedy} Add --overwrite.")


def _part_numbers(job: BuildJob, plan: BuildPlan) -> range:
    return range((job.scan.stats.rows + plan.part_rows - 1) // plan.part_rows)
