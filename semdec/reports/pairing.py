"""A paired comparison needs all runs to predict the same texts in the same order. This module ensures that."""

from collections.abc import Sequence

import numpy as np

from semdec.batches.mixture_fingerprint import MixtureFingerprint
from semdec.errors import SemdecError
from semdec.reports.evaluation import Evaluation
from semdec.shards.samples import text_hash


def check_same_feature_origin(evaluations: Sequence[Evaluation]) -> None:
    """Raise if runs that share one `--data` were trained on different sets of precomputed features.

    A shard set records its encoder, so other mismatches are detected when a run is opened. Nothing records which
    model produced precomputed features, so the runs must have trained on the same shard set.
    """
    first = evaluations[0]
    if first.info.encoder.kind != "precomputed":
        return
    for other in evaluations:
        if _main_fingerprint(other) != _main_fingerprint(first):
            raise SemdecError(
                f"{other.run} and {first.run} were trained on different features, and one --data may not suit both.",
                "Give a --data for each run, in their order. If one model made all the features, repeat the same one.",
            )


def _main_fingerprint(evaluation: Evaluation) -> str:
    """Return the fingerprint of the run's main shard set, without the sets that were mixed in."""
    return MixtureFingerprint.parse(evaluation.info.fingerprint).main


def check_same_truncation(evaluations: Sequence[Evaluation]) -> int:
    """Raise unless all runs have the same targets truncated, and return the number of truncated targets.

    Otherwise a run could get a lower loss merely by predicting less of the text.
    """
    first = evaluations[0]
    masks = [evaluation.truncated_mask() for evaluation in evaluations]
    first_mask = masks[0]
    for other, mask in zip(evaluations, masks, strict=True):
        if not mask.any() and not first_mask.any():
            continue
        if not np.array_equal(mask, first_mask) or not np.array_equal(other.token_counts, first.token_counts):
            more_truncated = other if mask.sum() > first_mask.sum() else first
            raise SemdecError(
                f"{more_truncated.run} has validation targets that are cut, "
                f"so {first.run} and {other.run} predict different texts.",
                "Build its shards with a --max_target_tokens that keeps them whole, and train it again.",
            )
    return int(first_mask.sum())


def pair_samples(evaluations: Sequence[Evaluation]) -> None:
    """Reorder every run's validation samples to match the first run's, or raise if they cannot be paired."""
    first = evaluations[0]
    keys_by_run = _pairing_keys(evaluations)
    first_keys = keys_by_run[0]
    first_order = np.lexsort(first_keys)

    for other, keys in zip(evaluations, keys_by_run, strict=True):
        order = np.lexsort(keys)
        if not np.array_equal(keys[:, order], first_keys[:, first_order]):
            raise SemdecError(
                f"{other.run} and {first.run} have different validation samples, so their losses do not compare.",
                "Build both sets with the same --val. Or build the same rows --like each run, as its --data.",
            )
        # Samples with equal keys but different problems can only be paired by position.
        keys_with_problems = np.vstack([keys, other.entries["problem"]])
        is_ambiguous = _count_unique_columns(keys_with_problems) > _count_unique_columns(keys)
        if is_ambiguous and not np.array_equal(keys, first_keys):
            raise SemdecError(
                f"{other.run} and {first.run} have different features, and their texts repeat, so rows do not pair up.",
                "Build both sets with a --val that has the same rows in the same order.",
            )
        other.set_order(order[first_order.argsort()])

    # A text that was given two different feature vectors is two problems in one run, and may be one in another.
    # Generated answers are paired by problem, so if the runs disagree, make every sample a separate problem.
    if not all(np.array_equal(other.problem_of_sample, first.problem_of_sample) for other in evaluations):
        for other in evaluations:
            other.set_order(other.entries["number"], group_by_problem=False)


def _pairing_keys(evaluations: Sequence[Evaluation]) -> list[np.ndarray]:
    """Return for each run a (K, N) array of the K hashes that identify each of its N samples across runs.

    A sample is identified by its texts, and also by its encoder input if all runs have the same inputs.
    """
    keys_by_run = [_text_hashes(evaluation) for evaluation in evaluations]

    # Recordings, pictures and precomputed features may have no problem text. Then only the targets can be compared.
    if any(text_hash("") in problem_text_hashes for problem_text_hashes, _, _ in keys_by_run):
        keys_by_run = [keys[1:] for keys in keys_by_run]

    input_hashes_by_run = [evaluation.entries["problem"] for evaluation in evaluations]
    first_inputs = np.sort(input_hashes_by_run[0])
    if all(np.array_equal(np.sort(input_hashes), first_inputs) for input_hashes in input_hashes_by_run):
        keys_by_run = [np.vstack(pair) for pair in zip(keys_by_run, input_hashes_by_run, strict=True)]
    return keys_by_run


def _text_hashes(evaluation: Evaluation) -> np.ndarray:
    """Return the (3, N) hashes of the problem, thinking and solution texts of the N samples."""
    hashes = [
        [text_hash(text.problem), text_hash(text.thinking), text_hash(text.solution)] for text in evaluation.texts()
    ]
    return np.array(hashes, np.uint64).T


def _count_unique_columns(matrix: np.ndarray) -> int:
    return np.unique(matrix, axis=1).shape[1]
