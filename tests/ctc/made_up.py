"""Frames and sounds that spell their texts, so that a tiny CTC head learns them in a few steps."""

import random

import numpy as np
import soundfile
import torch
import transformers as T

import semdec
from tests.media.made_up import RATE, tone, write_table
from tests.support import MODERN

WORDS = "red", "green", "fox", "hen", "runs", "é", "add"
LETTERS = sorted(set(" ".join(WORDS)))
LEARNED = MODERN | {"train.ctc_weight": 1, "train.infonce_weight": 0, "train.lr": 0.02, "train.batch_size": 8}
LEARNED |= {"train.steps": 70, "model.num_decoder_layers": 1}
NOTES = {"do": 300, "re": 700, "mi": 1500, "fa": 3000}
NOTE_SECONDS, REST_SECONDS = 0.2, 0.1


def frames_of(text, seed=0, frames_per_letter=3, silence=1):
    """Each letter has a channel of its own, which is high in all of the letter's frames but the last."""
    pattern = np.arange(frames_per_letter) < max(1, frames_per_letter - 1)
    frames = np.kron(np.eye(len(LETTERS))[[LETTERS.index(letter) for letter in text]], pattern[:, None])
    frames = np.pad(frames, [(1, silence), (0, 0)])
    return (frames + 0.1 * np.random.RandomState(seed).randn(*frames.shape)).astype(np.float32)


def sentences(count, words=WORDS, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(words, k=rng.randint(1, 3))) for _ in range(count)]


def build_frames(out, vocabulary, all_frames, texts, **flags):
    rows = [{"b": frames, "solution": text} for frames, text in zip(all_frames, texts, strict=True)]
    flags = {"val_fraction": 0.2, **flags}
    semdec.build(rows, columns={"data_b": "b"}, out=out, vocabulary=vocabulary, trust_remote_code=True, **flags)
    return out


def melody(text, seed=0, padding=(0, 0)):
    """A tone for each word, with a rest before, between and after them."""
    rest = np.zeros(round(REST_SECONDS * RATE), np.float32)
    sound = np.concatenate([rest, *(part for word in text.split() for part in (tone(NOTES[word], NOTE_SECONDS), rest))])
    sound = np.pad(sound, padding)
    return sound + 1e-3 * np.random.RandomState(seed).randn(len(sound)).astype(np.float32)


def write_melodies(folder, count=100):
    rows = [("file_name", "text", "singer")]
    for number, text in enumerate(sentences(count, list(NOTES))):
        padding = np.random.RandomState(number).randint(RATE // 2, size=2)
        soundfile.write(folder / f"{number}.wav", melody(text, number, padding), RATE)
        rows.append((f"{number}.wav", text, f"singer {number % 20}"))
    return write_table(folder, rows)


def save_language_model(folder, tokenizer_folder, kind="gpt2"):
    torch.manual_seed(0)
    sizes = {"vocab_size": 320, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.3, "max_position_embeddings": 8}
    more = {} if kind == "gpt2" else {"intermediate_size": 16, "num_key_value_heads": 2}
    model = T.AutoModelForCausalLM.from_config(T.AutoConfig.for_model(kind, **sizes, **more)).eval()
    model.save_pretrained(folder)
    T.PreTrainedTokenizerFast.from_pretrained(tokenizer_folder).save_pretrained(folder)
    return model
