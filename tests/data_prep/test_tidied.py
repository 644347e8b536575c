"""Builds into a folder that a user or a fault has changed."""

import shutil
import tempfile
from pathlib import Path

import datasets
import pytest

from semdec.shards.manifest import Manifest
from tests.support import AS_SHARDS, build, make_rows, prep, write_jsonl


@pytest.fixture
def copy(shards, tmp_path):
    return shutil.copytree(shards, tmp_path / "shards")


@pytest.mark.parametrize("damage", [b"", b"[]", b'{"counts": 3}'])
@pytest.mark.parametrize("name", ["000001.json", "plan.json"])
def test_damaged_build_state_stops_neither_an_overwrite_nor_a_resume(source, encoder, shards, copy, name, damage):
    (copy / ".semdec-build" / name).write_bytes(damage)
    build(source, copy, encoder, *AS_SHARDS, "--overwrite")
    (copy / ".semdec-build" / name).write_bytes(damage)
    (copy / "manifest.json").unlink()
    assert Manifest.read(build(source, copy, encoder, *AS_SHARDS)) == Manifest.read(shards)


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a second file system")
def test_an_overwrite_follows_a_link_to_another_file_system(encoder, copy, tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as elsewhere:
        (copy / "train").symlink_to(shutil.move(shutil.move(copy / "train", tmp_path / "moved"), elsewhere))
        build(write_jsonl(tmp_path / "new.jsonl", make_rows(9)), copy, encoder, "--overwrite", "--val_fraction=0")
        prep("verify", copy)
        assert sorted(path.name for path in Path(elsewhere).glob("*/*")) == ["000000.index.npy", "000000.tar"]


def test_an_abandoned_replacement_goes_with_the_next_build(source, encoder, shards, copy):
    (shutil.copytree(shards, copy / ".semdec-next") / "manifest.json").unlink()
    build(source, copy, encoder, *AS_SHARDS)
    assert not (copy / ".semdec-next").exists()


@pytest.mark.parametrize("kind", ["saved", "named"])
def test_a_data_set_that_has_grown_is_read_again(encoder, tmp_path, monkeypatch, kind):
    def save(count):
        if kind == "saved":
            datasets.Dataset.from_list(make_rows(count)).save_to_disk(tmp_path / "rows")
            return tmp_path / "rows"
        (tmp_path / "rows").mkdir(exist_ok=True)
        write_jsonl(tmp_path / "rows/train.jsonl", make_rows(count))
        return f"{tmp_path / 'rows'}:train"

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    with pytest.raises(SystemExit):
        build(save(5), tmp_path / "out", tmp_path / "rows", "--workers=2")
    assert list((tmp_path / "out").glob("*/scan-*.json"))
    assert Manifest.read(build(save(10), tmp_path / "out", encoder, "--workers=2")).counts["kept"] == 10
