"""Measuring the features at the start of a run, on a few of its samples."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from semdec.batches.prefetcher import Prefetcher
from semdec.batches.reader import BatchReader
from semdec.cluster.world import World
from semdec.models.decoder import Decoder
from semdec.shards.channels import centre_and_scale, common_length

_SAMPLES, _AT_ONCE, _VECTORS_OF_EACH = 251, 16, 16


def fit_feature_norms(
    decoder: Decoder, reader: BatchReader, prefetcher: Prefetcher, spaced: Callable[[int], np.ndarray]
) -> None:
    """Set the decoder's, from samples whose numbers are `spaced`. It is collective, and rank 0 does the reading."""
    standards = {side: standard for side in "ab" if (standard := getattr(decoder, f"standard_{side}", None))}

    def measure() -> dict[str, list]:
        entries = reader.split.entries(spaced(min(_SAMPLES, len(reader.split))))
        vectors = _vectors(
            replace(reader, world=World(0, 1, reader.world.device)), prefetcher, entries, list(standards)
        )
        return {side: [*(x.tolist() for x in centre_and_scale(v)), common_length(v)] for side, v in vectors.items()}

    for side, values in reader.world.on_main(measure).items() if standards else ():
        standards[side].centre, standards[side].scale, standards[side].length = map(torch.tensor, values)


def _vectors(
    reader: BatchReader, prefetcher: Prefetcher, entries: np.ndarray, sides: list[str]
) -> dict[str, np.ndarray]:
    """Each sample's Data A, and as many rows of each one's Data B."""
    found: dict[str, list[np.ndarray]] = {side: [] for side in sides}
    for start in range(0, len(entries), _AT_ONCE):
        for packed in prefetcher.feed(reader.read(entries[start : start + _AT_ONCE]).packed_batches):
            micro = packed.unpack()
            steps = torch.arange(_VECTORS_OF_EACH, device=prefetcher.device) * micro.sources.lengths[:, None]
            rows = (micro.sources.bounds[:-1, None] + steps // _VECTORS_OF_EACH).cpu().unique()
            for side in sides:
                x = getattr(micro, side)
                found[side].append((x[rows] if side == "b" else x).float().cpu().numpy())
    return {side: np.concatenate(parts) for side, parts in found.items()}
