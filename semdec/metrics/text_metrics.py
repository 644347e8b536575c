"""Text metrics score generated answers against references, using sacrebleu, rouge-score and edit distances.

Each metric is kept as per-answer counts that add up over the corpus, so that it can be bootstrapped.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein
from sacrebleu import BLEU, CHRF

from semdec.metrics.normalization import (
    HAN_CHARACTER,
    OTHER_UNSPACED_CHARACTER,
    fold,
    is_word_character,
    join_words,
    split_words,
)
from semdec.metrics.statistics import Interval, bootstrap, hit_rate


class Display(NamedTuple):
    """A `Display` says how a value is labelled and formatted in a printed report."""

    label: str
    format_spec: str


# Each metric keeps the scale of its library: 0 to 100 for BLEU and chrF, and a fraction for the others.
TEXT_METRICS = {
    "bleu": Display("BLEU", ".1f"),
    "chrf": Display("chrF", ".1f"),
    "rouge_l": Display("ROUGE-L", ".1%"),
    "wer": Display("WER", ".1%"),
    "wer_normalized": Display("normalized WER", ".1%"),
    "cer": Display("CER", ".1%"),
    "cer_normalized": Display("normalized CER", ".1%"),
}

_DEFAULT_BLEU_TOKENIZER = "13a"
_BLEU_MAX_NGRAM = 4
_MIN_SUMMARY_COMPRESSION = 4  # A task counts as summarization if its targets are this many times shorter.


@dataclass(frozen=True)
class CorpusScore:
    """A `CorpusScore` is the result of one text metric on a list of answers."""

    counts: np.ndarray
    """The (answers, K) counts from which the score is computed, such as each answer's edits and reference length."""
    score_from_counts: Callable[[np.ndarray], float]
    """The function that computes the score from a (K,) sum of counts."""
    signature: str = ""
    """The string in which sacrebleu records its settings. It is empty for metrics from other libraries."""
    perfect_value: float | None = None
    """The best possible value of a metric that is a fraction: 0 for an error rate, and 1 for ROUGE-L."""

    @staticmethod
    def compute(metric: str, answers: list[str], references: list[list[str]]) -> "CorpusScore":
        """Score answers, each of which has a list of references. Error rates and ROUGE-L use the closest reference."""
        if metric == "bleu":
            return _sacrebleu_score(BLEU(force=True, tokenize=_choose_bleu_tokenizer(references)), answers, references)
        if metric == "chrf":
            return _sacrebleu_score(CHRF(), answers, references)
        if metric == "rouge_l":
            return _rouge_l_score(answers, references)
        return _error_rate_score(metric, answers, references)

    @property
    def value(self) -> float:
        return self.score_from_counts(self.counts.sum(0))

    def interval(self, *run_counts: np.ndarray) -> Interval:
        """Estimate this metric with a confidence interval, from the `counts` of one or more runs.

        A perfect score has a bootstrap interval of zero width, so it gets the binomial bound of `hit_rate` instead.
        """
        interval = bootstrap(self.score_from_counts, run_counts)
        if interval.value == self.perfect_value:
            num_answers = len(run_counts[0])
            return hit_rate([np.full(num_answers, interval.value)])
        return interval


def metrics_by_relevance(input_kind: str, uses_ctc: bool, references: list[list[str]], compression: float) -> list[str]:
    """Return the names of all text metrics, starting with the most relevant to the task.

    `compression` is the number of source tokens per target token, or 1 if the input is not text.
    """
    has_word_spaces = _choose_bleu_tokenizer(references) == _DEFAULT_BLEU_TOKENIZER
    word_counts = [len(reference.split()) for reference in chain.from_iterable(references) if reference]
    median_words = np.median(word_counts or [0])
    is_too_short_for_bleu = has_word_spaces and median_words < _BLEU_MAX_NGRAM

    if uses_ctc and input_kind == "image":
        preferred = ["cer", "cer_normalized", "wer"]
    elif uses_ctc or input_kind == "audio":
        preferred = ["wer", "wer_normalized", "cer"] if has_word_spaces else ["cer_normalized", "cer", "chrf"]
    elif is_too_short_for_bleu or compression >= _MIN_SUMMARY_COMPRESSION:
        preferred = ["rouge_l", "chrf"]
    else:
        preferred = []
    return preferred + [metric for metric in TEXT_METRICS if metric not in preferred]


def format_scores(scores: dict[str, float]) -> str:
    """Format the values of text metrics, as in "WER 12.0%, CER 3.1%"."""
    return ", ".join(
        f"{TEXT_METRICS[name].label} {value:{TEXT_METRICS[name].format_spec}}" for name, value in scores.items()
    )


