"""Recordings that are far longer than the training clips: their pieces, their word times and their subtitles."""

import json
import re
from itertools import pairwise

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from semdec import SemdecError
from semdec.cli.subtitles import subtitle_cues
from semdec.inference import loaded_model
from semdec.inference.ctc.words import Word
from semdec.inference.long_recordings import Letter, cut_at_pauses
from semdec.inference.steady_sound import is_steady
from semdec.inputs import media, sound
from tests.ctc.made_up import NOTE_SECONDS, NOTES, REST_SECONDS, melody, sentences
from tests.media.made_up import RATE, Builder, tone, write_recordings, write_table
from tests.support import refusal, scores, semdec, train

TEXTS = sentences(12, list(NOTES), seed=1)


@pytest.fixture(scope="module")
def concert(tmp_path_factory):
    """A file of melodies with pauses between them, and the time at which each of its notes starts."""
    parts, starts, elapsed = [], [], 0
    for number, text in enumerate(TEXTS):
        starts += [elapsed + REST_SECONDS + at * (NOTE_SECONDS + REST_SECONDS) for at in range(len(text.split()))]
        parts += [melody(text, number), 1e-3 * np.random.RandomState(number).randn(RATE * (1 + number % 3))]
        elapsed += (len(parts[-2]) + len(parts[-1])) / RATE
    path = tmp_path_factory.mktemp("concert") / "concert.wav"
    soundfile.write(path, np.concatenate(parts), RATE)
    return path, starts


def generated(capsys, *args):
    capsys.readouterr()
    semdec("generate", *args, "--trust_remote_code")
    return capsys.readouterr().out


def test_every_word_is_found_at_its_time(musician_model, concert):
    path, starts = concert
    (answer,) = musician_model.generate(path)
    assert answer.solution == " ".join(TEXTS)
    assert [word.text for word in answer.words] == answer.solution.split()
    for word, start in zip(answer.words, starts, strict=True):
        assert start - REST_SECONDS <= word.start < word.end <= start + 2 * NOTE_SECONDS


def test_batches_streams_and_samples_in_memory_give_the_same_text(musician_model, concert, melodies):
    path, _ = concert
    first, long, last = musician_model.generate(
        [melodies / "0.wav", soundfile.read(path), melodies / "1.wav"], batch_size=3
    )
    assert [first, last] == musician_model.generate([melodies / "0.wav", melodies / "1.wav"])
    pieces = list(musician_model.stream(path))
    assert len(pieces) > 8
    assert "".join(pieces) == long.solution == " ".join(TEXTS)


def test_no_limit_on_whole_files_applies_and_none_is_decoded_whole(musician_model, concert, monkeypatch):
    monkeypatch.setattr(sound, "MAX_SECONDS", 3)
    monkeypatch.setattr(media, "_MAX_FILE_BYTES", 1000)
    monkeypatch.delattr(sound, "decode_file")
    assert musician_model.generate(concert[0])[0].solution == " ".join(TEXTS)


def test_a_long_silence_has_no_words(musician_model):
    (answer,) = musician_model.generate((1e-3 * np.random.RandomState(0).randn(9 * RATE), RATE))
    assert (answer.solution, answer.words, answer.finished) == ("", (), True)


def test_a_segments_times_count_from_the_start_of_its_recording(musician, musician_model, concert, capsys):
    path, starts = concert
    write_table(path.parent, [("file_name", "start", "end"), (path.name, starts[4] - 0.5, starts[-1] + 0.7)])
    words = json.loads(generated(capsys, musician, "--file", path.parent / "metadata.csv", "--json"))["words"]
    assert [word["start"] for word in words] == pytest.approx(starts[4:], abs=NOTE_SECONDS)


def test_the_command_prints_a_line_for_each_piece_or_subtitles(musician, concert, capsys):
    lines = generated(capsys, musician, concert[0]).splitlines()
    assert len(lines) > 8
    assert " ".join(lines) == " ".join(TEXTS)
    cues = re.findall(
        r"(\d+)\n00:00:\d\d,\d{3} --> 00:00:\d\d,\d{3}\n(.+)\n\n", generated(capsys, musician, concert[0], "--srt")
    )
    assert [int(number) for number, _ in cues] == list(range(1, len(cues) + 1))
    assert " ".join(text for _, text in cues) == " ".join(TEXTS)


