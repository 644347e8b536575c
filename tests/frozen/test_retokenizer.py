"""A problem in another vocabulary's tokens, and the vocabulary that a build takes by itself."""

import json
import os
import subprocess
from functools import cache

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModel, AutoTokenizer

from semdec.frozen.retokenizer import Retokenizer, with_uniform_words
from semdec.frozen.tokens import Tokenized, Tokenizers
from semdec.frozen.vocabulary import BYTE_LEVEL, Vocabulary
from semdec.shards.manifest import Manifest, TextFormat
from tests.oracle.step import read_split
from tests.support import BIN, MINILM, build, prep, snapshot, write_jsonl

TEXTS = st.text("aB1,'\" \n\t\b(é北🙂", max_size=30) | st.text(max_size=30)
END = 50256
FORMAT = TextFormat(END, END, "\n[Solution]", 64, 512)


@cache
def tokenizer(name):
    return AutoTokenizer.from_pretrained(name).backend_tokenizer


@cache
def uniform():
    return with_uniform_words(tokenizer(BYTE_LEVEL[0]))


@cache
def vocabulary():
    return Vocabulary(uniform(), FORMAT)


@cache
def retokenizer(name, prefix):
    return Retokenizer(Tokenizers(uniform(), uniform(), tokenizer(name)), FORMAT, prefix)


@given(TEXTS, TEXTS)
@example("#### 1,250", "\b a\b\b <|endoftext|>")
def test_uniform_words_write_any_text_exactly(thinking, solution):
    ((ids, _),) = vocabulary().encode_targets([thinking], [solution])
    assert vocabulary().decode_target(ids[1:-1].tolist()) == (thinking, solution)


@pytest.mark.parametrize("before", ["", "a ", '"', "(", "a\n", "a-"])
def test_a_name_has_the_same_tokens_wherever_it_stands(before):
    name, found = (uniform().encode(text).ids for text in ("Aarhus 1963", before + "Aarhus 1963"))
    assert found[-len(name) :] == name


@pytest.mark.parametrize(("name", "prefix"), [(MINILM, ""), ("google-t5/t5-small", "say it: ")])
@given(TEXTS.filter(str.strip))
@example('Łódź (北京)\n  "1,250"')
def test_each_token_is_tied_to_the_states_over_its_characters(name, prefix, problem):
    theirs, ours = tokenizer(name).encode(prefix + problem), uniform().encode(problem)
    source = Tokenized(torch.tensor(theirs.ids).numpy(), is_cut=False)
    ((spelling, _),) = retokenizer(name, prefix).retokenize([problem], [source])
    assert spelling[:, 0].tolist() == [END, *ours.ids, END]
    for (_, start, stop), (first, end) in zip(spelling[1:-1], ours.offsets, strict=True):
        own = set(range(len(prefix) + first, len(prefix) + end))
        rows = [row for row, span in enumerate(theirs.offsets) if own & set(range(*span))]
        assert (start, stop) == (rows[0], rows[-1] + 1) if rows else start == stop or not own


def test_only_what_the_encoder_has_read_is_spelled(bert, encoder, tmp_path):
    rows = [{"problem": text, "solution": "x"} for text in ("One\nTwo Three Four", "One" + "\n" * 50 + "Two")]
    options = "--vocabulary", encoder, "--max_source_tokens=4", "--val_fraction=0"
    shards = build(write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "shards", bert, *options)
    manifest, (cut, endless) = Manifest.read(shards), (one["spelling.npy"] for one in read_split(shards, "train"))
    assert Tokenizers.of_shards(shards, manifest).main.decode(cut[1:-1, 0].tolist()) == "One\nTwo"
    assert (len(endless), manifest.counts["cut_source"]) == (8 * 4, 2)


def rows_with_capitals(folder, count):
    rows = [{"problem": f"p {n}", "thinking": "So" if n < count else "so", "solution": "fine"} for n in range(100)]
    return write_jsonl(folder / "rows.jsonl", rows)


@pytest.mark.slow
def test_past_1_in_50_changed_targets_the_vocabulary_is_byte_level_and_a_finished_set_stays(bert, tmp_path, capsys):
    assert not Manifest.read(build(rows_with_capitals(tmp_path, 2), tmp_path / "two", bert)).encoder.vocabulary
    source, shards = rows_with_capitals(tmp_path, 3), tmp_path / "three"
    with pytest.MonkeyPatch.context() as earlier:
        earlier.setattr("data_prep.vocabularies._MAX_CHANGED_FRACTION", 1)
        before = snapshot(build(source, shards, bert))
    assert snapshot(build(source, shards, bert)) == before

    capsys.readouterr()
    chosen = Manifest.read(build(source, shards, bert, "--overwrite")).encoder.vocabulary
    assert (chosen.name, chosen.revision, chosen.spells) == (*BYTE_LEVEL, True)
    assert "that of distilbert/distilgpt2, because" in (log := capsys.readouterr().err)
    assert "changes 3 of 100 sampled targets ('So' becomes 'so')" in log
    build(source, shards, bert)
    assert "is built already" in capsys.readouterr().err


def test_features_of_ones_own_get_the_byte_level_vocabulary(tmp_path):
    source = write_jsonl(tmp_path / "rows.jsonl", [{"x": [n, 1], "solution": "A"} for n in range(3)])
    prep("build", source, "--columns.data_a=x", "--out", tmp_path / "shards")
    chosen = json.loads((tmp_path / "shards/manifest.json").read_text())["encoder"]["vocabulary"]
    assert chosen == {"name": BYTE_LEVEL[0], "revision": BYTE_LEVEL[1], "has_source_ids": False}
    expected = AutoModel.from_pretrained(BYTE_LEVEL[0], revision=BYTE_LEVEL[1]).wte.weight
    assert torch.equal(load_file(tmp_path / "shards/table.safetensors")["table"], expected)


@pytest.mark.slow
def test_offline_and_without_it_the_build_is_refused_with_the_remedy(bert, tmp_path):
    env = os.environ | {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    command = (
        BIN / "semdec-prep",
        "build",
        rows_with_capitals(tmp_path, 9),
        "--out",
        tmp_path / "out",
        "--encoder",
        bert,
    )
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (result.returncode, (tmp_path / "out/manifest.json").exists()) == (1, False)
    assert f"with a network and the same HF_HOME. Or pass --vocabulary {bert}" in result.stderr
