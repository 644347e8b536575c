"""examples/invert.py: its commands in the recipe's order, on a tiny encoder, and its search."""

import random
import re
import runpy

import pytest
import torch
import transformers as T

import semdec
from tests.support import MINILM, ROOT

pytestmark = pytest.mark.slow

invert = runpy.run_path(f"{ROOT}/examples/invert.py")

TEXTS = [f"A {colour} {animal} can run" for colour in ("red", "blue", "white") for animal in ("fox", "hen", "dog")]
SIZES = {"d_model": 32, "nhead": 2, "num_decoder_layers": 1, "dim_feedforward": 32}
TINY = {"config": "small", "model": SIZES | {"dropout": 0}}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """It has learned too little to tell all the texts apart."""
    folder = tmp_path_factory.mktemp("invert")
    T.AutoTokenizer.from_pretrained(MINILM).save_pretrained(folder / "bert")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    T.BertModel(T.BertConfig(**sizes)).save_pretrained(folder / "bert")
    (folder / "texts.txt").write_text("\n".join(TEXTS))
    flags = {"vocabulary": folder / "bert", "val_fraction": 0, "max_target_tokens": 8}
    semdec.build(folder / "texts.txt", encoder=folder / "bert", features="a", out=folder / "shards", **flags)
    train = {"steps": 16, "lr": 0.03, "weight_decay": 0.05, "precision": "fp32"}
    semdec.train(**TINY, data=folder / "shards", out=folder / "run", train=train)
    return folder / "run"


def test_invented_sentences_are_new_and_join_only_words_that_were_neighbours():
    def neighbours(texts):
        return {pair for text in texts for pair in zip(["^", *text.split()], [*text.split(), "$"], strict=True)}

    rng = random.Random(0)
    texts = [" ".join(rng.choices("abcdefghijklmnop", k=8)) for _ in range(10)]
    invented = list(invert["invent"](texts, 100))
    assert neighbours(invented) <= neighbours(texts)
    assert len(set(invented) - set(texts)) > 30


def test_blending_finds_a_text_whose_words_are_in_different_guesses(run):
    model = semdec.load(run)
    search = invert["Search"](model, model.encode(["a red fox can run", "a blue hen"])[0])
    search.add([(0, "a blue fox can run"), (0, "a red fox can fly"), (1, "a blue hen"), (1, "a blue dog")])
    assert list(search.misses()) == [0]
    search.blend()
    assert [search.nearest(row)[0] for row in (0, 1)] == ["a red fox can run", "a blue hen"]
    assert not search.misses()


def test_the_recipe_runs_to_its_end_and_its_search_loses_no_text_that_it_has_found(run, tmp_path, capsys):
    invert["guess"](run, TEXTS, tmp_path)
    flags = {"columns": {"data_a": "a", "data_b": "b"}, "val_fraction": 0, "max_target_tokens": 8}
    semdec.build(tmp_path / "rows.jsonl", vocabulary=run.parent / "bert", out=tmp_path / "shards", **flags)
    semdec.train(**TINY, data=tmp_path / "shards", out=tmp_path / "run", train={"steps": 2, "precision": "fp32"})
    capsys.readouterr()
    invert["score"](run, TEXTS, tmp_path / "run")
    exact = list(map(float, re.findall(r"([\d.]+)% exact", capsys.readouterr().out)))
    assert len(exact) == 5
    assert exact == sorted(exact)
    assert exact[0] < exact[-1]
