"""One invocation of a build: its flags, its rows, and the test of whether a stored plan belongs to it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from data_prep.config import BuildConfig
from data_prep.corpus import Corpus
from data_prep.plan import BuildPlan
from data_prep.reference import Reference
from data_prep.scan import Scan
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
    reference: Reference | None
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
            prefix=config.prefix,
            language=config.language,
            max_source_tokens=config.max_source_tokens,
            features=config.features,
            trust_remote_code=self.trust_remote_code,
        )

    def rows_from(self, start: int) -> Iterator[tuple[str, Row]]:
        """Yield each row with its split, from the row with this index on."""
        return self.corpus.iter_rows(start, self.scan.rows_per_input)

    def matches(self, plan: BuildPlan) -> bool:
        """Return whether the plan was made from the same rows, flags and models.

        Defaults and hub models may have changed since. The plan's choices then still hold.
        """
        if plan.request != self.request:
            return False
        if self.reference:
            return self.reference.is_origin_of(plan)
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
