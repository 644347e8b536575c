"""The normalized scores compare texts whatever their Unicode form, their case and, in some scripts, their spaces."""

import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import chain, pairwise

# These scripts put no spaces between words.
HAN_CHARACTER = re.compile("[\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
OTHER_UNSPACED_CHARACTER = re.compile(
    "["
    "\u0e00-\u109f"  # Thai, Lao, Tibetan and Myanmar
    "\u1780-\u17ff"  # Khmer
    "\u1950-\u19df\u1a20-\u1aaf"  # the Tai scripts
    "\u1b00-\u1b7f\ua980-\ua9df"  # Balinese and Javanese
    "\u3040-\u312f\u31f0-\u31ff"  # kana and Bopomofo
    "\ua000-\ua4cf"  # Yi
    "]"
)

_MEANINGFUL_FORMS = "<super>", "<sub>", "<fraction>"  # NFKC would make ten squared equal to 102
_ZERO_WIDTH_SPACE = "\u200b"
_DOTLESS_I = "\u0131"
_LETTERS = re.compile(r"[^\W\d_]+")


def fold(texts: Sequence[str]) -> list[str]:
    """Bring texts that are to be compared into one Unicode form and one case. Accents and other marks are kept.

    The form is NFKC, except that superscripts, subscripts and fractions stay as they are.

    The small letter of I is i in most languages, and a dotless i in Turkish. A word is read as Turkish if one of the
    texts has that same word with a dotless i. So capitals never count, and the two small letters still differ.
    """
    texts = [_normalize_form(text) for text in texts]
    words = chain.from_iterable(_LETTERS.findall(text) for text in texts)
    turkish_words = {_fold_turkish(word) for word in words if _DOTLESS_I in word}

    def fold_word(match: re.Match[str]) -> str:
        as_turkish = _fold_turkish(match[0])
        return as_turkish if as_turkish in turkish_words else match[0]

    return [_fold_case(_LETTERS.sub(fold_word, text)) for text in texts]


def split_words(text: str) -> list[str]:
    """Split a text at its spaces. In a script that has none, each character with its marks counts as a word."""
    words: list[str] = []
    for chunk in text.split():
        for index, char in enumerate(chunk):
            if not words:
                joins_last_word = False
            elif unicodedata.category(char).startswith("M"):
                joins_last_word = index > 0 or _is_unspaced(words[-1][0])
            else:
                joins_last_word = index > 0 and not _is_unspaced(char) and not _is_unspaced(words[-1][0])
            if joins_last_word:
                words[-1] += char
            else:
                words.append(char)
    return words


def join_words(words: Sequence[str]) -> str:
    """Join words with a space, except next to a word in a script that has none."""
    pieces = list(words[:1])
    for previous, word in pairwise(words):
        pieces.append(word if _is_unspaced(previous[0]) or _is_unspaced(word[0]) else f" {word}")
    return "".join(pieces)


@cache
def _is_unspaced(char: str) -> bool:
    """Return whether a character belongs to a script that puts no spaces between words."""
    return bool(HAN_CHARACTER.match(char) or OTHER_UNSPACED_CHARACTER.match(char))


def is_word_character(char: str) -> bool:
    """Return whether a character is a letter, a combining mark or a numeral, in any script."""
    return unicodedata.category(char)[0] in "LMN"


def _normalize_form(text: str) -> str:
    return unicodedata.normalize("NFC", "".join(map(_decompose, text.replace(_ZERO_WIDTH_SPACE, " "))))


@cache
def _decompose(char: str) -> str:
    return (
        char if unicodedata.decomposition(char).startswith(_MEANINGFUL_FORMS) else unicodedata.normalize("NFKD", char)
    )


def _fold_turkish(word: str) -> str:
    return _fold_case(word.replace("I", _DOTLESS_I))


def _fold_case(text: str) -> str:
    # Case folding keeps the dot of a Turkish capital İ as a combining mark, and decomposes some other letters.
    return unicodedata.normalize("NFC", text.casefold().replace("i\u0307", "i"))
