"""Corpora of recordings and pictures are read as they are distributed, or refused with a remedy that works."""

import io
import json
import tarfile

import pyarrow
import pyarrow.parquet
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from semdec import SemdecError
from semdec.inputs.columns import Columns
from semdec.inputs.in_memory import InMemoryInput
from semdec.inputs.problem_files import read_problems
from tests.inputs.trees import content_of, write_tree
from tests.media.made_up import RATE, tone
from tests.support import read_corpus, read_rows


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pairs(*sources, **flags):
    """Return each row that would be trained on as "FILE=TEXT", or as "FILE@START-END=TEXT"."""
    rows, _ = read_corpus(*sources, val_fraction=0, **flags)
    times = ("@{}-{}".format(*row.media.segment) if row.media.segment else "" for _, row in rows)
    return [f"{content_of(row)}{time}={row.text.solution}" for (_, row), time in zip(rows, times, strict=True)]


COCO_IMAGES = [{"id": 7, "file_name": "7.jpg"}, {"id": 8, "file_name": "8.jpg"}]
COCO = {"info": {}, "licenses": [{"id": 1}], "images": COCO_IMAGES}
CORPORA = {
    "Kaldi": (
        {
            "media": "wav/s1/a.wav wav/s2/a.wav",
            "data/all/text": "u1\tone two\n\nu2 three\n",
            "data/all/wav.scp": "u2 wav/s2/a.wav\nu1 $HERE/wav/s1/a.wav\n",
            "data/all/utt2dur": "u1 0.4\nu2 0.5",
            "scores.json": {"u1": {"text": "other"}},
            "lexicon.txt": "a AH0\nbe B IY\nsee S IY",
        },
        ["wav/s1/a.wav=one two", "wav/s2/a.wav=three"],
        ["data/all", "data/all/text"],
    ),
    "Kaldi's segments": (
        {"media": "a.wav", "text": "u1 one\nu2 two", "wav.scp": "r a.wav", "segments": "u1 r 0 1.5\nu2 r 1.5 -1"},
        ["a.wav@0.0-1.5=one", "a.wav@1.5-None=two"],
        ["text"],
    ),
    "LibriSpeech": (
        {
            "media": "1/2/1-2-0.flac 3/4/3-4-0.flac",
            "1/2/1-2.trans.txt": "1-2-0 ONE TWO",
            "3/4/3-4.trans.txt": "3-4-0 A | B",
            "SPEAKERS.TXT": "; ID | SEX\n1 | F\n3 | M",
        },
        ["1/2/1-2-0.flac=ONE TWO", "3/4/3-4-0.flac=A | B"],
        ["**/*.trans.txt"],
    ),
    "Multilingual LibriSpeech": (
        {"media": "audio/1/1_0.flac", "transcripts.txt": "1_0\tuno", "segments.txt": "1_0\thttp://a/b\t1.0\t2.0"},
        ["audio/1/1_0.flac=uno"],
        ["transcripts.txt"],
    ),
    "Common Voice": (
        {
            "media": "clips/1.mp3 clips/2.mp3 clips/3.mp3 clips/4.mp3",
            "train.tsv": 'client_id\tpath\tsentence\nc\t1.mp3\t"Go," she said',
            "test.tsv": "client_id\tpath\tsentence\nd\t2.mp3\ttwo",
            "validated.tsv": 'client_id\tpath\tsentence\nc\t1.mp3\t"Go," she said\nd\t2.mp3\ttwo',
            "invalidated.tsv": "client_id\tpath\tsentence\nc\t3.mp3\twrong",
            "other.tsv": "client_id\tpath\tsentence\nc\t4.mp3\tunchecked",
            "clip_durations.tsv": "clip\tduration[ms]\n1.mp3\t400\n3.mp3\t300",
            "reported.tsv": "sentence\treason\nwrong\tspelling",
        },
        ['clips/1.mp3="Go," she said'],
        ["train.tsv", "validated.tsv"],
    ),
    "LJSpeech": (
        {"media": "wavs/L-1.wav wavs/L-2.wav", "metadata.csv": 'L-1|"No. 1, he|"Number one, he\nL-2|2 it|two it\n'},
        ['wavs/L-1.wav="Number one, he', "wavs/L-2.wav=two it"],
        ["metadata.csv"],
    ),
    "bars as a spreadsheet saves them": (
        {"media": "u1.wav u2.wav", "all.csv": 'My clips\r\nu1|"Say ""one"""|\r\n||\r\nu2|two|\r\n'},
        ['u1.wav=Say "one"', "u2.wav=two"],
        ["all.csv"],
    ),
    "bars and a header": (
        {"media": "wavs/1.wav", "list.csv": 'audio_file|text|speaker_name\nwavs/1.wav|"One," he said|ann'},
        ['wavs/1.wav="One," he said'],
        ["list.csv"],
    ),
    "VCTK": (
        {
            "media": "wav/p1/1_mic1.flac wav/p1/1_mic2.flac wav/p2/1_mic1.flac wav/p3/9_mic1.flac",
            "txt/p1/1.txt": "one\n",
            "txt/p2/1.txt": "two\r\n",
            "speaker-info.txt": "ID AGE\np1 23",
        },
        ["wav/p1/1_mic1.flac=one", "wav/p2/1_mic1.flac=two"],
        [],
    ),
    "OCRopus": (
        {"media": "a.bin.png a.nrm.png b.bin.png plots/c.png", "a.gt.txt": "one", "b.gt.txt": "two", "x.csv": "1\t2"},
        ["a.bin.png=one", "b.bin.png=two"],
        ["*.gt.txt", "*.bin.png"],
    ),
    "a text beside each clip of each speaker": (
        {"media": "ann/1.wav bob/1.wav", "ann/1.lab": "one", "bob/1.wav.txt": "two"},
        ["ann/1.wav=one", "bob/1.wav=two"],
        [],
    ),
    "COCO": (
        {
            "media": "train2017/7.jpg train2017/8.jpg test2017/9.jpg",
            "annotations/captions_train2017.json": COCO
            | {"annotations": [{"image_id": 8, "caption": "A"}, {"image_id": 7, "caption": "B"}]},
            "annotations/instances_train2017.json": COCO | {"annotations": [{"bbox": [1]}], "categories": []},
        },
        ["train2017/8.jpg=A", "train2017/7.jpg=B"],
        [],
    ),
    "Flickr8k": (
        {
            "media": "Dataset/1_a.jpg Dataset/2_b.jpg",
            "text/Flickr8k.token.txt": "1_a.jpg#0\tDogs run .\n1_a.jpg#1\tA dog\n2_b.jpg#0\tA cat\n3.jpg.1#0\tGone",
            "text/Flickr8k.lemma.token.txt": "1_a.jpg#0\tDog run .\n2_b.jpg#0\tA cat",
            "text/ExpertAnnotations.txt": "1_a.jpg\t2_b.jpg#0\t1\t1\t1",
            "text/Flickr_8k.trainImages.txt": "1_a.jpg",
            "text/Flickr_8k.testImages.txt": "2_b.jpg",
        },
        ["Dataset/1_a.jpg=Dogs run .", "Dataset/1_a.jpg=A dog"],
        [],
    ),
    "Flickr8k with a header": (
        {"media": "Images/1.jpg", "captions.txt": 'My pictures\nimage,caption\n1.jpg,"A dog, running"'},
        ["Images/1.jpg=A dog, running"],
        ["captions.txt"],
    ),
    "NeMo": (
        {
            "media": "audio/talk.wav",
            "manifest.json": [
                {"audio_filepath": "/elsewhere/audio/talk.wav", "duration": 0.5, "text": "one"},
                {"audio_filepath": "/elsewhere/audio/talk.wav", "offset": 0.5, "duration": 2, "text": "two"},
            ],
        },
        ["audio/talk.wav@0.0-0.5=one", "audio/talk.wav@0.5-2.5=two"],
        ["manifest.json"],
    ),
    "SpeechBrain": (
        {"media": "a.wav", "all.csv": "ID,duration,wav,start,stop,wrd\nu,1,$data_root/a.wav,1,2,one"},
        ["a.wav@1.0-2.0=one"],
        ["all.csv"],
    ),
    "SpeechBrain's JSON": (
        {"media": "a.wav", "all.json": {"u": {"wav": "{data_root}/a.wav", "length": 1, "words": "one"}}},
        ["a.wav=one"],
        ["all.json"],
    ),
    "DCASE": (
        {"media": "a.wav", "all.tsv": "filename\tonset\toffset\tlabel\na.wav\t1\t2.5\tdog"},
        ["a.wav@1.0-2.5=dog"],
        [],
    ),
    "a speaker with no sound": (
        {"media": "wav/a/1.wav wav/a/2.wav", "txt/a/2.txt": "two", "txt/b/1.txt": "gone"},
        ["wav/a/2.wav=two"],
        ["**/*.txt"],
    ),
    "a competition": (
        {"media": "train/a/1.png train/b/2.png test/3.png", "sample_submission.csv": "file,label\n3.png,a"},
        ["train/a/1.png=a", "train/b/2.png=b"],
        [],
    ),
    "a table with the name of a note": (
        {"media": "a/1.png b/2.png", "license_plates.csv": "path,text\na/1.png,AB\nb/2.png,CD"},
        ["a/1.png=AB", "b/2.png=CD"],
        [],
    ),
    "a duration alone": ({"media": "a.wav", "a.csv": "path;duration;text\na.wav;0,4;one"}, ["a.wav=one"], []),
    "Clotho": (
        {"media": "dev/a.wav", "all.csv": "file_name,caption_1,caption_2,caption_3\na.wav,One,,Two"},
        ["dev/a.wav=One", "dev/a.wav=Two"],
        [],
    ),
    "other spellings of a path": (
        {
            "media": "clips/a.wav cafe\u0301.wav \u00e9t\u00e9.wav b.flac",
            "metadata.csv": "audio,text\nclips\\a.wav,1\ncaf\u00e9.wav,2\ne\u0301te\u0301.wav,3\nb.wav,4",
        },
        ["clips/a.wav=1", "cafe\u0301.wav=2", "\u00e9t\u00e9.wav=3", "b.flac=4"],
        ["metadata.csv"],
    ),
    "a table beside small files": (
        {"media": "a.png b.png", "metadata.csv": "file_name,x\na.png,one", "a.txt": "old", "b.txt": "old"},
        ["a.png=one"],
        [],
    ),
    "labels": (
        {"media": "bus/1.png train/2.png test_tube/3.png", "README.txt": "Vehicles", "bus/._1.png": "macOS"},
        ["bus/1.png=bus", "test_tube/3.png=test_tube", "train/2.png=train"],
        ["*/*.png"],
    ),
    "labels in splits": (
        {"media": "seg_train/cat/1.png seg_train/dog/2.png seg_test/cat/3.png seg_pred/seg_pred/4.png test/5.png"},
        ["seg_train/cat/1.png=cat", "seg_train/dog/2.png=dog"],
        ["seg_train"],
    ),
    "Speech Commands": (
        {"media": "no/a.wav no/b.wav up/a.wav up/b.wav", "testing_list.txt": "no/a.wav\nup/b.wav"},
        ["no/b.wav=no", "up/a.wav=up"],
        [],
    ),
}


