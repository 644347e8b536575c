"""Checking the features that a caller passes to `decode` or `score_features` in place of problems."""

import logging
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from semdec.encoders.base import FeatureRules, PreparedProblem
from semdec.encoders.precomputed import prepare_features
from semdec.errors import SemdecError
from semdec.inputs.features import PrecomputedFeatures, to_feature_array
from semdec.inputs.snapshots import iter_snapshots
from semdec.settings.run import ModelConfig
from semdec.shards.channels import SAME_NORM_RATIO
from semdec.shards.manifest import EncoderInfo

log = logging.getLogger("semdec")

_ORIGIN_ATTRIBUTE = "semdec_origin"
_MAX_NORM_RATIO = 2.5  # to the typical norm, before a warning. The recorded scale is itself off by up to 1.4 times


class TrainingNorms(NamedTuple):
    """The norm that every training vector of Data A, and of Data B, had. It is 0 where the norms varied."""

    a: float
    b: float


def attach_origin(b: Tensor, problem: PreparedProblem) -> None:
    """Note on a Data B tensor which problem it came from, so that decoding it gives what `generate` would.

    A copy head needs the problem's tokens, and sampling needs its hash. Both are stored as plain Python values, which
    `torch.load` accepts.
    """
    tokens = problem.token_ids if problem.retokenized is None else problem.retokenized
    setattr(b, _ORIGIN_ATTRIBUTE, ([] if tokens is None else tokens.tolist(), problem.hash))


def prepare_given_features(
    a: Any, b: Any, model: ModelConfig, encoder: EncoderInfo, rules: FeatureRules, norms: TrainingNorms
) -> list[PreparedProblem]:
    """Check that these features suit the model, rescale them as its training data was, and wrap each problem's."""
    _check_required_features(a, b, model, encoder, rules)
    given_a = _split_batch(a, 1, "Data A")
    given_b = _split_batch(b, 2, "Data B")
    if a is not None and b is not None and len(given_a) != len(given_b):
        raise SemdecError(f"there are {len(given_a)} of Data A and {len(given_b)} of Data B.", "Give as many of each.")
    all_a = _as_arrays(given_a, 1, "Data A", encoder.shape.a.width)
    all_b = _as_arrays(given_b, 2, "Data B", encoder.shape.b.width)

    a_norm = 1.0 if rules.a_is_normalized else norms.a
    if a_norm:
        all_a = [_rescale(vector, a_norm) for vector in all_a]
    if norms.b and rules.checks_b_rms:
        all_b = [_rescale(vectors, norms.b) for vectors in all_b]
    if model.uses_a and (a_norm or rules.checks_a_rms):
        _warn_about_scale(all_a, "Data A", a_norm or encoder.shape.a.typical_norm)
    if model.uses_b and rules.checks_b_rms:
        _warn_about_scale(all_b, "Data B", encoder.shape.b.typical_norm)

    problems = []
    for one_a, one_b, given in zip_longest(all_a, all_b, given_b or given_a):
        problem = prepare_features(PrecomputedFeatures(one_a, one_b, encoder.storage_dtype), rules.cut_b_to)
        problems.append(_with_origin(problem, given, model, encoder))
    if num_cut := sum(problem.is_cut for problem in problems):
        log.warning(f"{num_cut:,} of Data B are cut to the model's limit of {rules.cut_b_to:,} rows.")
    return problems


def _check_required_features(a: Any, b: Any, model: ModelConfig, encoder: EncoderInfo, rules: FeatureRules) -> None:
    if b is None and model.uses_b:
        raise SemdecError(
            "this model reads Data B, a vector for each token, and got Data A alone.",
            "Give it both. To decode single vectors, train on shards that are built with --features a.",
        )
    needs_a = b is None or (model.uses_a and not rules.a_can_be_pooled)
    if a is None and needs_a:
        raise SemdecError("this model reads Data A, and got none.", "Give it a vector for each answer.")
    if b is not None and not encoder.shape.b.width:
        raise SemdecError("this model has never seen Data B.", "Give it Data A alone.")


def _with_origin(problem: PreparedProblem, given: Any, model: ModelConfig, encoder: EncoderInfo) -> PreparedProblem:
    """Restore the hash and the tokens that `attach_origin` noted on the `given` tensor."""
    tokens, problem_hash = getattr(given, _ORIGIN_ATTRIBUTE, (None, problem.hash))
    problem = problem._replace(hash=problem_hash)
    if not model.has_copy_head:
        return problem
    if tokens is None or np.ndim(tokens) != (2 if encoder.retokenizes else 1):
        raise SemdecError(
            "this model copies tokens of its problem, which only the tensors that its `encode` gave can tell it.",
            "Change those in place, or train with --model.head tied.",
        )
    if encoder.retokenizes:
        return problem._replace(retokenized=np.array(tokens))
    return problem._replace(token_ids=np.array(tokens))


def _split_batch(values: Any, dimensions: int, name: str) -> list[Any]:
    """Split a batch into its problems' features, each with this many dimensions. One problem's is a batch of one."""
    if values is None:
        return []
    if isinstance(values, str | Mapping) or hasattr(values, "columns") or not np.iterable(values):
        raise SemdecError(f"{name} is a {type(values).__name__}.", "Give an array, a tensor, or a list of them.")
    items = list(iter_snapshots(values, name))
    innermost: Any = items
    for _ in range(dimensions):
        innermost = next(iter(innermost), []) if np.iterable(innermost) else []
    has_batch_dimension = np.iterable(innermost)
    return items if has_batch_dimension else [values]


def _as_arrays(items: list[Any], dimensions: int, name: str, width: int) -> list[np.ndarray]:
    arrays = [to_feature_array(item, dimensions, f"{name} {number}") for number, item in enumerate(items, 1)]
    for number, array in enumerate(arrays, 1):
        if array.shape[-1] != width:
            raise SemdecError(
                f"{name} {number} has a width of {array.shape[-1]:,}, and the model takes {width:,}.",
                "Give it features from the encoder that it was trained on.",
            )
    return arrays


def _rescale(vectors: np.ndarray, norm: float) -> np.ndarray:
    """Scale each vector to this norm, unless it is close already.

    Features with a large common offset differ only slightly, so even a small correction would distort them.
    """
    ratios = np.linalg.norm(vectors.astype(float), axis=-1, keepdims=True) / norm
    is_off = (ratios > SAME_NORM_RATIO) | ((ratios > 0) & (ratios < 1 / SAME_NORM_RATIO))
    return vectors / np.where(is_off, ratios, 1).astype(np.float32)


def _warn_about_scale(arrays: list[np.ndarray], name: str, typical_norm: float) -> None:
    norms = [float(np.sqrt(np.square(array, dtype=float).sum(-1).mean())) for array in arrays]
    low, high = typical_norm / _MAX_NORM_RATIO, typical_norm * _MAX_NORM_RATIO
    if far := [index for index, norm in enumerate(norms) if not low <= norm <= high]:
        log.warning(
            f"{len(far):,} of {len(arrays):,} are far from the trained scale, and may decode to noise: {name} "
            f"{far[0] + 1} has a length of {norms[far[0]]:.3g}, where the model knows about {typical_norm:.2g}.\n"
            "Scale or normalize them as those that it was trained on."
        )
