"""An exported model needs nothing outside its folder."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from semdec import load
from tests.support import BIN, MINILM, build, refusal, scores, semdec, snapshot, train

PAIR = ["Task 3: add 1 and 2."], ["It is 3."]


@pytest.mark.slow
def test_it_answers_with_no_network_and_an_empty_cache(source, tmp_path, capsys):
    """MiniLM is a sentence-transformers model on the hub, and gets the vocabulary of another."""
    shards = build(source, tmp_path / "shards", MINILM, "--val_fraction=0.25", "--max_target_tokens=16")
    run = train(shards, tmp_path / "run", {"train.steps": 1, "train.infonce_weight": 0, "model.head": "copy"})
    semdec("export", run, tmp_path / "first")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    assert not any(file.is_symlink() or str(tmp_path).encode() in file.read_bytes() for file in moved.rglob("*.json"))

    bare = {"HF_HOME": str(tmp_path / "empty"), "HF_HUB_CACHE": str(tmp_path / "empty"), "HF_HUB_OFFLINE": "1"}
    command = [BIN / "semdec", "generate", moved, *PAIR[0], "--json", "--max_new_tokens=3"]
    found = json.loads(subprocess.check_output(command, env=os.environ | bare))
    assert found["log_probability"] == pytest.approx(load(run).generate(PAIR[0], max_new_tokens=3)[0].log_probability)

    (moved / "encoder/config.json").write_text("{}")
    assert "is not the one" in refusal(capsys, semdec, "generate", moved, "a problem")


def test_a_local_encoder_goes_in_without_what_lay_beside_it(source, encoder, tmp_path, capsys):
    own = shutil.copytree(encoder, tmp_path / "own")
    (own / "training_args.bin").write_text("pickled")
    shards = build(source, tmp_path / "shards", own, "--val_fraction=0.25")
    run = train(shards, tmp_path / "run", {"train.steps": 2, "train.save_every": 1})
    checkpoint, out = run / "checkpoints/step-00000001.safetensors", tmp_path / "out"
    expected, loss = load(checkpoint, trust_remote_code=True).score(*PAIR), scores(capsys, checkpoint)["nll"]
    assert "--trust_remote_code" in refusal(capsys, semdec, "export", checkpoint, out)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["own", "run", "shards"]

    semdec("export", checkpoint, out, "--trust_remote_code")
    shutil.rmtree(own)
    assert "encoder/training_args.bin" not in (before := snapshot(out))
    assert load(out, trust_remote_code=True).score(*PAIR) == pytest.approx(expected)
    again = build(source, tmp_path / "again", out / "encoder", "--like", out, "--encoder=null")
    assert scores(capsys, out, "--data", again)["nll"] == pytest.approx(loss)
    assert "exists" in refusal(capsys, semdec, "export", run, out)
    assert snapshot(out) == before


def test_a_terminated_export_leaves_nothing(run, tmp_path, monkeypatch):
    def terminate(*_):
        assert callable(signal.getsignal(signal.SIGTERM)), "the signal would end the tests"
        signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr("semdec.saved.export.mark_as_copy", terminate)
    with pytest.raises(SystemExit, match="143"):
        semdec("export", run, tmp_path / "out", "--trust_remote_code")
    assert list(tmp_path.iterdir()) == []
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


WRITER = """
import pathlib, sys
from semdec.files import atomic_folder
with atomic_folder(pathlib.Path(sys.argv[1])) as folder:
    folder.mkdir()
    (folder / "half").write_text("written")
    print(flush=True)
    sys.stdin.read()
"""


def test_an_export_clears_what_a_killed_one_left_and_nothing_else(run, tmp_path, capsys):
    out = tmp_path / "out"
    users_files = [
        ".out.backup_1.partial/notes.txt",
        ".out.backup_1.partial/model/config.json",
        ".out.partial/model/config.json",
    ]
    for name in (*users_files, ".out.k2x_9abc.partial/model/config.json"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")

    with subprocess.Popen([sys.executable, "-c", WRITER, out], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        before = snapshot(tmp_path)
        assert "another command is writing" in refusal(capsys, semdec, "export", run, out, "--trust_remote_code")
        assert snapshot(tmp_path) == before
        writer.kill()

    semdec("export", run, out, "--trust_remote_code")
    assert sorted(path.name for path in tmp_path.iterdir()) == [".out.backup_1.partial", ".out.partial", "out"]
    assert all((tmp_path / name).exists() for name in users_files)
    assert not (out / "half").exists()
