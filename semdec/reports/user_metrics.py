"""Users can pass their own metric functions to `semdec.evaluate`. This module validates and calls them."""

import math
import reprlib
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from semdec.errors import SemdecError
from semdec.reports.score_report import BUILT_IN_METRICS

UserMetric = Callable[[str, str], float]
"""A function that scores an answer against a reference."""

# A metric's name becomes a key in the JSON results and in the `--samples` file, so it must not clash with these.
_RESERVED_NAMES = {
    *BUILT_IN_METRICS,
    "sample",
    "samples",
    "problem",
    "problems",
    "solution",
    "tokens",
    "generated",
    "intervals",
    "unseen",
    "groups",
}
_RESERVED_PREFIXES = (
    "bleu_",
    "chrf_",
    "chance_at_",
    "seen_in_",
    "unfinished_",
    "tokenizer_",
    "retrieval_",
    "other_answers",
)


def check_metrics(metrics: Any) -> Mapping[str, UserMetric]:
    """Return `metrics` if it maps allowed names to functions, and raise otherwise."""
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise SemdecError(f"metrics is {reprlib.repr(metrics)}.", "Give a dict of names and functions.")
    for name in metrics:
        if not isinstance(name, str) or name in _RESERVED_NAMES or name.startswith(_RESERVED_PREFIXES):
            raise SemdecError(f"a metric cannot be called {name!r}.", "Give it a name that the results do not have.")
    return metrics


def best_metric_value(name: str, metric: UserMetric, answer: str, references: list[str]) -> float:
    """Return the highest score of an answer against any of its references. Raise if a score is not a finite number."""
    scores = []
    for reference in references:
        result: Any = metric(answer, reference)
        score = result.tolist() if hasattr(result, "tolist") else result  # Unwrap a NumPy or torch scalar.
        if not isinstance(score, Real) or not math.isfinite(score):
            raise SemdecError(
                f"the metric {name} gives {reprlib.repr(result)} for the answer {answer[:40]!r}.",
                "It must give one finite number for an answer and a reference.",
            )
        scores.append(float(score))
    return max(scores)