@pytest.mark.parametrize("name", CORPORA)
def test_a_corpus_gives_each_file_its_text_with_no_flag(tmp_path, name):
    tree, expected, other_sources = CORPORA[name]
    folder = write_tree(tmp_path / "corpus", tree)
    for source in ("corpus", folder, *(f"corpus/{source}" for source in other_sources)):
        assert pairs(source) == expected, source


TWO = {"media": "ann/1.wav bob/2.wav"}
REFUSALS = {
    "unknown texts": (TWO | {"ann/1.TextGrid": "x"}, "1.TextGrid could hold", {"solution": "label"}, "ann/1.wav=ann"),
    "unknown lines": (TWO | {"etc/txt.done.data": '( 1 "one" )'}, "could hold", None, None),
    "a stray text": (
        {"media": "a/1.png a/2.png b/3.png", "a/1.txt": "x"},
        "2 files .* no text",
        "a/*.txt",
        "a/1.png=x",
    ),
    "one label": ({"media": "images/1.png images/2.png"}, "label 'images'", None, None),
    "a loose file": ({"media": "1.png a/2.png b/3.png"}, "in no label's folder", None, None),
    "splits and no labels": ({"media": "train/1.png test/2.png extra/3.png"}, "named for splits", None, None),
    "two texts": ({"media": "1.wav", "1.raw.txt": "1", "1.norm.txt": "one"}, "two texts", "*.norm.txt", "1.wav=one"),
    "two lists": ({"media": "u1.wav", "a.txt": "u1 one", "b.txt": "u1 W AH N"}, "both have", "a.txt", "u1.wav=one"),
    "two files": ({"media": "1.wav 1.mp3", "1.txt": "one"}, "could be", "*.mp3", "1.mp3=one"),
    "two folders": ({"media": "a/1.wav b/1.wav", "x.csv": "path,text\n1.wav,one"}, "could be", None, None),
    "times": ({"media": "1.wav", "1.txt": "0 467 She"}, "may be times", {"solution": "text"}, "1.wav=0 467 She"),
    "a speaker last": ({"media": "u1.wav", "a.txt": "u1|one two|7"}, "'7', may be no text", None, None),
    "boxes": ({"media": "u1.png", "a.txt": "u1 ok 154 19 408 746 A|MOVE"}, "a box", None, None),
    "durations": (TWO | {"a.txt": "1 1.25\n2 0.5"}, "may be times", {"solution": "label"}, "ann/1.wav=ann"),
    "a missing folder": (
        {"media": "a/1.wav", "x.csv": "path,text\nb/1.wav,two\na/1.wav,one"},
        "should each have a 1.wav",
        None,
        None,
    ),
    "two tables": (
        {"media": "1.wav", "a.csv": "path,text\n1.wav,one", "guesses.csv": "path,text\n1.wav,won"},
        "both have",
        "a.csv",
        "1.wav=one",
    ),
    "a command": ({"text": "u one", "wav.scp": "u sox a.sph -t wav - |"}, "a command", None, None),
    "a broken table": (
        {"media": "a/1.wav b/2.wav", "a/x.csv": "path,text\n1.wav,one", "b/y.csv": "clip,said\n2.wav,two"},
        "y.csv has no column",
        None,
        None,
    ),
    "no texts": ({"media": "1.wav", "a.tsv": "client_id\tpath\nc\t1.wav"}, "no column 'text'", None, None),
    "a column of paths": (
        {"media": "1.wav", "a.jsonl": [{"source": "1.wav", "target": "one"}]},
        "pass --columns.audio source",
        {"audio": "source"},
        "1.wav=one",
    ),
    "ids": ({"media": "7.png", "a.csv": "id,text\n7,one"}, "--columns.image", {"image": "id"}, "7.png=one"),
    "a question": (
        {"media": "1.png", "a.jsonl": [{"image": "1.png", "question": "Q", "text": "A"}]},
        "--columns.image",
        {"problem": ""},
        "1.png=A",
    ),
    "two kinds": (
        {"media": "1.png 1.wav", "a.csv": "audio,image,text\n1.wav,1.png,A"},
        "a second recording or picture",
        {"image": "image"},
        "1.png=A",
    ),
    "other times": ({"media": "1.wav", "a.csv": "path,start_ms,text\n1.wav,5,A"}, "a time", {"start": ""}, "1.wav=A"),
    "a clock": ({"media": "1.wav", "a.csv": "path,start,text\n1.wav,0:05,A"}, "in seconds", {"start": ""}, "1.wav=A"),
    "backwards": ({"media": "1.wav", "a.csv": "path,start,end,text\n1.wav,5,4,A"}, "starts at 5", None, None),
    "paths as texts": (
        {"media": "1.wav", "a.csv": "path,text\n1.wav,1.txt", "1.txt": "A"},
        "of paths",
        "1.txt",
        "1.wav=A",
    ),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_what_the_rules_do_not_cover_is_refused_and_the_remedy_works(tmp_path, name):
    tree, cause, remedy, first_pair = REFUSALS[name]
    write_tree(tmp_path / "corpus", tree)
    with pytest.raises(SemdecError, match=cause):
        pairs("corpus")
    if remedy:
        found = pairs(f"corpus/{remedy}") if isinstance(remedy, str) else pairs("corpus", columns=remedy)
        assert found[0] == first_pair


def test_fields_between_bars_can_be_given_by_number(tmp_path):
    write_tree(tmp_path, {"media": "wavs/u1.wav", "a.txt": 'u1|"One, two|7\n'})
    assert pairs("a.txt", columns={"audio": 1, "solution": 2}) == ['wavs/u1.wav="One, two']


def test_a_duration_alone_must_cover_its_recording(tmp_path):
    soundfile.write("a.wav", tone(440, 3), RATE)
    write_tree(tmp_path, {"a.csv": "path,duration,text\na.wav,2,A\na.wav,3000,A\na.wav,0:03,A\na.wav,1.5,A"})
    *whole, short = read_rows("a.csv")
    assert [row.media.seconds for row in (*whole, read_rows("a.csv", start="")[-1])] == [3] * 4
    with pytest.raises(SemdecError, match="lasts 3 seconds"):
        _ = short.media.seconds


def test_one_list_that_is_not_utf_8_stops_the_build(tmp_path):
    write_tree(tmp_path, {"media": "a/u1.wav a/u2.wav b/u3.wav", "a/all.txt": "u1 one\nu2 two"})
    (tmp_path / "b/all.txt").write_bytes("u3 café".encode("latin-1"))
    with pytest.raises(SemdecError, match="not UTF-8"):
        pairs(".")


def test_root_names_the_folder_of_the_files(tmp_path):
    write_tree(tmp_path, {"media": "sound/a/u1.wav", "txt/a/u1.txt": "one", "lists/x.csv": "path,text\nu1.wav,one"})
    in_memory = InMemoryInput.wrap([{"audio": "u1", "text": "one"}], "rows")
    for source in ("txt", "txt/*/*.txt", "lists/x.csv", in_memory):
        assert pairs(source, root="sound") == ["sound/a/u1.wav=one"]


@pytest.mark.parametrize(
    "tree",
    [
        {"media": "a/2.wav b/1.wav", "x.csv": "path,text\na/1.wav,one"},
        {"media": "a/wavs/2.wav b/wavs/1.wav", "a/x.csv": "path,text\n1.wav,one"},
        {"media": "1.png", "x.csv": "path,text\n1.wav,one"},
        {"media": "train/1.wav", "x.csv": "path,text\ndev/1.wav,one"},
    ],
)
def test_a_missing_file_is_not_replaced_by_another_of_its_name(tmp_path, tree):
    (row,) = read_rows(write_tree(tmp_path, tree))
    with pytest.raises(SemdecError, match="there is no file"):
        _ = row.problem_hash


FOLDERS = st.lists(st.sampled_from(["a", "b", "c"]), max_size=2).map(tuple)


@settings(max_examples=30)
@given(st.sets(st.tuples(FOLDERS, st.sampled_from(["1", "2", "x.y"])), min_size=1, max_size=8), st.booleans())
def test_small_files_are_joined_to_their_own_clips_in_any_tree(tmp_path_factory, clips, is_parallel):
    paths = ["/".join([*folders, stem]) for folders, stem in clips]
    sound, text = ("wav", "txt") if is_parallel else ("all", "all")
    tree = {f"{text}/{path}.txt": f"text of {path}" for path in paths} | {"media": [f"{sound}/{p}.wav" for p in paths]}
    folder = write_tree(tmp_path_factory.mktemp("tree"), tree)
    assert sorted(pairs(folder)) == sorted(f"{sound}/{path}.wav=text of {path}" for path in paths)


def test_texts_and_files_with_no_partner_are_counted_and_a_flag_keeps_silence(tmp_path):
    write_tree(tmp_path, {"media": "u1.wav u2.wav u3.wav", "a.txt": "u1 one\nu2\nu3 three\nu4 four"})
    assert read_corpus(".")[1] == {"skipped": 2, "no_text": 1, "no_file": 1}
    assert pairs(".", keep_empty=True) == ["u1.wav=one", "u2.wav=", "u3.wav=three"]


@pytest.mark.parametrize("flag", ["keep", "group"])
def test_a_kept_column_is_still_the_text(tmp_path, flag):
    write_tree(tmp_path, {"media": "1.wav 2.wav", "a.csv": "file_name,text,speaker\n1.wav,one,ann\n2.wav,two,bob"})
    assert pairs(".", columns={flag: "text"}) == ["1.wav=one", "2.wav=two"]


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content.encode()))
    return path


