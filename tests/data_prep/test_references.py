"""The references of a problem share one copy of its features, and sets on one disk share their embedding matrix."""

import random
import re
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from data_prep import planning
from semdec.batches.mixture import Mixture
from semdec.errors import SemdecError
from semdec.shards import split as split_module
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split
from tests.as_on_a_gpu import as_on_a_gpu
from tests.media import made_up
from tests.oracle.step import read_split
from tests.ranks import train_on
from tests.support import (
    AS_SHARDS,
    DROPOUT,
    assert_same_curve,
    build,
    curve,
    make_rows,
    prep,
    scores,
    slow,
    snapshot,
    train,
    write_jsonl,
)

FLAGS = "--val_fraction=0.25", "--shard_megabytes=0.1", "--columns.keep=id"


def unshared():
    return patch.object(planning, "is_worth_sharing", return_value=False)


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    rows = [
        row | {"solution": [f"{row['solution']} {'So. ' * n}".strip() for n in range(1 + number % 4)], "id": number}
        for number, row in enumerate(make_rows(24))
    ]
    return write_jsonl(tmp_path_factory.mktemp("references") / "rows.jsonl", rows)


@pytest.fixture(scope="module")
def shared(references, encoder):
    return build(references, references.with_name("shared"), encoder, *FLAGS)


@pytest.fixture(scope="module")
def plain(references, encoder):
    with unshared():
        return build(references, references.with_name("plain"), encoder, *FLAGS)


def test_a_set_has_the_same_samples_and_fingerprint_as_with_a_copy_for_each_reference(shared, plain):
    prep("verify", shared)
    manifest, plain_manifest = Manifest.read(shared), Manifest.read(plain)
    assert (manifest.format_version, plain_manifest.format_version) == (6, 5)
    assert manifest.fingerprint == plain_manifest.fingerprint
    for sample, expected in zip(read_split(shared, "train"), read_split(plain, "train"), strict=True):
        assert sample["text.json"] == expected["text.json"]
        for member in ("a.npy", "b.npy", "source.npy", "target.npy", "y.npy"):
            np.testing.assert_allclose(sample[member], expected[member], atol=2e-3)
    kept = [sample["text.json"]["kept"] for sample in read_split(plain, "train")]
    assert list(Split(shared, manifest, "train").iter_kept()) == kept


def test_stock_webdataset_finds_a_problems_features_once_in_each_tar(shared):
    for tar in (shared / "train").glob("*.tar"):
        records = list(webdataset.WebDataset(str(tar), shardshuffle=False).decode())
        assert len({record["text.json"]["problem"] for record in records}) == len(records)
        assert all(len(record["b.npy"]) == len(record["source.npy"]) for record in records)


@given(numbers=st.lists(st.integers(0, 29), max_size=12))
def test_samples_are_read_in_any_order_and_from_a_mixture_of_both_layouts(shared, plain, numbers):
    size = sum(Manifest.read(shared).shards["train"].values())
    numbers = np.array([number + size * (position % 2) for position, number in enumerate(numbers)], int)
    expected = read_split(plain, "train") + read_split(shared, "train")
    with patch.object(split_module, "_MAX_CACHED_RECORDS", 0):
        samples = Mixture(str(plain), [str(shared)], has_aligner=True).train.read(numbers)
    for number, sample in zip(numbers, samples, strict=True):
        assert sample.text.solution == expected[number]["text.json"]["solution"]
        np.testing.assert_array_equal(sample.b, expected[number]["b.npy"])
        np.testing.assert_array_equal(sample.y, expected[number]["y.npy"])


@pytest.mark.parametrize("ranks", [1, slow(3)])
def test_a_run_is_that_of_the_plain_layout(shared, plain, tmp_path, capsys, ranks):
    expected = train(plain, tmp_path / "plain", DROPOUT)
    if ranks == 1:
        with as_on_a_gpu(packed=True):
            run = train(shared, tmp_path / "shared", DROPOUT)
    else:
        run = train_on(ranks, shared, tmp_path / "shared", DROPOUT)
    assert_same_curve(curve(run), curve(expected), 1e-3)
    assert scores(capsys, run)["nll"] == pytest.approx(scores(capsys, expected)["nll"], rel=1e-3)


