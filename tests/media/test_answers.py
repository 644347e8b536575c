"""Using and scoring a model of sound or pictures."""

import json
import shutil

import jiwer
import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import semdec as library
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


def test_an_answer_that_never_ends_is_as_long_as_its_own_clip_allows(built, tmp_path):
    texts = {0.2: "fox", 1.6: " ".join(["fox"] * 19)}
    rows = [{"audio": (tone(300, seconds), RATE), "text": text} for seconds, text in texts.items()]
    settings = {"encoder": built.model("whisper"), "vocabulary": built.vocabulary, "trust_remote_code": True}
    library.build(rows, out=tmp_path / "shards", val_fraction=0, **settings)
    longest = max(len(sample["target.npy"]) for sample in read_split(tmp_path / "shards", "train"))
    run = train(tmp_path / "shards", tmp_path / "run", {"train.steps": 1, "train.lr": 0, "train.batch_size": 2})
    model, clips = library.load(run, trust_remote_code=True), [row["audio"] for row in rows]
    short, long = 8 + int((1.5 * longest - 8) / 8), int(1.5 * longest)
    alone = [model.generate(clip, max_new_tokens=n)[0] for clip, n in zip(clips, (short, long), strict=True)]
    assert model.generate(clips) == alone
    assert not any(answer.finished for answer in alone)
    assert len(str(model.generate(clips[0], max_new_tokens=long)[0])) > len(str(alone[0]))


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
