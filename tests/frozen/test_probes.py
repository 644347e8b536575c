"""Odd encoders give the features that they give for each text alone, or are refused with the cause."""

import os
import shutil
import subprocess
from unittest.mock import patch

import peft
import pytest
import torch
import transformers as T
from safetensors.torch import load_file, save_file

import semdec
from semdec.shards.manifest import Manifest
from tests.frozen.test_encoder import assert_stored
from tests.oracle.step import read_split
from tests.support import BIN, MINILM, build, refusal, slow, train, write_jsonl

SMALL = {"vocab_size": 320, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
TOWERS = {"text_config": SMALL | {"max_position_embeddings": 40}, "vision_config": SMALL | {"image_size": 32}}
T5 = {"vocab_size": 320, "d_model": 16, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 2}
# Each with the part that reads text, and the longest text that it takes.
MODELS = {
    "fnet": (lambda: T.FNetModel(T.FNetConfig(**SMALL)), "", 512),
    "convbert": (lambda: T.ConvBertModel(T.ConvBertConfig(**SMALL, embedding_size=16)), "", 512),
    "roberta": (lambda: T.RobertaModel(T.RobertaConfig(**SMALL, max_position_embeddings=40)), "", 38),
    "no pooler": (lambda: T.BertModel(T.BertConfig(**SMALL), add_pooling_layer=False), "", 512),
    "clip": (lambda: T.CLIPModel(T.CLIPConfig(**TOWERS)), "text_model", 40),
    "siglip": (lambda: T.SiglipModel(T.SiglipConfig(**TOWERS)), "text_model", 40),
    "dpr": (lambda: T.DPRQuestionEncoder(T.DPRConfig(**SMALL)), "question_encoder.bert_model", 512),
    "t5": (lambda: T.T5EncoderModel(T.T5Config(**T5)), "", 2048),
}


@pytest.fixture
def tokenizer(encoder):
    return T.PreTrainedTokenizerFast.from_pretrained(encoder)


def saved(folder, *parts):
    for part in parts:
        part.save_pretrained(folder)
    return folder


def bert():
    return T.BertModel(T.BertConfig(**SMALL)).eval()


@torch.no_grad()
def assert_features_of(model, shards):
    for sample in read_split(shards, "train"):
        ids = torch.tensor(sample["source.npy"]).long()[None]
        assert_stored(sample["b.npy"], model(input_ids=ids).last_hidden_state[0])


@pytest.mark.parametrize("name", [name if name in ("roberta", "clip") else slow(name) for name in MODELS])
def test_data_b_is_the_text_parts_output_for_each_problem_alone(source, tokenizer, tmp_path, warnings, name):
    make, part, limit = MODELS[name]
    model = make().eval()
    shards = build(source, tmp_path / "shards", saved(tmp_path / "model", model, tokenizer))
    assert_features_of(model.get_submodule(part), shards)
    assert (Manifest.read(shards).text.max_source_tokens, warnings) == (limit, [])


def test_missing_weights_and_a_missing_tokenizer_are_named(source, tokenizer, tmp_path, capsys):
    folder = saved(tmp_path / "model", bert())
    assert "has no tokenizer files" in refusal(capsys, build, source, tmp_path / "shards", folder)
    weights = load_file(saved(folder, tokenizer) / "model.safetensors")
    weights["_orig_mod.lost"] = weights.pop("encoder.layer.0.output.dense.bias")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert "encoder.layer.0.output.dense.bias" in refusal(capsys, build, source, tmp_path / "shards", folder)


def test_a_token_without_a_row_is_spelled_and_a_larger_vocabulary_refused(tokenizer, tmp_path, capsys):
    tokenizer.add_tokens(["<slot>"])
    source = write_jsonl(tmp_path / "a.jsonl", [{"problem": "a <slot>", "solution": "b <slot>"}])
    shards = build(source, tmp_path / "shards", saved(tmp_path / "model", bert(), tokenizer), "--val_fraction=0")
    (sample,) = read_split(shards, "train")
    assert max(*sample["source.npy"], *sample["target.npy"]) < 320
    assert tokenizer.decode(sample["target.npy"][1:-1].tolist()) == "b <slot>"
    short = saved(tmp_path / "short", T.BertModel(T.BertConfig(**SMALL | {"vocab_size": 99})), tokenizer)
    assert "has 99 rows" in refusal(capsys, build, source, tmp_path / "other", short)


def test_an_adapter_is_applied_and_pinned_with_its_base(source, tokenizer, tmp_path, capsys):
    base = T.AutoModel.from_pretrained(saved(tmp_path / "base", bert()))
    adapted = peft.get_peft_model(base, peft.LoraConfig(target_modules=["value"], init_lora_weights=False)).eval()
    folder = saved(tmp_path / "adapter", adapted, tokenizer)
    with patch("semdec.frozen.loading.find_spec", return_value=None):
        assert "Install peft" in refusal(capsys, build, source, tmp_path / "shards", folder)
    assert_features_of(adapted, build(source, tmp_path / "shards", folder))
    run = train(tmp_path / "shards", tmp_path / "run", {"train.steps": 1})
    semdec.load(run)
    saved(tmp_path / "base", bert())
    with pytest.raises(semdec.SemdecError, match="is not the one"):
        semdec.load(run)


@pytest.mark.skipif(T.__version__.startswith("4."), reason="there, this tokenizer is made from a sentencepiece file")
def test_a_language_mark_is_shown_and_can_be_chosen(encoder, tmp_path, capsys):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *map(chr, range(33, 127))]
    tokenizer = T.NllbTokenizer(vocab={piece: at for at, piece in enumerate(pieces)}, merges=[])
    folder, source = (
        saved(tmp_path / "model", bert(), tokenizer),
        write_jsonl(tmp_path / "a.jsonl", [{"problem": "p", "solution": "s"}]),
    )
    shards = build(
        source, tmp_path / "shards", folder, "--language=deu_Latn", "--val_fraction=0", "--vocabulary", encoder
    )
    assert "as deu_Latn" in capsys.readouterr().err
    assert read_split(shards, "train")[0]["source.npy"][0] == tokenizer.convert_tokens_to_ids("deu_Latn")
    for model, remedy in ((folder, "like eng_Latn"), (encoder, "Leave out --language")):
        assert remedy in refusal(capsys, build, source, tmp_path / "other", model, "--language=de")


