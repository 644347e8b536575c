"""`semdec eval`: a model's scores with their intervals, as text, as JSON, and for each sample."""

import json
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from semdec.cluster.world import connected, find_world
from semdec.errors import SemdecError
from semdec.files import check_output, write_atomically
from semdec.inference.answers import Answer
from semdec.inputs.columns import plain
from semdec.reports.evaluation import Evaluation
from semdec.reports.statistics import Interval, effective_rank, final_answer, hit_rate, ratio, retrieval_ranks
from semdec.reports.text_metrics import OVERLAPS, Overlap
from semdec.settings.commands import EvalConfig
from semdec.settings.run import TrainConfig
from semdec.terminal import aligned, progress_bar

Measure = Callable[[np.ndarray], Interval]
"""A score over the samples that a mask keeps."""
Metrics = Mapping[str, Callable[[str, str], float]]
"""A user's own, by name. Each scores an answer against a reference."""

_MOST_GROUPS = 256
_OTHER_KEYS = (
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
)
_KEY_STARTS = "bleu_", "chrf_", "chance_at_", "seen_in_", "unfinished_", "tokenizer_", "retrieval_", "other_answers"
_LABELS = OVERLAPS | {
    "exact_match": ("exact final answer", ".1%"),
    "any_match": ("  in any of the answers", ".1%"),
    "whole_match": ("exact whole text", ".1%"),
    "nll": ("nats per token", ".4f"),
    "nll_shuffled": ("  with another problem", ".4f"),
    "nll_gap": ("  the gap", ".4f"),
    "token_accuracy": ("token accuracy", ".1%"),
    "recall_at_1": ("retrieval, recall at 1", ".1%"),
    "recall_at_10": ("retrieval, recall at 10", ".1%"),
}


@dataclass(frozen=True)
class Scores:
    intervals: dict[str, Interval]
    """Led by what suits the task."""
    facts: dict[str, Any]
    columns: dict[str, list[Any]]
    """A value for each sample."""
    unseen: "Scores | None" = None
    """Without the samples that the run has trained on, if there are both kinds."""
    groups: dict[str, "Scores"] = field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        values = {"nll_shuffled": None, "nll_gap": None} | {name: x.value for name, x in self.intervals.items()}
        intervals = {name: [x.low, x.high] for name, x in self.intervals.items()}
        parts: dict[str, Any] = {"unseen": self.unseen.as_dict()} if self.unseen else {}
        parts |= {"groups": {name: own.as_dict() for name, own in self.groups.items()}} if self.groups else {}
        return values | self.facts | {"intervals": intervals} | parts


def evaluate(run: Path, settings: EvalConfig, trust_remote_code: bool, metrics: Metrics | None = None) -> Scores:
    """Every rank calls it, and gets the same."""
    if settings.samples:
        check_output(Path(settings.samples), ".jsonl", b'{"sample": ')
    with connected(world := find_world(), TrainConfig.timeout):
        evaluation = Evaluation(run, settings.data, settings.best, trust_remote_code, world)
        scores = _score(evaluation, settings, metrics or {})
    if world.is_main and settings.samples:
        write_atomically(Path(settings.samples), "".join(_sample_lines(evaluation, scores)))
    return scores


def _score(evaluation: Evaluation, settings: EvalConfig, metrics: Metrics) -> Scores:
    groups = _groups(evaluation, settings.by) if settings.by else {}
    tokens, (own, other), correct = evaluation.tokens, evaluation.losses(), evaluation.correct_tokens()
    per_token = {"nll": own, **({} if other is None else {"nll_shuffled": other, "nll_gap": other - own})}
    per_token, per_row = per_token | {"token_accuracy": correct}, dict[str, np.ndarray]()
    facts: dict[str, Any] = {"samples": len(tokens), "tokens": int(tokens.sum())}
    columns = {"tokens": tokens.tolist()} | {name: (totals / tokens).tolist() for name, totals in per_token.items()}

    if evaluation.model.aligner:
        predicted, actual = evaluation.embeddings()
        ranks, candidates = retrieval_ranks(predicted, actual, evaluation.entries["solution"])
        columns["retrieval_rank"] = ranks.tolist()
        per_row |= {f"recall_at_{k}": ranks <= k for k in (1, 10)}
        facts |= {f"chance_at_{k}": min(1, k / candidates) for k in (1, 10)}
        facts |= {"predictor_directions": effective_rank(predicted), "y_encoder_directions": effective_rank(actual)}

    measures = {name: _over(ratio, totals, tokens) for name, totals in per_token.items()}
    measures |= {name: _over(_hit_rate, hits) for name, hits in per_row.items()}
    if settings.writes_answers or metrics or evaluation.info.encoder.media:
        more = _score_answers(evaluation, settings, metrics)
        measures, facts, columns = more[0] | measures, facts | more[1], columns | more[2]

    def over(rows: np.ndarray) -> Scores:
        return Scores({name: measure(rows) for name, measure in measures.items()}, {"samples": int(rows.sum())}, {})

    seen, unseen = evaluation.seen(), None
    facts["seen_in_training"] = None if seen is None else int(seen.sum())
    if seen is not None and seen.any():
        columns["seen_in_training"] = seen.tolist()
        unseen = None if seen.all() else over(~seen)
    by_group = {name: over(rows) for name, rows in groups.items()}
    return Scores(over(np.ones(len(tokens), bool)).intervals, facts, columns, unseen, by_group)


