"""Stored features are the encoder's own, for Semantic-Lite-2's interface and for real hub models."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModel, AutoTokenizer

import semdec
from semdec.batches.prefetcher import Prefetcher
from semdec.settings.run import ModelConfig
from semdec.shards.manifest import Manifest
from tests import support
from tests.oracle.step import read_split
from tests.support import (
    MINILM,
    assert_same_curve,
    build,
    curve,
    make_rows,
    metrics,
    prep,
    refusal,
    save_tiny_encoder,
    slow,
    train,
    write_jsonl,
)


def assert_stored(stored, own):
    torch.testing.assert_close(torch.tensor(stored).float(), own.float(), rtol=2e-3, atol=1e-4 * own.abs().max().item())


@torch.no_grad()
def test_semantic_lite_features_are_those_of_each_problem_alone(shards, encoder):
    model = AutoModel.from_pretrained(encoder, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(encoder, trust_remote_code=True)
    for sample in read_split(shards, "train"):
        ids = tokenizer(sample["text.json"]["problem"], return_tensors="pt")["input_ids"]
        assert sample["source.npy"].tolist() == ids[0].tolist()
        assert_stored(sample["a.npy"], model(ids, torch.ones_like(ids))[0])
        assert_stored(sample["b.npy"], model.backbone(ids, torch.ones_like(ids)).last_hidden_state[0])
    assert torch.equal(load_file(shards / "table.safetensors")["table"], model.backbone.embedding.weight)


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "pooling", "bos_and_eos"),
    [
        (MINILM, "mean", ["[CLS]", "[SEP]"]),
        slow(MINILM, "cls", ["[CLS]", "[SEP]"]),
        slow("distilbert/distilgpt2", "last", ["<|endoftext|>", "<|endoftext|>"]),
        slow("HuggingFaceTB/SmolLM2-135M-Instruct", "mean", ["<|im_start|>", "<|im_end|>"]),
        slow("google-t5/t5-small", "mean", ["<pad>", "</s>"]),
    ],
)
def test_a_hub_models_features_are_those_of_each_problem_alone(tmp_path, name, pooling, bos_and_eos):
    source, out = write_jsonl(tmp_path / "rows.jsonl", make_rows(5)), tmp_path / "shards"
    flags = "--encoder", name, "--vocabulary", name, "--pooling", pooling, "--val_fraction=0", "--layer=-1"
    prep("build", source, "--out", out, *flags)
    model, tokenizer = AutoModel.from_pretrained(name, dtype=torch.float32), AutoTokenizer.from_pretrained(name)
    model = model.encoder if "t5" in name else model

    samples = read_split(out, "train")
    assert len({len(sample["source.npy"]) for sample in samples}) > 2
    for sample in samples:
        b = model(tokenizer(sample["text.json"]["problem"], return_tensors="pt")["input_ids"]).last_hidden_state[0]
        a = {"mean": b.mean(0), "cls": b[0], "last": b[-1]}[pooling]
        assert_stored(sample["b.npy"], b)
        assert_stored(sample["a.npy"], a / a.norm())
        assert tokenizer.convert_ids_to_tokens(sample["target.npy"][[0, -1]].tolist()) == bos_and_eos
    assert torch.equal(load_file(out / "table.safetensors")["table"].float(), model.get_input_embeddings().weight)

    with torch.enable_grad():
        (first,) = metrics(train(out, tmp_path / "run", {"train.steps": 1, "train.batch_size": 2}))
    assert abs(first["ce"] - math.log(len(model.get_input_embeddings().weight))) < 1
    info = Manifest.read(out).encoder
    assert len(info.revision) == 40
    assert 0.4 < info.shape.b.gain * b.square().mean().sqrt() < 2.5
    shutil.rmtree(out)


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "layer", "index"), [(MINILM, 0, 0), ("google-t5/t5-small", -3, 4), ("distilbert/distilgpt2", 2, 2)]
)
@pytest.mark.slow
def test_a_layer_gives_data_b_and_leaves_data_a(tmp_path, name, layer, index):
    source, out = write_jsonl(tmp_path / "rows.jsonl", make_rows(3)), tmp_path / "shards"
    prep("build", source, "--out", out, "--encoder", name, f"--layer={layer}", "--val_fraction=0")
    model, info = AutoModel.from_pretrained(name), Manifest.read(out).encoder
    model = model.encoder if "t5" in name else model
    assert info.layer == index

    live, b_only = replace(Manifest.read(out), features="none"), ModelConfig(conditioning="b_only")
    shortened = Prefetcher.of(out, live, b_only, False, torch.device("cpu")).encoder.backbone
    assert shortened.model.num_parameters() < model.num_parameters()
    for sample in read_split(out, "train"):
        found = model(torch.tensor(sample["source.npy"]).long()[None], output_hidden_states=True)
        mean = found.last_hidden_state[0].mean(0)
        assert_stored(sample["a.npy"], mean / mean.norm())
        assert_stored(sample["b.npy"], found.hidden_states[layer][0])
        assert_stored(sample["b.npy"], shortened([sample["source.npy"]]).b)
    shutil.rmtree(out)


def test_a_layer_stays_with_the_set_its_copies_and_its_models(encoder, source, tmp_path, capsys):
    folder, config = tmp_path / "gpt2", transformers.GPT2Config(vocab_size=500, n_embd=16, n_layer=3, n_head=2)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(encoder / "tokenizer.json"), eos_token="</s>")
    torch.manual_seed(0)
    for part in (tokenizer, transformers.GPT2Model(config)):
        part.save_pretrained(folder)
    last = build(source, tmp_path / "last", folder, "--val_fraction=0.25", "--layer=-1")
    stored = build(source, tmp_path / "stored", folder, "--val_fraction=0.25", "--layer=1")
    live = build(source, tmp_path / "live", folder, "--val_fraction=0.25", "--like", stored, "--features=none")
    manifests = [json.loads((shards / "manifest.json").read_text()) for shards in (last, stored, live)]
    assert [(m["format_version"], "layer" in m["encoder"]) for m in manifests] == [(1, False), (2, True), (2, True)]
    assert manifests[0]["fingerprint"] != manifests[1]["fingerprint"] == manifests[2]["fingerprint"]

    run, other = (train(s, tmp_path / f"{s.name}-run", {"model.conditioning": "b_only"}) for s in (stored, live))
    assert_same_curve(curve(other), curve(run), 2e-3)
    assert "another --layer" in refusal(capsys, support.semdec, "eval", run, "--data", last)
    support.semdec("eval", run, "--samples", tmp_path / "rows.jsonl")
    rows = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    row = next(row for row, s in zip(rows, read_split(stored, "val"), strict=True) if not s["text.json"]["thinking"])
    assert semdec.load(run).score(row["problem"], row["solution"]) == pytest.approx([-row["nll"] * row["tokens"]], 1e-4)

    assert "to 3, or from -1 down to -4" in refusal(capsys, build, source, tmp_path / "far", folder, "--layer=4")
    assert "Leave out --layer" in refusal(capsys, build, source, tmp_path / "none", encoder, "--layer=1")


@pytest.mark.parametrize("prefix", ["query: ", "[a] ", "12"])
def test_a_prefix_is_stored_as_typed_and_gives_the_samples_of_prefixed_rows(encoder, tmp_path, prefix):
    rows = make_rows(4)
    by_hand = write_jsonl(tmp_path / "by-hand.jsonl", [row | {"problem": prefix + row["problem"]} for row in rows])
    theirs = build(by_hand, tmp_path / "theirs", encoder, "--val_fraction=0")
    source = write_jsonl(tmp_path / "rows.jsonl", rows)
    ours = build(source, tmp_path / "ours", encoder, "--val_fraction=0", "--prefix", prefix)
    manifest = json.loads((ours / "manifest.json").read_text())
    assert (manifest["format_version"], manifest["encoder"]["prefix"]) == (2, prefix)
    for row, own, other in zip(rows, read_split(ours, "train"), read_split(theirs, "train"), strict=True):
        assert own["text.json"]["problem"] == row["problem"]
        assert all((own[key] == other[key]).all() for key in ("source.npy", "a.npy", "b.npy"))


def test_a_prefix_stays_with_the_sets_copies_and_its_models(encoder, source, shards, tmp_path, capsys):
    first = build(source, tmp_path / "first", encoder, "--val_fraction=0.25", "--prefix=query: ")
    copy = build(source, tmp_path / "copy", encoder, "--val_fraction=0.25", "--like", first)
    assert Manifest.read(copy).fingerprint == Manifest.read(first).fingerprint
    run = train(copy, tmp_path / "run")
    support.semdec("eval", run, "--samples", tmp_path / "rows.jsonl")
    rows = map(json.loads, (tmp_path / "rows.jsonl").read_text().splitlines())
    row = next(row for row, s in zip(rows, read_split(copy, "val"), strict=True) if not s["text.json"]["thinking"])
    score = semdec.load(run, trust_remote_code=True).score(row["problem"], row["solution"])
    assert score == pytest.approx([-row["nll"] * row["tokens"]], 1e-4)

    assert "another --prefix" in refusal(capsys, support.semdec, "eval", run, "--data", shards)
    too_long = "--max_source_tokens=8", "--prefix", "query: " * 8
    assert "no room for a problem" in refusal(capsys, build, source, tmp_path / "long", encoder, *too_long)


@pytest.fixture
def broken_encoder(encoder, tmp_path):
    """Its code leaves a trace and fails."""
    folder = shutil.copytree(encoder, tmp_path / "broken")
    with (folder / "modeling_tiny_lite.py").open("a") as code:
        code.write(f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()\nraise AttributeError('no rope_theta')\n")
    return folder


def test_remote_code_does_not_run_without_its_flag(broken_encoder, source, tmp_path, capsys):
    error = refusal(capsys, prep, "build", source, "--out", tmp_path / "shards", "--encoder", broken_encoder)
    assert "--trust_remote_code" in error
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "shards").exists()


def test_remote_code_that_fails_on_transformers_5_names_the_extra(broken_encoder, source, tmp_path, capsys):
    error = refusal(capsys, build, source, tmp_path / "shards", broken_encoder)
    assert (tmp_path / "ran").exists()
    assert "no rope_theta" in error
    assert ("[semantic-lite]" in error) == transformers.__version__.startswith("5")


def test_remote_code_that_loads_and_then_fails_is_explained_too(encoder, source, tmp_path, capsys):
    folder = shutil.copytree(encoder, tmp_path / "late")
    with (folder / "modeling_tiny_lite.py").open("a") as code:
        code.write("\nBackbone.forward = lambda self, **_: self.rope_theta\n")
    error = refusal(capsys, build, source, tmp_path / "shards", folder)
    assert "rope_theta" in error
    assert ("[semantic-lite]" in error) == transformers.__version__.startswith("5")


def test_a_problem_too_long_for_the_gpus_memory_names_the_limit(encoder, source, tmp_path, capsys):
    def fail(module, inputs):
        if isinstance(module, torch.nn.Embedding) and inputs[0].shape[1] > 40:
            raise torch.OutOfMemoryError

    with torch.nn.modules.module.register_module_forward_pre_hook(fail):
        assert "--max_source_tokens" in refusal(capsys, build, source, tmp_path / "shards", encoder)


def test_pickled_weights_are_not_loaded(encoder, source, tmp_path, capsys):
    folder = shutil.copytree(encoder, tmp_path / "pickled")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert "safetensors" in refusal(capsys, build, source, tmp_path / "shards", folder)


def test_a_feature_too_large_for_fp16_is_never_stored(encoder, source, tmp_path, capsys):
    folder = shutil.copytree(encoder, tmp_path / "loud")
    weights = load_file(folder / "model.safetensors")
    weights["backbone.mix.bias"][3] = 1e5
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert "--features none" in refusal(capsys, build, source, tmp_path / "shards", folder)


def test_a_live_encoder_that_has_changed_is_refused(source, tmp_path, capsys):
    shards = build(source, tmp_path / "shards", save_tiny_encoder(tmp_path / "encoder"), "--features=none")
    save_tiny_encoder(tmp_path / "encoder", seed=1)
    assert "is not the one" in refusal(capsys, train, shards, tmp_path / "run", {"trust_remote_code": True})


@pytest.mark.parametrize("special", [{"unk_token": "<pad>"}, {"eos_token": "</s>", "padding_side": "left"}])
def test_odd_special_tokens_left_padding_spare_rows_and_a_short_limit_all_work(encoder, source, tmp_path, special):
    folder, tokenizer = tmp_path / "odd", Tokenizer.from_file(str(encoder / "tokenizer.json"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    model = transformers.GPT2Model(
        transformers.GPT2Config(vocab_size=500, n_positions=24, n_embd=16, n_layer=1, n_head=2)
    )
    model.eval().save_pretrained(folder)
    shards = build(source, tmp_path / "shards", folder)

    assert Manifest.read(shards).counts["cut_source"] > 0
    for sample in read_split(shards, "train"):
        ids = torch.tensor([tokenizer.encode(sample["text.json"]["problem"]).ids[:24]])
        assert_stored(sample["b.npy"], model(ids).last_hidden_state[0])
    assert len(semdec.load(train(shards, tmp_path / "run")).generate(["red " * 50, "hen"], max_new_tokens=3)) == 2