@pytest.mark.slow
def test_offline_a_pooling_file_that_was_never_fetched_is_not_a_missing_one(source, tmp_path):
    from huggingface_hub import hf_hub_download

    hf_hub_download(MINILM, "config.json", cache_dir=tmp_path / "cache")
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    command = [BIN / "semdec-prep", "build", source, "--out", tmp_path / "shards", "--encoder", MINILM]
    assert "pass --pooling" in subprocess.run(command, env=env, capture_output=True, text=True).stderr


def test_an_encoder_of_sound_or_pictures_is_refused(source, tokenizer, tmp_path, capsys):
    for kind, config in (("sound", T.WhisperConfig()), ("pictures", T.ViTConfig())):
        folder = saved(tmp_path / kind, config, tokenizer)
        assert f"reads {kind}" in refusal(capsys, build, source, tmp_path / "shards", folder)


def test_the_last_layer_is_the_models_own_output(source, tokenizer, tmp_path):
    ids = dict.fromkeys(["pad_token_id", "eos_token_id", "bos_token_id", "cls_token_id", "sep_token_id"], 2)
    model = T.ModernBertModel(T.ModernBertConfig(**SMALL, **ids)).eval()
    shards = build(source, tmp_path / "shards", saved(tmp_path / "model", model, tokenizer), "--layer=-1")
    assert_features_of(model, shards)
    assert Manifest.read(shards).encoder.layer is None


def test_an_encoder_that_shortens_or_cannot_take_a_text_is_explained(tokenizer, tmp_path, capsys):
    config = T.FunnelConfig(vocab_size=320, block_sizes=[1, 1, 1], d_model=16, n_head=2, d_head=8, d_inner=16)
    base, whole = (
        saved(tmp_path / kind.__name__, kind(config), tokenizer) for kind in (T.FunnelBaseModel, T.FunnelModel)
    )
    command = build, write_jsonl(tmp_path / "a.jsonl", [{"problem": "hen", "solution": "s"}]), tmp_path / "shards"
    assert "not one for each" in refusal(capsys, *command, base)
    assert "not one for each" in refusal(capsys, *command, whole, "--layer=2")
    assert "--prefix" in refusal(capsys, *command, whole)
    build(*command[1:], whole, "--prefix=1 2 3 4 5 6 ", "--overwrite")


@pytest.mark.slow
def test_code_from_another_repository_stays_at_its_commit(encoder, source, tmp_path):
    def publish(commit, more=""):
        (repository / "snapshots" / commit).mkdir(parents=True)
        (repository / "snapshots" / commit / code.name).write_text(code.read_text() + more)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)

    folder, repository = shutil.copytree(encoder, tmp_path / "model"), tmp_path / "hub/models--someone--code"
    code = (folder / "modeling_tiny_lite.py").rename(tmp_path / "modeling_tiny_lite.py")
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"modeling_tiny_lite.', '"someone/code--modeling_tiny_lite.'))
    env = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    command = [BIN / "semdec-prep", "build", source, "--trust_remote_code", "--out"]
    publish("a" * 40)
    subprocess.run([*command, tmp_path / "first", "--encoder", folder], env=env, check=True)
    publish("b" * 40, "\nraise SystemExit('the new code ran')\n")
    subprocess.run([*command, tmp_path / "second", "--like", tmp_path / "first"], env=env, check=True)
    assert Manifest.read(tmp_path / "second").encoder.revision.endswith("+" + "a" * 40)
