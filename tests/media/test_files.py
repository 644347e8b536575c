"""Recordings and pictures as people have them, and the folders and tables that name them."""

import io
import shutil
import struct
import sys
import zlib
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from semdec import SemdecError
from semdec.inputs.columns import Columns
from semdec.inputs.data_sources import find_inputs, read_input
from semdec.inputs.in_memory import InMemoryInput
from semdec.inputs.media import Media
from tests.media.made_up import RATE, picture, tone, write_table


def media(value, kind):
    return Media.from_value(value, kind, Path(), "row 7")


def sound_bytes(samples, rate=RATE, format="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


def picture_bytes(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def rows_of(source, **columns):
    inputs = [source] if isinstance(source, InMemoryInput) else find_inputs(str(source))
    return [row for found in inputs for row in read_input(found, Columns(**columns))]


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


def test_every_kind_of_picture_is_read_as_a_viewer_shows_it():
    shown = Image.new("RGB", (30, 20), "white")
    shown.paste((90, 90, 90), (0, 0, 10, 8))
    clear = Image.new("RGBA", shown.size, (255, 0, 0, 0))
    clear.paste((90, 90, 90, 255), (0, 0, 10, 8))
    (turned := Image.Exif())[0x0112] = 6
    files = [
        picture_bytes(shown.convert("L")),
        picture_bytes(Image.fromarray(np.asarray(shown.convert("L"), np.uint16) * 257)),
        picture_bytes(clear),
        picture_bytes(clear.convert("LA")),
        picture_bytes(clear, "GIF"),
        picture_bytes(shown.convert("CMYK"), "JPEG", quality=100),
        picture_bytes(shown.rotate(90, expand=True), "JPEG", quality=100, exif=turned),
    ]
    for form in [*files, Image.open(io.BytesIO(files[-1])), clear, np.asarray(shown)]:
        assert media(form, "image").seconds == 0
        np.testing.assert_allclose(np.asarray(media(form, "image").decode(0), int), np.asarray(shown), atol=3)


def png_header(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return picture_bytes(picture("red"))[:12] + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


NOISE = np.random.RandomState(0).uniform(-1, 1, 2 * RATE)
PHOTO = Image.fromarray(np.random.RandomState(0).randint(256, size=(200, 200, 3), dtype=np.uint8))
DAMAGED = {
    "text as sound": ("audio", lambda: b"<html>Not found</html>", "not recognised"),
    "half a WAV": ("audio", lambda: sound_bytes(NOISE)[:30000], "cut short"),
    "half a FLAC": ("audio", lambda: sound_bytes(NOISE, format="FLAC")[:30000], ""),
    "half an MP3": ("audio", lambda: sound_bytes(NOISE, format="MP3")[:5000], "cut short"),
    "no samples": ("audio", lambda: sound_bytes(NOISE[:0]), "no samples"),
    "NaN": ("audio", lambda: sound_bytes(NOISE * np.nan, subtype="FLOAT"), "not finite"),
    "an hour": ("audio", lambda: sound_bytes(np.zeros(3_600_000), 1000, "FLAC"), "over 10 minutes"),
    "no rate": ("audio", lambda: NOISE, "no rate"),
    "a rate in kHz": ("audio", lambda: (NOISE, 16), "the rate 16"),
    "a spectrogram": ("audio", lambda: (np.ones((80, 300)), RATE), "shape"),
    "no file": ("audio", lambda: "gone.wav", "no file 'gone.wav'"),
    "a device": ("audio", lambda: "/dev/zero", "no file"),
    "half a JPEG": ("image", lambda: picture_bytes(PHOTO, "JPEG")[:9000], "truncated"),
    "half a PNG": ("image", lambda: picture_bytes(PHOTO)[:9000], "truncated"),
    "PostScript": ("image", lambda: picture_bytes(PHOTO, "EPS"), "no picture of a known format"),
    "large": ("image", lambda: png_header(13000, 13000), "13,000 by 13,000"),
    "huge": ("image", lambda: png_header(10**5, 10**5), "exceeds limit"),
    "a sliver": ("image", lambda: png_header(1, 9000), "200 to 1"),
    "normalized": ("image", lambda: np.zeros((3, 8, 8), np.float32), "uint8"),
}


@pytest.mark.parametrize("case", DAMAGED)
def test_a_damaged_or_huge_one_is_refused_by_its_row(case):
    kind, make, cause = DAMAGED[case]
    with pytest.raises(SemdecError, match=f"row 7.*\n?.*{cause}"):
        _ = media(make(), kind).seconds


def test_a_missing_library_is_named_with_its_extra(monkeypatch):
    found = media(sound_bytes(NOISE), "audio")
    monkeypatch.setitem(sys.modules, "soundfile", None)
    with pytest.raises(SemdecError, match=r"soundfile.*\n.*\[audio\]"):
        found.decode(RATE)


def test_a_table_of_any_type_gives_the_same_rows(recordings, tmp_path):
    def facts(rows):
        return [(row.media.digest, row.text.solution) for row in rows]

    expected = rows_of(recordings)
    assert [row.media.name for row in expected] == [f"{number}.wav" for number in range(24)]
    texts, files = [row.text.solution for row in expected], [row.media.content for row in expected]
    cells = [{"bytes": None if n % 2 else f.read_bytes(), "path": str(f)} for n, f in enumerate(files)]
    data = datasets.Dataset(pyarrow.table({"audio": cells, "label": [n % 3 for n in range(24)]}))
    kinds = {"audio": datasets.Audio(), "label": datasets.ClassLabel(names=["low", "mid", "high"])}
    (data := data.cast(datasets.Features(kinds))).to_parquet(tmp_path / "cells.parquet")
    lines = ["Our recordings", "", "File_Name ; Text", *(f"{f} ; {t}" for f, t in zip(files, texts, strict=True)), ";"]
    (tmp_path / "saved.csv").write_text("\n".join(lines))
    for source in (InMemoryInput.wrap(data, "data"), tmp_path / "cells.parquet", tmp_path / "saved.csv"):
        assert facts(rows_of(source)) == facts(expected)
    assert facts(rows_of(recordings, audio="audio")) == facts(expected)
    arrays = InMemoryInput.wrap([{"audio": soundfile.read(files[0]), "text": "a"}], "arrays")
    np.testing.assert_array_equal(rows_of(arrays)[0].media.decode(RATE), expected[0].media.decode(RATE))
    named = InMemoryInput.wrap({"clip": files, "said": texts, "other": texts}, "columns")
    assert facts(rows_of(named, audio="clip", solution="said")) == facts(expected)


def test_a_table_of_texts_stays_one_whatever_files_it_names():
    rows = [{"prompt": "Q", "completion": "A", "image": "a.png", "file_name": "a.wav"}]
    assert [(row.text.problem, row.media) for row in rows_of(InMemoryInput.wrap(rows, "rows"))] == [("Q", None)]


def test_a_folders_names_are_its_labels_and_its_splits(pictures, tmp_path):
    for split in ("train", "test"):
        shutil.copytree(pictures, tmp_path / split)
    (tmp_path / "train/red/._0.png").write_text("left by macOS")
    assert list(map(str, find_inputs(str(tmp_path)))) == [str(tmp_path / "test"), str(tmp_path / "train")]
    assert [row.text.solution for row in rows_of(tmp_path / "train")] == sorted(["red", "green", "blue"] * 6)
    shutil.copytree(pictures / "red", tmp_path / "train/red/one/images")
    (tmp_path / "train/blue/0.txt").write_text("A caption.")
    for folder, cause in {"train/red": "no label's folder", "train/red/one": "'images'", "train": "0.txt"}.items():
        with pytest.raises(SemdecError, match=f"no metadata.csv.*{cause}"):
            rows_of(tmp_path / folder)

    picture("red").save(tmp_path / "loose.png")
    write_table(
        tmp_path, [("file_name", "x"), ("test/red/0.png", "a"), (".\\train\\red\\1.png", "b"), ("loose.png", "c")]
    )
    by_split = [[row.text.solution for row in read_input(found, Columns())] for found in find_inputs(str(tmp_path))]
    assert by_split == [["a"], ["b", "c"]]
