"""How near answers are to their references, by sacrebleu, jiwer and rouge-score, in a form that can be resampled."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from types import SimpleNamespace
from typing import Any

import numpy as np
from sacrebleu import BLEU, CHRF

from semdec.reports.statistics import Interval, bootstrap, hit_rate
from semdec.shards.manifest import MediaKind

OVERLAPS = {
    "bleu": ("BLEU", ".1f"),
    "chrf": ("chrF", ".1f"),
    "rouge_l": ("ROUGE-L", ".1%"),
    "wer": ("WER", ".1%"),
    "wer_normalized": ("normalized WER", ".1%"),
    "cer": ("CER", ".1%"),
}
"""Each one's key, its label and its format. The scales are those of the libraries."""

# Scripts that put no spaces between words. The second has kana, Thai, Lao, Tibetan, Myanmar and Khmer.
_HAN, _UNSPACED = re.compile("[\u3400-\u9fff]"), re.compile("[\u3040-\u30ff\u0e00-\u109f\u1780-\u17ff]")
_BLEU_ORDER, _SUMMARY = 4, 4  # words in BLEU's longest n-gram, and how much shorter than its problem a summary is


@dataclass(frozen=True)
class Overlap:
    counts: np.ndarray
    """(N, k): each answer's, which add up over a corpus."""
    score: Callable[[np.ndarray], float]
    """Of such a sum."""
    signature: str = ""
    flawless: float | None = None
    """A rate's best value."""

    @staticmethod
    def of(name: str, answers: list[str], references: list[list[str]]) -> "Overlap":
        """Each answer has its own list of references. An error rate and ROUGE take the one that suits it best."""
        if name in ("bleu", "chrf"):
            return _of_sacrebleu(name, answers, references)
        count = _rouge_l() if name == "rouge_l" else _errors(name)
        counts = [count(answer, some) for answer, some in zip(answers, references, strict=True)]
        return Overlap(
            np.array(counts, float), lambda totals: totals[0] / max(1, totals[1]), flawless=float(name == "rouge_l")
        )

    @property
    def value(self) -> float:
        return self.score(self.counts.sum(0))

    def interval(self, *runs: np.ndarray) -> Interval:
        """Of these counts. A rate with no error resamples to itself, so the bound on a sample's error stands in."""
        found = bootstrap(self.score, runs)
        return hit_rate([np.full(len(runs[0]), found.value)]) if found.value == self.flawless else found


def in_order_for(kind: MediaKind | None, references: list[list[str]], shortening: float) -> list[str]:
    """The keys, led by those that suit the task. `shortening` is a problem's tokens for each of its target's."""
    is_spaced = bleu_tokenizer(references) == "13a"
    if kind == "audio":
        first = ["wer", "wer_normalized", "cer"] if is_spaced else ["cer", "chrf"]
    elif is_spaced and np.median([len(one.split()) for one in chain(*references)]) < _BLEU_ORDER:
        first = ["rouge_l", "chrf"]
    else:
        first = ["rouge_l", "chrf"] if not kind and shortening >= _SUMMARY else []
    return list(dict.fromkeys([*first, *OVERLAPS]))


def bleu_tokenizer(references: list[list[str]]) -> str:
    """sacrebleu's default splits at spaces, which Chinese, Japanese and Thai do not have."""
    text = "".join(chain(*references))
    han, others = (sum(1 for _ in script.finditer(text)) for script in (_HAN, _UNSPACED))
    if 10 * (han + others) <= len(text):
        return "13a"
    return "zh" if han > 10 * others else "char"


def _of_sacrebleu(name: str, answers: list[str], references: list[list[str]]) -> Overlap:
    metric = BLEU(force=True, tokenize=bleu_tokenizer(references)) if name == "bleu" else CHRF()
    # Private, but what sacrebleu's own significance tests are built on. A test holds it to `corpus_score`.
    counts = [
        metric._extract_corpus_statistics([answer], [[one] for one in some])[0]
        for answer, some in zip(answers, references, strict=True)
    ]
    sizes = set(map(len, references))
    metric.num_refs = sizes.pop() if len(sizes) == 1 else -1  # for its signature

    def score(totals: np.ndarray) -> float:
        return metric._compute_score_from_stats(totals.tolist()).score

    return Overlap(np.array(counts, float), score, str(metric.get_signature()))


def _errors(name: str) -> Callable[[str, list[str]], tuple[float, int]]:
    """An answer's edits, and the length of its reference. A line break parts words as a space does."""
    import jiwer

    def against(answer: str, reference: str) -> tuple[int, int]:
        if name == "cer":
            found: Any = jiwer.process_characters(reference, answer)
        else:
            words = _spoken_words if name == "wer_normalized" else str.split
            found = jiwer.process_words(" ".join(words(reference)), " ".join(words(answer)))
        wrong = found.substitutions + found.deletions
        return wrong + found.insertions, wrong + found.hits

    return lambda answer, some: min((against(answer, one) for one in some), key=lambda n: n[0] / max(1, n[1]))


def _rouge_l() -> Callable[[str, list[str]], tuple[float, int]]:
    """An answer's F-measure, and 1. The library's own tokenizer would drop every letter outside ASCII."""
    from rouge_score.rouge_scorer import RougeScorer

    def words(text: str) -> list[str]:
        spaced = _UNSPACED.sub(r" \g<0> ", _HAN.sub(r" \g<0> ", text.lower()))
        return "".join(c if unicodedata.category(c)[0] in "LMN" else " " for c in spaced).split()

    scorer = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=words))
    return lambda answer, some: (scorer.score_multi(some, answer)["rougeL"].fmeasure, 1)


def _spoken_words(text: str) -> list[str]:
    """In lower case and without punctuation. An apostrophe does not part a word."""
    joined = re.sub("['\u2019]", "", unicodedata.normalize("NFC", text.lower()))
    return "".join(" " if unicodedata.category(c)[0] == "P" else c for c in joined).split()
