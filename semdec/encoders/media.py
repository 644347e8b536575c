"""The base class of the encoders that read files."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar

from semdec.cluster.devices import local_device
from semdec.encoders.base import (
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
from semdec.frozen.loading import MediaBackboneT, load_media_backbone, read_preprocessing
from semdec.frozen.probes import gives_repeatable_features
from semdec.inputs.arguments import as_media_rows
from semdec.inputs.media import Media
from semdec.inputs.parallel import map_on_all_cores
from semdec.inputs.rows import Row
from semdec.shards.manifest import NOUNS, MediaInfo, MediaKind


class MediaEncoder(Encoder[MediaBackboneT]):
    """Encodes files. Data B has one vector for each frame of an audio clip, or for each patch of a picture."""

    kind: ClassVar[MediaKind]
    backbone_class: type[MediaBackboneT]
    default_model: ClassVar[str]
    refused_flags: ClassVar[tuple[str, ...]]
    """The build's flags that mean nothing for this kind of file, and are refused."""

    def to_rows(self, problems: Any) -> list[Row]:
        return as_media_rows(problems, self.kind)

    def prepare(self, rows: Sequence[Row]) -> list[PreparedProblem]:
        return list(map_on_all_cores(self._prepare_file, map(_file_of, rows)))

    def encode(self, problems: Sequence[PreparedProblem]) -> FeatureBatch:
        files = (problem.content for problem in problems)
        return self.backbone(map_on_all_cores(self._read_file, files), self.needs.data_b)

    def encode_and_hash(self, problems: Sequence[PreparedProblem]) -> tuple[FeatureBatch, list[int]]:
        """Return the same as `encode`, and a hash of each file's input to the backbone."""
        hashes = []

        def read(problem: PreparedProblem) -> tuple[Any, int]:
            content = self._read_file(problem.content)
            return content, self._hash_input(content)

        def contents() -> Iterator[Any]:
            for content, input_hash in map_on_all_cores(read, problems):
                hashes.append(input_hash)
                yield content

        return self.backbone(contents(), self.needs.data_b), hashes

    @property
    def feature_rules(self) -> FeatureRules:
        # The features are not normalized, and their stored RMS was measured on noise.
        return FeatureRules(
            a_is_normalized=False,
            a_can_be_pooled=False,
            checks_a_rms=False,
            checks_b_rms=False,
            cut_b_to=None,
        )

    def _load_backbone(self) -> MediaBackboneT:
        info = self.record.info
        assert info.media
        return load_media_backbone(
            self.backbone_class, self.record.find_pretrained(), info.media, info.pooling, self.device
        )

    @abstractmethod
    def _read_file(self, file: Media) -> Any:
        """Return the file's waveform or pixels, as the backbone takes them."""

    @abstractmethod
    def _hash_input(self, content: Any) -> int:
        """Hash what `_read_file` has returned, so that contents match if the backbone cannot tell them apart."""

    def _prepare_file(self, file: Media) -> PreparedProblem:
        """Check and wrap a file. By default every file gives the same number of vectors, which is `max_b_length`."""
        _ = file.seconds  # so that a damaged file is refused before any problem is encoded
        return PreparedProblem(content=file, hash=file.digest, length=self.max_b_length, cache_key=file.digest)

    @classmethod
    def configure(cls, options: EncoderOptions, stats: ProblemStats) -> EncoderSetup:
        pretrained = Pretrained.latest(options.name or cls.default_model, options.trust_remote_code)
        preprocessing = read_preprocessing(pretrained, cls.kind)
        backbone = load_media_backbone(cls.backbone_class, pretrained, preprocessing, options.pooling, local_device())
        preprocessing, max_b_length = cls._apply_length_limit(backbone, preprocessing, options.max_source_tokens)
        if not gives_repeatable_features(backbone):
            raise SemdecError(
                f"{pretrained.name} returns different features for the same input: "
                "they are random, or depend on the rest of the batch.",
                "Pass another --encoder, or compute the features yourself and pass them as --columns.data_b.",
            )
        backbone.apply_layer_flag(options.layer)
        features = backbone([backbone.dummy_input()])
        return EncoderSetup(
            a=feature_spec_of(features.a),
            b=feature_spec_of(features.b),
            pooling=backbone.pooling,
            max_source_tokens=max_b_length or int(features.lengths[0]),
            pretrained=pretrained,
            backbone=backbone,
            preprocessing=preprocessing,
            why_no_vocabulary=f"an encoder of {NOUNS[cls.kind]} has no tokenizer",
        )

    @classmethod
    def _apply_length_limit(
        cls, backbone: MediaBackboneT, preprocessing: MediaInfo, limit: int | None
    ) -> tuple[MediaInfo, int | None]:
        """Apply `--max_source_tokens`. By default there is nothing to do, because Data B has a fixed length.

        A subclass may shorten the backbone's input. Return the preprocessing, updated to record that, and the maximum
        length of Data B. If that length is None, `configure` measures it.
        """
        return preprocessing, None

    def estimate_b_length(self, stats: ProblemStats, drops_overlong: bool) -> int:
        return self.max_b_length  # by default, every file gives this many vectors

    @classmethod
    def check_options(cls, options: EncoderOptions) -> None:
        for flag in cls.refused_flags:
            if getattr(options, flag) is not None:
                raise SemdecError(f"--{flag} has no effect on {NOUNS[cls.kind]}.", "Leave it out.")
        if options.features_to_store == "none":
            raise SemdecError(
                "--features none encodes during training, which needs the original files. Shards do not store them.",
                "Leave it out. For a smaller set, pass --b_dtype int8 or --features a.",
            )

    def fp16_probe_inputs(self, stats: ProblemStats, rows: Iterator[Row]) -> list[Any]:
        problems = (problem for row in rows for problem in self.prepare([row]) if not problem.too_long_error)
        return [self._read_file(problem.content) for problem in islice(problems, FP16_PROBE_SIZE)]


def _file_of(row: Row) -> Media:
    assert row.media
    return row.media
