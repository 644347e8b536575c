"""The base class of the encoders that read files."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from semdec.cluster.devices import local_device
from semdec.encoders.base import (
    PRECISION_PROBE_SIZE,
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
from semdec.frozen.layer_choice import select_early_layer
from semdec.frozen.loading import MediaBackboneT, load_media_backbone, read_preprocessing
from semdec.frozen.media_backbone import Preprocessed
from semdec.frozen.probes import gives_repeatable_features
from semdec.inputs.arguments import as_media_rows
from semdec.inputs.media import Media
from semdec.inputs.parallel import map_on_all_cores
from semdec.inputs.rows import Row
from semdec.shards.manifest import NOUNS, MediaInfo, MediaKind


class PreprocessingChoice(NamedTuple):
    """What a `MediaEncoder` has chosen for a new set, from its flags and its files."""

    preprocessing: MediaInfo
    max_b_length: int | None
    """The most vectors that Data B may have, or None if that is the length of a dummy input's."""
    default_layers: int
    """How many layers to store if there is no `--layer`."""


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

    def preload(self, problems: Sequence[PreparedProblem]) -> list[PreparedProblem]:
        self.load()
        return list(map_on_all_cores(self._preload_file, problems))

    def encode(self, problems: Sequence[PreparedProblem]) -> FeatureBatch:
        return self.backbone.encode([problem.content for problem in self.preload(problems)], self.needs.data_b)

    def _preload_file(self, problem: PreparedProblem) -> PreparedProblem:
        if isinstance(problem.content, Preprocessed):
            return problem
        content = self._read_file(problem.content)
        preprocessed = self.backbone.preprocess(content)
        return problem._replace(content=preprocessed, input_hash=self._hash_input(content, preprocessed))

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
        backbone = load_media_backbone(
            self.backbone_class, self.record.find_pretrained(), info.media, info.pooling, self.device
        )
        backbone.follow(info.media)
        return backbone

    @abstractmethod
    def _read_file(self, file: Media) -> Any:
        """Return the file's waveform or pixels, as the backbone takes them."""

    @abstractmethod
    def _hash_input(self, content: Any, preprocessed: Preprocessed) -> int:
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
        choice = cls._choose_preprocessing(backbone, preprocessing, options, stats)
        backbone.follow(choice.preprocessing)
        if not gives_repeatable_features(backbone):
            raise SemdecError(
                f"{pretrained.name} returns different features for the same input: "
                "they are random, or depend on the rest of the batch.",
                "Pass another --encoder, or compute the features yourself and pass them as --columns.data_b.",
            )
        if choice.preprocessing.columns and options.layer is None:
            # The shapes of letters are in the early layers. Pooling Data A there too lets the encoder stop early.
            layers = select_early_layer(backbone)
            backbone.pooling = backbone.pooling or "mean"
        else:
            layers = options.select_layers(backbone, choice.default_layers, [backbone.dummy_input()])
        if backbone.pooling:  # Data A is pooled from the deepest stored layer, so that the encoder can stop there
            backbone.select_layers(backbone.layers, pooled_layer=backbone.layers[-1])
            backbone.drop_unneeded_layers(needs_data_a=True)
        features = backbone([backbone.dummy_input()])
        return EncoderSetup(
            a=feature_spec_of(features.a),
            b=feature_spec_of(features.b),
            pooling=backbone.pooling,
            max_source_tokens=choice.max_b_length or int(features.lengths[0]),
            pretrained=pretrained,
            backbone=backbone,
            layers=layers,
            preprocessing=choice.preprocessing,
            why_no_vocabulary=f"an encoder of {NOUNS[cls.kind]} has no tokenizer",
        )

    @classmethod
    @abstractmethod
    def _choose_preprocessing(
        cls, backbone: MediaBackboneT, own: MediaInfo, options: EncoderOptions, stats: ProblemStats
    ) -> PreprocessingChoice:
        """Choose how a new set prepares its files, given the settings of the model's `own` processor."""

    def estimate_b_length(self, stats: ProblemStats, drops_overlong: bool) -> int:
        return self.max_b_length  # by default, every file gives this many vectors

    @classmethod
    def check_options(cls, options: EncoderOptions) -> None:
        options.refuse(cls.refused_flags, cls.kind)
        if options.features_to_store == "none":
            raise SemdecError(
                "--features none encodes during training, which needs the original files. Shards do not store them.",
                "Leave it out. For a smaller set, pass --b_dtype int8 or --features a.",
            )

    def precision_probe_inputs(self, stats: ProblemStats, rows: Iterator[Row]) -> list[Any]:
        problems = (problem for row in rows for problem in self.prepare([row]) if not problem.too_long_error)
        return [self._read_file(problem.content) for problem in islice(problems, PRECISION_PROBE_SIZE)]


def _file_of(row: Row) -> Media:
    assert row.media
    return row.media
