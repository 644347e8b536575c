"""Exact match compares the final answers of two solutions, ignoring how they are formatted."""

import re
import unicodedata
from decimal import Decimal

from semdec.metrics.normalization import fold, is_word_character, split_words

# This matches an integer, a decimal or a fraction. A minus sign after an operand is a subtraction, and is left out.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+|/\d+)?|\.\d+)")
_SENTENCE_PUNCTUATION = frozenset(".,;:!?¡¿…'\"\u2018\u2019“”„«»。、\uff0c\uff01\uff1f\uff1a\uff1b،؛؟।")

# Each pattern is replaced in turn, to bring numbers into a standard notation.
_NUMBER_REWRITES = (
    ("[\u2010-\u2013\u2212\ufe63\uff0d]", "-"),  # Unicode dashes and minus signs
    (r"- ?[$€£¥₹] ?(?=\d)", "-"),  # "-$5"
    (r"\\ ?[dt]?frac ?{ ?(-? ?\d+) ?} ?{ ?(\d+) ?}", r"\1/\2"),  # LaTeX fractions
    # The remaining patterns remove the spaces that a lossy tokenizer adds.
    (r"(?<=\d), (?=\d{3}(?!\d))", ","),  # "1, 250"
    (r"(?<=\d)\. (?=\d+\W*$)", "."),  # "3. 5"
    (r"(?<![\w)] )(?<![\w)])- (?=\d)", "-"),  # "- 4"
    (r"(?<=\d) / (?=\d)", "/"),  # "3 / 4"
)


def same_final_answer(answer: str, reference: str) -> bool:
    folded_answer, folded_reference = fold([answer, reference])
    return final_answer(folded_answer) == final_answer(folded_reference)


def same_text(answer: str, reference: str) -> bool:
    """Return whether two texts have the same characters, composed or not, apart from the whitespace around them."""
    return unicodedata.normalize("NFC", answer.strip()) == unicodedata.normalize("NFC", reference.strip())


def final_answer(solution: str) -> str:
    """Return the last number or fraction in a solution. If it has none, return its words and symbols in lower case."""
    for pattern, replacement in _NUMBER_REWRITES:
        solution = re.sub(pattern, replacement, solution)
    if numbers := _NUMBER.findall(solution):
        numerator, slash, denominator = numbers[-1].replace(",", "").partition("/")
        return f"{Decimal(numerator).normalize():f}{slash}{denominator}"

    (text,) = fold([solution])
    words_and_symbols = split_words("".join(char if is_word_character(char) else f" {char} " for char in text))
    without_punctuation = [item for item in words_and_symbols if item not in _SENTENCE_PUNCTUATION]
    return " ".join(without_punctuation or words_and_symbols)
