"""`semdec eval`: a model's scores with their intervals, as text, as JSON, and for each sample."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from semdec.cluster.world import connected, find_world
from semdec.files import check_output, write_atomically
from semdec.inference.answers import Answer
from semdec.reports.evaluation import Evaluation
from semdec.reports.formulas import (
    OVERLAPS,
    Interval,
    Overlap,
    effective_rank,
    final_answer,
    hit_rate,
    ratio,
    retrieval_ranks,
)
from semdec.settings.run import TrainConfig
from semdec.settings.using import EvalConfig
from semdec.terminal import progress_bar

Measure = Callable[[np.ndarray], Interval]
"""A score over the samples that a mask keeps."""


@dataclass(frozen=True)
class Scores:
    intervals: dict[str, Interval]
    facts: dict[str, Any]
    columns: dict[str, list[Any]]
    """A value for each sample."""
    unseen: "Scores | None" = None
    """Without the samples that the run has trained on, if there are both kinds."""

    def as_dict(self) -> dict[str, Any]:
        values = {"nll_shuffled": None, "nll_gap": None} | {name: x.value for name, x in self.intervals.items()}
        intervals = {name: [x.low, x.high] for name, x in self.intervals.items()}
        return (
            values | self.facts | {"intervals": intervals} | ({"unseen": self.unseen.as_dict()} if self.unseen else {})
        )


def evaluate(run: Path, settings: EvalConfig, trust_remote_code: bool) -> Scores:
    """Every rank calls it, and gets the same."""
    if settings.samples:
        check_output(Path(settings.samples), ".jsonl", b'{"sample": ')
    with connected(world := find_world(), TrainConfig.timeout):
        evaluation = Evaluation(run, settings.data, settings.best, trust_remote_code, world)
        scores = _score(evaluation, settings)
    if world.is_main and settings.samples:
        write_atomically(Path(settings.samples), "".join(_sample_lines(evaluation, scores)))
    return scores


def _score(evaluation: Evaluation, settings: EvalConfig) -> Scores:
    tokens, (own, other), correct = evaluation.tokens, evaluation.losses(), evaluation.correct_tokens()
    per_token, per_row = {"nll": own, "token_accuracy": correct}, dict[str, np.ndarray]()
    facts: dict[str, Any] = {"samples": len(tokens), "tokens": int(tokens.sum())}
    if other is not None:
        per_token |= {"nll_shuffled": other, "nll_gap": other - own}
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
    if settings.writes_answers:
        more = _score_answers(evaluation, settings)
        measures, facts, columns = measures | more[0], facts | more[1], columns | more[2]

    def over(rows: np.ndarray) -> dict[str, Interval]:
        return {name: measure(rows) for name, measure in measures.items()}

    seen, unseen = evaluation.seen(), None
    facts["seen_in_training"] = None if seen is None else int(seen.sum())
    if seen is not None and seen.any():
        columns["seen_in_training"] = seen.tolist()
        unseen = None if seen.all() else Scores(over(~seen), {"samples": int((~seen).sum())}, {})
    return Scores(over(np.ones(len(tokens), bool)), facts, columns, unseen)


def _over(figure: Callable[..., Interval], *values: np.ndarray, of_rows: np.ndarray | slice = slice(None)) -> Measure:
    """The values may be those of only some rows."""
    return lambda kept: figure(*(x[kept[of_rows]] for x in values))


def _hit_rate(hits: np.ndarray) -> Interval:
    return hit_rate([hits])


def _score_answers(
    evaluation: Evaluation, settings: EvalConfig
) -> tuple[dict[str, Measure], dict[str, Any], dict[str, list[Any]]]:
    """Measures, facts and columns. Each problem counts once, with its first answer against all its references."""
    answers, references = evaluation.answers(settings.decoding(), None, settings.batch_size), evaluation.references()
    written = [[evaluation.as_written(reference) for reference in some] for some in references]
    columns: dict[str, list[Any]] = {"generated": [asdict(some[0]) for some in answers]}
    facts: dict[str, Any] = {"problems": len(answers)}
    facts["unfinished_answers"] = sum(not some[0].finished for some in answers)
    measures, perfect = {}, [evaluation.as_written(some[0], cut=True) for some in references]
    for name in OVERLAPS:
        overlap = Overlap.of(name, [some[0].solution for some in answers], references)
        measures[name] = _over(overlap.interval, overlap.counts, of_rows=evaluation.first_rows)
        facts[f"{name}_signature"] = str(overlap.metric.get_signature())
        facts[f"{name}_ceiling"] = Overlap.of(name, perfect, references).value
    facts["tokenizer_changes"] = sum(ours != theirs for ours, theirs in zip(written, references, strict=True))
    if settings.num_answers > 1:
        columns["other_answers"] = [[asdict(answer) for answer in some[1:]] for some in answers]
    if settings.exact_match:
        final, whole = (_matches(answers, written, part) for part in (final_answer, str.strip))
        hits = {"exact_match": final[:, 0], "whole_match": whole[:, 0]}
        hits |= {"any_match": final.max(1)} if settings.num_answers > 1 else {}
        columns |= {name: found.tolist() for name, found in hits.items()}
        measures |= {name: _over(_hit_rate, found, of_rows=evaluation.first_rows) for name, found in hits.items()}
    by_row = {name: [column[problem] for problem in evaluation.problem_of] for name, column in columns.items()}
    return measures, facts, by_row


def _matches(answers: list[list[Answer]], references: list[list[str]], part: Callable[[str], str]) -> np.ndarray:
    """(problems, answers of each): whether this part of a finished answer is that of a reference."""
    wanted = (set(map(part, some)) for some in references)
    pairs = zip(answers, wanted, strict=True)
    return np.array([[answer.finished and part(answer.solution) in right for answer in some] for some, right in pairs])


def _sample_lines(evaluation: Evaluation, scores: Scores) -> Iterator[str]:
    for number, text in enumerate(progress_bar("Writing", "samples", len(evaluation.tokens), evaluation.texts())):
        values = {name: column[number] for name, column in scores.columns.items()}
        yield json.dumps({"sample": number, "problem": text.problem, "solution": text.solution, **values}) + "\n"


def render(scores: Scores) -> str:
    facts = scores.facts
    labels = {
        "nll": "nats per token",
        "nll_shuffled": "  with another problem",
        "nll_gap": "  the gap",
        "token_accuracy": "token accuracy",
        "exact_match": "exact final answer",
        "any_match": "  in any of the answers",
        "whole_match": "exact whole text",
        "recall_at_1": "retrieval, recall at 1",
        "recall_at_10": "retrieval, recall at 10",
    }
    lines = [f"{facts['samples']:,} validation samples, {facts['tokens']:,} tokens; 95% intervals in brackets"]
    for name, label in labels.items():
        if found := scores.intervals.get(name):
            chance = f"  chance {facts[name.replace('recall', 'chance')]:.1%}" if "recall" in name else ""
            lines.append(f"  {label:<25}{found:{'.4f' if 'nll' in name else '.1%'}}{chance}")
    for name, label in OVERLAPS.items():
        if found := scores.intervals.get(name):
            lines.append(f"  {label:<25}{found:.1f}  {facts[f'{name}_signature']}")
    if "predictor_directions" in facts:
        used = f"predictor {facts['predictor_directions']:.1f}, Y-Encoder {facts['y_encoder_directions']:.1f}"
        lines.append(f"  {'directions in use':<25}{used} (near 1 is collapse)")
    if scores.unseen:
        lines.append(f"Without the {facts['seen_in_training']:,} samples that the run has trained on:")
        for name, label in (labels | OVERLAPS).items():
            if found := scores.unseen.intervals.get(name):
                lines.append(f"  {label:<25}{found:{'.4f' if 'nll' in name else '.1f' if name in OVERLAPS else '.1%'}}")
    elif facts["seen_in_training"]:
        lines.append("The run has trained on all of these samples, so the scores say nothing of new ones.")
    if facts.get("problems", facts["samples"]) < facts["samples"]:
        lines.append(f"Each of the {facts['problems']:,} distinct problems has one answer, against all its references.")
    if facts.get("chrf_ceiling", 100) < 99 or (facts.get("tokenizer_changes") and facts["bleu_ceiling"] < 99):
        ceilings = " and ".join(f"{label} {facts[f'{name}_ceiling']:.1f}" for name, label in OVERLAPS.items())
        lines.append(
            f"The tokenizer or the token limit changes the references, so a perfect model would get {ceilings}."
        )
    if unfinished := facts.get("unfinished_answers"):
        lines.append(f"{unfinished:,} answers reached the token limit, which makes them no exact match.")
    return "\n".join(lines)
