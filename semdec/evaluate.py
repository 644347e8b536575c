"""Validation loss with each answer's own problem, and with another one's. The gap is what the conditioning gives."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from semdec.config import Config
from semdec.data.encoder import FrozenEncoder
from semdec.data.hub import load_encoder
from semdec.data.loader import Loader, MicroBatch
from semdec.data.manifest import Manifest
from semdec.data.plan import epoch_order
from semdec.data.shards import Split
from semdec.models.decoder import evaluating
from semdec.models.flops import sample_flops
from semdec.models.head import Head
from semdec.models.joint import JointModel
from semdec.world import World

_ROWS_PER_RANK = 64


def make_loader(split: Split, config: Config, world: World, encoder: FrozenEncoder | None) -> Loader:
    cost = partial(sample_flops, config=config, shape=split.manifest.encoder.shape)
    return Loader(split, world, cost, config.train.micro_tokens, config.train.workers, encoder)


def live_encoder(manifest: Manifest, config: Config, trust_remote_code: bool, world: World) -> FrozenEncoder | None:
    """The frozen encoder, if the model needs features that the shards do not hold."""
    needed = manifest.features == "none" and config.model.conditioning != "none"
    return load_encoder(manifest.encoder, trust_remote_code, world.device) if needed else None


def other_problems(problems: np.ndarray) -> np.ndarray | None:
    """For each row, a row with a different problem, given the problems' hashes. None if there is only one."""
    distinct, first_row, which = np.unique(problems, return_index=True, return_inverse=True)
    return first_row[(which + 1) % len(distinct)] if len(distinct) > 1 else None


def per_sample(
    loader: Loader, numbers: np.ndarray, measure: Callable[[MicroBatch], Tensor], shape: tuple[int, ...], label: str
) -> np.ndarray:
    """(N, *shape): a measure of each sample, for numbers as the loader takes them. All ranks share the work.

    A label shows a progress bar.
    """
    world, count = loader.world, numbers.shape[-1]
    found = torch.zeros(count, *shape, device=world.device)
    starts = range(0, count, _ROWS_PER_RANK * world.size)
    batches = loader.batches(numbers[..., start : start + starts.step] for start in starts)
    shown = tqdm(batches, label, len(starts), leave=False, disable=None if label and world.is_main else True)
    with world.together():
        for batch, start in zip(shown, starts, strict=True):
            for micro in batch.passes:
                if micro.weight:
                    found[start + micro.rows] = measure(micro).float()
    return world.sum(found).cpu().double().numpy()


def losses(
    model: JointModel, head: Head, loader: Loader, numbers: np.ndarray, progress: bool = False
) -> tuple[np.ndarray, np.ndarray | None]:
    """Each sample's summed loss with its own problem, and with another one if there is any."""

    def nll(problems: np.ndarray, label: str) -> np.ndarray:
        pairs = np.stack([numbers, problems])
        return per_sample(loader, pairs, lambda m: m.inputs.like(model(m, head, False)[0]).sums(), (), label * progress)

    others = other_problems(loader.split.entries(numbers)["problem"])
    return nll(numbers, "own problems"), None if others is None else nll(numbers[others], "other problems")


def validate(model: JointModel, table: Tensor, loader: Loader, max_rows: int) -> tuple[float, float | None]:
    """Both losses in nats per token, on a fixed random part of the split."""
    numbers = np.sort(epoch_order(len(loader.split), 0, 0)[:max_rows])
    tokens = int((loader.split.entries(numbers)["target"] - 1).sum())
    with evaluating(model):
        own, other = losses(model, model.head(table, 2 * tokens // loader.world.size), loader, numbers)
    return float(own.sum()) / tokens, None if other is None else float(other.sum()) / tokens
