"""This module fits the decoder's feature norms to a few training samples when a run starts."""

from dataclasses import replace

import numpy as np
import torch

from semdec.batches.prefetcher import Prefetcher
from semdec.batches.reader import BatchReader, PickSamples
from semdec.cluster.world import World
from semdec.hashing import hash_integers
from semdec.models.decoder import Decoder
from semdec.shards.channels import centre_and_scale, common_norm

_MEASURED_SAMPLES = 251
"""The number of training samples on which the features are measured."""
_SAMPLES_PER_READ = 16
_B_VECTORS_PER_SAMPLE = 16


def fit_feature_norms(decoder: Decoder, reader: BatchReader, prefetcher: Prefetcher, pick_samples: PickSamples) -> None:
    """Set the decoder's feature norms to the statistics of Data A and Data B in the training data.

    All ranks must call this function: rank 0 reads the samples and broadcasts the statistics.
    """
    norms = {}
    for name in ("a", "b"):
        norm = getattr(decoder, f"standard_{name}", None)  # The decoder has a norm only for the features that it uses.
        if norm is not None:
            norms[name] = norm
    if not norms:
        return

    def measure() -> dict[str, dict]:
        entries = reader.split.entries(pick_samples(min(_MEASURED_SAMPLES, len(reader.split))))
        single_rank_reader = replace(reader, world=World(0, 1, reader.world.device))
        features = _read_features(single_rank_reader, prefetcher, entries, list(norms))
        has_mixed_units = reader.split.manifest.encoder.kind == "precomputed"
        return {name: _statistics(vectors, has_mixed_units) for name, vectors in features.items()}

    for name, statistics in reader.world.run_on_main(measure).items():
        norms[name].load_state_dict({key: torch.tensor(values) for key, values in statistics.items()}, assign=True)


def _statistics(vectors: np.ndarray, has_mixed_units: bool) -> dict:
    """Return the values of a `FeatureNorm` for these vectors as plain Python numbers, which can be broadcast."""
    centre, scale = centre_and_scale(vectors, has_mixed_units)
    return {"centre": centre.tolist(), "scale": scale.tolist(), "length": common_norm(vectors)}


def _read_features(
    reader: BatchReader, prefetcher: Prefetcher, entries: np.ndarray, names: list[str]
) -> dict[str, np.ndarray]:
    """Return the samples' feature vectors for each of `names`, where "a" is Data A and "b" is Data B.

    Each sample contributes only a few Data B vectors, so that long problems do not dominate the statistics.
    """
    chunks: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for start in range(0, len(entries), _SAMPLES_PER_READ):
        batch = reader.read(entries[start : start + _SAMPLES_PER_READ])
        for indices, packed_batch in zip(batch.batch_indices, prefetcher.feed(batch.packed_batches), strict=True):
            micro_batch = packed_batch.unpack()
            for name in names:
                vectors = getattr(micro_batch, name)
                if name == "b":
                    vectors = vectors[_pick_positions(batch.entries[indices])]
                chunks[name].append(vectors.float().cpu().numpy())
    return {name: np.concatenate(arrays) for name, arrays in chunks.items()}


def _pick_positions(entries: np.ndarray) -> np.ndarray:
    """Return indices into these samples' packed Data B that select up to `_B_VECTORS_PER_SAMPLE` vectors of each.

    The vectors are evenly spaced from a random start. With a fixed start, they could be one column of every picture.
    """
    lengths = entries["source"].astype(np.int64)
    starts = lengths.cumsum() - lengths
    shifts = (hash_integers(entries["number"]) % lengths.astype(np.uint64)).astype(np.int64)
    positions = (np.arange(_B_VECTORS_PER_SAMPLE)[:, None] * lengths + shifts) // _B_VECTORS_PER_SAMPLE
    return np.unique(starts + positions)
