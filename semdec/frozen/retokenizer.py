"""A problem's spelling: its tokens in a vocabulary that is not the encoder's, each tied to the encoder's states.

With it a head copies into any vocabulary, with the case, accents and line breaks that the encoder may never have seen.
"""

from collections.abc import Sequence
from difflib import SequenceMatcher

import numpy as np
from tokenizers import Regex, Tokenizer, decoders, normalizers

from semdec.frozen.tokens import PlainTokenizer, Tokenized, Tokenizers
from semdec.shards.manifest import EncoderInfo, TextFormat
from semdec.shards.samples import ID

_NO_SPACE = "\b "
_UNSPACED_WORD = r"(?<=[^ '\p{L}\p{M}\p{N}]|\W')(?=[\p{Lu}\p{Ll}\p{N}])|(?<=\x08)(?= )"  # or a text's own _NO_SPACE


def with_uniform_words(tokenizer: Tokenizer) -> Tokenizer:
    """GPT-2 cuts a name in one way after a space, and in another after a quote or a line break, so no copy matches.

    Here every word has a space before it, and a backspace takes away one that the text lacks. Other kinds stay.
    """
    if tokenizer.normalizer or not isinstance(tokenizer.decoder, decoders.ByteLevel):
        return tokenizer
    uniform = Tokenizer.from_str(tokenizer.to_str())
    marked = normalizers.Replace(Regex(_UNSPACED_WORD), _NO_SPACE)
    uniform.normalizer = normalizers.Sequence([marked, normalizers.Prepend(" ")])
    uniform.decoder = decoders.Sequence([uniform.decoder, decoders.Replace(_NO_SPACE, ""), decoders.Strip(" ", 1, 0)])
    probes = [_NO_SPACE, "a\n    b", *(f"a{token.content}b" for token in uniform.get_added_tokens_decoder().values())]
    is_exact = all(uniform.decode(uniform.encode(text, add_special_tokens=False).ids, False) == text for text in probes)
    return uniform if is_exact else tokenizer


class Retokenizer:
    def __init__(self, tokenizers: Tokenizers, text: TextFormat, info: EncoderInfo) -> None:
        assert tokenizers.source
        self._ours, self._theirs = PlainTokenizer(tokenizers.main, text), PlainTokenizer(tokenizers.source, None)
        self._text, self._prefix = text, info.prefix or ""

    def spelled(self, problems: Sequence[str], sources: list[Tokenized]) -> tuple[list[Tokenized], list[np.ndarray]]:
        """The sources, which count as cut if their spellings are, and those: rows (P, 3) of an id, and the start and
        the stop of its rows in Data B. They are equal where the encoder has no token for it.

        BOS comes first, for the rows before the problem's own, and EOS last, for those after them.
        Of a problem that the encoder's limit has cut, only the part that it reads is spelled.
        """
        read = self._theirs.located([self._prefix + problem for problem in problems])
        states = [self._states(source, *own) for (source, _), own in zip(sources, read, strict=True)]
        ends = [spans.max(initial=0) if cut else None for (_, spans), (_, cut) in zip(states, sources, strict=True)]
        tokens = self._ours.located([problem[:end] for problem, end in zip(problems, ends, strict=True)])
        room, marked, spellings = self._text.max_spelling_tokens - 2, [], []
        for (source, cut), (ids, spans), own in zip(sources, tokens, states, strict=True):
            marked.append((source, cut or len(ids) > room))
            spellings.append(self._tied(ids[:room], spans[:room], *own, len(source)))
        return marked, spellings

    def _states(self, source: np.ndarray, ids: list[int], spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows of Data B that stand for characters of the problem, and those (n, 2)."""
        given, skipped = source.tolist(), len(self._theirs.before)
        count = max(0, len(given) - skipped - len(self._theirs.after))
        blocks: list = [(skipped, 0, count)]
        if given[skipped:][:count] != ids[:count]:  # sentence-transformers may change a text before it cuts it
            blocks = SequenceMatcher(None, given, ids[: 2 * len(given)]).get_matching_blocks()
        rows, tokens = np.concatenate([np.add.outer([row, token], np.arange(size)) for row, token, size in blocks], 1)
        spans = spans[tokens] - len(self._prefix)
        return rows[spans[:, 1] > 0], spans[spans[:, 1] > 0]

    def _tied(
        self, ids: list[int], spans: np.ndarray, rows: np.ndarray, covered: np.ndarray, length: int
    ) -> np.ndarray:
        rows = np.append(rows, rows[-1] + 1 if len(rows) else 0)
        first, end = covered[:, 1].searchsorted(spans[:, 0], "right"), covered[:, 0].searchsorted(spans[:, 1])
        own = np.column_stack([ids, rows[first], np.where(end > first, rows[end - 1] + 1, rows[first])])
        return np.vstack([[self._text.bos_id, 0, rows[0]], own, [self._text.eos_id, rows[-1], length]]).astype(ID)
