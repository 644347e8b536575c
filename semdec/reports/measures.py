"""How good a set of embeddings is, and what an answer comes to."""

import re
from decimal import Decimal

import numpy as np

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+|/\d+)?|\.\d+)")
_SPELLINGS = (
    (r"\\ ?[dt]?frac ?{ ?(-? ?\d+) ?} ?{ ?(\d+) ?}", r"\1/\2"),
    # A lossy tokenizer writes "1, 250", "3. 5", "- 4" and "3 / 4".
    (r"(?<=\d), (?=\d{3}(?!\d))", ","),
    (r"(?<=\d)\. (?=\d+\W*$)", "."),
    (r"(?<![\w)] )(?<![\w)])- (?=\d)", "-"),
    (r"(?<=\d) / (?=\d)", "/"),
)


def retrieval_ranks(predicted: np.ndarray, actual: np.ndarray, solutions: np.ndarray) -> tuple[np.ndarray, int]:
    """Where each prediction ranks its own solution among the distinct ones, from 1, and how many those are.

    A tie counts against it, so that collapsed embeddings do not look perfect.
    """
    _, first, own = np.unique(solutions, return_index=True, return_inverse=True)
    candidates, ranks = actual[first].T, []
    for rows in np.array_split(np.arange(len(predicted)), -(-len(predicted) // 256)):
        scores = predicted[rows] @ candidates
        ranks.append((scores >= np.take_along_axis(scores, own[rows, None], 1) - 1e-6).sum(1))
    return np.concatenate(ranks), len(first)


def effective_rank(vectors: np.ndarray) -> float:
    """How many directions unit vectors (N, E) use: the exponential of their spectrum's entropy. 1 is collapse."""
    shares = np.linalg.eigvalsh(vectors.T.astype(float) @ vectors).clip(min=1e-30) / len(vectors)
    return float(np.exp(-(shares * np.log(shares)).sum()))


def final_answer(solution: str) -> str:
    """The last number or fraction, or else the words in lower case."""
    for pattern, replacement in _SPELLINGS:
        solution = re.sub(pattern, replacement, solution)
    if numbers := _NUMBER.findall(solution):
        number, slash, denominator = numbers[-1].replace(",", "").partition("/")
        return f"{Decimal(number).normalize():f}{slash}{denominator}"
    return " ".join(re.findall(r"\w+", solution.casefold()))
