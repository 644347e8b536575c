"""Tokenizing a problem a second time, in the decoder's vocabulary, and aligning those tokens with Data B.

A copy head needs this when the encoder has another vocabulary. It can then copy the case, accents and line breaks
that the encoder's tokenizer discards. Shards store the retokenized problem under the name `spelling`.
"""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, normalizers

from semdec.frozen.tokens import PlainTokenizer, Tokenized, Tokenizers, TokensWithOffsets
from semdec.shards.manifest import TextFormat
from semdec.shards.samples import ID_DTYPE

CANCEL_SPACE = "\b"
"""The character that cancels the space after it, in a tokenizer from `with_uniform_words`."""
_CANCELLED_SPACE = f"{CANCEL_SPACE} "
# Matches at the start of a word that has no space before it, and inside a text's literal _CANCELLED_SPACE.
_UNSPACED_WORD = r"(?<=[^ '\p{L}\p{M}\p{N}]|\W')(?=[\p{Lu}\p{Ll}\p{N}])|(?<=\x08)(?= )"


def with_uniform_words(tokenizer: Tokenizer) -> Tokenizer:
    """Return a byte-level tokenizer that splits a word in the same way wherever the word stands.

    GPT-2 splits a name in one way after a space and in another after a quote, so copied tokens would not match. The
    result puts a space before every word, with a backspace that cancels each space that the text does not have.
    A tokenizer of another type, or one that would not decode exactly, is returned unchanged.
    """
    if tokenizer.normalizer or not isinstance(tokenizer.decoder, decoders.ByteLevel):
        return tokenizer
    uniform = Tokenizer.from_str(tokenizer.to_str())
    insert_spaces = normalizers.Replace(Regex(_UNSPACED_WORD), _CANCELLED_SPACE)
    remove_spaces = decoders.Replace(_CANCELLED_SPACE, "")
    uniform.normalizer = normalizers.Sequence([insert_spaces, normalizers.Prepend(" ")])
    uniform.decoder = decoders.Sequence([uniform.decoder, remove_spaces, decoders.Strip(" ", 1, 0)])

    added_tokens = uniform.get_added_tokens_decoder().values()
    probes = [_CANCELLED_SPACE, "a\n    b", *(f"a{token.content}b" for token in added_tokens)]
    is_exact = all(uniform.decode(uniform.encode(text, add_special_tokens=False).ids, False) == text for text in probes)
    return uniform if is_exact else tokenizer


class _Coverage(NamedTuple):
    """The positions in Data B that stand for characters of the problem, and not for the prefix or a control token."""

    positions: np.ndarray
    offsets: np.ndarray
    """The start and the end of each position's characters in the problem, as (positions, 2)."""


class Retokenizer:
    """Tokenizes problems in the decoder's vocabulary, and finds the positions in Data B that cover each token."""

    def __init__(self, tokenizers: Tokenizers, text: TextFormat, prefix: str | None) -> None:
        assert tokenizers.source
        self._decoder_tokenizer = PlainTokenizer(tokenizers.main, text)
        self._encoder_tokenizer = PlainTokenizer(tokenizers.source, None)
        self._text = text
        self._prefix = prefix or ""

    def retokenize(self, problems: Sequence[str], sources: Sequence[Tokenized]) -> list[Tokenized]:
        """Retokenize the problems, given the token ids that the encoder reads of each.

        Each result has the shape (tokens, 3). Its columns are the token's id, and the start and the end of its range
        of positions in Data B. The range is empty if the encoder has no token for those characters. BOS comes first
        and covers the positions before the text, and EOS comes last and covers those after it.
        If a source was cut, only the part of the problem that the encoder reads is retokenized.
        """
        encoder_tokens = self._encoder_tokenizer.encode_with_offsets([self._prefix + problem for problem in problems])
        coverages = [self._coverage(source.ids, tokens) for source, tokens in zip(sources, encoder_tokens, strict=True)]
        visible_texts = [
            problem[: coverage.offsets.max(initial=0)] if source.is_cut else problem
            for problem, source, coverage in zip(problems, sources, coverages, strict=True)
        ]
        decoder_tokens = self._decoder_tokenizer.encode_with_offsets(visible_texts)

        limit = self._text.max_retokenized_tokens - 2  # BOS and EOS take two
        results = []
        for source, coverage, tokens in zip(sources, coverages, decoder_tokens, strict=True):
            kept = TokensWithOffsets(tokens.ids[:limit], tokens.offsets[:limit])
            results.append(Tokenized(self._align(kept, coverage, len(source.ids)), is_cut=len(tokens.ids) > limit))
        return results

    def _coverage(self, source: np.ndarray, tokens: TokensWithOffsets) -> _Coverage:
        """Match the encoder's input `source` with the tokens of the full text, whose character offsets are known."""
        source_ids = source.tolist()
        leading = len(self._encoder_tokenizer.leading_ids)
        text_length = max(0, len(source_ids) - leading - len(self._encoder_tokenizer.trailing_ids))
        runs: list  # each is a start in the source, a start in the tokens, and a length
        if source_ids[leading : leading + text_length] == tokens.ids[:text_length]:
            runs = [(leading, 0, text_length)]
        else:  # sentence-transformers may change a text before it truncates it
            runs = SequenceMatcher(None, source_ids, tokens.ids[: 2 * len(source_ids)]).get_matching_blocks()
        positions = np.concatenate([np.arange(start, start + length) for start, _, length in runs])
        token_indices = np.concatenate([np.arange(start, start + length) for _, start, length in runs])
        offsets = tokens.offsets[token_indices] - len(self._prefix)
        is_in_problem = offsets[:, 1] > 0
        return _Coverage(positions[is_in_problem], offsets[is_in_problem])

    def _align(self, tokens: TokensWithOffsets, coverage: _Coverage, source_length: int) -> np.ndarray:
        """Give each decoder token the range of positions whose characters overlap its own, and add BOS and EOS."""
        end_of_text = coverage.positions[-1] + 1 if len(coverage.positions) else 0
        positions = np.append(coverage.positions, end_of_text)
        first = coverage.offsets[:, 1].searchsorted(tokens.offsets[:, 0], "right")
        past_last = coverage.offsets[:, 0].searchsorted(tokens.offsets[:, 1])
        starts = positions[first]
        ends = np.where(past_last > first, positions[past_last - 1] + 1, starts)
        bos = [self._text.bos_id, 0, positions[0]]
        eos = [self._text.eos_id, end_of_text, source_length]
        return np.vstack([bos, np.column_stack([tokens.ids, starts, ends]), eos]).astype(ID_DTYPE)
