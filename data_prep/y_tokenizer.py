"""Training the Y-Encoder's tokenizer on a build's solutions."""

import re

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from semdec.settings.run import Y_VOCAB_SIZE

_MAX_WORD_CHARACTERS = 10_000  # the time to train a BPE grows with the square of a word's length
_WORD = re.compile(r"[^\W\d_]+|\d+|\s+|(?:[^\w\s]|_)+")  # a run of letters, of digits, of spaces, or of anything else


def train_y_tokenizer(solutions: list[str]) -> Tokenizer:
    """Train a byte-level BPE with pad id 0. A string that occurs only once gets no token, since models are shared."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=Y_VOCAB_SIZE,
        special_tokens=["<pad>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        min_frequency=2,
        show_progress=False,
    )
    tokenizer.train_from_iterator(map(_truncate_long_words, solutions), trainer)
    return tokenizer


def _truncate_long_words(text: str) -> str:
    if len(text) <= _MAX_WORD_CHARACTERS:
        return text
    return _WORD.sub(lambda word: word[0][:_MAX_WORD_CHARACTERS], text)
