"""The encoder for sound."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from xxhash import xxh3_64_intdigest

from semdec.encoders.base import DEFAULT_MAX_SOURCE_TOKENS, PreparedProblem
from semdec.encoders.media import MediaEncoder
from semdec.encoders.stats import ProblemStats
from semdec.errors import SemdecError
from semdec.frozen.audio_backbone import AudioBackbone
from semdec.inputs.media import Media
from semdec.inputs.rows import Row
from semdec.inputs.sound import TOLERANCE_SECONDS
from semdec.shards.manifest import MediaInfo

log = logging.getLogger("semdec")


class AudioEncoder(MediaEncoder[AudioBackbone]):
    """Encodes audio clips. A long clip is dropped or refused, because a cut clip would not match its transcript."""

    kind = "audio"
    backbone_class = AudioBackbone
    default_model = "openai/whisper-tiny"
    refused_flags = "prefix", "language"

    @property
    def _max_seconds(self) -> float:
        return self.backbone.max_seconds(self.max_b_length)

    def _load_backbone(self) -> AudioBackbone:
        backbone = super()._load_backbone()
        assert self.record.info.media
        # Whisper pads every clip to a 30-second input window, which the build may have shortened.
        shortened_window_frames = self.record.info.media.padded_to
        if shortened_window_frames:
            backbone.shorten_input_window(frames=shortened_window_frames)
        return backbone

    def prepare(self, rows: Sequence[Row]) -> list[PreparedProblem]:
        _ = self._max_seconds  # this loads and probes the backbone, which must happen in the caller's thread
        return super().prepare(rows)

    def _read_file(self, file: Media) -> np.ndarray:
        rate = self.backbone.sampling_rate
        waveform = file.decode(rate)
        if len(waveform) / rate > self._max_seconds + TOLERANCE_SECONDS:
            raise self._too_long_error(file, len(waveform) / rate)  # its packets have understated their durations
        return waveform[: round(self._max_seconds * rate)]  # this can cut only a codec's padding

    def _hash_input(self, content: np.ndarray) -> int:
        """Hash a waveform at 16 bits and without any silence at its end, so that silent ones match at any length."""
        steps = np.round(content * 2**15).astype(np.int32)
        return xxh3_64_intdigest(np.trim_zeros(steps, "b").tobytes())

    def _prepare_file(self, file: Media) -> PreparedProblem:
        problem = super()._prepare_file(file)
        seconds = file.seconds
        if not self.backbone.has_fixed_output_length:
            problem = problem._replace(length=seconds * self.backbone.frame_rate)
        if seconds <= self._max_seconds:
            return problem
        return problem._replace(too_long_error=self._too_long_error(file, seconds))

    def _too_long_error(self, file: Media, seconds: float) -> SemdecError:
        return SemdecError(
            f"{file} lasts {seconds:.4g} seconds, and this model hears at most {self._max_seconds:.4g}.",
            "Cut it at its pauses, and give the parts.",
        )

    @classmethod
    def _apply_length_limit(
        cls, backbone: AudioBackbone, preprocessing: MediaInfo, limit: int | None
    ) -> tuple[MediaInfo, int | None]:
        if backbone.has_fixed_output_length:  # such as the Audio Spectrogram Transformer
            return preprocessing, None
        if not backbone.pads_to_window:  # such as wav2vec 2.0, which takes a clip of any length
            return preprocessing, limit or DEFAULT_MAX_SOURCE_TOKENS

        # Whisper pads its input to a window of 30 seconds. The padding's frames are dropped from Data B, so its length
        # varies. If the limit is shorter than the window, the window is shortened to match.
        window_frames = round(backbone.window_seconds * backbone.frame_rate)
        if not limit or limit == window_frames:
            return preprocessing, window_frames
        if limit > window_frames:
            raise SemdecError(
                f"--max_source_tokens {limit} exceeds the encoder's maximum length.", f"Pass at most {window_frames}."
            )
        backbone.shorten_input_window(frames=limit)
        return replace(preprocessing, padded_to=limit), limit

    def estimate_b_length(self, stats: ProblemStats, drops_overlong: bool) -> int:
        if self.backbone.has_fixed_output_length:
            return self.max_b_length
        kept_seconds = sum(count * seconds for seconds, count in stats.duration_counts if seconds <= self._max_seconds)
        return math.ceil(kept_seconds / stats.rows * self.backbone.frame_rate)

    def log_advice(self, stats: ProblemStats, max_source_tokens_is_default: bool) -> None:
        max_seconds = self._max_seconds
        longest = max(seconds for seconds, _ in stats.duration_counts)
        if longest > max_seconds:
            # `window_seconds` is infinite for a model that takes clips of any length.
            limit_can_be_increased = max_seconds < self.backbone.window_seconds
            remedy = " A higher --max_source_tokens would keep them." if limit_can_be_increased else ""
            log.warning(
                f"clips of over {max_seconds:.3g} seconds are dropped, "
                f"since a cut clip would not match its text.{remedy}"
            )
            return
        is_mostly_padding = self.backbone.pads_to_window and longest < max_seconds / 4
        if is_mostly_padding and max_source_tokens_is_default:
            seconds = math.ceil(2 * longest)  # this leaves room for longer clips when the model is used
            frames = round(seconds * self.backbone.frame_rate)
            log.info(
                f"The encoder pads each clip to {max_seconds:.3g} seconds, and the longest clip lasts {longest:g} "
                f"seconds. --max_source_tokens {frames} pads to {seconds} seconds, which is far quicker."
            )
