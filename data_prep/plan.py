"""A build's plan: its resolved settings, which are stored in the output folder before any part is written."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from semdec.settings.schema import ADDED, from_record, to_record
from semdec.shards.manifest import BDtype, EncoderInfo, StoredFeatures, TextFormat


@dataclass(frozen=True)
class BuildPlan:
    """What a build was asked for, and what it has chosen. The field names are the keys of `plan.json`."""

    request: dict[str, Any]
    """A hash of the rows under "rows", and the flags that decide the set's content."""
    encoder: EncoderInfo
    checksums: dict[str, str]
    """The checksums of the embedding matrix and the tokenizers, by file name."""
    part_rows: int
    """The number of input rows in each part."""
    inherits_splits: bool | None = field(default=None, metadata=ADDED)
    """True if a problem that the `--like` set also has goes into the same split as there. It is never False."""
    shares_features: bool | None = field(default=None, metadata=ADDED)
    """True if the references of a problem share one copy of its features. It is never False."""
    text: TextFormat | None = field(default=None, metadata=ADDED)
    """The special ids and the limits. A plan from before version 0.5 lacks this field and the two below."""
    features: StoredFeatures | None = field(default=None, metadata=ADDED)
    b_dtype: BDtype | None = field(default=None, metadata=ADDED)

    @staticmethod
    def parse(content: bytes, path: object) -> "BuildPlan":
        """Raise a `ValueError` if the content is no plan, and a `SemdecError` if a newer release has written it."""
        values = json.loads(content)
        if not isinstance(values, dict) or "request" not in values:
            raise ValueError("it has no request")
        return from_record(BuildPlan, values, path)

    def serialize(self) -> bytes:
        return json.dumps(to_record(self), indent=2).encode()

    def part_numbers(self, rows: int) -> range:
        """Return the numbers of the parts that this many rows are written in."""
        return range((rows + self.part_rows - 1) // self.part_rows)

    def writes_same_parts_as(self, other: "BuildPlan") -> bool:
        """Compare two plans by the fields that every version stores. The others follow from those."""
        optional: dict[str, Any] = {"text": None, "features": None, "b_dtype": None}
        return replace(self, **optional) == replace(other, **optional)

    def describe_differences(self, other: "BuildPlan") -> str:
        """Name what differs between two plans, for an error message."""
        keys = [key for key in other.request | self.request if self.request.get(key) != other.request.get(key)]
        return ", ".join("input rows" if key == "rows" else f"--{key}" for key in keys) or "encoder files"
