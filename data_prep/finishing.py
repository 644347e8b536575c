"""Finishing a build: adding up the counts of its parts, and writing the manifest."""

from collections import Counter

from data_prep.folder import BuildFolder, tar_name
from data_prep.identical_inputs import check_inputs_of_all_parts
from data_prep.job import BuildJob
from data_prep.overwriting import delete_folder
from data_prep.plan import BuildPlan
from data_prep.sample_maker import SampleMaker
from semdec.errors import SemdecError
from semdec.shards.manifest import SPLITS, Manifest
from semdec.shards.split import fingerprint

_COUNTS_IN_EVERY_MANIFEST = (
    "kept",  # rows that became samples
    "skipped",  # rows with an empty problem or solution
    "repeated",  # rows that equal an earlier row
    "dropped",  # rows that were left out for being too long
    "cut",  # rows whose problem or target was truncated
    "cut_source",
    "cut_target",
    "cut_y",  # rows whose solution was truncated for the Y-Encoder
)


def write_manifest(job: BuildJob, folder: BuildFolder, plan: BuildPlan, maker: SampleMaker, is_replacing: bool) -> None:
    """Finish a set whose parts are all done. Two workers may both get here, and they write the same manifest."""
    folder.check_plan_is_unchanged()
    markers = {part: folder.read_marker_or_fail(part) for part in plan.part_numbers(job.scan.stats.rows)}
    counts = sum((Counter(marker.counts) for marker in markers.values()), start=job.scan.counts)
    if not counts["kept"]:
        if is_replacing:
            delete_folder(folder)
        raise _no_row_left_error(counts)

    if job.scan.stats.has_files:
        check_inputs_of_all_parts(job, folder, markers)

    folder.remove_partial_files()
    shards = {
        split: {tar_name(part): marker.samples[split] for part, marker in markers.items() if split in marker.samples}
        for split in SPLITS
    }
    manifest = Manifest(
        fingerprint=fingerprint(folder.path, shards, plan.encoder, maker.text_format),
        encoder=plan.encoder,
        text=maker.text_format,
        features=maker.features,
        b_dtype=maker.b_dtype,
        counts=dict.fromkeys(_COUNTS_IN_EVERY_MANIFEST, 0) | dict(sorted(counts.items())),
        checksums=plan.checksums,
        shards=shards,
        kept=job.scan.kept_columns or None,
        group=job.corpus.columns.group or None,
        shares_features=plan.shares_features,
    )
    manifest.write(folder.path)
    folder.remove_shared_scans()


def _no_row_left_error(counts: Counter[str]) -> SemdecError:
    if counts["long_clips"]:
        remedy = "Cut the clips and their texts into shorter ones."
    else:
        remedy = "Raise --max_source_tokens and --max_target_tokens, or pass --overlong cut."
    cause = f"no row is left: {counts['dropped']:,} were too long, and {counts['skipped']:,} were empty."
    return SemdecError(cause, f"{remedy} Add --overwrite.")
