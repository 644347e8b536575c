"""The installed package, with no checkout in reach."""

import json
import shutil
import subprocess

import pytest

from tests.ranks import free_port
from tests.support import AS_SHARDS, BIN, assert_same_curve, curve, train_flags


@pytest.mark.installed
def test_it_prepares_trains_scores_and_generates(source, encoder, tmp_path):
    def run(program, *args):
        result = subprocess.run([BIN / program, *map(str, args)], cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert "site-packages" in run("python", "-c", "import semdec; print(semdec.__file__)")
    run("semdec-prep", "build", source, "--out=shards", "--encoder", encoder, "--trust_remote_code", *AS_SHARDS)
    run("semdec", "train", *train_flags("shards", "alone"))
    run("semdec", "plan", "--config", "small", "--data=shards")
    launcher = "--num_gpus=2", f"--master_port={free_port()}", "--module"
    run("deepspeed", *launcher, "semdec", "train", *train_flags("shards", "launched"))
    assert_same_curve(curve(tmp_path / "launched"), curve(tmp_path / "alone"))
    scores = json.loads(run("semdec", "eval", "alone", "--json"))
    assert scores["nll"] == pytest.approx(curve(tmp_path / "alone")[-1]["val_nll"])

    shutil.move(tmp_path / "alone/model", tmp_path / "copy")
    shutil.rmtree(tmp_path / "shards")
    answer = run("semdec", "generate", "copy", "red fox", "--trust_remote_code", "--json", "--max_new_tokens=4")
    assert json.loads(answer)["problem"] == "red fox"
