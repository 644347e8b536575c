"""Data A of a sentence-transformers model is that library's own vector, in shards and wherever the model is used."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers as T
from safetensors.torch import save_file
from sentence_transformers import SentenceTransformer

import semdec
from semdec.shards.manifest import Manifest
from tests.frozen.test_encoder import assert_stored
from tests.frozen.test_probes import SMALL, T5
from tests.oracle.step import read_split
from tests.support import MINILM, WORD_PIECES, build, prep, refusal, scores, slow, train, write_jsonl

PROBLEMS = ["Red fox runs", "hen", "So 3 plus 1. " * 9 + "Green"]
DENSE = {"in_features": 16, "out_features": 5, "bias": False, "activation_function": "torch.nn.modules.activation.Tanh"}
POOLING, MODEL, BERT = "1_Pooling/config.json", "config_sentence_transformers.json", "sentence_bert_config.json"
CHANGES = {
    "max pooling": {POOLING: {"pooling_mode": "max"}},
    "last token": {POOLING: {"pooling_mode": "lasttoken"}},
    "default prompt, not pooled": {
        POOLING: {"include_prompt": False},
        MODEL: {"prompts": {"q": "Task: " * 12}, "default_prompt_name": "q"},
    },
    "matryoshka": {MODEL: {"truncate_dim": 6}},
    "lower case": {BERT: {"do_lower_case": True}},
    "short": {BERT: {"max_seq_length": 10}},
    "dense": {"2_Dense/config.json": DENSE},
}


@pytest.fixture
def rows(tmp_path):
    return write_jsonl(tmp_path / "rows.jsonl", [{"problem": problem, "solution": "yes"} for problem in PROBLEMS])


def save(folder, encoder, changes):
    torch.manual_seed(0)
    sizes = {"vocab_size": 320, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokenizer = T.PreTrainedTokenizerFast.from_pretrained(encoder, model_input_names=["input_ids", "attention_mask"])
    for part in (tokenizer, T.BertModel(T.BertConfig(**sizes))):
        part.save_pretrained(folder)
    files = {POOLING: {"embedding_dimension": 16, "pooling_mode": "mean"}, BERT: {"max_seq_length": 99}}
    files |= {name: files.get(name, {}) | change for name, change in changes.items()}
    paths = ["", *(name.partition("/")[0] for name in files if "/" in name)]
    kinds = (f"sentence_transformers.models.{path[2:] or 'Transformer'}" for path in paths)
    files["modules.json"] = [{"name": f"m{path}", "path": path, "type": next(kinds)} for path in paths]
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    if "2_Dense" in paths:
        save_file({"linear.weight": torch.randn(5, 16)}, folder / "2_Dense/model.safetensors")
    return folder


def assert_own_vectors(shards, name, problems):
    own = SentenceTransformer(str(name), device="cpu").encode(problems, normalize_embeddings=True)
    np.testing.assert_allclose([sample["a.npy"] for sample in read_split(shards, "train")], own, atol=1e-3)
    return own


@pytest.mark.parametrize("name", [name if name in ("dense", "short") else slow(name) for name in CHANGES])
def test_each_setting_of_the_library_counts(encoder, rows, tmp_path, name):
    folder = save(tmp_path / "model", encoder, CHANGES[name])
    shards = build(rows, tmp_path / "shards", folder, "--val_fraction=0")
    own = assert_own_vectors(shards, folder, PROBLEMS)
    assert Manifest.read(shards).counts["cut_source"] == (name == "short")
    model = semdec.load(train(shards, tmp_path / "run", {"train.steps": 1}))
    np.testing.assert_allclose(model.encode(PROBLEMS)[0], own, atol=1e-5)


@pytest.mark.parametrize("kind", ["t5", "chat"])
def test_t5_and_a_causal_model_with_a_chat_template(encoder, rows, tmp_path, kind):
    folder = save(tmp_path / "model", encoder, CHANGES["last token"])
    if kind == "t5":
        T.T5EncoderModel(T.T5Config(**T5)).save_pretrained(folder)
    else:
        T.LlamaModel(T.LlamaConfig(**SMALL)).save_pretrained(folder)
        template = "{% for m in messages %}<s>So: {{ m['content'] }}</s>{% endfor %}"
        T.AutoTokenizer.from_pretrained(
            encoder, trust_remote_code=True, chat_template=template, padding_side="left"
        ).save_pretrained(folder)
        method = {"method": "forward", "method_output_name": "last_hidden_state"}
        methods = {"text": method, "message": method}
        (folder / BERT).write_text(json.dumps({"modality_config": methods, "module_output_name": "token_embeddings"}))
    shards = build(rows, tmp_path / "shards", folder, "--val_fraction=0", "--layer=0")
    assert_own_vectors(shards, folder, PROBLEMS)
    assert (read_split(shards, "train")[0]["source.npy"][0] == 0) == (kind == "chat")


def test_minilm_reads_as_far_as_it_does_for_an_index(tmp_path):
    problem = "The garden needs rain. " * 52 + "Shares fell after the vote. " * 35
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"problem": problem, "solution": "two"}])
    assert_own_vectors(build(rows, tmp_path / "shards", MINILM, WORD_PIECES, "--val_fraction=0"), MINILM, [problem])


@torch.no_grad()
def test_a_layer_a_prefix_and_live_features_work_and_its_settings_are_pinned(encoder, rows, tmp_path, capsys):
    folder = save(tmp_path / "model", encoder, CHANGES["default prompt, not pooled"])
    shards = build(rows, tmp_path / "shards", folder, "--layer=1", "--prefix=Add: ", "--val", rows)
    plain, tokenizer = T.AutoModel.from_pretrained(folder), T.AutoTokenizer.from_pretrained(folder)
    for sample, problem in zip(read_split(shards, "val"), PROBLEMS, strict=True):
        ids = torch.tensor([tokenizer("Add: " + problem)["input_ids"]])
        assert_stored(sample["b.npy"], plain(ids, output_hidden_states=True).hidden_states[1][0])
    with torch.enable_grad():
        run = train(shards, tmp_path / "run")
    prep("build", rows, "--like", run, "--features=none", "--val_fraction=1", "--out", tmp_path / "live")
    assert scores(capsys, run, "--data", tmp_path / "live")["nll"] == pytest.approx(scores(capsys, run)["nll"], 1e-3)
    save(folder, encoder, CHANGES["max pooling"])
    with pytest.raises(semdec.SemdecError, match="is not the one"):
        semdec.load(run)


def test_a_set_keeps_the_pooling_that_it_was_built_with(encoder, rows, tmp_path, monkeypatch, capsys):
    folder = save(tmp_path / "model", encoder, CHANGES["max pooling"])
    with monkeypatch.context() as before:
        before.setattr("semdec.encoders.text.is_sentence_transformer", lambda _: False)
        shards = build(rows, tmp_path / "shards", folder, "--val_fraction=0")
    build(rows, shards, folder, "--val_fraction=0")
    assert "is built already" in capsys.readouterr().err
    told = build(rows, tmp_path / "told", folder, "--val_fraction=0", "--pooling=mean")
    assert Manifest.read(shards).fingerprint == Manifest.read(told).fingerprint


def test_no_module_is_unpickled_or_imported_unasked(encoder, rows, tmp_path, capsys):
    folder = save(tmp_path / "model", encoder, CHANGES["dense"])
    shutil.move(folder / "2_Dense/model.safetensors", folder / "2_Dense/pytorch_model.bin")
    command = "build", rows, "--encoder", folder, "--out", tmp_path / "shards"
    assert "unpickles nothing" in refusal(capsys, prep, *command)
    (folder / "modules.json").write_text(
        (folder / "modules.json").read_text().replace("sentence_transformers.models.D", "own.D")
    )
    assert "--trust_remote_code" in refusal(capsys, prep, *command)


def test_prompts_without_a_default_are_suggested_by_name(encoder, rows, tmp_path, capsys):
    folder = save(tmp_path / "model", encoder, {MODEL: {"prompts": {"document": "", "query": "query: "}}})
    build(rows, tmp_path / "shards", folder)
    assert "pass --prefix 'query: ' for its prompt 'query'." in capsys.readouterr().err
