"""These functions measure and decode recordings, with FFmpeg through PyAV.

A bad recording raises a `ValueError`, whose message `Media` puts into an error that names the row.
"""

import io
import math
import struct
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, groupby
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from semdec.inputs import sound_headers
from semdec.inputs.waveforms import VALID_RATES, Waveform, check_samples, mix_to_mono, resample

FORMATS = "WAV, FLAC, MP3, Ogg, M4A or WebM"
_SOUND_SUFFIXES = ".wav .w64 .flac .mp3 .ogg .oga .opus .aif .aiff .aifc .au .sph .caf .m4a .m4b .aac .mka .wma .amr"
_VIDEO_SUFFIXES = ".webm .mp4 .m4v .mov .3gp .mkv .avi .ogv .wmv"
SUFFIXES = {*_SOUND_SUFFIXES.split(), *_VIDEO_SUFFIXES.split()}

TOLERANCE_SECONDS = 0.1
"""How far two lengths of one recording may differ, through rounded times and a codec's padding."""
MAX_SECONDS = 600
"""The length of the longest clip or segment."""

_OPEN_OPTIONS = {
    # FFmpeg tells a format by a file's content. A playlist would make it open other files, or URLs.
    "format_whitelist": "wav,w64,aiff,au,caf,nistsphere,flac,mp3,aac,amr,ogg,mov,matroska,avi,asf",
    "protocol_whitelist": "none",
    "max_probe_packets": "1",  # searching a WAV's samples for another codec takes ten times as long as reading them
}
# These are bare frames with no timestamps. Tags may lie between the frames, and FFmpeg's duration is an estimate.
_BARE_FORMATS = "mp3", "aac"
# The packets of these codecs state their exact durations, unless their container rounds or guesses them.
_COUNTED_CODECS = "pcm_s", "pcm_u", "pcm_alaw", "pcm_mulaw", "flac", "alac", "mp3", "aac", "opus", "vorbis"
_INEXACT_FORMATS = "matroska", "asf", "avi", "caf", "aac"
_LOSSLESS_TOLERANCE_SECONDS = 0.02
_VIDEO_TOLERANCE_SECONDS = 1  # a video's frames are stored out of order, and the last may state no duration
_SEEK_POINT_SECONDS = 4
_FRAMES_CHECKED_AT_ONCE = 64


class Segment(NamedTuple):
    """A `Segment` is a stretch of a recording, in seconds from its beginning."""

    start: float
    end: float | None
    """None means the end of the recording."""

    def __str__(self) -> str:
        end = "the end" if self.end is None else f"{self.end:.10g} s"
        return f"{self.start:.10g} s to {end}"


@dataclass
class SeekTable:
    """A `SeekTable` lists a packet for every few seconds of a recording, with the exact time of its first sample.

    The times are counted while decoding, because a container's timestamps may be rounded, restart or be missing.
    """

    seconds: float = 0
    """The length of the recording."""
    times: array = field(default_factory=lambda: array("d"))
    positions: array = field(default_factory=lambda: array("q"))
    """The packets' offsets in the file."""
    timestamps: array = field(default_factory=lambda: array("q"))


def measure_seconds(file: BinaryIO) -> float:
    """Return a recording's duration, and raise if it is cut short.

    Its packets are counted without being decoded where that tells as much. Float samples may be on a wrong scale, so
    they are always looked at.
    """
    with _open_track(file) as track:
        seconds = track.count_seconds()
    if seconds is None:
        seconds = build_seek_table(file).seconds
    if seconds <= 0:
        raise ValueError("it has no samples")
    return seconds


def build_seek_table(file: BinaryIO) -> SeekTable:
    """Decode a recording of any length, a few seconds at a time, and return the table that its segments are cut by."""
    with _open_track(file) as track:
        return _decode_to_the_end(track)


def decode_file(file: BinaryIO, rate: int) -> np.ndarray:
    """Decode a recording to mono fp32 audio at `rate` Hz."""
    with _open_track(file) as track:
        return _to_mono(_blocks(track.decode(track.packets())), rate)


