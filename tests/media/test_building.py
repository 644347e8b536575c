"""Shards from recordings and pictures."""

import re
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import soundfile
import torch
import transformers as T
from PIL import Image

from data_prep import identical_inputs, sample_maker
from data_prep.identical_inputs import InputLog
from semdec.frozen.media_backbone import MediaBackbone
from semdec.inputs import sound
from semdec.inputs.media import Media
from semdec.inputs.rows import Row
from semdec.shards.manifest import MANIFEST, Manifest
from semdec.shards.samples import Text
from tests.media.made_up import RATE, tone, write_recordings, write_table
from tests.oracle.step import read_split
from tests.ranks import Ranks
from tests.support import MINILM, prep, refusal, snapshot

NO_VAL = "--val_fraction=0"


def plain_output(folder, name, file):
    """Of this file alone, by transformers."""
    model = (T.VisionEncoderDecoderModel if name == "trocr" else T.AutoModel).from_pretrained(folder)
    if file.suffix == ".wav":
        inputs = T.AutoFeatureExtractor.from_pretrained(folder)(soundfile.read(file)[0], sampling_rate=RATE)
    else:
        inputs = T.AutoImageProcessor.from_pretrained(folder)(Image.open(file))
    part = model.encoder if name in ("whisper", "trocr") else model.vision_model if name == "clip" else model
    with torch.no_grad():
        return part(**{key: torch.tensor(np.array(x)).float() for key, x in inputs.items()}, output_hidden_states=True)