def test_a_tar_gives_its_samples_in_any_order_of_members_and_only_if_it_is_whole(tmp_path):
    members = {"a/1.jpg": "a1", "./b/1.jpg": "b1", "b/1.json": '{"caption": "two", "image": "x"}', "a/1.txt": "one"}
    tar = write_tar(tmp_path / "0.tar", members)
    write_tree(tmp_path, {"0_stats.json": {"count": 2}})
    assert pairs(tar) == pairs(".") == pairs("*.tar") == ["a1=one", "b1=two"]
    tar.write_bytes(tar.read_bytes()[: 6 * tarfile.BLOCKSIZE])
    with pytest.raises(SemdecError, match="cut short"):
        pairs(tar)


TURNS = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]


@pytest.mark.parametrize(
    ("record", "flags"),
    [
        ({"conversations": TURNS, "image": "1.png"}, {}),
        ({"conversations": TURNS, "images": ["a/1.png"]}, {}),
        ({"prompt": "Q", "completion": "A", "audio_path": "1.wav"}, {}),
        ({"q": "Q", "a": "A", "image": "1.png"}, {"problem": "q", "solution": "a"}),
    ],
)
def test_a_question_with_a_file_is_refused_at_any_row_unless_a_flag_leaves_the_file_out(tmp_path, record, flags):
    *_, file_column = record
    records = [record | {file_column: None}] * 150 + [record]
    write_tree(tmp_path, {"a.jsonl": records})
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    for source in ("a.jsonl", "a.parquet"):
        with pytest.raises(SemdecError, match="151: a picture or a recording with a question"):
            read_rows(source, **flags)
        assert [row.text.problem for row in read_rows(source, image="", **flags)] == ["Q"] * 151