def decode_segment(file: BinaryIO, segment: Segment, table: SeekTable, rate: int) -> np.ndarray:
    """Decode a segment as `decode_file` would decode a file with only its samples."""
    # After a seek, FFmpeg may no longer drop the padding at the end.
    segment = Segment(segment.start, min(table.seconds, math.inf if segment.end is None else segment.end))
    point = bisect_right(table.times, segment.start) - 1
    if point > 0:
        with _open_track(file) as track:
            if packets := track.seek(table, point):
                return _to_mono(_cut(track.decode(packets), segment, table.times[point]), rate)
    # The segment is near the beginning, or the timestamps restart, as in joined files, so FFmpeg cannot seek by them.
    with _open_track(file) as track:
        return _to_mono(_cut(track.decode(track.packets()), segment, elapsed=0), rate)


def cut_waveform(waveform: Waveform, segment: Segment) -> Waveform:
    start, end = (None if time is None else round(time * waveform.rate) for time in segment)
    return Waveform(waveform.samples[start:end], waveform.rate)


class _Track:
    """A `_Track` is the audio stream of an open file."""

    def __init__(self, file: BinaryIO, container: Any) -> None:
        self._file = file
        self._container = container
        self._stream = _choose_stream(container)
        self.format: str = container.format.name.partition(",")[0]
        self.codec: str = self._stream.codec_context.codec.canonical_name
        self._stream.codec_context.thread_count = 1
        if self.codec == "flac":
            self._stream.codec_context.options = {"err_detect": "crccheck+explode"}
        if (self.format, self.codec) == ("caf", "alac"):  # FFmpeg would trim padding that the last packet does not have
            self._stream.codec_context.options = {"flags2": "+skip_manual"}

    def packets(self) -> Iterator[Any]:
        """Yield all packets. After the last one, raise if they are not what the file's header states."""
        first = None
        ticks = 0
        last_by_stream = {}
        for packet in self._container.demux():
            if not packet.size:
                continue
            last_by_stream[packet.stream_index] = packet
            if packet.stream_index == self._stream.index:
                first = packet if first is None else first
                ticks += _duration(packet)
                yield packet
        if first is None:
            raise ValueError("it has no samples")
        if self.format in ("matroska", "asf"):
            self._check_end_time(list(last_by_stream.values()))
        elif ticks:
            self._check_duration(first, ticks)
        self._check_bytes(last_by_stream[self._stream.index])

    def count_seconds(self) -> float | None:
        """Add up the packets' durations, less the encoder's padding. Return None if they may not be exact."""
        if not self.codec.startswith(_COUNTED_CODECS) or self.format in _INEXACT_FORMATS:
            return None
        packets = self.packets()
        first = last = next(packets)
        ticks = _duration(first)
        for packet in packets:
            if packet.pts is None or packet.pts < (last.pts or 0) or not packet.duration:  # as where files are joined
                return None
            ticks += _duration(packet)
            last = packet
        if self.codec == "vorbis":  # see `_check_duration`
            ticks = (last.pts or 0) + _duration(last) - (first.pts or 0)
        time_base, rate = self._stream.time_base, self._stream.rate
        padding = max(_skipped_samples(first)[0] / rate, -(first.pts or 0) * time_base)
        if self.format == "mp3":  # other formats shorten the last packet's duration
            padding += _skipped_samples(last)[1] / rate
        return round(float(ticks * time_base - padding), 9)

    def decode(self, packets: Iterable[Any]) -> Iterator[Any]:
        """Yield the packets' frames."""
        for packet in packets:
            yield from self.decode_packet(packet)
        yield from self.decode_packet(None)

    def decode_packet(self, packet: Any) -> list[Any]:
        """Return a packet's frames, or for None those that the decoder still holds."""
        try:
            return self._stream.codec_context.decode(packet)
        except ValueError:
            # Every bare frame starts with a byte of ones. Anything else is a tag, as between two joined files.
            if packet is not None and self.format in _BARE_FORMATS and bytes(packet)[0] != 0xFF:
                return []
            raise ValueError(sound_headers.DAMAGED) from None

    def seek(self, table: SeekTable, point: int) -> Iterator[Any] | None:
        """Return the packets from this point of the table on, or None if FFmpeg does not find it.

        A decoder depends on earlier packets, so it is first given those since the point before.
        """
        import av

        try:
            # To seek by time, FFmpeg would read bare frames from the beginning, and only estimate a place in a WAV.
            if self.format in (*_BARE_FORMATS, "wav"):
                self._container.seek(table.positions[point - 1], unsupported_byte_offset=True)
            elif self.format == "matroska":  # its index may list only the video, so FFmpeg chooses the stream
                self._container.seek(int(table.timestamps[point - 1] * self._stream.time_base * av.time_base))
            else:
                self._container.seek(table.timestamps[point - 1], stream=self._stream)
            packets = (packet for packet in self._container.demux(self._stream) if packet.size)
            for count, packet in enumerate(packets):
                if (packet.pos or 0) >= table.positions[point]:
                    return chain([packet], packets) if count and packet.pos == table.positions[point] else None
                self.decode_packet(packet)
        except (av.FFmpegError, ValueError):
            pass
        return None

    def _check_end_time(self, last_packets: list[Any]) -> None:
        """Check a container that states only when its longest stream ends, which may be a video."""
        end = max(((packet.pts or 0) + (packet.duration or 0)) * packet.time_base for packet in last_packets)
        tolerance = TOLERANCE_SECONDS if len(last_packets) == 1 else _VIDEO_TOLERANCE_SECONDS
        if end + tolerance < (self._container.duration or 0) / 1e6:
            raise ValueError(sound_headers.CUT_SHORT)

    def _check_duration(self, first_packet: Any, ticks: int) -> None:
        """Check the sum of the packets' durations, which is in the stream's time base."""
        if self.format == "mp3":
            stated_ticks = sound_headers.stated_mp3_frames(self._file, first_packet.pos) * first_packet.duration
        elif self.format == "avi":  # FFmpeg scales the duration of a short file down
            stated_ticks = self._stream.frames
        elif self.format in ("aac", "amr", "caf", "w64"):  # FFmpeg estimates the duration from the file's size
            return
        elif self.codec == "vorbis":  # FFmpeg misjudges each page's first packet, but a timestamp is exact
            stated_ticks = ticks
        else:
            stated_ticks = self._stream.duration or 0
        tolerance = _LOSSLESS_TOLERANCE_SECONDS if self.codec.startswith(("pcm", "flac")) else TOLERANCE_SECONDS
        if (stated_ticks - ticks) * self._stream.time_base > tolerance:
            raise ValueError(sound_headers.CUT_SHORT)

    def _check_bytes(self, last_packet: Any) -> None:
        """Check that the file does not end inside a packet, and has no sound that FFmpeg has left out."""
        if self.format == "wav":  # its last packet is also marked as corrupt if it merely states no length
            sound_headers.check_wav_size(self._file)
        elif last_packet.is_corrupt:
            raise ValueError(sound_headers.CUT_SHORT)
        if self.format == "ogg":
            sound_headers.check_ogg_pages(self._file)
        if self.format in ("wav", "w64", "aiff", "caf", "mov") and last_packet.pos:
            sound_headers.check_no_file_follows(self._file, last_packet.pos + last_packet.size)