@pytest.mark.parametrize(
    ("name", "layer", "is_pooled"),
    [
        ("whisper", None, False),
        ("wav2vec2", 1, False),
        ("ast", None, True),
        ("vit", 1, True),
        ("classifier", None, False),  # whose files have no pooler
        ("clip", None, True),
        ("resnet", None, True),
        ("trocr", None, True),
    ],
)
def test_stored_features_are_the_models_own_for_each_file_alone(
    built, recordings, pictures, tmp_path, name, layer, is_pooled
):
    source = recordings if name in ("whisper", "wav2vec2", "ast") else pictures
    own = ["--window=full"] if name == "whisper" else []
    prep("verify", built(source, tmp_path, name, NO_VAL, f"--layer={layer or -1}", *own))
    for sample in read_split(tmp_path, "train")[2::15]:
        output = plain_output(built.model(name), name, file := source / sample["text.json"]["file"])
        b = (output.hidden_states[layer] if layer else output.last_hidden_state)[0]
        b = b.flatten(1).T if name == "resnet" else b
        if name == "whisper":
            b = b[: -(-soundfile.info(file).frames // 320)]
        np.testing.assert_allclose(sample["b.npy"], b, atol=2e-3, rtol=2e-3)
        a = output.pooler_output.flatten() if is_pooled else b.mean(0)
        np.testing.assert_allclose(sample["a.npy"], a, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("name", "flags", "limit"),
    [
        ("whisper", [], 2),
        ("whisper", ["--max_source_tokens=50"], 1),
        ("wav2vec2", ["--max_source_tokens=50"], 1),
        ("ast", [], 1.015),
    ],
)
def test_a_clip_past_the_limit_is_dropped_and_counted(built, tmp_path, name, flags, limit):
    lengths = {"click": 1 / RATE, "full": limit, "over": limit + 0.001}
    for text, seconds in lengths.items():
        soundfile.write(tmp_path / f"{text}.wav", tone(440, seconds), RATE)
    write_table(tmp_path, [("file_name", "text"), *((f"{text}.wav", text) for text in lengths)])
    manifest = Manifest.read(built(tmp_path / "metadata.csv", tmp_path / "out", name, NO_VAL, *flags))
    samples = read_split(tmp_path / "out", "train")
    assert [sample["text.json"]["solution"] for sample in samples] == ["click", "full"]
    assert (manifest.counts["dropped"], manifest.counts["long_clips"], manifest.counts["cut"]) == (1, 1, 0)
    assert 0 <= manifest.text.max_source_tokens - len(samples[1]["b.npy"]) <= 1


def test_a_row_is_its_files_bytes_and_not_its_path(built, recordings, tmp_path):
    def facts(source, out):
        manifest = Manifest.read(built(source, out, "wav2vec2", "--val_fraction=0.3"))
        return manifest.fingerprint, manifest.shards

    moved = shutil.copytree(recordings, tmp_path / "moved")
    for file in moved.glob("*.wav"):
        file.rename(file.with_suffix(".x.wav"))
    (moved / "metadata.csv").write_text((recordings / "metadata.csv").read_text().replace(".wav", ".x.wav"))
    assert facts(moved, tmp_path / "a") == (original := facts(recordings, tmp_path / "b"))
    shutil.copy(moved / "0.x.wav", moved / "3.x.wav")
    assert facts(moved, tmp_path / "c")[0] != original[0]
    assert Manifest.read(tmp_path / "c").counts["repeated"] == 1


def test_workers_write_the_set_of_one_and_open_only_their_own_files(built, recordings, tmp_path):
    flags = "--shard_megabytes=0.03", "--b_dtype=int8", "--columns.group=speaker"
    built(recordings, tmp_path / "one", "whisper", *flags)
    built(recordings, tmp_path / "two", "whisper", *flags, "--workers=2")
    with patch.object(Media, "_open_file", autospec=True, side_effect=Media._open_file) as opened:
        built(recordings, tmp_path / "two", "whisper", *flags, "--workers=2", "--worker=1")
    assert 8 <= len({call.args[1] for call in opened.call_args_list}) <= 14
    assert snapshot(tmp_path / "two") == snapshot(tmp_path / "one")


def test_like_prepares_files_as_its_set_did_whatever_the_folder_says_now(built, pictures, tmp_path):
    folder = shutil.copytree(built.model("vit"), tmp_path / "vit")
    first = built(pictures, tmp_path / "first", "vit", NO_VAL, "--encoder", folder)
    (settings := folder / "preprocessor_config.json").write_text(settings.read_text()[:-1] + ', "do_normalize": false}')
    prep("build", pictures, "--like", first, "--features=a", NO_VAL, "--out", second := tmp_path / "second")
    for ours, theirs in zip(read_split(second, "train"), read_split(first, "train"), strict=True):
        np.testing.assert_array_equal(ours["a.npy"], theirs["a.npy"])
        assert "b.npy" not in ours


def test_fp16_is_taken_only_where_the_files_features_bear_it(built, tmp_path, capsys, monkeypatch):
    def run(self, inputs, real=MediaBackbone._run):
        is_half = torch.is_autocast_enabled("cpu")
        with torch.autocast("cpu", enabled=False):
            output = real(self, inputs)
        output.last_hidden_state[..., 3] *= error if is_half else 1
        return output

    monkeypatch.setattr(sample_maker, "fast_half_dtype", lambda _: torch.float16)
    monkeypatch.setattr(MediaBackbone, "_run", run)
    for error, line in ((1, "The encoder runs in fp16"), (0, "so it runs in fp32")):
        built(write_recordings(tmp_path / "clips", 32), tmp_path / str(error), "wav2vec2")
        assert line in capsys.readouterr().err


def test_what_cannot_work_is_refused_before_anything_is_written(built, recordings, pictures, source, tmp_path, capsys):
    damaged, out = shutil.copytree(recordings, tmp_path / "damaged"), tmp_path / "out"
    (damaged / "22.wav").write_bytes(b"RIFF")
    text_set = built(recordings, tmp_path / "sound", "whisper")
    for cause, args in {
        "line 24 ('22.wav')": (damaged, out, "whisper"),
        "no processor for sound": (recordings, out, "vit"),
        "no processor for pictures": (pictures, out, "whisper"),
        "L6-v2 has no processor": (pictures, out, "vit", "--encoder", MINILM),
        "different features for the same input": (pictures, out, "mae"),
        "is pictures, and the rows before it are sound": (recordings, out, "vit", "--val", pictures),
        "--features none": (recordings, out, "whisper", "--features=none"),
        "--prefix has no effect": (recordings, out, "whisper", "--prefix=x"),
        "Pass at most 100": (recordings, out, "whisper", "--max_source_tokens=101"),
        "both stand for the problem": (recordings, out, "whisper", "--columns.audio=a", "--columns.data_b=b"),
        "reads sound": (source, out, "whisper", "--like", text_set),
    }.items():
        assert cause in refusal(capsys, built, *args)
        assert not out.exists()


def test_a_file_is_decoded_once_however_many_texts_it_has(built, tmp_path):
    for number in range(34):
        soundfile.write(tmp_path / f"{number}.flac", tone(4321 + number, 0.1), RATE)
    write_table(tmp_path, [("file_name", "text"), *((f"{n}.flac", text) for n in range(34) for text in "abc")])
    with patch.object(sound, "_blocks", wraps=sound._blocks) as decoded:
        built(tmp_path / "metadata.csv", tmp_path / "out", "whisper")
    assert decoded.call_count == 34


def test_a_segment_is_stored_as_its_own_clip_under_its_label(built, tmp_path):
    for name, samples in {"low": tone(300), "high": tone(900), "both": np.append(tone(300), tone(900))}.items():
        soundfile.write(tmp_path / f"{name}.wav", samples, RATE)
    write_table(tmp_path, [("file_name", "text"), ("low.wav", "low"), ("high.wav", "high")], "clips.csv")
    write_table(
        tmp_path,
        [("path", "text", "start", "end"), ("both.wav", "low", 0, 0.5), ("both.wav", "high", 0.5, "")],
        "segments.csv",
    )
    clips = read_split(built(tmp_path / "clips.csv", tmp_path / "a", "whisper", NO_VAL), "train")
    stretches = read_split(built(tmp_path / "segments.csv", tmp_path / "b", "whisper", NO_VAL), "train")
    assert [x["text.json"]["file"] for x in stretches] == ["both.wav [0 s to 0.5 s]", "both.wav [0.5 s to the end]"]
    for clip, stretch in zip(clips, stretches, strict=True):
        np.testing.assert_array_equal(clip["b.npy"], stretch["b.npy"])


def write_alike(folder, name, texts):
    """Write a good file, and then a silent clip or a blank picture of another size for each text."""
    suffix = ".wav" if name == "whisper" else ".png"
    for number in range(len(texts) + 1):
        if name == "whisper":
            soundfile.write(folder / f"{number}.wav", tone(440, 0.2 + number / 10) * (number == 0), RATE)
        else:
            Image.new("L", (20 + number, 20), 255 if number else 0).save(folder / f"{number}.png")
    rows = [(f"{number}{suffix}", text) for number, text in enumerate(["good", *texts])]
    return write_table(folder, [("file_name", "text"), *rows]) / "metadata.csv"


@pytest.mark.parametrize(("name", "flags"), [("whisper", []), ("vit", ["--shard_megabytes=0"])])
def test_files_that_look_alike_to_the_encoder_stop_a_build_if_their_texts_differ(built, tmp_path, capsys, name, flags):
    table, out = write_alike(tmp_path, name, ["one", "two"]), tmp_path / "out"
    for _ in "build", "resume":
        message = refusal(capsys, built, table, out, name, *flags)
        assert re.search(r"2 different files(?s:.*)line 3 \('1\....'\): 'one'\n.*line 4 \('2\....'\): 'two'", message)
        assert not (out / MANIFEST).exists()
        assert len(Path(re.search(r"(\S+) lists them all", message)[1]).read_text().splitlines()) == 2

    (first,), (second,) = tmp_path.glob("1.*"), tmp_path.glob("2.*")
    shutil.copy(first, second)
    assert Manifest.read(built(table, out, name, "--overwrite", *flags)).counts["kept"] == 3


def test_the_last_worker_finds_files_alike_in_the_parts_of_others(built, tmp_path, capsys):
    args = write_alike(tmp_path, "vit", ["one", "two"]), tmp_path / "out", "vit", "--shard_megabytes=0", "--workers=2"
    built(*args, "--worker=1")
    assert "2 different files" in refusal(capsys, built, *args)
    assert not (tmp_path / "out" / MANIFEST).exists()
    with patch.object(Media, "decode", side_effect=AssertionError("a file is encoded again")):
        assert Manifest.read(built(*args, "--allow_identical_inputs")).counts["kept"] == 3


def test_files_alike_with_the_same_texts_or_with_none_are_no_fault():
    def conflicts(*files_and_texts):
        log = InputLog(np.arange(len(files_and_texts)))
        for position, (content, text) in enumerate(files_and_texts):
            log.add(position, Row(Text("", "", text), "", media=Media("audio", content, "", "")), input_hash=1)
        return list(identical_inputs._conflicting_groups(log.records))

    assert conflicts((b"a", "one"), (b"b", "two"), (b"c", "")) == [[0, 1]]
    assert not conflicts((b"a", "one"), (b"b", ""), (b"c", ""))
    assert not conflicts((b"a", "one"), (b"b", "two"), (b"b", "one"), (b"a", "two"))


def report_peak():
    from data_prep import build

    finish = build.write_manifest

    def finish_and_report(*args, **options):
        print(Path("/proc/self/status").read_text(), flush=True)
        finish(*args, **options)

    build.write_manifest = finish_and_report


@pytest.mark.slow
def test_memory_stays_flat_as_the_recordings_grow_tenfold(built, tmp_path):
    def peak(rows):
        write_table(tmp_path, [("file_name", "text"), *[("long.wav", "a")] * rows])
        flags = "--out", tmp_path / str(rows), *built.flags("whisper")
        with Ranks(1, "build", tmp_path / "metadata.csv", *flags, prepare=report_peak) as job:
            return int(job.finish()[1][0].split("VmHWM:")[1].split()[0]) / 1024

    soundfile.write(tmp_path / "long.wav", tone(440, 2, 48000), 48000)
    assert peak(1000) < peak(100) + 40  # MiB, where the samples grow by 110 even at 16 kHz
