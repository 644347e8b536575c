"""Data A alone, a vocabulary of one's choice, and `encode` and `decode`."""

import gzip
import json
import math
import re
import shutil

import numpy as np
import pytest
import torch
import transformers as T
from safetensors.torch import load_file

import semdec as library
from tests.oracle.step import read_split
from tests.support import (
    AS_SHARDS,
    build,
    compared,
    curve,
    make_rows,
    prep,
    read,
    refusal,
    scores,
    semdec,
    train,
    train_flags,
    write_jsonl,
)

TEXTS = "red fox runs", "Task 3: add 1 and 2.", "hen", "red fox runs"


def manifest(shards):
    return json.loads((shards / "manifest.json").read_text())


@pytest.fixture(scope="module")
def borrowed(tmp_path_factory, source, bert, encoder):
    """A run on `bert`'s features, in the vocabulary of `encoder`."""
    folder = tmp_path_factory.mktemp("borrowed")
    config = shutil.copytree(bert, folder / "bert") / "config.json"
    config.write_text(config.read_text() + "\n")  # or `bert` would stand in for it, as the same revision
    shards = build(source, folder / "shards", folder / "bert", "--vocabulary", encoder, *AS_SHARDS)
    return train(shards, folder / "run", {"model.head": "copy"})


def test_data_a_alone_trains_the_run_that_a_spread_gives_on_a_whole_set(source, encoder, shards, run, tmp_path, capsys):
    alone = build(source, tmp_path / "a", encoder, "--features=a", *AS_SHARDS)
    assert not any("b.npy" in sample for sample in read_split(alone, "train"))
    spread = train(shards, tmp_path / "spread", {"model.conditioning": "a_spread"})
    assert curve(train(alone, tmp_path / "run")) == curve(spread)
    assert (manifest(alone)["format_version"], manifest(shards)["format_version"]) == (2, 1)
    assert "Data A alone" in refusal(capsys, semdec, "eval", run, "--data", alone)
    flags = train_flags(alone, tmp_path / "b", {"model.conditioning": "b_only"})
    assert "needs Data B" in refusal(capsys, semdec, "train", *flags)


def test_a_text_file_has_a_row_on_each_line_and_is_read_only_where_it_is_named(tmp_path):
    (tmp_path / "texts.TXT.gz").write_bytes(gzip.compress('\ufeffOne, "two".\r\n\r\n 007\n'.encode()))
    expected = [{"problem": text, "thinking": "", "solution": text} for text in ('One, "two".', "007")]
    assert read(tmp_path / "texts.TXT.gz") == read(tmp_path / "*.TXT.gz") == expected
    write_jsonl(tmp_path / "rows.jsonl", make_rows(1))
    assert read(tmp_path) == make_rows(1)
    for content in ("Problem;Solution\n1;2", "Go.\tGeh.", '{"problem": "1"}'):
        (tmp_path / "table.txt").write_text(content)
        with pytest.raises(library.SemdecError, match="has columns"):
            read(tmp_path / "table.txt")


@pytest.mark.parametrize("settings", [{"model.head": "copy"}, {"model.conditioning": "a_spread"}])
def test_generate_is_decode_of_encode(settings, shards, tmp_path):
    model = library.load(train(shards, tmp_path, settings), trust_remote_code=True)
    samples = read_split(shards, "val")
    a, b = model.encode([sample["text.json"]["problem"] for sample in samples], batch_size=5)
    for sample, its_a, its_b in zip(samples, a, b, strict=True):
        torch.testing.assert_close(its_a.half(), torch.tensor(sample["a.npy"]), atol=2e-3, rtol=2e-3)
        torch.testing.assert_close(its_b.half(), torch.tensor(sample["b.npy"]), atol=2e-3, rtol=2e-3)
    torch.save(model.encode(TEXTS), tmp_path / "features.pt")
    for options in ({}, {"beams": 3, "num_answers": 2}, {"temperature": 1, "seed": 3, "batch_size": 3}):
        expected = model.generate(TEXTS, max_new_tokens=9, **options)
        found = model.decode(*torch.load(tmp_path / "features.pt"), max_new_tokens=9, **options)
        assert found == expected
        assert [x.log_probability for x in found] == pytest.approx([x.log_probability for x in expected], abs=1e-4)
    if "model.head" in settings:
        with pytest.raises(library.SemdecError, match="copies tokens"):
            model.decode(a, [rows.numpy() for rows in b])


