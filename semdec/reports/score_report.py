"""`Scores` is the result of `semdec eval`. This module formats it as JSON and as text."""

from dataclasses import dataclass, field
from typing import Any

from semdec.metrics.statistics import Interval
from semdec.metrics.text_metrics import TEXT_METRICS, Display
from semdec.reports.error_analysis import render_errors
from semdec.terminal import format_table

# An indented label continues the line above it, so the table of groups does not use that metric as a column.
BUILT_IN_METRICS = TEXT_METRICS | {
    "exact_match": Display("exact final answer", ".1%"),
    "any_match": Display("  in any of the answers", ".1%"),
    "whole_match": Display("exact whole text", ".1%"),
    "nll": Display("nats per token", ".4f"),
    "nll_shuffled": Display("  with another problem", ".4f"),
    "nll_gap": Display("  the gap", ".4f"),
    "token_accuracy": Display("token accuracy", ".1%"),
    "recall_at_1": Display("retrieval, recall at 1", ".1%"),
    "recall_at_10": Display("retrieval, recall at 10", ".1%"),
}

_LABEL_WIDTH = 25
_METRICS_PER_GROUP = 3
_MAX_GROUP_NAME_CHARS = 40
_LOW_CEILING = 99  # The report warns if even a perfect model would get a BLEU or chrF below this value.


@dataclass(frozen=True)
class Scores:
    """`Scores` holds a model's metrics on a validation split, or on a subset of it."""

    intervals: dict[str, Interval]
    """Each metric with its confidence interval. The metrics that are most relevant to the task come first."""
    details: dict[str, Any]
    """The values that have no confidence interval, such as counts, chance levels and sacrebleu's signatures."""
    sample_values: dict[str, list[Any]] = field(default_factory=dict)
    """The results that `--samples` writes. Each list has one value per sample."""
    unseen: "Scores | None" = None
    """The scores on the samples that the run has not trained on. It is None unless the run trained on some, not all."""
    groups: dict[str, "Scores"] = field(default_factory=dict)
    """The scores for each value of the `--by` column."""

    def as_dict(self) -> dict[str, Any]:
        """Return the object that `--json` prints."""
        result: dict[str, Any] = {"nll_shuffled": None, "nll_gap": None}  # These keys are always present.
        result |= {metric: interval.value for metric, interval in self.intervals.items()}
        result |= self.details
        result["intervals"] = {metric: [interval.low, interval.high] for metric, interval in self.intervals.items()}
        if self.unseen:
            result["unseen"] = self.unseen.as_dict()
        if self.groups:
            result["groups"] = {name: group_scores.as_dict() for name, group_scores in self.groups.items()}
        return result


def render(scores: Scores) -> str:
    """Format scores for the terminal."""
    details = scores.details
    lines = [f"{details['samples']:,} validation samples, {details['tokens']:,} tokens; 95% intervals in brackets"]
    if "resampled_groups" in details:
        lines[0] += f", over {details['resampled_groups']:,} groups"
    for metric, interval in scores.intervals.items():
        lines.append(f"{_metric_line(metric, interval)}  {_metric_note(metric, details)}".rstrip())
    if "predictor_directions" in details:
        ranks = f"predictor {details['predictor_directions']:.1f}, Y-Encoder {details['y_encoder_directions']:.1f}"
        lines.append(f"  {'directions in use':<{_LABEL_WIDTH}}{ranks} (near 1 is collapse)")

    if scores.groups:
        lines += ["", *_group_table(scores), ""]
    if scores.unseen:
        lines.append(f"Without the {details['seen_in_training']:,} samples that the run has trained on:")
        lines += [_metric_line(metric, interval) for metric, interval in scores.unseen.intervals.items()]
    elif details["seen_in_training"]:
        lines.append("The run has trained on all of these samples, so the scores say nothing of new ones.")
    elif details["seen_in_training"] is None:
        lines.append(
            "How many of these samples the run has trained on is unknown: "
            "its shards, or those of a run that it started from, are not on this machine."
        )
        if "seen_at_least" in details:
            lines.append(f"It has trained on at least {details['seen_at_least']:,} of them.")
    if "problems" in details:
        lines += _answer_caveats(details)
    if "errors" in details:
        lines += ["", *render_errors(details["errors"])]
    return "\n".join(lines).rstrip()


def _metric_line(metric: str, interval: Interval) -> str:
    label, format_spec = BUILT_IN_METRICS[metric]
    return f"  {label:<{_LABEL_WIDTH}}{interval:{format_spec}}"


def _metric_note(metric: str, details: dict[str, Any]) -> str:
    """Return the note that follows a metric: its chance level, its sacrebleu signature, or nothing."""
    if metric.startswith("recall_at_"):
        k = metric.removeprefix("recall_at_")
        return f"chance {details[f'chance_at_{k}']:.1%}"
    return details.get(f"{metric}_signature", "")


def _answer_caveats(details: dict[str, Any]) -> list[str]:
    """Return the sentences that help to interpret the scores of generated answers."""
    lines = []
    if details["problems"] < details["samples"]:
        lines.append(
            f"Each of the {details['problems']:,} distinct problems has one answer, against all its references."
        )

    # Short references have no 4-grams and so a low BLEU ceiling, even when the tokenizer loses nothing.
    tokenizer_lowers_bleu = details["tokenizer_changes"] and details["bleu_ceiling"] < _LOW_CEILING
    if details["chrf_ceiling"] == 0 and not details["tokenizer_changes"]:
        lines.append("The references are empty, so BLEU and chrF are 0 whatever the answers.")
    elif details["chrf_ceiling"] < _LOW_CEILING or tokenizer_lowers_bleu:
        ceilings = f"BLEU {details['bleu_ceiling']:.1f} and chrF {details['chrf_ceiling']:.1f}"
        lines.append(
            f"The tokenizer or the token limit changes the references, so a perfect model would get {ceilings}."
        )

    if num_unfinished := details["unfinished_answers"]:
        lines.append(
            f"{num_unfinished:,} answers reached the token limit (--max_new_tokens), which makes them no exact match."
        )
    return lines


def _group_table(scores: Scores) -> list[str]:
    """Return the lines of a table with the most relevant metrics for each group."""
    metrics = [metric for metric in scores.intervals if not BUILT_IN_METRICS[metric].label.startswith(" ")]
    metrics = metrics[:_METRICS_PER_GROUP]
    table = [["group", "samples", *(BUILT_IN_METRICS[metric].label for metric in metrics)]]
    for name, group_scores in scores.groups.items():
        quoted_name = repr(name[:_MAX_GROUP_NAME_CHARS])  # repr keeps escape codes in the data from the terminal.
        cells = [format(group_scores.intervals[metric], BUILT_IN_METRICS[metric].format_spec) for metric in metrics]
        table.append([quoted_name, f"{group_scores.details['samples']:,}", *cells])
    return format_table(table)
