"""This module converts checkpoints and model folders in older formats to the current format as they are read.

The rest of the code knows only the current format. A file's JSON and its weights are upgraded separately, because the
JSON is often read without the weights.

Nothing in a stored `Config` may be rewritten here, because the run's id is a hash of the settings as they were stored.
A config that lacks `spans` or `ordered` is read with None for them, which means off in every format.
"""

from typing import Any, NamedTuple

from torch import Tensor

from semdec.models.scaling import add_missing_feature_norms
from semdec.shards.manifest import EncoderShape


def upgrade_checkpoint_header(values: dict[str, Any]) -> dict[str, Any]:
    """Add the keys that an older header lacks, with the values under which its run continues as it began."""
    old_behaviour = {
        "shuffle": "array",  # Format 1 lacks this key.
        "head_gain": 1.0,  # Format 1 lacks this key.
        "guarded": False,  # Formats 1 and 2 lack this key.
        "draw": "smoothed",  # Formats 1 and 2 lack this key, and so do early files of format 3.
        "sampling": "even",  # The same holds for this key and the next.
        "ancestors": None,
    }
    return old_behaviour | values


def upgrade_checkpoint_weights(weights: dict[str, Tensor], shape: EncoderShape) -> dict[str, Tensor]:
    """Add the feature norms that formats 1 and 2 lack. They had no centre, and one gain for all channels."""
    return add_missing_feature_norms(weights, shape.a.gain, shape.b.gain)


class UpgradedModelInfo(NamedTuple):
    """The values of a model folder's `config.json` in the current format."""

    values: dict[str, Any]
    """The fields of a `ModelInfo`."""
    shard_paths: list[str]
    """The paths at which the folder says its shards are. The current format keeps such paths in the path cache."""


def upgrade_model_info(values: dict[str, Any]) -> UpgradedModelInfo:
    """Convert the values in a model folder's `config.json` to the current format."""
    values = {"guarded": False} | values  # Formats 1 and 2 lack this key.
    shards = values.pop("shards", None)  # Format 2 stored `config.data` again here, as an absolute path or a URL.
    return UpgradedModelInfo(values, shard_paths=[shards] if shards else [])


def upgrade_model_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add the feature norms that formats 1 and 2 lack. They are identities, since the gains are already folded in."""
    return add_missing_feature_norms(weights)
