"""This module fits the decoder's feature norms to a few training samples when a run starts."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from semdec.batches.prefetcher import Prefetcher
from semdec.batches.reader import BatchReader
from semdec.cluster.world import World
from semdec.device.layout import Layout
from semdec.models.decoder import Decoder
from semdec.shards.channels import centre_and_scale, common_norm

_MEASURED_SAMPLES = 251
"""The number of training samples on which the features are measured."""
_SAMPLES_PER_READ = 16
_B_VECTORS_PER_SAMPLE = 16


def fit_feature_norms(
    decoder: Decoder, reader: BatchReader, prefetcher: Prefetcher, spaced_indices: Callable[[int], np.ndarray]
) -> None:
    """Set the decoder's feature norms to the statistics of Data A and Data B in the training data.

    `spaced_indices(n)` returns the indices of n evenly spaced samples. All ranks must call this function: rank 0 reads
    the samples and broadcasts the statistics.
    """
    norms = {}
    for name in ("a", "b"):
        norm = getattr(decoder, f"standard_{name}", None)  # The decoder has a norm only for the features that it uses.
        if norm is not None:
            norms[name] = norm
    if not norms:
        return

    def measure() -> dict[str, dict]:
        entries = reader.split.entries(spaced_indices(min(_MEASURED_SAMPLES, len(reader.split))))
        single_rank_reader = replace(reader, world=World(0, 1, reader.world.device))
        features = _read_features(single_rank_reader, prefetcher, entries, list(norms))
        return {name: _statistics(vectors) for name, vectors in features.items()}

    for name, statistics in reader.world.run_on_main(measure).items():
        norms[name].centre = torch.tensor(statistics["centre"])
        norms[name].scale = torch.tensor(statistics["scale"])
        norms[name].length = torch.tensor(statistics["length"])


def _statistics(vectors: np.ndarray) -> dict:
    """Return the values of a `FeatureNorm` for these vectors as plain Python numbers, which can be broadcast."""
    centre, scale = centre_and_scale(vectors)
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
        for packed_batch in prefetcher.feed(batch.packed_batches):
            micro_batch = packed_batch.unpack()
            for name in names:
                vectors = getattr(micro_batch, name)
                if name == "b":
                    vectors = vectors[_evenly_spaced_indices(micro_batch.source_layout)]
                chunks[name].append(vectors.float().cpu().numpy())
    return {name: np.concatenate(arrays) for name, arrays in chunks.items()}


def _evenly_spaced_indices(layout: Layout) -> Tensor:
    """Return indices into a packed tensor that select up to `_B_VECTORS_PER_SAMPLE` positions of each sequence."""
    starts = layout.offsets[:-1, None]
    lengths = layout.lengths[:, None]
    offsets = torch.arange(_B_VECTORS_PER_SAMPLE, device=lengths.device) * lengths // _B_VECTORS_PER_SAMPLE
    return (starts + offsets).cpu().unique()