@contextmanager
def _open_track(file: BinaryIO) -> Iterator[_Track]:
    import av

    if not file.seek(0, io.SEEK_END):
        raise ValueError("it is empty")
    file.seek(0)
    try:
        container = av.open(file, "r", container_options=_OPEN_OPTIONS, metadata_errors="ignore")
    except av.FFmpegError:
        raise ValueError("it is no recording of a known format, or its header is damaged") from None
    with container:
        try:
            yield _Track(file, container)
        except av.error.PatchWelcomeError:
            raise ValueError("FFmpeg cannot read all of it, as when Ogg files of two rates are joined") from None


def _choose_stream(container: Any) -> Any:
    """Return the only audio stream, or the one that a player would choose."""
    streams = container.streams.audio
    if not streams:
        raise ValueError("it has no sound")
    defaults = [stream for stream in streams if stream.disposition & stream.disposition.default]
    if len(streams) > 1 and len(defaults) != 1:
        raise ValueError(f"it has {len(streams)} sound tracks, and does not name one as its default")
    stream = streams[0] if len(streams) == 1 else defaults[0]
    # Writers of G.726 disagree on the order of its bits, and the wrong one decodes to noise.
    if stream.codec_context is None or "g726" in stream.codec_context.name:
        raise ValueError("its codec is not supported")
    _check_rate(stream.rate)
    return stream