def _groups(evaluation: Evaluation, column: str) -> dict[str, np.ndarray]:
    """For each value of a kept column, whatever its letter case, a mask of its samples."""
    if plain(column) not in (kept := evaluation.split.manifest.kept or []):
        raise SemdecError(
            f"{evaluation.data} has not kept a column {column!r} (it has: {', '.join(map(repr, kept)) or 'none'}).",
            "Repeat its build with --columns.keep and --overwrite. The run needs no new training.",
        )
    values = [sample.kept.get(plain(column), "") for sample in evaluation.samples()]
    keys, first, which = np.unique(np.array(list(map(plain, values)), object), return_index=True, return_inverse=True)
    if len(keys) > _MOST_GROUPS:
        raise SemdecError(
            f"--by {column} has {len(keys):,} values, and the limit is {_MOST_GROUPS}.",
            "Name another column, or read each sample's scores from --samples.",
        )
    return {values[at]: which == number for number, at in enumerate(first)}


def _over(figure: Callable[..., Interval], *values: np.ndarray, of_row: np.ndarray | None = None) -> Measure:
    """The values may be those of problems, given the problem `of_row`. One counts if any of its rows is kept."""
    return lambda kept: figure(*(x[kept if of_row is None else np.unique(of_row[kept])] for x in values))


def _hit_rate(hits: np.ndarray) -> Interval:
    return hit_rate([hits])


def _score_answers(
    evaluation: Evaluation, settings: EvalConfig, metrics: Metrics
) -> tuple[dict[str, Measure], dict[str, Any], dict[str, list[Any]]]:
    """Measures, facts and columns. Each problem counts once, with its first answer against all its references."""
    answers, references = evaluation.answers(settings.decoding(), None, settings.batch_size), evaluation.references()
    written = [[evaluation.as_written(reference) for reference in some] for some in references]
    columns: dict[str, list[Any]] = {"generated": [asdict(some[0]) for some in answers]}
    facts: dict[str, Any] = {"problems": len(answers)}
    facts["unfinished_answers"] = sum(not some[0].finished for some in answers)
    measures, perfect = {}, [evaluation.as_written(some[0], cut=True) for some in references]
    solutions, problem_of = [some[0].solution for some in answers], evaluation.problem_of
    for name, metric in metrics.items():
        columns[name] = [
            max(_own(name, metric, x, one) for one in some) for x, some in zip(solutions, references, strict=True)
        ]
        measures[name] = _over(ratio, np.array(columns[name]), np.ones(len(answers)), of_row=problem_of)
    for name in evaluation.overlaps(references):
        overlap = Overlap.of(name, solutions, references)
        measures[name] = _over(overlap.interval, overlap.counts, of_row=problem_of)
        if overlap.signature:
            facts[f"{name}_signature"] = overlap.signature
            facts[f"{name}_ceiling"] = Overlap.of(name, perfect, references).value
        else:
            columns[name] = list(map(overlap.score, overlap.counts))
    facts["tokenizer_changes"] = sum(ours != theirs for ours, theirs in zip(written, references, strict=True))
    if settings.num_answers > 1:
        columns["other_answers"] = [[asdict(answer) for answer in some[1:]] for some in answers]
    if settings.exact_match:
        final, whole = (_matches(answers, written, part) for part in (final_answer, str.strip))
        hits = {"exact_match": final[:, 0], **({"any_match": final.max(1)} if settings.num_answers > 1 else {})}
        hits["whole_match"] = whole[:, 0]
        columns |= {name: found.tolist() for name, found in hits.items()}
        measures = {name: _over(_hit_rate, found, of_row=problem_of) for name, found in hits.items()} | measures
    by_row = {name: [column[problem] for problem in problem_of] for name, column in columns.items()}
    return measures, facts, by_row


