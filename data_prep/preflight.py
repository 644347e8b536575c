"""The last checks before a build writes anything: its vocabulary, its limits and its disk space."""

import logging
import shutil

from data_prep.checks import check_unknown_tokens, warn_if_lossy
from data_prep.folder import BuildFolder
from data_prep.job import BuildJob
from data_prep.plan import BuildPlan
from data_prep.sample_maker import SampleMaker
from semdec.errors import SemdecError
from semdec.shards.storage import Location

log = logging.getLogger("semdec")


def check_before_writing(
    job: BuildJob,
    plan: BuildPlan,
    maker: SampleMaker,
    vocabulary_files: dict[str, bytes],
    folder: BuildFolder,
    is_replacing: bool,
) -> None:
    """Refuse a build that cannot succeed, and warn about one that will lose something."""
    stats = job.scan.stats
    has_training_rows = bool(job.scan.solutions)
    if has_training_rows:
        check_unknown_tokens(stats.examples, maker.vocabulary, maker.info.vocabulary_name, job.like is not None)
    warn_if_lossy(stats.examples, maker.vocabulary, maker.info.vocabulary_name)
    maker.encoder.log_advice(stats)

    size = round(stats.rows * maker.estimate_row_bytes(job.scan, bool(plan.shares_features))) + sum(
        map(len, vocabulary_files.values())
    )
    log.info(f"The set will take about {size / 2**20:,.0f} MiB.")
    _check_disk_space(folder.path, size, is_replacing)


def _check_disk_space(folder: Location, size: int, is_replacing: bool) -> None:
    if not folder.local:
        return
    nearest_existing = next(path for path in (folder.local, *folder.local.absolute().parents) if path.exists())
    # The files that are in the folder already are either kept as part of the set or removed.
    available = shutil.disk_usage(nearest_existing).free + sum(folder.file_sizes().values())
    if size <= available:
        return
    remedy = "Pass an --out on a larger disk, or store less: --layer -1, --b_dtype int8 or --features none."
    if is_replacing:
        both = "The disk cannot hold both sets, and the old one stays until the new one is whole. Remove it yourself."
        remedy = f"{both}\n{remedy}"
    raise SemdecError(
        f"the set needs about {size / 2**20:,.0f} MiB, and {folder} has room for {available / 2**20:,.0f}.", remedy
    )
