"""`semdec eval` scores one model on a validation split, with a confidence interval for each metric."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from semdec.cluster.process_group import find_world, join_process_group
from semdec.errors import SemdecError
from semdec.files import check_output, write_atomically
from semdec.inference.answers import Answer
from semdec.inputs.columns import normalize_name
from semdec.metrics.statistics import Interval, hit_rate, ratio
from semdec.metrics.text_metrics import CorpusScore
from semdec.reports.error_analysis import analyse_errors
from semdec.reports.evaluation import Evaluation
from semdec.reports.exact_match import same_final_answer, same_text
from semdec.reports.retrieval import effective_rank, retrieval_ranks
from semdec.reports.score_report import Scores
from semdec.reports.user_metrics import UserMetric, best_metric_value
from semdec.settings.commands import EvalConfig
from semdec.settings.run import TrainConfig
from semdec.terminal import progress_bar

_MAX_GROUPS = 256

Estimator = Callable[[np.ndarray], Interval]
"""A function that computes one metric on a subset of the samples, given as a boolean mask."""


@dataclass
class _Results:
    """`_Results` holds the output of one stage of scoring. `details` and `sample_values` are as in `Scores`."""

    estimators: dict[str, Estimator] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    sample_values: dict[str, list[Any]] = field(default_factory=dict)


def evaluate(
    run: Path, settings: EvalConfig, trust_remote_code: bool, metrics: Mapping[str, UserMetric] | None = None
) -> Scores:
    """Score a run with the built-in metrics and the user's `metrics`.

    Every rank must call this function, and all get the same result. Rank 0 writes the `--samples` file.
    """
    if settings.samples:
        check_output(Path(settings.samples), ".jsonl", b'{"sample": ')
    world = find_world()
    with join_process_group(world, TrainConfig.timeout):
        evaluation = Evaluation(run, settings.data, settings.best, trust_remote_code, world, settings.lm)
        scores = _score(evaluation, settings, metrics or {})
    if world.is_main and settings.samples:
        write_atomically(Path(settings.samples), "".join(_sample_lines(evaluation, scores)))
    return scores


def _score(evaluation: Evaluation, settings: EvalConfig, user_metrics: Mapping[str, UserMetric]) -> Scores:
    """Run the model, and then estimate each metric on all samples, on the unseen samples, and on each group."""
    group_masks = _group_masks(evaluation, settings.by) if settings.by else {}

    tokens = _score_tokens(evaluation)
    retrieval = _score_retrieval(evaluation) if evaluation.model.aligner else _Results()
    answers = _Results()
    if settings.generates_answers or user_metrics or evaluation.always_scores_answers:
        answers = _score_answers(evaluation, settings, user_metrics)

    estimators = answers.estimators | tokens.estimators | retrieval.estimators
    details = tokens.details | retrieval.details | answers.details
    sample_values = tokens.sample_values | retrieval.sample_values | answers.sample_values

    def score_subset(mask: np.ndarray) -> Scores:
        intervals = {metric: estimator(mask) for metric, estimator in estimators.items()}
        return Scores(intervals, details={"samples": int(mask.sum())})

    if evaluation.group_of_sample is not None:
        details["resampled_groups"] = len(np.unique(evaluation.group_of_sample))
    unseen_scores = None
    is_contaminated, is_complete = evaluation.contaminated_mask()
    details["seen_in_training"] = int(is_contaminated.sum()) if is_complete else None
    if is_contaminated.any() and not is_complete:
        details["seen_at_least"] = int(is_contaminated.sum())
    elif is_contaminated.any():
        sample_values["seen_in_training"] = is_contaminated.tolist()
        if not is_contaminated.all():
            unseen_scores = score_subset(~is_contaminated)

    all_samples = np.ones(len(evaluation.entries), bool)
    return Scores(
        intervals=score_subset(all_samples).intervals,
        details=details,
        sample_values=sample_values,
        unseen=unseen_scores,
        groups={name: score_subset(mask) for name, mask in group_masks.items()},
    )


def _score_tokens(evaluation: Evaluation) -> _Results:
    """Measure the loss and the accuracy per target token, under teacher forcing."""
    nll, shuffled_nll = evaluation.losses()
    sums_by_metric = {"nll": nll}
    if shuffled_nll is not None:
        sums_by_metric["nll_shuffled"] = shuffled_nll
        sums_by_metric["nll_gap"] = shuffled_nll - nll
    sums_by_metric["token_accuracy"] = evaluation.count_correct_tokens()

    token_counts = evaluation.token_counts
    results = _Results(
        details={"samples": len(token_counts), "tokens": int(token_counts.sum())},
        sample_values={"tokens": token_counts.tolist()},
    )
    for metric, sums in sums_by_metric.items():
        results.estimators[metric] = _over_samples(evaluation, ratio, sums, token_counts)
        results.sample_values[metric] = (sums / token_counts).tolist()
    return results


def _score_retrieval(evaluation: Evaluation) -> _Results:
    """Measure how well each problem's predicted embedding retrieves the Y-Encoder's embedding of its solution."""
    predicted, actual = evaluation.embeddings()
    ranks, num_candidates = retrieval_ranks(predicted, actual, evaluation.entries["solution"])
    results = _Results(sample_values={"retrieval_rank": ranks.tolist()})
    for k in (1, 10):
        results.estimators[f"recall_at_{k}"] = _over_samples(evaluation, _hit_rate, ranks <= k, np.ones(len(ranks)))
        results.details[f"chance_at_{k}"] = min(1, k / num_candidates)
    results.details["predictor_directions"] = effective_rank(predicted)
    results.details["y_encoder_directions"] = effective_rank(actual)
    return results


def _score_answers(evaluation: Evaluation, settings: EvalConfig, user_metrics: Mapping[str, UserMetric]) -> _Results:
    """Generate answers and score them. Each problem counts once, with its first answer against all its references."""
    answers = evaluation.generate(settings.decoding(), settings.batch_size)
    first_answers = [candidates[0] for candidates in answers]
    solutions = [answer.solution for answer in first_answers]
    references = evaluation.references()
    round_tripped = [[evaluation.round_trip(text) for text in texts] for texts in references]

    estimators: dict[str, Estimator] = {}
    details: dict[str, Any] = {
        "problems": len(answers),
        "unfinished_answers": sum(not answer.finished for answer in first_answers),
    }
    problem_values: dict[str, list[Any]] = {"generated": [answer.as_dict() for answer in first_answers]}

    hits_by_metric = _exact_match_hits(answers, round_tripped) if settings.exact_match else {}
    for metric, hits in hits_by_metric.items():
        estimators[metric] = _over_problems(evaluation, _hit_rate, hits, np.ones(len(hits)))

    for metric, function in user_metrics.items():
        values = [
            best_metric_value(metric, function, solution, texts)
            for solution, texts in zip(solutions, references, strict=True)
        ]
        estimators[metric] = _over_problems(evaluation, ratio, np.array(values), np.ones(len(values)))
        problem_values[metric] = values

    best_possible = [evaluation.round_trip(texts[0], truncate=True) for texts in references]
    metric_names = evaluation.text_metric_names(references)
    has_one_wording = metric_names[0] != "bleu" and all(len(texts) == 1 for texts in references)  # unlike a caption
    if evaluation.always_scores_answers and (has_one_wording or evaluation.info.search_weights):
        problems = [sample.display_problem for sample in evaluation.samples(evaluation.first_sample_of_problem)]
        error_rate = next(name for name in metric_names if name.startswith(("wer", "cer")))
        details["errors"] = analyse_errors(error_rate, problems, solutions, references)
    for metric in metric_names:
        score = CorpusScore.compute(metric, solutions, references)
        estimators[metric] = _over_problems(evaluation, score.interval, score.counts)
        if score.signature:  # BLEU and chrF are corpus-level metrics, so they get no value per problem.
            details[f"{metric}_signature"] = score.signature
            details[f"{metric}_ceiling"] = CorpusScore.compute(metric, best_possible, references).value
        else:
            problem_values[metric] = [score.score_from_counts(counts) for counts in score.counts]
    details["tokenizer_changes"] = sum(after != before for after, before in zip(round_tripped, references, strict=True))

    if settings.num_answers > 1:
        problem_values["other_answers"] = [[answer.as_dict() for answer in candidates[1:]] for candidates in answers]
    problem_values |= {metric: hits.tolist() for metric, hits in hits_by_metric.items()}
    sample_values = {key: [values[i] for i in evaluation.problem_of_sample] for key, values in problem_values.items()}
    return _Results(estimators, details, sample_values)


def _exact_match_hits(answers: list[list[Answer]], references: list[list[str]]) -> dict[str, np.ndarray]:
    """Return, for each exact-match metric, a mask of the problems that were answered correctly."""
    final_answer_matches = _match_answers(answers, references, same_final_answer)
    hits = {"exact_match": final_answer_matches[:, 0]}
    if final_answer_matches.shape[1] > 1:
        hits["any_match"] = final_answer_matches.max(axis=1)
    hits["whole_match"] = _match_answers(answers, references, same_text)[:, 0]
    return hits


def _match_answers(
    answers: list[list[Answer]], references: list[list[str]], is_same: Callable[[str, str], bool]
) -> np.ndarray:
    """Return a (problems, candidates) mask of the finished answers that match one of their references."""
    matches = []
    for candidates, problem_references in zip(answers, references, strict=True):
        matches.append(
            [
                answer.finished and any(is_same(answer.solution, reference) for reference in problem_references)
                for answer in candidates
            ]
        )
    return np.array(matches)


def _over_samples(evaluation: Evaluation, statistic: Callable[..., Interval], *arrays: np.ndarray) -> Estimator:
    """Return an estimator that applies `statistic` to the selected items of arrays that have one item per sample."""

    def estimator(sample_mask: np.ndarray) -> Interval:
        return statistic(*(evaluation.sum_by_group(array[sample_mask], sample_mask) for array in arrays))

    return estimator


def _over_problems(evaluation: Evaluation, statistic: Callable[..., Interval], *arrays: np.ndarray) -> Estimator:
    """Return an estimator for arrays that have one item per problem. A problem is selected if any of its samples is."""

    def estimator(sample_mask: np.ndarray) -> Interval:
        problems = np.unique(evaluation.problem_of_sample[sample_mask])
        samples = evaluation.first_sample_of_problem[problems]
        return statistic(*(evaluation.sum_by_group(array[problems], samples) for array in arrays))

    return estimator


def _hit_rate(hits: np.ndarray, counts: np.ndarray) -> Interval:
    """Estimate the share of hits, given how many each sample or group has, and out of how many."""
    return ratio(hits, counts) if 0 < hits.sum() < counts.sum() else hit_rate([hits > 0])


def _group_masks(evaluation: Evaluation, column: str) -> dict[str, np.ndarray]:
    """Return a mask of the samples for each value of a column that the build kept. Letter case is ignored."""
    kept_columns = evaluation.split.manifest.kept or []
    if normalize_name(column) not in kept_columns:
        available = ", ".join(map(repr, kept_columns)) or "none"
        raise SemdecError(
            f"{evaluation.data_folder} has not kept a column {column!r} (it has: {available}).",
            "Repeat its build with --columns.keep and --overwrite. The run needs no new training.",
        )
    values = [sample.kept.get(normalize_name(column), "") for sample in evaluation.samples()]
    normalized_values = np.array([normalize_name(value) for value in values], object)
    _, first_indices, group_of_sample = np.unique(normalized_values, return_index=True, return_inverse=True)
    if len(first_indices) > _MAX_GROUPS:
        raise SemdecError(
            f"--by {column} has {len(first_indices):,} values, and the limit is {_MAX_GROUPS}.",
            "Name another column, or read each sample's scores from --samples.",
        )
    return {values[first_index]: group_of_sample == group for group, first_index in enumerate(first_indices)}


def _sample_lines(evaluation: Evaluation, scores: Scores) -> Iterator[str]:
    """Yield a JSON line for each sample, with its texts, its results and the columns that the build kept."""
    samples = progress_bar("Writing", "samples", len(evaluation.entries), evaluation.samples())
    for i, sample in enumerate(samples):
        record = {"sample": i, "problem": sample.display_problem, "solution": sample.text.solution}
        record |= {key: values[i] for key, values in scores.sample_values.items()}
        # A kept column gets a prefix if its name clashes with a result.
        record |= {f"kept_{name}" if name in record else name: value for name, value in sample.kept.items()}
        yield json.dumps(record) + "\n"
