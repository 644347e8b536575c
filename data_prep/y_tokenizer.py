"""Training the Y-Encoder's tokenizer on the solutions."""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from semdec.config import Y_VOCAB_SIZE

# Training a BPE takes time in the square of a word's length. A word is a run of letters, digits, spaces or others.
_LONGEST_BPE_WORD = 10_000
_WORD = re.compile(r"[^\W\d_]+|\d+|\s+|(?:[^\w\s]|_)+")


def train_y_tokenizer(solutions: list[str]) -> Tokenizer:
    """A byte-level BPE with pad id 0. Few solutions give fewer than the full number of tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=Y_VOCAB_SIZE, special_tokens=["<pad>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(map(_without_endless_words, solutions), trainer)
    return tokenizer


def _without_endless_words(text: str) -> str:
    return _WORD.sub(lambda word: word[0][:_LONGEST_BPE_WORD], text) if len(text) > _LONGEST_BPE_WORD else text
