"""The tables that name recordings and pictures."""

import datasets
import numpy as np
import pyarrow
import soundfile

from semdec.inputs.in_memory import InMemoryInput
from tests.media.made_up import RATE
from tests.support import read_rows


def test_a_table_of_any_type_gives_the_same_rows(recordings, tmp_path):
    def facts(rows):
        return [(row.media.digest, row.text.solution) for row in rows]

    expected = read_rows(recordings)
    assert [row.media.name for row in expected] == [f"{number}.wav" for number in range(24)]
    texts, files = [row.text.solution for row in expected], [row.media.content for row in expected]
    cells = [{"bytes": None if n % 2 else f.read_bytes(), "path": str(f)} for n, f in enumerate(files)]
    data = datasets.Dataset(pyarrow.table({"audio": cells, "label": [n % 3 for n in range(24)]}))
    kinds = {"audio": datasets.Audio(), "label": datasets.ClassLabel(names=["low", "mid", "high"])}
    (data := data.cast(datasets.Features(kinds))).to_parquet(tmp_path / "cells.parquet")
    lines = ["Our recordings", "", "File_Name ; Text", *(f"{f} ; {t}" for f, t in zip(files, texts, strict=True)), ";"]
    (tmp_path / "saved.csv").write_text("\n".join(lines))
    for source in (InMemoryInput.wrap(data, "data"), tmp_path / "cells.parquet", tmp_path / "saved.csv"):
        assert facts(read_rows(source)) == facts(expected)
    assert facts(read_rows(recordings, audio="audio")) == facts(expected)
    arrays = InMemoryInput.wrap([{"audio": soundfile.read(files[0]), "text": "a"}], "arrays")
    np.testing.assert_array_equal(read_rows(arrays)[0].media.decode(RATE), expected[0].media.decode(RATE))
    named = InMemoryInput.wrap({"clip": files, "said": texts, "other": texts}, "columns")
    assert facts(read_rows(named, audio="clip", solution="said")) == facts(expected)
