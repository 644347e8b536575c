"""These metrics measure the quality of the embeddings that InfoNCE trains."""

import math

import numpy as np

_QUERIES_PER_CHUNK = 256
_TIE_TOLERANCE = 1e-6


def retrieval_ranks(predicted: np.ndarray, actual: np.ndarray, solution_hashes: np.ndarray) -> tuple[np.ndarray, int]:
    """Rank each sample's solution among all unique solutions, by similarity to the sample's predicted embedding.

    `predicted` and `actual` are (samples, embed_dim). Return the ranks, where 1 is best, and the number of unique
    solutions. Ties get the worst rank, so that collapsed embeddings do not look perfect.
    """
    _, first_indices, correct_candidate = np.unique(solution_hashes, return_index=True, return_inverse=True)
    candidates = actual[first_indices]
    num_chunks = math.ceil(len(predicted) / _QUERIES_PER_CHUNK)
    ranks = []
    for indices in np.array_split(np.arange(len(predicted)), num_chunks):
        similarities = predicted[indices] @ candidates.T
        correct_similarity = np.take_along_axis(similarities, correct_candidate[indices, None], axis=1)
        ranks.append((similarities >= correct_similarity - _TIE_TOLERANCE).sum(1))
    return np.concatenate(ranks), len(candidates)


def effective_rank(vectors: np.ndarray) -> float:
    """Return the effective number of dimensions that unit vectors of shape (samples, dim) use.

    This is the exponential of the entropy of their eigenvalue spectrum. It is 1 if the vectors have collapsed.
    """
    spectrum = np.linalg.eigvalsh(vectors.T.astype(float) @ vectors).clip(min=1e-30) / len(vectors)
    entropy = -(spectrum * np.log(spectrum)).sum()
    return float(np.exp(entropy))
