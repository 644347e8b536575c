"""The folders and tables that name recordings and pictures."""

import shutil

import datasets
import numpy as np
import pyarrow
import pytest
import soundfile

from semdec import SemdecError
from semdec.inputs.columns import Columns
from semdec.inputs.data_sources import find_inputs, read_input
from semdec.inputs.in_memory import InMemoryInput
from tests.media.made_up import RATE, picture, write_table


def rows_of(source, **columns):
    inputs = [source] if isinstance(source, InMemoryInput) else find_inputs(str(source))
    return [row for found in inputs for row in read_input(found, Columns(**columns))]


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