@pytest.mark.parametrize("member", [b"b.npy", b"ref1.target.npy"])
def test_damage_to_either_half_of_a_further_reference_is_noticed(shared, tmp_path, member):
    copy = shutil.copytree(shared, tmp_path / "copy")
    split = Split(copy, Manifest.read(copy), "train")
    entry = next(entry for entry in split.entries(np.arange(len(split))) if entry["gap"])
    tar = split.locate_sample(entry["number"]).local
    content = bytearray(tar.read_bytes())
    content[content.index(member, int(entry["offset"])) + 640] ^= 1
    tar.write_bytes(content)
    with pytest.raises(SemdecError, match="does not match its checksum"):
        split.read(np.array([entry["number"]]))


def test_the_estimate_counts_shared_features_once(encoder, tmp_path, capsys):
    rows = [{"problem": f"{number} " + "red fox " * 400, "solution": list("ABCDE")} for number in range(60)]
    build(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out", encoder, "--val_fraction=0")
    estimate = int(re.search(r"about (\d+) MiB", capsys.readouterr().err)[1])
    assert 2 < sum(map(len, snapshot(tmp_path / "out").values())) / 2**20 == pytest.approx(estimate, abs=0.6)


def test_scattered_rows_of_a_text_set_keep_their_order(encoder, tmp_path):
    rows = [{"problem": f"Task {number % 3}", "solution": str(number)} for number in range(12)]
    out = build(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "out", encoder, "--val_fraction=0")
    assert [sample["text.json"]["solution"] for sample in read_split(out, "train")] == list(map(str, range(12)))


@pytest.mark.parametrize("workers", [1, 3])
def test_scattered_captions_are_brought_together(encoder, tmp_path, workers):
    rows = [(f"{number}.png", f"{'ABCDEF'[number]} {caption}") for number in range(6) for caption in range(number)]
    for number in range(6):
        made_up.picture("red", number).save(tmp_path / f"{number}.png")
    shutil.copy(tmp_path / "2.png", tmp_path / "copy.png")
    rows.append(("copy.png", "C again"))
    random.Random(0).shuffle(rows)
    table = made_up.write_table(tmp_path, [("file_name", "text"), *rows]) / "metadata.csv"
    built = made_up.Builder(tmp_path / "models", encoder)
    flags = "--val_fraction=0", "--shard_megabytes=0.03"
    for worker in reversed(range(workers)):
        out = built(table, tmp_path / "out", "vit", *flags, f"--workers={workers}", f"--worker={worker}")
    with unshared():
        plain = built(table, tmp_path / "plain", "vit", *flags)

    samples = read_split(out, "train")
    first_seen = list(dict.fromkeys(text[0] for _, text in rows))
    expected = sorted(rows, key=lambda row: first_seen.index(row[1][0]))
    assert [(sample["text.json"]["file"], sample["text.json"]["solution"]) for sample in samples] == expected
    plain_b = {sample["text.json"]["solution"]: sample["b.npy"] for sample in read_split(plain, "train")}
    for sample in samples:
        np.testing.assert_allclose(sample["b.npy"], plain_b[sample["text.json"]["solution"]], atol=2e-3)
    tars = len(Manifest.read(out).shards["train"])
    assert tars > 1
    assert len({sample["__key__"] for sample in samples}) <= 5 + tars - 1


def test_sets_share_an_equal_embedding_matrix_and_stay_whole_alone(source, encoder, tmp_path):
    def inode(folder):
        return (folder / "table.safetensors").stat().st_ino

    first = build(source, tmp_path / "data/first", encoder, *AS_SHARDS)
    beside = build(source, tmp_path / "data/beside", encoder)
    like = build(source, tmp_path / "elsewhere/like", encoder, "--like", first)
    assert inode(first) == inode(beside) == inode(like)
    shutil.rmtree(tmp_path / "data")
    prep("verify", like)

    (like / "table.safetensors").write_bytes(bytes((like / "table.safetensors").stat().st_size))
    prep("verify", build(source, tmp_path / "elsewhere/beside-a-damaged-one", encoder))
