"""Recordings as people have them."""

import io
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from semdec import SemdecError
from semdec.inputs.media import Media
from tests.media.made_up import RATE, tone


def media(value, kind):
    return Media.from_value(value, kind, Path(), "row 7")


def sound_bytes(samples, rate=RATE, format="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


@given(
    st.sampled_from([8000, 11025, 16000, 44100, 48000]), st.sampled_from(["WAV", "FLAC", "MP3", "OGG"]), st.booleans()
)
def test_any_rate_format_and_channels_give_the_same_sound(rate, format, is_stereo):
    own = tone(440, 1, rate)
    found = media(sound_bytes(np.stack([2 * own, 0 * own], 1) if is_stereo else own, rate, format), "audio")
    assert found.seconds == pytest.approx(1, abs=0.01)
    assert np.abs(found.decode(RATE)[:RATE] - tone(440, 1))[800:-800].mean() < 0.02


def test_an_array_is_read_as_its_file_would_be():
    own = tone(440)
    whole = (own * 2**15).astype(np.int16)
    forms = [(whole, RATE), (whole.tolist(), RATE), (np.stack([own, own]), RATE), [np.stack([own, own], 1), 16000.0]]
    for form in [*forms, {"array": own, "sampling_rate": RATE, "path": "gone.wav"}]:
        np.testing.assert_allclose(media(form, "audio").decode(RATE), own, atol=1e-4)


def test_a_wav_that_was_written_to_a_pipe_is_whole():
    raw = sound_bytes(tone(440))
    assert media(raw[:40] + struct.pack("<I", 0x7FFFF000) + raw[44:], "audio").seconds == 0.5


NOISE = np.random.RandomState(0).uniform(-1, 1, 2 * RATE)
DAMAGED = {
    "text as sound": (lambda: b"<html>Not found</html>", "not recognised"),
    "half a WAV": (lambda: sound_bytes(NOISE)[:30000], "cut short"),
    "half a FLAC": (lambda: sound_bytes(NOISE, format="FLAC")[:30000], ""),
    "half an MP3": (lambda: sound_bytes(NOISE, format="MP3")[:5000], "cut short"),
    "no samples": (lambda: sound_bytes(NOISE[:0]), "no samples"),
    "NaN": (lambda: sound_bytes(NOISE * np.nan, subtype="FLOAT"), "not finite"),
    "an hour": (lambda: sound_bytes(np.zeros(3_600_000), 1000, "FLAC"), "over 10 minutes"),
    "no rate": (lambda: NOISE, "no rate"),
    "a rate in kHz": (lambda: (NOISE, 16), "the rate 16"),
    "a spectrogram": (lambda: (np.ones((80, 300)), RATE), "shape"),
    "no file": (lambda: "gone.wav", "no file 'gone.wav'"),
    "a device": (lambda: "/dev/zero", "no file"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_a_damaged_or_huge_one_is_refused_by_its_row(case):
    make, cause = DAMAGED[case]
    with pytest.raises(SemdecError, match=f"row 7.*\n?.*{cause}"):
        _ = media(make(), "audio").seconds


def test_a_missing_library_is_named_with_its_extra(monkeypatch):
    found = media(sound_bytes(NOISE), "audio")
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(SemdecError, match=r"soundfile.*\n.*\[audio\]"):
        found.decode(RATE)
