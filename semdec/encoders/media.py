"""The encoders for sound and for pictures: a processor and a frozen audio or vision model."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar

import torch

from semdec.encoders.base import (
    DEFAULT_MAX_SOURCE_TOKENS,
    FP16_PROBE_SIZE,
    Encoder,
    EncoderOptions,
    EncoderSetup,
    FeatureRules,
    PreparedProblem,
)
from semdec.encoders.stats import ProblemStats
from semdec.errors import SemdecError
from semdec.frozen.backbone import FeatureBatch
from semdec.frozen.feature_specs import feature_spec_of
from semdec.frozen.hub import Pretrained
from semdec.frozen.loading import load_media_backbone, read_media_info
from semdec.frozen.media_backbone import MediaBackbone
from semdec.frozen.probes import is_batch_invariant
from semdec.inputs.arguments import as_media_rows
from semdec.inputs.media import Media
from semdec.inputs.rows import Row
from semdec.shards.manifest import NOUNS, MediaInfo, MediaKind

log = logging.getLogger("semdec")


class MediaEncoder(Encoder[MediaBackbone]):
    """Encodes files. Data B has one vector for each frame of a recording, or for each patch of a picture."""

    kind: ClassVar[MediaKind]
    default_model: ClassVar[str]
    unused_flags: ClassVar[tuple[str, ...]]
    """The build's flags that mean nothing for this kind of file, and are refused."""

    def to_rows(self, problems: Any) -> list[Row]:
        return as_media_rows(problems, self.kind)

    def prepare(self, rows: Sequence[Row]) -> list[PreparedProblem]:
        return [self._prepare_file(_file_of(row)) for row in rows]

    def encode(self, problems: Sequence[PreparedProblem]) -> FeatureBatch:
        decoded = (problem.content.decode(self.backbone.sampling_rate) for problem in problems)
        return self.backbone(decoded, self.outputs.data_b)

    @property
    def feature_rules(self) -> FeatureRules:
        return FeatureRules(
            a_is_normalized=False,
            a_can_be_pooled=False,
            a_scale_is_known=False,
            b_scale_is_known=False,
            max_b_length=None,
        )

    def _load_backbone(self) -> MediaBackbone:
        info = self.record.info
        assert info.media
        return load_media_backbone(self.record.find_pretrained(), info.media, info.pooling, self.device)

    def _prepare_file(self, file: Media) -> PreparedProblem:
        return PreparedProblem(content=file, hash=file.digest, length=self.max_b_length, cache_key=file.digest)

    @classmethod
    def configure(cls, options: EncoderOptions, stats: ProblemStats, device: torch.device) -> EncoderSetup:
        pretrained = Pretrained.latest(options.name or cls.default_model, options.trust_remote_code)
        media = read_media_info(pretrained, cls.kind)
        backbone = load_media_backbone(pretrained, media, options.pooling, device)
        media, max_frames = cls._apply_frame_limit(backbone, media, options.max_source_tokens)
        if not is_batch_invariant(backbone):
            raise SemdecError(
                f"{pretrained.name} returns different features for the same input, as random masking would cause.",
                "Pass another --encoder, or compute the features yourself and pass them as --columns.data_b.",
            )
        backbone.select_layer_for_new_set(options.layer)
        features = backbone([backbone.dummy_input()])
        has_fixed_length = backbone.frame_rate == 0  # every input then gives as many vectors as the dummy input
        return EncoderSetup(
            a=feature_spec_of(features.a),
            b=feature_spec_of(features.b),
            pooling=backbone.pooling,
            max_source_tokens=len(features.b) if has_fixed_length else max_frames,
            pretrained=pretrained,
            backbone=backbone,
            media=media,
            why_no_vocabulary=f"an encoder of {NOUNS[cls.kind]} has no tokenizer",
        )

    @classmethod
    def _apply_frame_limit(cls, backbone: MediaBackbone, media: MediaInfo, limit: int | None) -> tuple[MediaInfo, int]:
        """Apply `--max_source_tokens`. Return the preprocessing settings to store, and the maximum number of frames."""
        return media, limit or DEFAULT_MAX_SOURCE_TOKENS

    def problems_for_size_estimate(self, stats: ProblemStats, drops_overlong: bool) -> list[PreparedProblem]:
        return [PreparedProblem(content=None, length=self._mean_length(stats))] * len(stats.examples)

    def _mean_length(self, stats: ProblemStats) -> int:
        """Return the mean number of stored vectors per input row. A row that is dropped counts as 0."""
        return self.max_b_length

    @classmethod
    def check_options(cls, options: EncoderOptions) -> None:
        for flag in cls.unused_flags:
            if getattr(options, flag) is not None:
                raise SemdecError(f"--{flag} has no effect on {NOUNS[cls.kind]}.", "Leave it out.")
        if options.features_to_store == "none":
            raise SemdecError(
                "--features none encodes during training, which needs the original files. Shards do not store them.",
                "Leave it out. For a smaller set, pass --b_dtype int8 or --features a.",
            )

    def fp16_probe_inputs(self, stats: ProblemStats, rows: Iterator[Row]) -> list[Any]:
        problems = (problem for row in rows for problem in self.prepare([row]) if not problem.too_long_error)
        return [problem.content.decode(self.backbone.sampling_rate) for problem in islice(problems, FP16_PROBE_SIZE)]


