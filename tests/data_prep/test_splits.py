"""A corpus's own splits are kept, however it tells them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from semdec import SemdecError
from semdec.inputs.in_memory import InMemoryInput
from tests.inputs.trees import write_tree
from tests.oracle.step import read_split
from tests.support import build, read_corpus, snapshot, write_jsonl

REFUSED = None


def splits(*sources, **flags):
    return {row.text.solution: split for split, row in read_corpus(*sources, **flags)[0]}


def assert_splits(expected, *sources, **flags):
    if expected is REFUSED:
        with pytest.raises(SemdecError, match="may be held-out data"):
            splits(*sources, **flags)
    else:
        assert splits(*sources, **flags) == expected


@pytest.mark.parametrize(
    ("names", "flags", "expected"),
    [
        ("train test", {}, {"train": "train"}),
        ("Train-0 more dev testSet", {}, {"Train-0": "train", "more": "train", "dev": "val"}),
        ("train/0 validation/0 test/0", {}, {"train/0": "train", "validation/0": "val"}),
        ("train/a/0 testing/a/train train/dev", {}, {"train/a/0": "train", "train/dev": "val"}),
        ("dev/train dev/test", {}, {"dev/train": "train"}),
        ("trainset valset testdata devtest", {}, {"trainset": "train", "valset": "val"}),
        ("development validation evaluation", {}, {"development": "train", "validation": "val"}),
        ("train development", {}, {"train": "train", "development": "val"}),
        ("eval_setup/train eval_setup/val a", {}, {"eval_setup/train": "train", "eval_setup/val": "val", "a": "train"}),
        ("train eval", {}, {"train": "train", "eval": "val"}),
        ("train dev eval", {}, {"train": "train", "dev": "val"}),
        ("train val", {"val_fraction": 0}, {"train": "train"}),
        ("train test", {"val_fraction": 1}, {"train": "val", "test": "val"}),
        ("train dev test", {"split": "test"}, {"test": "val"}),
        ("dev test", {"split": "val", "val_fraction": 0}, {"dev": "train"}),
        ("train unit-test-train", {}, {"train": "train", "unit-test-train": "train"}),
        ("latest contest", {}, {"latest": "train", "contest": "train"}),
        ("test", {}, {"test": "train"}),
        ("data test", {}, REFUSED),
        ("dev test", {}, REFUSED),
    ],
)
def test_tables_go_to_the_splits_that_their_names_tell(tmp_path, names, flags, expected):
    write_tree(tmp_path, {f"{name}.jsonl": [{"problem": name, "solution": name}] for name in names.split()})
    assert_splits(expected, tmp_path, **flags)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("data/train/0 data/test/1 data/dev/2", {"0": "train", "2": "val"}),
        ("train-clean-100/a/0 test-clean/a/1 dev-other/a/2", {"0": "train", "2": "val"}),
        ("dev/TRAIN/0 dev/TEST/1 dev/2 dev/val2014/3", {"0": "train", "2": "train", "3": "val"}),
        ("train/test_tube/0 test/train/1 val/a/2", {"0": "train", "2": "val"}),
        ("train_0 test_1 valid_2", {"0": "train", "2": "val"}),
        ("train/mic_test_0 val/2", {"0": "train", "2": "val"}),
        ("wavs/0 test/1", REFUSED),
    ],
)
def test_files_go_to_the_splits_that_their_paths_tell_wherever_their_texts_are(tmp_path, paths, expected):
    corpus = tmp_path / "my-test-corpus"
    texts = {f"{path}.wav": path[-1] for path in paths.split()}
    write_tree(corpus, {"media": list(texts)} | {name[:-3] + "txt": text for name, text in texts.items()})
    assert_splits(expected, corpus)

    absolute_rows = [{"audio": str(corpus / name), "text": text} for name, text in texts.items()]
    write_tree(tmp_path / "lists", {"all.jsonl": absolute_rows})
    write_tree(corpus, {"metadata.jsonl": [{"file_name": name, "text": text} for name, text in texts.items()]})
    for source in (corpus, corpus / "metadata.jsonl", tmp_path / "lists", InMemoryInput.wrap(absolute_rows, "rows")):
        assert_splits(expected, source)
    assert splits(corpus, val_fraction=0, columns={"split": ""}) == dict.fromkeys(texts.values(), "train")


def test_a_word_in_the_names_of_only_some_files_is_no_split(tmp_path):
    write_tree(tmp_path, {"media": "a.wav test_tone.wav", "a.txt": "a", "test_tone.txt": "b"})
    assert splits(tmp_path, val_fraction=0) == {"a": "train", "b": "train"}


def test_tables_that_divide_the_corpus_overrule_the_folders_of_their_files(tmp_path):
    tree = {
        "media": "train2014/0.jpg val2014/1.jpg val2014/2.jpg",
        "train.csv": "image,text\n0.jpg,0\n1.jpg,1",
        "val.csv": "image,text\n2.jpg,2",
        "test.csv": "image\n0.jpg",
    }
    assert splits(write_tree(tmp_path, tree)) == {"0": "train", "1": "train", "2": "val"}


def test_a_table_of_all_rows_is_divided_by_the_tables_beside_it(tmp_path):
    tree = {"media": "0.wav 1.wav 2.wav", "dev.csv": "path,text\n1.wav,1", "test.csv": "path,text\n2.wav,2"}
    write_tree(tmp_path, tree | {"validated.csv": "path,text\n0.wav,0\n1.wav,1\n2.wav,2"})
    for source in (tmp_path, tmp_path / "validated.csv"):
        rows, counts = read_corpus(source)
        assert [(split, row.text.solution) for split, row in rows] == [("train", "0"), ("val", "1")]
        assert counts == {"other_splits": 1}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("splits.csv", "file_name,split\nu0.wav,train\nu1.wav,test"),
        ("split.txt", "u0 train\nu1 test"),
        ("test.json", '["u1.wav"]'),
        ("test.txt", "u1\nu7\nu8\nu9"),
        ("list.test", "data/u1.lstmf"),
    ],
)
def test_any_kind_of_list_holds_out_its_files(tmp_path, name, content):
    write_tree(tmp_path, {"media": "u0.wav u1.wav", "u0.txt": "a", "u1.txt": "b", name: content})
    assert splits(tmp_path, val_fraction=0) == {"a": "train"}


def test_each_source_keeps_its_own_splits(tmp_path):
    names = ["training-data/train/a", "training-data/test/b", "more/c"]
    write_tree(tmp_path, {"media": [f"{name}.wav" for name in names]} | {f"{name}.txt": name[-1] for name in names})
    assert splits(tmp_path / "training-data", tmp_path / "more", val_fraction=0) == {"a": "train", "c": "train"}


def test_the_files_of_val_are_not_trained_on_although_they_are_inside_the_source(tmp_path):
    write_tree(tmp_path, {"media": "cat/0.png dog/1.png mine/cat/2.png mine/dog/3.png"})
    rows, counts = read_corpus(tmp_path, val=tmp_path / "mine")
    assert [(split, row.media.content.stem) for split, row in rows] == [
        *(("train", stem) for stem in "01"),
        *(("val", stem) for stem in "23"),
    ]
    assert counts == {"other_splits": 2}


def test_a_file_of_all_rows_does_not_bring_the_test_rows_back(tmp_path):
    rows = [{"problem": name, "solution": name} for name in "abc"]
    write_tree(tmp_path, {"all.jsonl": rows, "train.jsonl": rows[:1], "test.jsonl": [{"problem": "b"}]})
    assert splits(tmp_path, val_fraction=0) == {"a": "train", "c": "train"}


VALUES = {"train": "train", "Training ": "train", "": "train", "dev": "val", "VALID": "val", "test": None}


@settings(max_examples=30)
@given(st.lists(st.sampled_from(list(VALUES)), max_size=8), st.sampled_from(["split", "Set"]), st.randoms())
def test_each_row_goes_where_its_column_says(tmp_path_factory, values, column, rng):
    values = rng.sample([*values, "dev", ""], len(values) + 2)
    rows = [{"problem": f"P{n}", "solution": str(n), column: value} for n, value in enumerate(values)]
    source = write_jsonl(tmp_path_factory.getbasetemp() / "train_and_test.jsonl", rows)
    assert splits(source) == {str(n): VALUES[value] for n, value in enumerate(values) if VALUES[value]}
    assert read_corpus(source)[1]["other_splits"] == values.count("test")


def test_a_column_that_may_hide_a_held_out_split_is_refused(tmp_path):
    row = {"problem": "P", "solution": "A"}
    source = write_jsonl(tmp_path / "a.jsonl", [row | {"split": "train"}, row | {"split": "holdout"}])
    with pytest.raises(SemdecError, match="line 2, column 'split' has 'holdout'"):
        splits(source)
    assert len(read_corpus(source, columns={"split": ""})[0]) == 2
    assert len(read_corpus(write_jsonl(source, [row | {"subset": "unit test"}, row | {"subset": [1]}]))[0]) == 2
    with pytest.raises(SemdecError, match="line 101 has a split"):
        splits(write_jsonl(source, [row] * 100 + [row | {"split": "test"}]))


def test_workers_share_the_splits_that_one_of_them_has_found(encoder, tmp_path):
    rows = [{"problem": f"P{n}", "solution": "A", "split": ["train", "test", "val"][n % 3]} for n in range(12)]
    source, flags = write_jsonl(tmp_path / "a.jsonl", rows), ["--shard_megabytes=0.01"]
    alone = build(source, tmp_path / "alone", encoder, *flags)
    for worker in range(2):
        shared = build(source, tmp_path / "shared", encoder, *flags, "--workers=2", f"--worker={worker}")
    assert snapshot(shared) == snapshot(alone)
    assert [sample["text.json"]["problem"] for sample in read_split(alone, "train")] == ["P0", "P3", "P6", "P9"]
