"""A run's model/, as the Hugging Face libraries and a reader of its card see it."""

import json
import shutil
import textwrap

import pytest
import yaml
from huggingface_hub import ModelCard
from transformers import AutoTokenizer

from semdec.saved.checkpoint import checkpoint_path
from tests.support import MINILM, TINY, WORD_PIECES, build, make_rows, metrics, train, write_jsonl


def test_transformers_opens_its_tokenizer_and_the_hub_reads_its_card(tmp_path):
    shards = build(
        write_jsonl(tmp_path / "rows.jsonl", make_rows(3)), tmp_path / "shards", MINILM, WORD_PIECES, "--val_fraction=0"
    )
    model = train(shards, tmp_path / "run", {"train.steps": 1, "train.batch_size": 1}) / "model"
    ours, theirs = (AutoTokenizer.from_pretrained(name)("Anna's 12 Äpfel")["input_ids"] for name in (model, MINILM))
    assert ours == theirs
    card = ModelCard.load(model / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("semdec", MINILM)
    assert "has not been validated" in card.text


def test_the_card_gives_the_runs_origin_settings_and_scores_also_after_a_resume(run, shards, tmp_path):
    card, manifest = (run / "model/README.md").read_text(), json.loads((shards / "manifest.json").read_text())
    facts = yaml.safe_load(textwrap.dedent("\n".join(line for line in card.splitlines() if line.startswith("    "))))
    assert (facts["data_fingerprint"], facts["revision"]) == (manifest["fingerprint"], manifest["encoder"]["revision"])
    assert {flag: facts[flag.split(".")[0]][flag.split(".")[1]] for flag in TINY} == TINY
    (validation,) = metrics(run, "val_nll")
    assert f"| The right problem | {validation['val_nll']:.4f} |" in card
    assert f"| Another problem's features | {validation['val_nll_shuffled']:.4f} |" in card

    (tmp_path / "checkpoints").mkdir()
    shutil.copy(checkpoint_path(run, 6), tmp_path / "checkpoints")
    assert (train(shards, tmp_path, {"train.save_every": 2}) / "model/README.md").read_text() == card


@pytest.mark.parametrize("infonce_weight", [0, 0.1])
def test_a_model_holds_only_the_words_that_its_y_encoder_needs(encoder, tmp_path, infonce_weight):
    rows = [row | {"solution": "a quokka"} for row in make_rows(9)] + [{"problem": "p", "solution": "a xylographer"}]
    source = write_jsonl(tmp_path / "rows.jsonl", rows)
    shards = build(source, tmp_path / "shards", encoder, "--val_fraction=0")
    run = train(shards, tmp_path / "run", {"train.steps": 1, "train.infonce_weight": infonce_weight})
    shared = b"".join(path.read_bytes() for path in (run / "model").iterdir())
    assert (b"xylographer" in shared, b"quokka" in shared) == (False, bool(infonce_weight))
    again = build(source, tmp_path / "again", encoder, "--like", run, "--val_fraction=0")
    train(again, run, {"train.steps": 2, "train.infonce_weight": infonce_weight})
