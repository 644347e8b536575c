"""The encoder for sound."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from xxhash import xxh3_64_intdigest

from semdec.encoders.base import DEFAULT_MAX_SOURCE_TOKENS, EncoderOptions, PreparedProblem
from semdec.encoders.media import MediaEncoder, PreprocessingChoice
from semdec.encoders.stats import ProblemStats
from semdec.errors import SemdecError
from semdec.frozen.audio_backbone import AudioBackbone
from semdec.frozen.media_backbone import Preprocessed
from semdec.frozen.probes import can_pad_clips
from semdec.inputs.media import Media
from semdec.inputs.rows import Row
from semdec.inputs.sound import TOLERANCE_SECONDS
from semdec.shards.manifest import MediaInfo

log = logging.getLogger("semdec")

_DEFAULT_LAYERS = 3
_PADDING_SECONDS = 1


class AudioEncoder(MediaEncoder[AudioBackbone]):
    """Encodes audio clips. A long clip is dropped or refused, because a cut clip would not match its transcript."""

    kind = "audio"
    backbone_class = AudioBackbone
    default_model = "openai/whisper-tiny"
    refused_flags = "prefix", "language", "grid"

    @property
    def max_seconds(self) -> float:
        """The length of the longest clip that can be encoded."""
        return self.backbone.max_seconds(self.max_b_length)

    def _load_backbone(self) -> AudioBackbone:
        backbone = super()._load_backbone()
        backbone.allows_padding = can_pad_clips(backbone)
        return backbone

    def prepare(self, rows: Sequence[Row]) -> list[PreparedProblem]:
        _ = self.max_seconds  # this loads and probes the backbone, which must happen in the caller's thread
        return super().prepare(rows)

    def _read_file(self, file: Media) -> np.ndarray:
        rate = self.backbone.sampling_rate
        waveform = file.decode(rate)
        if len(waveform) / rate > self.max_seconds + TOLERANCE_SECONDS:
            raise self._too_long_error(file, len(waveform) / rate)  # its packets have understated their durations
        return waveform[: round(self.max_seconds * rate)]  # this can cut only a codec's padding

    def _hash_input(self, content: np.ndarray, preprocessed: Preprocessed) -> int:
        """Hash a waveform at 16 bits and without any silence at its end, so that silent ones match at any length."""
        steps = np.round(content * 2**15).astype(np.int32)
        return xxh3_64_intdigest(np.trim_zeros(steps, "b").tobytes())

    def _prepare_file(self, file: Media) -> PreparedProblem:
        seconds = file.seconds
        start = file.segment.start if file.segment else 0
        problem = super()._prepare_file(file)._replace(bounds=(start, start + seconds))
        if not self.backbone.has_fixed_output_length:
            problem = problem._replace(length=seconds * self.backbone.frame_rate)
        if seconds <= self.max_seconds:
            return problem
        return problem._replace(too_long_error=self._too_long_error(file, seconds))

    def _too_long_error(self, file: Media, seconds: float) -> SemdecError:
        return SemdecError(
            f"{file} lasts {seconds:.4g} seconds, and this model hears at most {self.max_seconds:.4g}.",
            "Cut it at its pauses, and give the parts. Only the search of a model with a CTC head does that itself.",
        )

    @classmethod
    def _choose_preprocessing(
        cls, backbone: AudioBackbone, own: MediaInfo, options: EncoderOptions, stats: ProblemStats
    ) -> PreprocessingChoice:
        backbone.allows_padding = can_pad_clips(backbone)
        limit = options.max_source_tokens
        if options.window and not backbone.pads_to_window:
            raise SemdecError("--window is for an encoder that pads its clips as Whisper does.", "Leave it out.")
        if backbone.has_fixed_output_length:  # such as the Audio Spectrogram Transformer
            return PreprocessingChoice(own, None, default_layers=1)
        if not backbone.pads_to_window:  # such as wav2vec 2.0, which takes a clip of any length
            return PreprocessingChoice(own, limit or DEFAULT_MAX_SOURCE_TOKENS, _DEFAULT_LAYERS)

        # Whisper was trained on a window of 30 seconds. The padding's frames are dropped from Data B.
        window_frames = backbone.full_window_frames
        if limit and limit > window_frames:
            raise SemdecError(
                f"--max_source_tokens {limit} exceeds the encoder's maximum length.", f"Pass at most {window_frames}."
            )
        padded_by = None if options.window == "full" else round(_PADDING_SECONDS * backbone.frame_rate)
        return PreprocessingChoice(replace(own, padded_by=padded_by), limit or window_frames, _DEFAULT_LAYERS)

    def estimate_b_length(self, stats: ProblemStats, drops_overlong: bool) -> int:
        if self.backbone.has_fixed_output_length:
            return self.max_b_length
        kept_seconds = sum(count * seconds for seconds, count in stats.duration_counts if seconds <= self.max_seconds)
        return math.ceil(kept_seconds / stats.rows * self.backbone.frame_rate)

    def log_advice(self, stats: ProblemStats) -> None:
        max_seconds = self.max_seconds
        longest = max(seconds for seconds, _ in stats.duration_counts)
        if longest > max_seconds:
            # `window_seconds` is infinite for a model that takes clips of any length.
            limit_can_be_increased = max_seconds < self.backbone.window_seconds
            remedy = " A higher --max_source_tokens would keep them." if limit_can_be_increased else ""
            log.warning(
                f"clips of over {max_seconds:.3g} seconds are dropped, "
                f"since a cut clip would not match its text.{remedy}"
            )
