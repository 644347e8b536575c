"""Recordings as people have them. libsndfile and the samples that were encoded are the oracles."""

import io
import socket
import struct
import sys
import tracemalloc
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from semdec import SemdecError
from semdec.inputs import media as media_module
from semdec.inputs import sound
from semdec.inputs.media import Media, media_kind
from semdec.inputs.sound import Segment
from tests.media.made_up import RATE, tone

NOISE = np.random.RandomState(0).uniform(-1, 1, 2 * RATE)


def media(value, kind="audio"):
    return Media.from_value(value, kind, Path(), "row 7")


def segment(value, start, end):
    return replace(media(value), segment=Segment(start, end))


def sound_bytes(samples, rate=RATE, format="WAV", subtype=None, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format, **options)
    return file.getvalue()


def muxed(samples, format, codec, video_seconds=0, tracks=1, **options):
    """A file that FFmpeg has written, of mono samples at `RATE`."""
    with av.open(file := io.BytesIO(), "w", format, options=options) as container:
        # AAC would replace quiet bands by random noise, which differs after a seek.
        codec_options = {"aac_pns": "0", "aac_coder": "fast"} if codec == "aac" else {}
        streams = [container.add_stream(codec, RATE, codec_options, layout="mono") for _ in range(tracks)]
        if video_seconds:
            video = container.add_stream("mpeg4", 5, width=16, height=16)
            for _ in range(5 * video_seconds):
                container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
            container.mux(video.encode(None))
        for stream in streams:
            frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "flt", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            container.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def sweep(seconds):
    """A rising tone, so that no two stretches are alike."""
    times = np.arange(round(seconds * RATE)) / RATE
    return 0.4 * np.sin(2 * np.pi * (200 + 30 * times) * times)


WRITERS = {
    "a.wav": sound_bytes,
    "float.wav": lambda x: sound_bytes(x, subtype="FLOAT"),
    "a.flac": lambda x: sound_bytes(x, format="FLAC"),
    "a.mp3": lambda x: sound_bytes(x, format="MP3"),
    "a.ogg": lambda x: sound_bytes(x, format="OGG"),
    "a.aiff": lambda x: sound_bytes(x, format="AIFF"),
    "a.caf": lambda x: sound_bytes(x, format="CAF", subtype="ALAC_16"),
    "a.sph": lambda x: sound_bytes(x, format="NIST"),
    "a.opus": lambda x: muxed(x, "ogg", "libopus"),
    "a.m4a": lambda x: muxed(x, "ipod", "aac"),
    "a.webm": lambda x: muxed(x, "webm", "libopus"),
    "a.mp4": lambda x: muxed(x, "mp4", "aac", video_seconds=16),
    "a.mkv": lambda x: muxed(x, "matroska", "flac", video_seconds=16),
}


@cache
def recording(name):
    return WRITERS[name](sweep(13))


def without_xing_frame(samples):
    mp3 = sound_bytes(samples, 44100, "MP3", bitrate_mode="VARIABLE", compression_level=0.4)
    return mp3[mp3.index(mp3[:2], 4) :]


def loudest_pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)


# Formats


