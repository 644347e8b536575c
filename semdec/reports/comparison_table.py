"""The result of `semdec compare` is a table with one line of statistics for each variant."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from semdec.metrics.statistics import Interval, bootstrap, hit_rate, mean_over_seeds
from semdec.metrics.text_metrics import TEXT_METRICS, Display
from semdec.reports.variants import Variant
from semdec.shards.samples import Text
from semdec.terminal import format_table

# The keys are those of `Comparison.as_dicts`. The column "arm" holds the variant's name.
COLUMNS = {
    "arm": Display("arm", ""),
    "seeds": Display("seeds", ""),
    "parameters": Display("parameters", ","),
    "nll": Display("nats per token", ".3f"),
    "range": Display("seeds' range", ""),
    "against_first": Display("against the first", "+.3f"),
    "against_previous": Display("against the one above", "+.3f"),
    "gap": Display("with another problem", "+.3f"),
    "recall_at_10": Display("recall at 10", ".1%"),
    "bits_per_byte": Display("bits per byte", ".3f"),
    **TEXT_METRICS,
    **{
        f"{metric}_against_first": Display(f"{label} against the first", f"+{format_spec}")
        for metric, (label, format_spec) in TEXT_METRICS.items()
    },
}


@dataclass(frozen=True)
class Comparison:
    """A `Comparison` holds variants that were scored on the same validation samples, and formats their statistics."""

    variants: list[Variant]
    target_bytes: np.ndarray
    """The size of each sample's thinking and solution, in UTF-8 bytes."""
    examples: list[Text]
    """The problems and references that each variant's `example_answers` belong to."""
    num_solutions: int
    """The number of unique solutions, which are the candidates for retrieval."""
    num_truncated: int
    """The number of truncated targets, which are the same for all variants."""

    def __str__(self) -> str:
        return "\n".join([*format_table(self.table()), "", self.caption()])

    def as_dicts(self) -> list[dict[str, Any]]:
        """Return each variant's statistics as plain values. Confidence intervals go under the key "intervals"."""
        results = []
        for variant, statistics in zip(self.variants, self._statistics, strict=True):
            result = {key: value for key, value in statistics.items() if key != "range"}
            result["runs"] = [str(run) for run in variant.training_logs]
            result["intervals"] = {}
            for key, statistic in statistics.items():
                if isinstance(statistic, Interval):
                    result[key] = float(statistic.value)
                    result["intervals"][key] = [float(statistic.low), float(statistic.high)]
            results.append(result)
        return results

    def table(self) -> list[list[str]]:
        """Return the formatted cells of the table: a header, and then one line for each variant."""
        columns = self._visible_columns()
        lines = [[COLUMNS[key].label for key in columns]]
        for statistics in self._statistics:
            lines.append([_format_cell(statistics[key], COLUMNS[key]) for key in columns])
        return lines

    def caption(self) -> str:
        """Return the paragraph below the table, which explains its columns and gives any caveats."""
        sentences = [
            f"{len(self.target_bytes):,} validation samples.",
            "Differences are paired by sample, with 95% intervals over samples and seeds; "
            "with one seed they leave out the luck of training.",
            '"With another problem" is how much higher the loss is with another problem\'s features.',
        ]
        if any(variant.in_top_10 for variant in self.variants):
            sentences.append(f"Recall by chance is {min(1, 10 / self.num_solutions):.1%}.")
        for metric, run_scores in self.variants[0].text_scores.items():
            if signature := run_scores[0].signature:
                sentences.append(f"{TEXT_METRICS[metric].label}: {signature}.")
        if not self._has_same_token_counts:
            sentences.append("The variants have different tokens, so losses are in bits per byte.")
        if self.num_truncated:
            sentences.append(f"All variants have the same {self.num_truncated:,} targets cut.")
        else:
            sentences += self._lossy_tokenizer_warnings()
        return " ".join(sentences)

    def _lossy_tokenizer_warnings(self) -> list[str]:
        lossy_targets_by_vocabulary = {
            variant.settings["vocabulary"]: variant.num_lossy_targets
            for variant in self.variants
            if variant.num_lossy_targets
        }
        return [
            f"The targets in {vocabulary}'s tokens lose characters of {count:,} texts, which flatters bits per byte."
            for vocabulary, count in lossy_targets_by_vocabulary.items()
        ]

    def _visible_columns(self) -> list[str]:
        """Return the keys of the table's columns, without those that are empty for every variant.

        The two most relevant text metrics come first. Only they are shown with a difference from the first variant.
        """
        metrics = list(self.variants[0].text_scores)
        main_metrics, other_metrics = metrics[:2], metrics[2:]
        hidden = {f"{metric}_against_first" for metric in other_metrics}
        hidden |= {metric for metric in other_metrics if metric.endswith("_normalized")}

        columns = ["arm"]
        for metric in main_metrics:
            columns += [metric, f"{metric}_against_first"]
        columns += [key for key in self._statistics[0] if key not in columns and key not in hidden]
        return [key for key in columns if any(statistics[key] is not None for statistics in self._statistics)]

    @property
    def _has_same_token_counts(self) -> bool:
        """Whether losses can be compared in nats per token. Otherwise they are compared in bits per byte."""
        return all(np.array_equal(variant.token_counts, self.variants[0].token_counts) for variant in self.variants)

    @cached_property
    def _statistics(self) -> list[dict[str, Any]]:
        """Each variant's statistics, by column key. A statistic that does not apply is None."""
        return [self._loss_statistics(i) | self._text_statistics(i) for i in range(len(self.variants))]

    def _loss_statistics(self, index: int) -> dict[str, Any]:
        """Return the statistics of a variant that need no generated answers."""
        variant, first = self.variants[index], self.variants[0]
        bits_per_byte_divisors = self.target_bytes * math.log(2)  # The losses are in nats.
        if self._has_same_token_counts:
            loss_key, divisors = "nll", first.token_counts
        else:
            loss_key, divisors = "bits_per_byte", bits_per_byte_divisors

        def mean_loss(runs: list[np.ndarray], minus: Sequence[np.ndarray] = ()) -> Interval:
            return mean_over_seeds(runs, divisors, minus)

        run_totals = np.sum(variant.nll, axis=1)
        run_losses = run_totals / divisors.sum()
        statistics = {
            "arm": variant.name,
            "seeds": len(run_losses),
            "parameters": variant.num_parameters,
            loss_key: float(run_losses.mean()),
            "range": f"{run_losses.min():.3f} to {run_losses.max():.3f}" if len(run_losses) > 1 else None,
            "against_first": mean_loss(variant.nll, minus=first.nll) if index > 0 else None,
            "against_previous": mean_loss(variant.nll, minus=self.variants[index - 1].nll) if index > 1 else None,
            "gap": mean_loss(variant.nll_gap) if variant.nll_gap else None,
            "recall_at_10": hit_rate(variant.in_top_10) if variant.in_top_10 else None,
        }
        if self._has_same_token_counts:
            # The loss of a truncated target does not cover all of its bytes, and empty targets have no bytes.
            is_defined = self.target_bytes.any() and not self.num_truncated
            statistics["bits_per_byte"] = (
                float(run_totals.mean() / bits_per_byte_divisors.sum()) if is_defined else None
            )
        return statistics

    def _text_statistics(self, index: int) -> dict[str, Interval | None]:
        """Return a variant's text metrics, and their differences from the first variant's."""
        statistics: dict[str, Interval | None] = {}
        for metric, run_scores in self.variants[index].text_scores.items():
            counts = [run_score.counts for run_score in run_scores]
            statistics[metric] = run_scores[0].interval(*counts)
            difference = None
            if index > 0:
                baseline_counts = [run_score.counts for run_score in self.variants[0].text_scores[metric]]
                difference = bootstrap(run_scores[0].score_from_counts, counts, minus=baseline_counts)
            statistics[f"{metric}_against_first"] = difference
        return statistics


def _format_cell(value: Any, display: Display) -> str:
    return "" if value is None else format(value, display.format_spec)
