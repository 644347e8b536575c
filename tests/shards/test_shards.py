import hashlib
import io
import json
import shutil
import tarfile
from dataclasses import replace

import numpy as np
import pytest
import webdataset
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from semdec.shards.manifest import Manifest
from semdec.shards.samples import Sample, ShardWriter, Text, open_shard_writer
from semdec.shards.split import Split
from semdec.shards.storage import Location
from tests.oracle.step import read_split
from tests.support import prep, refusal, train


@pytest.mark.parametrize("name", ["train", "val"])
def test_stock_webdataset_reads_what_the_index_finds(shards, name):
    split = Split(shards, Manifest.read(shards), name)
    stock = read_split(shards, name)
    assert len(split.tars) > 1
    assert len(stock) == len(split) == len({sample["__key__"] for sample in stock})
    entries = split.entries(np.arange(len(split))[::-1])[::-1]
    for number, expected in enumerate(stock):
        (sample,) = split.read(np.array([number]))
        assert vars(sample.text) == expected["text.json"]
        for member in ("source", "target", "y", "a", "b"):
            np.testing.assert_array_equal(getattr(sample, member), expected[f"{member}.npy"], strict=True)
        assert entries[number]["target"] == len(sample.target)
        assert sample.b.dtype == np.float16


@given(st.lists(st.tuples(st.text(), st.integers(1, 700), st.sampled_from(["<f2", "<f4", "i1", None])), max_size=5))
def test_a_tar_has_the_bytes_that_webdataset_would_write(rows):
    actual = io.BytesIO()
    expected = io.BytesIO()
    writer = ShardWriter(actual, "000123")
    with webdataset.TarWriter(expected, mtime=0) as stock:
        for number, (text, length, dtype) in enumerate(rows):
            ids = np.arange(length, dtype="<i4")
            b = np.ones((length, 3), dtype)
            features = {"a": b[0], "b": b, "b_scale": b[:2], "digest": np.ones(1, "<u8")} if dtype else {}
            sample = Sample(Text(text, "", "x"), ids, ids[:5], ids[:0], **features)
            writer.add(sample)
            arrays = {f"{name}.npy": x for name, x in vars(sample).items() if isinstance(x, np.ndarray)}
            stock.write({"__key__": f"000123-{number:07}", "text.json": vars(sample.text), **arrays})
    writer.close()
    assert actual.getvalue() == expected.getvalue()


def test_features_in_fortran_order_are_read_back_as_they_were(shards, tmp_path):
    manifest = Manifest.read(shards)
    (sample,) = Split(shards, manifest, "val").read(np.array([0]))
    with open_shard_writer(Location(tmp_path) / "val", "0.tar") as writer:
        writer.add(replace(sample, b=np.asfortranarray(sample.b)))
    (read,) = Split(tmp_path, replace(manifest, shards={"val": {"0.tar": 1}}), "val").read(np.array([0]))
    np.testing.assert_array_equal(read.b, sample.b)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("train/000001.tar", flip_a_byte),
        ("train/000001.tar", cut_short),
        ("train/000001.tar", lambda path: path.unlink()),
        ("train/000001.index.npy", cut_short),
        ("table.safetensors", flip_a_byte),
        ("y_tokenizer.json", flip_a_byte),
        ("tokenizer.json", lambda path: path.unlink()),
        ("manifest.json", cut_short),
    ],
)
def test_damage_stops_verify_and_training_with_the_files_name(shards, tmp_path, capsys, file, damage):
    copy = shutil.copytree(shards, tmp_path / "shards")
    prep("verify", copy)
    damage(copy / file)
    assert file in refusal(capsys, prep, "verify", copy)
    assert file in refusal(capsys, train, copy, tmp_path / "run")


def test_a_newer_format_is_refused(shards, tmp_path, capsys):
    manifest = json.loads((shards / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(manifest | {"format_version": 7}))
    assert "Upgrade semdec" in refusal(capsys, prep, "inspect", tmp_path)


def test_the_documented_format_gives_the_checksums_and_the_fingerprint(shards):
    """This test is a second reader of the format, written from docs/shard-format.md alone."""
    manifest = json.loads((shards / "manifest.json").read_text())
    contents = b""
    for split in ("train", "val"):
        for name in manifest["shards"][split]:
            tar = (shards / split / name).read_bytes()
            index = np.load(shards / split / name.replace("tar", "index.npy"))
            for entry in index:
                raw = tar[entry["offset"] :][: entry["size"]]
                with tarfile.open(fileobj=io.BytesIO(raw)) as members:
                    sample = {m.name.split(".")[1]: members.extractfile(m).read() for m in members}
                text = json.loads(sample["text"])
                ids = [np.load(io.BytesIO(sample[key])) for key in ("source", "target", "y")]
                head = json.dumps([text["problem"], text["thinking"], text["solution"], *map(len, ids)]).encode()
                hashed = raw, text["problem"].encode(), head + b"".join(array.tobytes() for array in ids)
                assert entry[["checksum", "problem", "content"]].item() == tuple(map(xxh3_64_intdigest, hashed))
                contents += int(entry["content"]).to_bytes(8, "little")
    text = [manifest["text"][k] for k in ("bos_id", "eos_id", "marker", "max_source_tokens", "max_target_tokens")]
    sizes = [sum(manifest["shards"][split].values()) for split in ("train", "val")]
    head = json.dumps([manifest["encoder"]["revision"], manifest["encoder"]["pooling"], *text, *sizes]).encode()
    assert hashlib.sha256(head + contents).hexdigest() == manifest["fingerprint"]
    assert index.itemsize == 60