class ImageEncoder(MediaEncoder):
    """Encodes pictures. Every picture gives the same number of patches."""

    kind = "image"
    default_model = "facebook/dinov2-small"
    unused_flags = "prefix", "language", "max_source_tokens"


class AudioEncoder(MediaEncoder):
    """Encodes recordings. A long clip is dropped or refused, because a cut clip would not match its transcript."""

    kind = "audio"
    default_model = "openai/whisper-tiny"
    unused_flags = "prefix", "language"

    @classmethod
    def _apply_frame_limit(cls, backbone: MediaBackbone, media: MediaInfo, limit: int | None) -> tuple[MediaInfo, int]:
        """Whisper pads every clip to a fixed window, which a lower limit shortens."""
        if not backbone.is_like_whisper:
            return super()._apply_frame_limit(backbone, media, limit)
        window_frames = round(backbone.window_seconds * backbone.frame_rate)
        if not limit or limit == window_frames:
            return media, window_frames
        if limit > window_frames:
            raise SemdecError(
                f"--max_source_tokens {limit} exceeds the encoder's maximum length.", f"Pass at most {window_frames}."
            )
        backbone.shorten_window(limit)
        return replace(media, padded_to=limit), limit

    @property
    def _max_seconds(self) -> float:
        return self.backbone.max_seconds(self.max_b_length)

    def _prepare_file(self, file: Media) -> PreparedProblem:
        problem = super()._prepare_file(file)
        if self.backbone.frame_rate:
            problem = problem._replace(length=file.seconds * self.backbone.frame_rate)
        if file.seconds <= self._max_seconds:
            return problem
        error = SemdecError(
            f"{file} lasts {file.seconds:.4g} seconds, and this model hears at most {self._max_seconds:.4g}.",
            "Cut it at its pauses, and give the parts.",
        )
        return problem._replace(too_long_error=error)

    def _mean_length(self, stats: ProblemStats) -> int:
        if not self.backbone.frame_rate:
            return super()._mean_length(stats)
        kept_seconds = sum(count * seconds for seconds, count in stats.duration_counts if seconds <= self._max_seconds)
        return math.ceil(kept_seconds / stats.rows * self.backbone.frame_rate)

    def log_advice(self, stats: ProblemStats, limit_is_default: bool) -> None:
        backbone, limit = self.backbone, self._max_seconds
        longest = max(seconds for seconds, _ in stats.duration_counts)
        if longest > limit:
            remedy = "" if limit == backbone.window_seconds else " A higher --max_source_tokens would keep them."
            log.warning(
                f"clips of over {limit:.3g} seconds are dropped, since a cut clip would not match its text.{remedy}"
            )
        elif backbone.is_like_whisper and limit_is_default and longest < limit / 4:
            seconds = math.ceil(2 * longest)
            log.info(
                f"The encoder pads each clip to {limit:.3g} seconds, and the longest has {longest:g}. "
                f"--max_source_tokens {round(seconds * backbone.frame_rate)} pads to {seconds}, which is far quicker."
            )


def _file_of(row: Row) -> Media:
    assert row.media
    return row.media