def test_what_a_long_recording_or_subtitles_cannot_have_is_refused(musician, musician_model, speller, concert, capsys):
    path, _ = concert
    with pytest.raises(SemdecError, match="one whole answer"):
        musician_model.generate(path, beams=2, num_answers=2)
    assert "one recording" in refusal(capsys, semdec, "generate", musician, path, path, "--srt")
    assert "one of them" in refusal(capsys, semdec, "generate", musician, path, "--srt", "--json")
    assert "needs word times" in refusal(capsys, semdec, "generate", speller, path, "--srt", "--trust_remote_code")


@pytest.mark.parametrize("seconds", [0.6, 3, 30])
def test_silence_noise_and_hum_are_steady_and_a_faint_word_in_them_is_not(seconds):
    white = np.random.RandomState(0).randn(round(seconds * RATE))
    spectrum = np.fft.rfft(white)
    pink = np.fft.irfft(spectrum / np.sqrt(1 + np.arange(len(spectrum))))
    for background in (0 * white, white / 10, pink / pink.std() / 10, tone(50, seconds), tone(1000, seconds)):
        assert is_steady(background, RATE)
        background[4000:7200] += tone(700, 0.2) / 3
        assert not is_steady(background, RATE)


def test_the_noise_gate_empties_an_answer_whatever_the_head_hears(musician_model, monkeypatch):
    clip = melody("do re", padding=(4000, 4000)), RATE
    assert musician_model.generate(clip)[0].solution == "do re"
    monkeypatch.setattr(loaded_model, "is_steady", lambda *_: True)
    (answer,) = musician_model.generate(clip)
    assert (answer.solution, answer.log_probability) == ("", pytest.approx(musician_model.score(clip, "")[0]))


def test_labels_get_no_noise_gate(encoder, tmp_path):
    shards = Builder(tmp_path, encoder)(write_recordings(tmp_path / "tones"), tmp_path / "shards", "whisper")
    run = train(shards, tmp_path / "run", {"train.ctc_weight": "auto", "train.steps": 1})
    assert "noise_gate: false" in (run / "config.yaml").read_text()


@given(st.lists(st.tuples(st.floats(0.01, 3), st.booleans()), max_size=40), st.floats(0.3, 9))
def test_pieces_hold_every_letter_once_and_keep_to_their_limit(gaps, max_seconds):
    times = np.cumsum([gap for gap, _ in gaps]).tolist()
    duration = max(times, default=0) + 0.01
    letters = [Letter(time, follows_space) for time, (_, follows_space) in zip(times, gaps, strict=True)]
    pieces = list(cut_at_pauses(letters, duration, max_seconds))
    assert all(0 <= start < end <= min(duration, start + max_seconds + 1e-9) for start, end in pieces)
    assert all(before[1] <= after[0] for before, after in pairwise(pieces))
    assert all(sum(start < time < end for start, end in pieces) == 1 for time in times)


def test_speech_with_no_pause_is_cut_between_words():
    letters = [Letter(1 + index / 10, follows_space=index % 7 == 0) for index in range(70)]
    pieces = list(cut_at_pauses(letters, 9, 3))
    assert [sum(start < letter.time < end for letter in letters) % 7 for start, end in pieces] == [0] * len(pieces)


def test_a_cue_ends_with_a_sentence_at_a_pause_or_when_it_is_full():
    words = [
        Word("Yes.", 0, 0.25, 1),
        Word("So", 0.5, 0.6, 1),
        Word("日", 3661.5, 3661.6, 1),
        Word("本", 3661.6, 3662, 1),
    ]
    assert list(subtitle_cues(words)) == [
        "1\n00:00:00,000 --> 00:00:00,500\nYes.\n\n",
        "2\n00:00:00,500 --> 00:00:01,100\nSo\n\n",
        "3\n01:01:01,500 --> 01:01:02,000\n日本\n\n",
    ]
    cues = [cue.splitlines()[2:-1] for cue in subtitle_cues(Word("word", at / 9, at / 9 + 0.1, 1) for at in range(99))]
    assert all(len(lines) <= 2 and max(map(len, lines)) <= 42 for lines in cues)
    assert sum(line.count("word") for lines in cues for line in lines) == 99


def test_eval_resamples_whole_groups(musician, capsys):
    assert scores(capsys, musician)["resampled_groups"] == 6
