"""One invocation of a build: its flags, its scanned rows, and the test of whether a stored plan belongs to it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from data_prep.config import BuildConfig
from data_prep.corpus import Corpus
from data_prep.folder import BuildFolder
from data_prep.like import LikeTarget
from data_prep.plan import BuildPlan
from data_prep.scan import Scan, scan_corpus
from data_prep.shared_scan import shared_scan
from semdec.encoders.base import EncoderOptions
from semdec.frozen.hub import folder_has_revision
from semdec.inputs.rows import Row
from semdec.settings.schema import defining_settings


@dataclass(frozen=True)
class BuildJob:
    """Everything that the user has given to a build, after the rows have been scanned."""

    config: BuildConfig
    corpus: Corpus
    scan: Scan
    like: LikeTarget | None
    trust_remote_code: bool

    @property
    def request(self) -> dict[str, Any]:
        """A hash of the rows, and the flags that decide the set's content."""
        return {"rows": self.scan.digest, **defining_settings(self.config)}

    @property
    def encoder_options(self) -> EncoderOptions:
        config = self.config
        return EncoderOptions(
            name=config.encoder,
            pooling=config.pooling,
            layer=config.layer,
            grid=config.grid,
            window=config.window,
            prefix=config.prefix,
            language=config.language,
            max_source_tokens=config.max_source_tokens,
            features_to_store=config.features,
            trust_remote_code=self.trust_remote_code,
        )

    def iter_rows(self, start: int = 0) -> Iterator[tuple[str, Row]]:
        """Yield each row with its split, from the row with this index on."""
        return self.corpus.iter_rows(start, self.scan.rows_per_input)

    def matches(self, plan: BuildPlan) -> bool:
        """Return whether the plan was made from the same rows, flags and models.

        Defaults and hub models may have changed since. The plan's choices then still hold.
        """
        if plan.request != self.request:
            return False
        if self.like:
            return self.like.is_origin_of(plan)
        return self._local_models_match(plan)

    def _local_models_match(self, plan: BuildPlan) -> bool:
        """Return whether the flags still name the plan's model folders, and those folders still have their files."""
        named = {Path(name).resolve() for name in (self.config.encoder, self.config.vocabulary) if name}
        recorded = {
            Path(model.name): model.revision
            for model in (plan.encoder, plan.encoder.vocabulary)
            if model and Path(model.name).is_absolute()
        }
        if any(folder.is_dir() and folder not in recorded for folder in named):
            return False
        return all(folder_has_revision(folder, revision) for folder, revision in recorded.items())


def scan_rows(corpus: Corpus, folder: BuildFolder, config: BuildConfig, like: LikeTarget | None) -> Scan:
    """Read all rows once. If the folder has a plan, keep the two choices of that plan that decide each row's split.

    One is whether rows inherit their split from the `--like` set. The other is the precision in which precomputed
    features are stored, because a row's split follows from a hash of its features after they have been rounded.
    """
    stored_plan = None if config.overwrite else folder.read_plan()
    if stored_plan and not stored_plan.inherits_splits:
        corpus.inherited_splits = None
    if stored_plan and stored_plan.encoder.dtype == "fp32":
        corpus.columns = replace(corpus.columns, store_in_fp32=True)
    may_choose_fp32 = not like and not stored_plan
    if config.workers > 1 and not folder.is_finished():
        return shared_scan(corpus, may_choose_fp32, folder)
    return scan_corpus(corpus, may_choose_fp32)