def test_a_picture_is_not_read_without_its_question(tmp_path):
    write_tree(tmp_path, {"a.jsonl": [{"image": "1.png", "question": "Q", "text": "A"}]})
    for flags in ({"image": "image"}, {"image": "image", "problem": "question"}):
        with pytest.raises(SemdecError, match="with a question"):
            read_rows("a.jsonl", **flags)


def test_paths_are_not_learned_as_problems_but_texts_may_mention_files(tmp_path):
    records = [{"problem": "Play a.wav", "solution": "main.py", "file_name": "main.py", "image": "none"}]
    write_tree(tmp_path, {"media": "logo.png", "logo.txt": "Logo", "a.jsonl": records, "a": "1.wav", "b": "one"})
    assert [row.text.problem for row in read_rows(".")] == ["Play a.wav"]
    for source in ("a+b", InMemoryInput.wrap([{"problem": "clips/1.wav", "solution": "one"}], "rows")):
        with pytest.raises(SemdecError, match="column of paths"):
            read_rows(source)


def test_every_file_of_a_folder_is_a_problem_to_answer(tmp_path):
    tree = {"media": "1.wav notes/2.wav test/3.wav", "test/metadata.csv": "file_name\n3.wav", "x.json": json.dumps([1])}
    rows = read_problems(str(write_tree(tmp_path, tree)), Columns(needs_solution=False))
    assert sorted(map(content_of, rows)) == tree["media"].split()