def test_encode_gives_the_true_data_a_where_generate_leaves_out_layers(source, bert, tmp_path):
    shards = build(source, tmp_path / "shards", bert, "--vocabulary", bert, "--layer=1", "--max_target_tokens=8")
    model = library.load(train(shards, tmp_path / "run", {"model.conditioning": "b_only", "train.steps": 1}))
    sample = read_split(shards, "train")[0]
    assert np.allclose(model.encode(sample["text.json"]["problem"])[0][0], sample["a.npy"], atol=1e-3)


def test_the_source_is_the_encoders_and_the_target_and_the_table_are_the_vocabularys(borrowed, shards, bert):
    folder, tokenizer = borrowed.parent / "shards", T.AutoTokenizer.from_pretrained(bert)
    for ours, theirs in zip(read_split(folder, "train"), read_split(shards, "train"), strict=True):
        assert ours["source.npy"].tolist() == tokenizer(ours["text.json"]["problem"])["input_ids"]
        assert np.array_equal(ours["target.npy"], theirs["target.npy"])
    assert torch.equal(*(load_file(set_ / "table.safetensors")["table"] for set_ in (folder, shards)))


def test_like_and_a_live_encoder_keep_the_vocabulary(borrowed, source, shards, tmp_path, capsys):
    like = "--like", borrowed.parent / "shards"
    prep("build", source, *like, "--out", tmp_path / "live", "--features=none", *AS_SHARDS)
    assert manifest(tmp_path / "live")["fingerprint"] == manifest(borrowed.parent / "shards")["fingerprint"]
    live = scores(capsys, borrowed, "--data", tmp_path / "live")
    assert live["nll"] == pytest.approx(scores(capsys, borrowed)["nll"], abs=1e-3)
    assert "another --vocabulary" in refusal(capsys, semdec, "eval", borrowed, "--data", shards)


def test_the_encoder_as_the_vocabulary_is_the_default(source, encoder, shards, tmp_path):
    assert manifest(build(source, tmp_path, encoder, "--vocabulary", encoder, *AS_SHARDS)) == manifest(shards)


def test_decoding_needs_no_encoder_beside_a_vocabulary(borrowed):
    model, encoder = library.load(borrowed, trust_remote_code=True), borrowed.parent / "bert"
    features, expected = model.encode(TEXTS), model.generate(TEXTS, max_new_tokens=5)
    moved = encoder.rename(encoder.with_name("gone"))
    try:
        model = library.load(borrowed, trust_remote_code=True)
        assert model.decode(*features, max_new_tokens=5) == expected
        with pytest.raises(library.SemdecError, match="is missing"):
            model.generate(TEXTS)
    finally:
        moved.rename(encoder)


@pytest.mark.slow
def test_compare_pairs_other_encoders_by_text_and_names_what_differs(run, borrowed, source, bert, tmp_path, capsys):
    rows = read(source)
    backwards = write_jsonl(tmp_path / "backwards.jsonl", rows[::-1])
    lossy = train(
        build(backwards, tmp_path / "shards", bert, "--vocabulary", bert, "--layer=2", *AS_SHARDS), tmp_path / "run"
    )
    columns, caption = compared(capsys, run, borrowed, lossy, "--out", tmp_path / "page.html")

    texts = [sample["text.json"] for sample in read_split(tmp_path / "shards", "val")]
    size = sum(len((text["thinking"] + text["solution"]).encode()) for text in texts)
    bits = [(s := scores(capsys, one))["nll"] * s["tokens"] / math.log(2) / size for one in (run, borrowed, lossy)]
    assert list(map(float, columns["bits per byte"])) == pytest.approx(bits, abs=6e-4)
    assert float(columns["against the first"][2].split()[0]) == pytest.approx(bits[2] - bits[0], abs=6e-4)
    assert "nats per token" not in columns
    assert columns["arm"][2] == f"encoder={bert} layer=2 pooling=mean vocabulary=bert model.head=tied"
    assert caption.count("flatters") == 1
    assert f"bert's tokens lose characters of {len(texts)} texts" in caption


def test_a_model_differs_from_itself_in_no_sample_whatever_the_order(brief_run, source, tmp_path, capsys):
    run, shards = brief_run, brief_run.parent / "shards"
    backwards, copy = write_jsonl(tmp_path / "rows.jsonl", read(source)[::-1]), tmp_path / "copy"
    prep("build", backwards, "--like", shards, "--out", tmp_path / "shards", "--trust_remote_code", *AS_SHARDS)
    train(tmp_path / "shards", copy, {"init_from": run, "train.lr": 0, "train.steps": 1})
    columns, _ = compared(capsys, run, copy, "--beams=1", "--out", tmp_path / "page.html")
    for name in ("against the first", "chrF against the first"):
        assert list(map(float, re.findall(r"[\d.]+", columns[name][1]))) == [0, 0, 0]
    assert f"data={tmp_path / 'shards'}" in columns["arm"][1]
