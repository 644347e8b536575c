"""The encoder for features that the user has computed elsewhere. It runs no model, and only cuts and pools them."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from semdec.encoders.base import (
    DEFAULT_MAX_SOURCE_TOKENS,
    Encoder,
    EncoderOptions,
    EncoderSetup,
    FeatureRules,
    PreparedProblem,
)
from semdec.encoders.stats import ProblemStats
from semdec.errors import SemdecError
from semdec.frozen.backbone import FeatureBatch
from semdec.inputs.features import PrecomputedFeatures
from semdec.inputs.rows import Row
from semdec.settings.run import Pooling
from semdec.shards.manifest import NO_DATA_B, EncoderInfo, FeatureSpec

log = logging.getLogger("semdec")

_MIN_ROWS_FOR_SPREAD = 100  # among fewer rows, some channel is nearly constant by chance
_MIN_POOLED_RMS_RATIO = 1 / 64
"""Averaging Data B can cancel to almost zero, and dividing Data A by such an RMS would amplify noise.

So the RMS that is recorded for a mean-pooled Data A is at least this fraction of Data B's RMS.
"""


class PrecomputedEncoder(Encoder[None]):
    """Passes on the Data A and Data B that each row brings."""

    def to_rows(self, problems: Any) -> list[Row]:
        raise SemdecError(
            "this model was trained on features of your own, so it has no encoder to read a text with.",
            "Give features to `decode`, or to `semdec generate` in a --file.",
        )

    def prepare(self, rows: Sequence[Row]) -> list[PreparedProblem]:
        return [prepare_features(_features_of(row), self.max_b_length, self.needs.data_b) for row in rows]

    def encode(self, problems: Sequence[PreparedProblem]) -> FeatureBatch:
        return stack_features(problems, self.record.info.pooling)

    @property
    def feature_rules(self) -> FeatureRules:
        return FeatureRules(
            a_is_normalized=False,
            a_can_be_pooled=self.record.info.pooling is not None,
            checks_a_rms=True,
            checks_b_rms=True,
            cut_b_to=self.max_b_length,
        )

    def _load_backbone(self) -> None:
        return None

    @classmethod
    def configure(cls, options: EncoderOptions, stats: ProblemStats) -> EncoderSetup:
        for feature_name, features in stats.features.items():
            if features.lost_in_fp32:
                raise SemdecError(
                    f"in {feature_name}, {features.lost_in_fp32}, which the 7 digits of fp32 cannot hold.",
                    "Subtract that offset from the channel, here and in the features that you decode.",
                )
        pooling = None if "data_a" in stats.features else options.pooling or "mean"
        a, b = _feature_specs(stats, pooling)
        return EncoderSetup(
            a=a,
            b=b,
            pooling=pooling,
            max_source_tokens=options.max_source_tokens or DEFAULT_MAX_SOURCE_TOKENS,
            why_no_vocabulary="features of your own come with no tokenizer",
        )

    def estimate_b_length(self, stats: ProblemStats, drops_overlong: bool) -> int:
        limit = self.max_b_length
        length_counts = stats.features["data_b"].length_counts if "data_b" in stats.features else []
        kept = [(length, count) for length, count in length_counts if length <= limit or not drops_overlong]
        return round(sum(count * min(length, limit) for length, count in kept) / stats.rows)

    @classmethod
    def check_compatible(cls, info: EncoderInfo, stats: ProblemStats, like_path: str) -> None:
        if info.precomputed_widths != {
            feature_name: features.width for feature_name, features in stats.features.items()
        }:
            flags = (
                f"--columns.{feature_name} of width {width}" for feature_name, width in info.precomputed_widths.items()
            )
            raise SemdecError(
                f"--like {like_path} has features from {' and '.join(flags)}, and these rows do not.",
                "Give the rows in the same form, or leave out --like.",
            )
        a_spec, b_spec = _feature_specs(stats, info.pooling)
        if not info.has_similar_rms(a_spec, b_spec):
            raise SemdecError(
                f"these features are on another scale than those of --like {like_path}.",
                "Make them with the same model, and normalize them in the same way. Or leave out --like.",
            )
        if info.dtype != "fp32" and any(features.overflows_fp16 for features in stats.features.values()):
            raise SemdecError(
                f"some features overflow fp16, which --like {like_path} stores its features in.",
                "Leave out those rows.",
            )
        needs_fp32 = any(features.needs_fp32 for features in stats.features.values())
        if info.dtype != "fp32" and needs_fp32 and stats.rows >= _MIN_ROWS_FOR_SPREAD:
            log.warning(
                f"--like {like_path} stores its features in fp16, which blurs some channel of these.\n"
                "To train a new model on that channel too, leave out --like."
            )


def prepare_features(features: PrecomputedFeatures, max_length: int | None, with_b: bool = True) -> PreparedProblem:
    """Wrap one problem's features, with Data B cut to at most `max_length` vectors."""
    given_length = len(features.b) if with_b and features.b is not None else 0
    length = given_length if max_length is None else min(given_length, max_length)
    # The cache key is the object's id: a problem with several solutions gives several rows that share one `features`.
    # The digest is not used as the key, because it hashes rounded values, so different features could share it.
    return PreparedProblem(features, features.digest, length, cache_key=id(features), end_was_cut=length < given_length)


def stack_features(problems: Sequence[PreparedProblem], pooling: Pooling | None) -> FeatureBatch:
    """Batch the results of `prepare_features` on the host. A missing Data A is pooled from the uncut Data B."""
    a = np.stack([problem.content.data_a(pooling) for problem in problems])
    lengths = np.array([problem.length for problem in problems])
    if lengths.any():
        b = np.concatenate([problem.content.b[: problem.length] for problem in problems])
    else:  # there is no Data B, so each problem gets one placeholder vector of width 0
        lengths = np.ones_like(lengths)
        b = np.empty((len(problems), 0), np.float32)
    return FeatureBatch(torch.from_numpy(a), torch.from_numpy(b), lengths)


def _feature_specs(stats: ProblemStats, pooling: Pooling | None) -> tuple[FeatureSpec, FeatureSpec]:
    """Return the width and the RMS scale of Data A and of Data B."""
    given = {
        feature_name: FeatureSpec.of(features.width, features.rms) for feature_name, features in stats.features.items()
    }
    b_spec = given.get("data_b", NO_DATA_B)
    if pooling is None:
        a_spec = given["data_a"]
    elif pooling == "mean":
        b = stats.features["data_b"]
        a_spec = FeatureSpec.of(b.width, max(b.rms * _MIN_POOLED_RMS_RATIO, b.rms_of_means))
    else:  # Data A is the first or the last vector of Data B
        a_spec = b_spec
    return a_spec, b_spec


def _features_of(row: Row) -> PrecomputedFeatures:
    assert row.features
    return row.features
