"""Using and scoring a model of sound or pictures."""

import csv
import json
import math
import shutil
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image
from safetensors.torch import load_file

import semdec as library
from semdec.encoders.media import MediaEncoder
from semdec.inputs.arguments import as_media_rows
from tests.media.made_up import COLOURS, PITCHES, RATE, picture, tone
from tests.oracle.step import read_split
from tests.support import compared, refusal, scores, semdec, train


@pytest.fixture(scope="module")
def hearing(listener):
    return library.load(listener, trust_remote_code=True)


def solutions(answers):
    return [answer.solution for answer in answers]


def test_a_model_hears_paths_and_arrays_of_any_rate(hearing, recordings):
    arrays = [(tone(pitch, 0.3, rate), rate) for pitch, rate in zip(PITCHES.values(), (8000, 44100, RATE), strict=True)]
    assert solutions(hearing.generate([*arrays, recordings / "0.wav"], batch_size=3)) == [*PITCHES, "low"]
    assert solutions(hearing.generate(arrays[1]) + hearing.generate(str(recordings / "2.wav"))) == ["mid", "high"]
    assert "".join(hearing.stream(arrays[0])) == "low"


def test_it_hears_the_same_in_bf16(listener, recordings):
    model = library.load(listener, trust_remote_code=True, precision="bf16")
    assert solutions(model.generate([recordings / "0.wav", recordings / "1.wav"])) == ["low", "mid"]


def test_a_model_sees_paths_images_and_arrays(viewer, pictures):
    model, file = library.load(viewer, trust_remote_code=True), pictures / "blue/0.png"
    given = [picture("red", 50), np.asarray(picture("green", 51)), file, Image.open(file)]
    assert solutions(model.generate(given)) == [*COLOURS, "blue"]
    assert solutions(model.generate(given[0]) + model.generate(given[1])) == ["red", "green"]
    assert (model.embed_problems(given[:3]) @ model.embed_solutions(list(COLOURS)).T).argmax(1).tolist() == [0, 1, 2]


def test_features_and_scores_are_those_of_the_shards(hearing, listener, recordings, capsys):
    stored = read_split(listener.parent / "shards", "val")
    files, texts = ([sample["text.json"][key] for sample in stored] for key in ("file", "solution"))
    a, b = hearing.encode(files := [recordings / file for file in files])
    np.testing.assert_allclose(torch.cat(b), np.concatenate([sample["b.npy"] for sample in stored]), atol=3e-3)
    found = scores(capsys, listener)
    assert -sum(hearing.score(files, texts)) == pytest.approx(found["nll"] * found["tokens"], rel=0.02, abs=1e-3)
    assert hearing.decode(a, b, temperature=3, seed=1) == hearing.generate(files, temperature=3, seed=1)


def test_the_order_of_frames_matters(hearing, recordings):
    a, (b,) = hearing.encode(recordings / "1.wav")
    forwards, backwards = (hearing.score_features(["high"], a, [x])[0] for x in (b, b.flip(0)))
    assert abs(forwards - backwards) > 1e-3


UNTRAINED = {"train.steps": 1, "train.lr": 0, "train.batch_size": 2}
SHORT_CLIP = tone(300, 0.2), RATE


@pytest.fixture(scope="module")
def looper(built, tmp_path_factory):
    """An untrained run on clips of 1.6 seconds, whose answers never end. Its shards lie beside it."""
    folder = tmp_path_factory.mktemp("looper")
    rows = [{"audio": (tone(300, 1.6), RATE), "text": text} for text in ("fox", " ".join(["fox"] * 19))]
    settings = {"encoder": built.model("whisper"), "vocabulary": built.vocabulary, "trust_remote_code": True}
    library.build(rows, out=folder / "shards", val=[{"audio": SHORT_CLIP, "text": "fox"}], **settings)
    return train(folder / "shards", folder / "run", UNTRAINED)


def longest_target(run):
    return max(len(sample["target.npy"]) for sample in read_split(run.parent / "shards", "train"))


def assert_short_clip_is_cut_at(run, limit):
    model = library.load(run, trust_remote_code=True)
    (default,), (same,), (longer,) = (model.generate(SHORT_CLIP, max_new_tokens=n) for n in (None, limit, limit + 1))
    assert longer.log_probability < same.log_probability == default.log_probability


def test_a_short_clip_may_have_an_answer_half_as_long_again_as_any_in_training(looper):
    assert_short_clip_is_cut_at(looper, math.ceil(1.5 * longest_target(looper)))


def test_a_run_allows_the_answers_of_the_run_that_it_starts_from(looper, tmp_path):
    rows = [{"audio": (tone(pitch), RATE), "text": "fox"} for pitch in (400, 500)]
    library.build(rows, out=tmp_path / "shards", like=looper, val_fraction=0, trust_remote_code=True)
    run = train(tmp_path / "shards", tmp_path / "run", UNTRAINED, {"init_from": looper})
    assert_short_clip_is_cut_at(run, math.ceil(1.5 * longest_target(looper)))


