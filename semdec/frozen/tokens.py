"""A user's text as token ids, and the tokenizer files that shard sets and model folders hold."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from semdec.errors import SemdecError, summary
from semdec.settings.run import Y_MAX_TOKENS
from semdec.shards.manifest import EncoderInfo, Manifest, TextFormat
from semdec.shards.samples import ID
from semdec.shards.storage import PathOrUrl

TOKENIZER_FILES = "tokenizer.json", "y_tokenizer.json", "source_tokenizer.json"

Tokenized = tuple[np.ndarray, bool]
"""Ids, and whether a limit cut them."""


class PlainTokenizer:
    """Gives no control token for any text: "<|endoftext|>" in a user's text is text."""

    def __init__(self, tokenizer: Tokenizer, text: TextFormat | None) -> None:
        """`text` only if its ids are this tokenizer's."""
        self._tokenizer = _without_extras(tokenizer)
        probe = tokenizer.encode("a")
        own = [at for at, sequence in enumerate(probe.sequence_ids) if sequence is not None] or [len(probe) // 2]
        self.before, self.after = probe.ids[: own[0]], probe.ids[own[-1] + 1 :]
        """The control tokens that its model expects around a text."""
        # A Unigram model has "</s>" among its own pieces, and finds it in text all the same.
        ends = (text.bos_id, text.eos_id) if text else ()
        controls = {i: tokenizer.id_to_token(i) for i in (*ends, *self.before, *self.after)}
        self.controls = frozenset(controls)
        self._spelled = {i: list(chain(*_encode(tokenizer, list(token)))) for i, token in controls.items() if token}

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        spelled = self._spelled
        return [
            ids if spelled.keys().isdisjoint(ids) else [piece for i in ids for piece in spelled.get(i, [i])]
            for ids in _encode(self._tokenizer, texts)
        ]

    def located(self, texts: Sequence[str]) -> list[tuple[list[int], np.ndarray]]:
        """The `ids`, with the start and the stop (n, 2) of each one's characters."""
        found, spelled = [], self._spelled
        for encoding in self._tokenizer.encode_batch(texts, add_special_tokens=False):
            ids, spans = encoding.ids, np.array(encoding.offsets, int).reshape(-1, 2)
            if not spelled.keys().isdisjoint(ids):
                pieces = [spelled.get(i, [i]) for i in ids]
                ids, spans = list(chain(*pieces)), spans.repeat(list(map(len, pieces)), 0)
            found.append((ids, spans))
        return found


class Tokenizers:
    """The vocabulary's, the Y-Encoder's, and the encoder's where that is another model."""

    def __init__(self, main: Tokenizer, y: Tokenizer, source: Tokenizer | None = None) -> None:
        self.main, self.y, self.source = _without_extras(main), _without_extras(y), source and _without_extras(source)

    @staticmethod
    def of_shards(folder: PathOrUrl, manifest: Manifest) -> "Tokenizers":
        contents = (manifest.read_file(folder, name) for name in _files_of(manifest.encoder))
        return Tokenizers(*map(Tokenizer.from_buffer, contents))

    @staticmethod
    def read(folder: Path, encoder: EncoderInfo) -> "Tokenizers":
        try:
            return Tokenizers(*(Tokenizer.from_buffer((folder / name).read_bytes()) for name in _files_of(encoder)))
        except (ValueError, OSError) as error:
            raise SemdecError(f"cannot read the tokenizers in {folder}: {summary(error)}.", "Copy it again.") from error

    def files(self) -> dict[str, bytes]:
        named = zip(TOKENIZER_FILES, (self.main, self.y, self.source), strict=True)
        return {name: tokenizer.to_str().encode() for name, tokenizer in named if tokenizer}

    def ys(self, solutions: Sequence[str]) -> list[Tokenized]:
        """The Y-Encoder's input."""
        return [(np.array(ids[:Y_MAX_TOKENS], ID), len(ids) > Y_MAX_TOKENS) for ids in _encode(self.y, solutions)]


def _files_of(encoder: EncoderInfo) -> tuple[str, ...]:
    return TOKENIZER_FILES if encoder.vocabulary and encoder.reads_text else TOKENIZER_FILES[:2]


def _without_extras(tokenizer: Tokenizer) -> Tokenizer:
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return tokenizer


def _encode(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