def _choose_bleu_tokenizer(references: list[list[str]]) -> str:
    """Choose sacrebleu's tokenizer by script. Its default splits at spaces, which Chinese, Japanese and Thai lack."""
    text = "".join(chain.from_iterable(references))
    num_han = sum(1 for _ in HAN_CHARACTER.finditer(text))
    num_other_unspaced = sum(1 for _ in OTHER_UNSPACED_CHARACTER.finditer(text))
    if 10 * (num_han + num_other_unspaced) <= len(text):
        return _DEFAULT_BLEU_TOKENIZER
    return "zh" if num_han > 10 * num_other_unspaced else "char"


def _sacrebleu_score(metric: BLEU | CHRF, answers: list[str], references: list[list[str]]) -> CorpusScore:
    """Score answers with BLEU or chrF.

    This is the only function that uses sacrebleu's private methods. The public API does not expose chrF's per-sentence
    counts, or score a sum of them, and bootstrapping needs both. sacrebleu's own significance tests call the same two
    methods, and a test checks that the result equals `corpus_score`.
    """
    counts = []
    for answer, answer_references in zip(answers, references, strict=True):
        reference_streams = [[reference] for reference in answer_references]
        counts.append(metric._extract_corpus_statistics([answer], reference_streams)[0])

    def score_from_counts(totals: np.ndarray) -> float:
        return metric._compute_score_from_stats(totals.tolist()).score

    # The signature includes the number of references per answer, where -1 means that it varies.
    reference_counts = {len(answer_references) for answer_references in references}
    metric.num_refs = reference_counts.pop() if len(reference_counts) == 1 else -1
    return CorpusScore(np.array(counts, float), score_from_counts, signature=str(metric.get_signature()))


def _rouge_l_score(answers: list[str], references: list[list[str]]) -> CorpusScore:
    """Score answers with the mean ROUGE-L F-measure."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=_rouge_words))

    def f_measure(answer: str, reference: str) -> float:
        answer, reference = fold([answer, reference])
        if answer.split() == reference.split():  # rouge-score gives 0 to texts with no words, even if they are equal
            return 1.0
        return scorer.score(reference, answer)["rougeL"].fmeasure

    counts = [
        (max(f_measure(answer, reference) for reference in answer_references), 1)
        for answer, answer_references in zip(answers, references, strict=True)
    ]
    return CorpusScore(np.array(counts, float), _fraction, perfect_value=1.0)


def _rouge_words(text: str) -> list[str]:
    """Split a text into words in any script. rouge-score's tokenizer would drop all non-ASCII letters."""
    return split_words("".join(char if is_word_character(char) else " " for char in text))


def _error_rate_score(metric: str, answers: list[str], references: list[list[str]]) -> CorpusScore:
    """Score answers with WER or CER, plain or normalized.

    An answer to an empty reference counts as insertions. If all are empty, the rate is that count, as in jiwer.
    """
    counts = []
    for answer, answer_references in zip(answers, references, strict=True):
        counts.append(min((count_edits(metric, answer, reference) for reference in answer_references), key=_fraction))
    return CorpusScore(np.array(counts, float), _fraction, perfect_value=0.0)


def compared_units(metric: str, answer: str, reference: str) -> tuple[Sequence[str], Sequence[str]]:
    """Return the words or the characters of an answer and a reference, as an error rate compares them."""
    if metric == "cer":
        return answer.strip(), reference.strip()
    if metric == "wer":
        return answer.split(), reference.split()
    answer_words, reference_words = map(_words_without_punctuation, fold([answer, reference]))
    if metric == "cer_normalized":
        return join_words(answer_words), join_words(reference_words)
    return answer_words, reference_words


def count_edits(metric: str, answer: str, reference: str) -> tuple[int, int]:
    """Return the edit distance between an answer and a reference, and the reference's length."""
    answer_units, reference_units = compared_units(metric, answer, reference)
    return Levenshtein.distance(answer_units, reference_units), len(reference_units)


def _words_without_punctuation(text: str) -> list[str]:
    """Split a text into words without punctuation. An apostrophe is removed without splitting its word."""
    text = re.sub("['\u2019]", "", text)
    return split_words("".join(" " if unicodedata.category(char).startswith("P") else char for char in text))


def _fraction(counts: np.ndarray | tuple[int, int]) -> float:
    numerator, denominator = counts
    return numerator / max(1, denominator)