@given(
    st.sampled_from([8000, 11025, 16000, 44100, 48000]), st.sampled_from(["WAV", "FLAC", "MP3", "OGG"]), st.booleans()
)
def test_any_rate_format_and_channels_give_the_same_sound(rate, format, is_stereo):
    own = tone(440, 1, rate)
    found = media(sound_bytes(np.stack([2 * own, 0 * own], 1) if is_stereo else own, rate, format))
    assert found.seconds == pytest.approx(1, abs=1e-4)
    assert np.abs(found.decode(RATE)[800:15200] - tone(440, 1)[800:15200]).mean() < 0.02


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_its_samples_and_half_of_it_is_refused(name):
    assert media_kind(name) == "audio"
    found = media(whole := recording(name))
    assert found.seconds == pytest.approx(13, abs=0.002)
    assert np.abs(found.decode(RATE)[: 13 * RATE] - sweep(13)).mean() < 0.02
    with pytest.raises(SemdecError, match=r"cut short|damaged"):
        _ = media(whole[: len(whole) // 2]).seconds


def test_resampling_keeps_what_the_new_rate_can_hold_and_nothing_else():
    np.testing.assert_allclose(
        media((tone(7000, 1, 44100), 44100)).decode(RATE)[800:-800], tone(7000, 1)[800:-800], atol=1e-3
    )
    assert np.abs(media((tone(8300, 1, 44100), 44100)).decode(RATE)[800:-800]).max() < 1e-3
    assert len(media((tone(440, 1, 48000)[:30], 48000)).decode(RATE)) == 10


LOUD_SECOND = np.random.RandomState(0).uniform(-0.5, 0.5, 44100)
WAV, FLAC = (sound_bytes(tone(440), format=format) for format in ("WAV", "FLAC"))
LOW_BIT_RATE = {"bitrate_mode": "CONSTANT", "compression_level": 0.85}
CLICKS = np.random.RandomState(0).uniform(-0.5, 0.5, 60 * 22050) * (np.arange(60 * 22050) % 2500 < 60)
WHOLE = {
    "an Ogg with short and long blocks": (lambda: sound_bytes(CLICKS, 22050, "OGG"), 60),
    "an MP3 with no header": (lambda: without_xing_frame(np.append(LOUD_SECOND, tone(440, 3, 44100))), 4),
    "the same with a quiet start": (lambda: without_xing_frame(np.append(0 * LOUD_SECOND, LOUD_SECOND)), 2),
    "joined MP3s with tags": (lambda: 2 * muxed(tone(440, 1), "mp3", "libmp3lame"), 2),
    "an MP3 with zeros after it": (lambda: sound_bytes(NOISE, format="MP3") + bytes(3000), 2),
    "an MP3 of a low bit rate": (lambda: sound_bytes(np.tile(LOUD_SECOND, 5), 24000, "MP3", **LOW_BIT_RATE), 9.18),
    "joined Oggs": (lambda: sound_bytes(NOISE, format="OGG") + sound_bytes(tone(440), format="OGG"), 2.5),
    "joined FLACs": (lambda: 2 * sound_bytes(NOISE, format="FLAC"), 4),
    "ALAC in a CAF": (lambda: sound_bytes(tone(440, 1), format="CAF", subtype="ALAC_16"), 1),
    "bare AAC": (lambda: muxed(tone(440, 1), "adts", "aac"), 1),
    "a WebM from a browser": (lambda: muxed(tone(440, 1), "webm", "libopus", live="1"), 1),
    "a WAV of length 0": (lambda: WAV[:40] + bytes(4) + WAV[44:], 0.5),
    "a WAV from a pipe": (lambda: WAV[:40] + struct.pack("<I", 0x7FFFF000) + WAV[44:], 0.5),
    "a WAV with a tag after it": (lambda: WAV + b"id3 " + struct.pack("<I", 4000) + 4000 * b"x", 0.5),
    "a FLAC with no length": (lambda: FLAC[:22] + bytes(4) + FLAC[26:], 0.5),
}


@pytest.mark.parametrize("case", WHOLE)
def test_a_file_is_read_whole_and_in_silence_whatever_its_header_says(case, capfd):
    make, seconds = WHOLE[case]
    found = media(make())
    capfd.readouterr()
    for length in found.seconds, len(found.decode(RATE)) / RATE:
        assert seconds <= length < seconds + 0.25  # no header says how much of it is an encoder's padding
    assert capfd.readouterr() == ("", "")


def test_joined_files_keep_their_pitch_where_the_rate_and_the_channels_change():
    stereo = np.stack([tone(900, 6, 44100)] * 2, 1)
    joined = sound_bytes(tone(300, 6), format="MP3") + sound_bytes(stereo, 44100, "MP3")
    samples = media(joined).decode(RATE)
    assert media(joined).seconds == pytest.approx(len(samples) / RATE, abs=0.05) == pytest.approx(12.1, abs=0.1)
    assert [loudest_pitch(samples[RATE : 2 * RATE]), loudest_pitch(samples[-2 * RATE : -RATE])] == [300, 900]
    across = segment(joined, 5, 11).decode(RATE)
    assert len(across) == pytest.approx(6 * RATE, abs=1)
    assert [loudest_pitch(across[:RATE]), loudest_pitch(across[-RATE:])] == [300, 900]


def test_an_open_file_is_read_from_its_beginning_and_left_where_it_was(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(WAV)
    with path.open("rb") as opened:
        for file in io.BytesIO(WAV), opened:
            file.seek(9)
            np.testing.assert_array_equal(media(file).decode(RATE), soundfile.read(path)[0])
            assert (media(file).digest, file.tell()) == (media(path).digest, 9)
    assert media(path).digest == xxh3_64_intdigest(WAV)


def test_a_playlist_opens_no_other_file_and_no_connection(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("other.wav").write_bytes(WAV)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.mp3"
        Path("list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
        Path("list.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n")
        for name in "list.wav", "list.m3u8":
            with pytest.raises(SemdecError, match="no recording of a known format"):
                media(name).decode(RATE)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def closed_file():
    with io.BytesIO(WAV) as file:
        return file


def without_a_page(ogg):
    pages = ogg.split(b"OggS")
    return b"OggS".join(pages[:4] + pages[5:])


DAMAGED = {
    "an Ogg that lacks a page": (lambda: without_a_page(recording("a.ogg")), "damaged"),
    "text as sound": (lambda: b"<html>Not found</html>", "no recording"),
    "an empty file": (io.BytesIO, "is empty"),
    "a closed file": (closed_file, "closed file"),
    "a file of text": (lambda: io.StringIO("RIFF"), "file of text"),
    "a WAV cut between packets": (lambda: sound_bytes(NOISE)[: 44 + 8 * 4096], "cut short"),
    "half an MP3": (lambda: sound_bytes(NOISE, format="MP3")[:5000], "cut short"),
    "a WAV whose header is behind": (lambda: WAV[:40] + struct.pack("<I", 3200) + WAV[44:], "goes on past"),
    "joined WAVs": (lambda: 2 * WAV, "goes on past"),
    "joined M4As": (lambda: 2 * muxed(tone(440), "ipod", "aac"), "goes on past"),
    "a silent film": (lambda: muxed(NOISE, "mp4", "aac", video_seconds=1, tracks=0), "no sound"),
    "two languages": (lambda: muxed(tone(440), "matroska", "flac", tracks=2), "2 sound tracks"),
    "joined Oggs of two rates": (lambda: b"".join(sound_bytes(NOISE, x, "OGG") for x in (8000, RATE)), "two rates"),
    "a file's rate in kHz": (lambda: sound_bytes(NOISE[:99], 16), "the rate 16"),
    "no samples": (lambda: sound_bytes(NOISE[:0]), "no samples"),
    "NaN": (lambda: sound_bytes(NOISE * np.nan, subtype="FLOAT"), "not finite"),
    "an hour": (lambda: sound_bytes(np.zeros(3_600_000), 1000, "FLAC"), "over 10 minutes"),
    "no rate": (lambda: NOISE, "no rate"),
    "a rate in kHz": (lambda: (NOISE, 16), "the rate 16"),
    "an empty array": (lambda: (NOISE[:0], RATE), "no samples"),
    "unsigned bytes": (lambda: ((128 + 100 * NOISE).astype(np.uint8), RATE), "uint8"),
    "a spectrogram": (lambda: (np.ones((80, 300)), RATE), "shape"),
    "no file": (lambda: "gone.wav", "no file 'gone.wav'"),
    "a device": (lambda: "/dev/zero", "no file"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_a_damaged_or_huge_one_is_refused_by_its_row(case):
    make, cause = DAMAGED[case]
    with pytest.raises(SemdecError, match=f"row 7.*\n?.*{cause}"):
        _ = media(make()).seconds


@pytest.mark.parametrize("name", ["a.flac", "a.mp3", "a.ogg", "a.opus", "a.m4a"])
def test_a_hole_in_the_middle_is_refused(name):
    whole = recording(name)
    start, size = len(whole) // 2, len(whole) // 20
    with pytest.raises(SemdecError, match=r"cut short|damaged"):
        media(whole[:start] + bytes(size) + whole[start + size :]).decode(RATE)


def test_a_missing_library_is_named_with_its_extra(monkeypatch):
    found = media(sound_bytes(NOISE))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(SemdecError, match=r"package av.*\n.*\[audio\]"):
        found.decode(RATE)


# Channels and scales


def test_an_array_is_read_as_its_file_would_be():
    own = tone(440)
    whole = (own * 2**15).astype(np.int16)
    forms = [(whole, RATE), (whole.tolist(), RATE), (np.stack([own, own]), RATE), [np.stack([own, own], 1), 16000.0]]
    forms += [(whole.astype(np.int32), RATE), (whole.astype(np.int32) << 16, RATE), (whole.astype(int) << 16, RATE)]
    for form in [*forms, {"array": own, "sampling_rate": RATE, "path": "gone.wav"}]:
        np.testing.assert_allclose(media(form).decode(RATE), own, atol=1e-4)


def test_an_inverted_channel_is_flipped_and_other_channels_are_averaged():
    own, other, hiss = tone(440), tone(700), 0.01 * NOISE[: RATE // 2]
    for channels, expected in [
        ([own, -own], own),
        ([0.5 * own, hiss - own], 0.75 * own - hiss / 2),
        ([0 * own, own, -own, own], 0.75 * own),
        ([own, other], (own + other) / 2),
        ([own + 0.5, other - 0.5], (own + other) / 2),
    ]:
        columns = np.stack(channels, 1)
        for form in (columns, RATE), (columns.T, RATE), sound_bytes(columns, subtype="FLOAT"):
            np.testing.assert_allclose(media(form).decode(RATE), expected, atol=1e-6)


def test_an_arrays_hash_is_that_of_its_mean():
    stereo = NOISE.reshape(-1, 2)
    assert media((stereo, RATE)).digest == xxh3_64_intdigest(stereo.mean(1).astype(np.float32).tobytes(), seed=RATE)


def test_samples_on_another_scale_are_refused_and_loud_ones_are_not():
    scaled = [tone(440) * 2.0**bits for bits in (7, 15, 23, 31)] + [(tone(440) * 8).round()]
    forms = [(x, RATE) for x in scaled] + [sound_bytes(x, subtype="FLOAT") for x in scaled]
    for form in [*forms, ((tone(440) * 2**23).astype(np.int32), RATE)]:
        with pytest.raises(SemdecError, match=r"row 7.*reach.*\n.*32768"):
            _ = media(form).seconds
    for form in (4 * tone(440), RATE), sound_bytes(4 * tone(440), subtype="FLOAT"):
        np.testing.assert_array_equal(media(form).decode(RATE), 4 * tone(440))


# Segments


@pytest.mark.parametrize("name", WRITERS)
def test_a_segment_is_its_recordings_samples_and_is_found_by_seeking(name):
    rate = 48000 if name in ("a.opus", "a.webm") else RATE  # Opus always decodes at 48 kHz
    whole = media(recording(name)).decode(rate)
    starts = np.random.RandomState(0).uniform(0, 12, 4)
    for start, end in [(0, 0.4), (3.9, 8.3), (11, None), *zip(starts, starts + 0.77, strict=True)]:
        found = segment(recording(name), start, end)
        expected = whole[round(start * rate) : end and round(end * rate)]
        assert found.seconds == pytest.approx(len(expected) / rate, abs=1 / rate)
        np.testing.assert_allclose(found.decode(rate), expected, atol=2e-3 if rate == 48000 else 1e-6)

    with patch.object(sound._Track, "packets", side_effect=AssertionError("it reads from the beginning")):
        segment(recording(name), 12, 13).decode(rate)


def test_a_segment_is_resampled_as_a_file_of_its_samples():
    expected = media((LOUD_SECOND[4410:22050], 44100)).decode(RATE)
    for form in (LOUD_SECOND, 44100), sound_bytes(LOUD_SECOND, 44100, subtype="FLOAT"):
        np.testing.assert_array_equal(segment(form, 0.1, 0.5).decode(RATE), expected)


def test_a_segment_is_known_by_its_file_and_its_times(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(WAV)
    found = replace(media(path), name="a.wav", segment=Segment(0.1, 0.3))
    assert (found.label, str(found)) == ("a.wav [0.1 s to 0.3 s]", "row 7 ('a.wav [0.1 s to 0.3 s]')")
    assert found.digest == segment(WAV, 0.1, 0.1 + 0.2).digest
    others = media(WAV), segment(FLAC, 0.1, 0.3), segment(WAV, 0.1, 0.4), segment(WAV, 0, 0.3), segment(WAV, 0.1, None)
    assert len({found.digest, *(other.digest for other in others)}) == 6
    path.write_bytes(FLAC)
    assert segment(path, 0.1, 0.3).digest == others[1].digest


def test_a_segment_may_pass_its_recordings_end_only_by_rounding():
    for form in WAV, (tone(440), RATE):
        found = segment(form, 0.2, 0.55)
        assert (found.seconds, len(found.decode(RATE))) == (0.3, 0.3 * RATE)
        for start, end in (0.2, 0.7), (0.5, 0.55), (200, None):
            with pytest.raises(SemdecError, match=r"past the end of its recording, which lasts 0\.5 s"):
                segment(form, start, end).decode(RATE)


def test_a_long_recording_is_hashed_and_read_once_and_never_held(tmp_path, monkeypatch):
    soundfile.write(path := tmp_path / "long.flac", np.tile(NOISE, 150), 4000)
    monkeypatch.setattr(media_module, "_MAX_FILE_BYTES", 1000)
    with (
        patch.object(media_module, "_hash_content", wraps=media_module._hash_content) as hashed,
        patch.object(sound._Track, "packets", autospec=True, side_effect=sound._Track.packets) as read,
    ):
        tracemalloc.start()
        for start in range(1190, 10, -118):
            samples = segment(path, start, start + 1).decode(4000)
            np.testing.assert_allclose(samples, NOISE[start % 8 * 4000 :][:4000], atol=1e-4)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert (hashed.call_count, read.call_count) == (1, 1)
    assert peak_bytes < path.stat().st_size / 2