def _check_rate(rate: int) -> None:
    if rate not in VALID_RATES:
        raise ValueError(f"it has the rate {rate:,} Hz")


def _duration(packet: Any) -> int:
    """Return a packet's duration. The last of a short Ogg may have a negative one, which FFmpeg gives as unsigned."""
    ticks = packet.duration or 0
    return ticks - 2**32 if ticks >= 2**31 else ticks


def _skipped_samples(packet: Any) -> tuple[int, int]:
    """Return the numbers of samples that the decoder drops from a packet's start, and from its end."""
    if not packet.has_sidedata("skip_samples"):
        return 0, 0
    return struct.unpack_from("<II", bytes(packet.get_sidedata("skip_samples")))


def _decode_to_the_end(track: _Track) -> SeekTable:
    table = SeekTable()
    unchecked_frames: list[Any] = []

    def add(frames: list[Any]) -> None:
        table.seconds += sum(frame.samples / frame.sample_rate for frame in frames)
        unchecked_frames.extend(frames)

    def check() -> None:
        for channels, _ in _blocks(unchecked_frames):
            check_samples(channels)
        unchecked_frames.clear()

    last_position = 0
    for packet in track.packets():
        # Several packets may share a position, as in a page of Ogg. Only the first of them can be found again by it.
        if (packet.pos or 0) > last_position:
            last_position = packet.pos
            is_due = not table.times or table.seconds >= table.times[-1] + _SEEK_POINT_SECONDS
            if is_due and packet.pts is not None:
                table.times.append(table.seconds)
                table.positions.append(packet.pos)
                table.timestamps.append(packet.pts)
        add(track.decode_packet(packet))
        if len(unchecked_frames) >= _FRAMES_CHECKED_AT_ONCE:
            check()
    add(track.decode_packet(None))
    check()
    table.seconds = round(table.seconds, 6)
    return table


def _blocks(frames: Iterable[Any]) -> Iterator[tuple[np.ndarray, int]]:
    """Join each run of frames that have one format, and yield its fp32 (channels, samples) and its rate."""
    import av

    for (_, _, rate), run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        _check_rate(rate)
        fifo = av.AudioFifo()
        for frame in run:
            frame.pts = None  # the FIFO would refuse a gap in the timestamps
            fifo.write(frame)
        if joined := fifo.read():
            (interleaved,) = av.AudioResampler(format="flt", threads=1).resample(joined)
            yield interleaved.to_ndarray().reshape(joined.samples, -1).T, rate


def _cut(frames: Iterable[Any], segment: Segment, elapsed: float) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the `_blocks` of a segment, given frames that start `elapsed` seconds into the recording."""
    end = math.inf if segment.end is None else segment.end
    block_start = elapsed

    def overlapping_frames() -> Iterator[Any]:
        nonlocal elapsed, block_start
        for frame in frames:
            elapsed += frame.samples / frame.sample_rate
            if elapsed <= segment.start:
                block_start = elapsed
                continue
            yield frame
            if elapsed >= end:
                return

    for channels, rate in _blocks(overlapping_frames()):
        offset = round(block_start * rate)
        start, stop = (None if time is None else max(0, round(time * rate) - offset) for time in segment)
        block_start += channels.shape[1] / rate
        yield channels[:, start:stop], rate


def _to_mono(blocks: Iterable[tuple[np.ndarray, int]], rate: int) -> np.ndarray:
    parts = []
    for channels, native_rate in blocks:
        if channels.size:
            check_samples(channels)
            parts.append(resample(Waveform(mix_to_mono(np.ascontiguousarray(channels)), native_rate), rate))
    if not parts:
        raise ValueError("it has no samples")
    return np.concatenate(parts)