@pytest.mark.parametrize(("is_measured", "frames"), [(True, 100), (False, 10)])
def test_a_chosen_pace_counts_the_clip_and_a_measured_one_the_longest_clip(looper, tmp_path, is_measured, frames):
    """A model whose run measured its pace has no `longest_target`."""
    run = shutil.copytree(looper, tmp_path / "run")
    stored = json.loads((run / "model/config.json").read_text())
    stored["config"]["model"]["pace"] = 0.5
    if is_measured:
        del stored["config"]["model"]["longest_target"]
    (run / "model/config.json").write_text(json.dumps(stored))
    assert_short_clip_is_cut_at(run, 8 + frames // 2)


def test_eval_and_compare_take_a_limit(looper, tmp_path):
    (answer,) = library.load(looper, trust_remote_code=True).generate(SHORT_CLIP, max_new_tokens=3)
    semdec("eval", looper, "--max_new_tokens=3", "--samples", tmp_path / "samples.jsonl")
    assert json.loads((tmp_path / "samples.jsonl").read_text())["generated"]["solution"] == answer.solution
    (compared_run,) = library.compare(looper, max_new_tokens=3)
    assert compared_run["cer"] == library.evaluate(looper, max_new_tokens=3)["cer"] == jiwer.cer("fox", answer.solution)


def test_what_a_model_cannot_hear_is_refused(hearing, pictures):
    for problem, cause in (
        ((tone(440, 2.1), RATE), "lasts 2.1 seconds, and this model hears at most 2"),
        (tone(440), "no rate"),
        ("Hello there", "no file 'Hello there'"),
        (pictures / "red/0.png", "cannot read problem 1"),
        ([None], "problem 1 is empty"),
    ):
        with pytest.raises(library.SemdecError, match=cause):
            hearing.generate(problem)


def test_the_command_answers_files_lists_tables_and_folders(listener, brief_run, recordings, tmp_path, capsys):
    def printed(*args):
        capsys.readouterr()
        semdec("generate", listener, *args, "--trust_remote_code", "--json")
        return [(line["problem"], line["solution"]) for line in map(json.loads, capsys.readouterr().out.splitlines())]

    soundfile.write(clip := tmp_path / "clip.flac", tone(900), RATE)
    (tmp_path / "list.txt").write_text("clip.flac\n")
    assert printed(clip) == printed("--file", tmp_path / "*.flac") == [(str(clip), "mid")]
    assert printed("--file", tmp_path / "list.txt") == printed("--file", tmp_path) == [("clip.flac", "mid")]
    assert printed("--file", recordings)[:2] == [("0.wav", "low"), ("1.wav", "mid")]
    assert "does not read" in refusal(capsys, semdec, "generate", brief_run, "--file", clip, "--trust_remote_code")


def failed_generate(capsys, *args):
    """Run `semdec generate --json`, which must fail. Return the lines that it prints, and its errors."""
    capsys.readouterr()
    with pytest.raises(SystemExit, match="1"):
        semdec("generate", *args, "--trust_remote_code", "--json")
    printed = capsys.readouterr()
    return list(map(json.loads, printed.out.splitlines())), printed.err


@pytest.mark.parametrize("source", ["list.txt", "table.csv", "*.wav", "."])
def test_each_bad_file_gets_an_error_in_its_place_and_the_others_their_answers(listener, tmp_path, source, capsys):
    for name, pitch, seconds in (("a", 300, 0.3), ("c", 900, 2.5), ("e", 2700, 0.4)):
        soundfile.write(tmp_path / f"{name}.wav", tone(pitch, seconds), RATE)
    (tmp_path / "b.wav").write_text("damaged")
    picture("red").save(tmp_path / "d.wav", "PNG")
    expected = {"a.wav": "low", "b.wav": None, "c.wav": None, "d.wav": None, "e.wav": "high"}
    if source.endswith((".txt", ".csv")):
        expected["missing.wav"] = None
        (tmp_path / source).write_text("file_name\n" * source.endswith(".csv") + "\n".join(expected))

    lines, errors = failed_generate(capsys, listener, "--file", tmp_path / source, "--batch_size=2")
    assert [(Path(line["problem"]).name, line.get("solution")) for line in lines] == list(expected.items())
    for name, line in zip(expected, lines, strict=True):
        assert (name in line.get("error", "")) == (name in errors) == (expected[name] is None)


def test_a_picture_that_fails_while_it_is_encoded_changes_no_other_answer(viewer, pictures, tmp_path, capsys):
    (cut := tmp_path / "cut.png").write_bytes((pictures / "red/0.png").read_bytes()[:500])
    files, flags = [pictures / "red/1.png", pictures / "blue/1.png"], ("--temperature=3", "--seed=1", "--num_answers=2")
    lines, _ = failed_generate(capsys, viewer, files[0], cut, files[1], files[0], *flags)
    alone = library.load(viewer, trust_remote_code=True).generate(
        [*files, files[0]], temperature=3, seed=1, num_answers=2
    )
    assert [line.get("solution") for line in lines] == [*solutions(alone[:2]), None, *solutions(alone[2:])]


def test_a_terminal_gets_the_answers_after_a_bad_file(listener, recordings, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    with pytest.raises(SystemExit, match="1"):
        semdec("generate", listener, "missing.wav", recordings / "1.wav", "--trust_remote_code")
    printed = capsys.readouterr()
    assert printed.out.endswith("1.wav\nmid\n\n")
    assert "no file 'missing.wav'" in printed.err


def test_an_error_that_no_single_file_causes_stops_the_command(listener, recordings, capsys, monkeypatch):
    def encode_only_one(self, problems, encode=MediaEncoder.encode):
        if len(problems) > 1:
            raise library.SemdecError("the batch is too large.", "Lower it.")
        return encode(self, problems)

    monkeypatch.setattr(MediaEncoder, "encode", encode_only_one)
    lines, errors = failed_generate(capsys, listener, recordings / "0.wav", recordings / "1.wav")
    assert (lines, errors.count("too large")) == ([], 1)


def test_eval_and_compare_lead_with_jiwers_error_rate_on_each_runs_own_test_set(
    built, listener, recordings, tmp_path, capsys
):
    test = shutil.copytree(recordings, tmp_path / "test")
    (table := test / "metadata.csv").write_text(table.read_text().replace("mid,", "so mid,").replace("low,", "Low.,"))
    data = built(test, tmp_path / "data", "whisper", "--like", listener, "--val_fraction=1")
    capsys.readouterr()
    semdec("eval", listener, "--data", data, "--samples", samples := tmp_path / "samples.jsonl")
    lines = list(map(json.loads, samples.read_text().splitlines()))
    assert [line["problem"] for line in lines[:2]] == ["0.wav", "1.wav"]
    wer = jiwer.wer([line["solution"] for line in lines], [line["generated"]["solution"] for line in lines])
    first, second = (line.split() for line in capsys.readouterr().out.splitlines()[1:3])
    assert (first[:2], second[:3]) == (["WER", f"{wer:.1%}"], ["normalized", "WER", "25.0%"])

    flags = "--columns.solution=transcription", "--columns.group=speaker"
    other = built(recordings, tmp_path / "shards", "wav2vec2", *flags)
    semdec("train", "--config", listener / "config.yaml", "--data", other, "--out", tmp_path / "run", "--train.steps=1")
    its_data = built(test, tmp_path / "its", "wav2vec2", "--like", other, "--val_fraction=1")
    sets = "--data", data, "--data", its_data, "--out", tmp_path / "report.html"
    columns, _ = compared(capsys, listener, tmp_path / "run", *sets)
    assert list(columns)[:3] == ["arm", "WER", "WER against the first"]
    assert columns["WER"][0].startswith(f"{wer:.1%}")
    assert columns["arm"][1].startswith("encoder=wav2vec2")


def test_one_open_file_is_one_problem(recordings):
    with (recordings / "0.wav").open("rb") as file:
        (row,) = as_media_rows(file, "audio")
    assert row.media.seconds == 0.2


def test_an_export_has_only_the_part_of_the_encoder_that_runs(listener, recordings, built, tmp_path, capsys):
    capsys.readouterr()
    semdec("export", listener, tmp_path / "out", "--trust_remote_code")
    assert " of encoder, " in capsys.readouterr().out
    whole, trimmed = (
        load_file(folder / "model.safetensors") for folder in (built.model("whisper"), tmp_path / "out/encoder")
    )
    assert {name for name in whole if name.startswith("encoder.")} <= trimmed.keys()
    assert "decoder.embed_tokens.weight" in whole.keys() - trimmed.keys()
    exported, original = (library.load(folder, trust_remote_code=True) for folder in (tmp_path / "out", listener))
    assert exported._contexts.encoder.record.find_pretrained().name == str(tmp_path / "out/encoder")
    assert exported.score(recordings / "0.wav", "low") == original.score(recordings / "0.wav", "low")


def test_a_classifiers_card_has_its_score_and_its_table_a_probability(viewer, pictures, tmp_path, capsys):
    assert "Its answers have ROUGE-L 100.0%" in (viewer / "model/README.md").read_text()
    (tmp_path / "labels.txt").write_text("red\nblue\n")
    capsys.readouterr()
    semdec("generate", viewer, "--file", pictures, "--choices", tmp_path / "labels.txt", "--csv", "--trust_remote_code")
    table = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert len(table) == 18
    assert all(row["solution"] in row["problem"] for row in table if "green" not in row["problem"])
    assert {row["solution"] for row in table} == {"red", "blue"}
