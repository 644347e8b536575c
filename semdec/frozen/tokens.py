"""Turning users' text into token ids, and the tokenizer files that shard sets and model folders hold."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from semdec.errors import SemdecError, first_line
from semdec.settings.run import Y_MAX_TOKENS
from semdec.shards.manifest import EncoderInfo, Manifest, TextFormat
from semdec.shards.samples import ID_DTYPE
from semdec.shards.storage import PathOrUrl

Y_TOKENIZER_FILE = "y_tokenizer.json"
TOKENIZER_FILES = "tokenizer.json", Y_TOKENIZER_FILE, "source_tokenizer.json"
_Y_PAD_ID = 0


class Tokenized(NamedTuple):
    """The token ids of one text, after its length limit has been applied."""

    ids: np.ndarray
    is_cut: bool
    """Whether the text was truncated to a token limit."""


class TokensWithOffsets(NamedTuple):
    """The token ids of one text, with the characters that each token covers."""

    ids: list[int]
    offsets: np.ndarray
    """The start and the end of each token's characters in the text, as (tokens, 2)."""


class PlainTokenizer:
    """A tokenizer that never finds a control token in a text: a user's "<|endoftext|>" is ordinary characters."""

    def __init__(self, tokenizer: Tokenizer, text: TextFormat | None) -> None:
        """Pass `text` if its BOS and EOS ids belong to this tokenizer, so that they count as control tokens."""
        self._tokenizer = _make_plain(tokenizer)

        probe = tokenizer.encode("a")
        text_positions = [i for i, sequence in enumerate(probe.sequence_ids) if sequence is not None]
        text_positions = text_positions or [len(probe) // 2]
        self.leading_ids = probe.ids[: text_positions[0]]
        """The control tokens that the tokenizer's model expects before a text, such as [CLS]."""
        self.trailing_ids = probe.ids[text_positions[-1] + 1 :]
        """The control tokens that it expects after a text, such as [SEP]."""

        target_ends = (text.bos_id, text.eos_id) if text else ()
        self.control_ids = frozenset([*target_ends, *self.leading_ids, *self.trailing_ids])
        # A Unigram model has "</s>" among its ordinary pieces, so it still finds that token in a text.
        self._replacements = {
            control_id: _spell(tokenizer, token)
            for control_id in self.control_ids
            if (token := tokenizer.id_to_token(control_id))
        }
        """For each control token, the ids of its characters."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _make_plain(self._tokenizer)  # a pickled tokenizer forgets these settings

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        results = _encode(self._tokenizer, texts)
        for index, ids in enumerate(results):
            if self._has_control_token(ids):
                results[index] = list(chain(*self._replace_control_tokens(ids)))
        return results

    def encode_with_offsets(self, texts: Sequence[str]) -> list[TokensWithOffsets]:
        results = []
        for encoding in self._tokenizer.encode_batch(texts, add_special_tokens=False):
            ids = encoding.ids
            offsets = np.array(encoding.offsets, int).reshape(-1, 2)
            if self._has_control_token(ids):
                pieces = self._replace_control_tokens(ids)
                ids = list(chain(*pieces))
                offsets = offsets.repeat([len(piece) for piece in pieces], axis=0)
            results.append(TokensWithOffsets(ids, offsets))
        return results

    def _has_control_token(self, ids: list[int]) -> bool:
        return not self._replacements.keys().isdisjoint(ids)

    def _replace_control_tokens(self, ids: list[int]) -> list[list[int]]:
        return [self._replacements.get(token_id, [token_id]) for token_id in ids]


class Tokenizers:
    """The tokenizers of a shard set or a trained model."""

    def __init__(self, main: Tokenizer, y: Tokenizer, source: Tokenizer | None = None) -> None:
        self.main = _make_plain(main)
        """The tokenizer of the decoder's vocabulary."""
        self.y = _make_plain(y)
        """The Y-Encoder's tokenizer."""
        self.source = _make_plain(source) if source else None
        """The text encoder's tokenizer, if the decoder's vocabulary comes from another model."""

    def __reduce__(self) -> tuple[type, tuple]:
        return Tokenizers, (self.main, self.y, self.source)  # the constructor restores what pickling them loses

    @staticmethod
    def of_shards(folder: PathOrUrl, manifest: Manifest) -> "Tokenizers":
        contents = (manifest.read_file(folder, name) for name in _file_names(manifest.encoder))
        return Tokenizers(*map(Tokenizer.from_buffer, contents))

    @staticmethod
    def read(folder: Path, encoder: EncoderInfo) -> "Tokenizers":
        """Read the tokenizers from a local folder."""
        try:
            return Tokenizers(*(Tokenizer.from_buffer((folder / name).read_bytes()) for name in _file_names(encoder)))
        except (ValueError, OSError) as error:
            raise SemdecError(
                f"cannot read the tokenizers in {folder}: {first_line(error)}.", "Copy it again."
            ) from error

    @staticmethod
    def from_files(files: dict[str, bytes]) -> "Tokenizers":
        """Parse the tokenizers among these file contents. This is the inverse of `files`."""
        return Tokenizers(*(Tokenizer.from_buffer(files[name]) for name in TOKENIZER_FILES if name in files))

    def files(self) -> dict[str, bytes]:
        """Serialize the tokenizers, by file name."""
        named = zip(TOKENIZER_FILES, (self.main, self.y, self.source), strict=True)
        return {name: tokenizer.to_str().encode() for name, tokenizer in named if tokenizer}

    def encode_for_y(self, solutions: Sequence[str]) -> list[Tokenized]:
        """Tokenize solutions for the Y-Encoder. An empty one gets the padding token, as attention needs a token."""
        return [
            Tokenized(np.array(ids[:Y_MAX_TOKENS] if solution else [_Y_PAD_ID], ID_DTYPE), len(ids) > Y_MAX_TOKENS)
            for solution, ids in zip(solutions, _encode(self.y, solutions), strict=True)
        ]


class SourceTokenizer:
    """Tokenizes problems for a text encoder: it adds the prefix and the control tokens, and applies the limit."""

    def __init__(self, tokenizers: Tokenizers, text: TextFormat, prefix: str | None) -> None:
        if tokenizers.source:
            self._plain = PlainTokenizer(tokenizers.source, None)
        else:
            self._plain = PlainTokenizer(tokenizers.main, text)
        self._prefix = prefix or ""
        self._max_text_tokens = text.max_source_tokens - len(self._plain.leading_ids) - len(self._plain.trailing_ids)
        if prefix and len(self._plain.encode([prefix])[0]) >= self._max_text_tokens:
            raise SemdecError(
                f"--prefix leaves no room for a problem in {text.max_source_tokens} tokens.",
                "Shorten it, or raise --max_source_tokens.",
            )

    def tokenize(self, problems: Sequence[str]) -> list[Tokenized]:
        leading, trailing, limit = self._plain.leading_ids, self._plain.trailing_ids, self._max_text_tokens
        all_ids = self._plain.encode([self._prefix + problem for problem in problems])
        return [Tokenized(np.array(leading + ids[:limit] + trailing, ID_DTYPE), len(ids) > limit) for ids in all_ids]


def _file_names(encoder: EncoderInfo) -> tuple[str, ...]:
    has_source_tokenizer = encoder.vocabulary and encoder.has_token_ids
    return TOKENIZER_FILES if has_source_tokenizer else TOKENIZER_FILES[:2]


def _make_plain(tokenizer: Tokenizer) -> Tokenizer:
    """Switch off padding, truncation and the matching of special tokens, in place."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.encode_special_tokens = True
    return tokenizer


def _spell(tokenizer: Tokenizer, token: str) -> list[int]:
    """Return ids for each character of a token. Its own piece is preferred, since encoding it may add a space."""
    ids = []
    for character in token:
        piece_id = tokenizer.token_to_id(character)
        ids += _encode(tokenizer, [character])[0] if piece_id is None else [piece_id]
    return ids


def _encode(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