def check_metrics(metrics: Any) -> Metrics:
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise SemdecError(f"metrics is {reprlib.repr(metrics)}.", "Give a dict of names and functions.")
    for name in metrics:
        if not isinstance(name, str) or name in _LABELS or name in _OTHER_KEYS or name.startswith(_KEY_STARTS):
            raise SemdecError(f"a metric cannot be called {name!r}.", "Give it a name that the results do not have.")
    return metrics


def _own(name: str, metric: Callable[[str, str], float], answer: str, reference: str) -> float:
    value: Any = metric(answer, reference)
    number = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(number, Real) or not math.isfinite(number):
        raise SemdecError(
            f"the metric {name} gives {reprlib.repr(value)} for the answer {answer[:40]!r}.",
            "It must give one finite number for an answer and a reference.",
        )
    return float(number)


def _matches(answers: list[list[Answer]], references: list[list[str]], part: Callable[[str], str]) -> np.ndarray:
    """(problems, answers of each): whether this part of a finished answer is that of a reference."""
    wanted = (set(map(part, some)) for some in references)
    pairs = zip(answers, wanted, strict=True)
    return np.array([[answer.finished and part(answer.solution) in right for answer in some] for some, right in pairs])


def _sample_lines(evaluation: Evaluation, scores: Scores) -> Iterator[str]:
    for number, sample in enumerate(progress_bar("Writing", "samples", len(evaluation.tokens), evaluation.samples())):
        line = {"sample": number, "problem": sample.shown_problem, "solution": sample.text.solution}
        line |= {name: column[number] for name, column in scores.columns.items()}
        line |= {f"kept_{name}" if name in line else name: value for name, value in sample.kept.items()}
        yield json.dumps(line) + "\n"


def render(scores: Scores) -> str:
    facts = scores.facts
    lines = [f"{facts['samples']:,} validation samples, {facts['tokens']:,} tokens; 95% intervals in brackets"]
    for name, line in _lines(scores).items():
        chance = facts.get(name.replace("recall", "chance")) if "recall" in name else None
        note = f"chance {chance:.1%}" if chance else facts.get(f"{name}_signature", "")
        lines.append(f"{line}  {note}".rstrip())
    if "predictor_directions" in facts:
        used = f"predictor {facts['predictor_directions']:.1f}, Y-Encoder {facts['y_encoder_directions']:.1f}"
        lines.append(f"  {'directions in use':<25}{used} (near 1 is collapse)")
    if scores.groups:
        lines += ["", *_group_table(scores), ""]
    if scores.unseen:
        lines.append(f"Without the {facts['seen_in_training']:,} samples that the run has trained on:")
        lines += _lines(scores.unseen).values()
    elif facts["seen_in_training"]:
        lines.append("The run has trained on all of these samples, so the scores say nothing of new ones.")
    if facts.get("problems", facts["samples"]) < facts["samples"]:
        lines.append(f"Each of the {facts['problems']:,} distinct problems has one answer, against all its references.")
    lowers_bleu = facts.get("tokenizer_changes") and facts["bleu_ceiling"] < 99
    if facts.get("chrf_ceiling", 100) < 99 or lowers_bleu:
        ceilings = f"BLEU {facts['bleu_ceiling']:.1f} and chrF {facts['chrf_ceiling']:.1f}"
        lines.append(
            f"The tokenizer or the token limit changes the references, so a perfect model would get {ceilings}."
        )
    if unfinished := facts.get("unfinished_answers"):
        lines.append(f"{unfinished:,} answers reached the token limit, which makes them no exact match.")
    return "\n".join(lines).rstrip()


def _lines(scores: Scores) -> dict[str, str]:
    return {name: f"  {_LABELS[name][0]:<25}{found:{_LABELS[name][1]}}" for name, found in scores.intervals.items()}


def _group_table(scores: Scores) -> list[str]:
    """With the leading scores. A group's name is quoted, so that escape codes stay text."""
    names = [name for name in scores.intervals if not _LABELS[name][0].startswith(" ")][:3]
    rows = [["group", "samples", *(_LABELS[name][0] for name in names)]]
    for group, own in scores.groups.items():
        figures = (format(own.intervals[name], _LABELS[name][1]) for name in names)
        rows.append([repr(group[:40]), f"{own.facts['samples']:,}", *figures])
    return aligned(rows)
