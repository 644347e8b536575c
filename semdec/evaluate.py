"""Validation loss with each answer's own problem, and with another one's. The gap is what the conditioning gives."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from semdec.config import Config
from semdec.data.encoder import FrozenEncoder
from semdec.data.hub import load_encoder
from semdec.data.loader import Loader, read_table
from semdec.data.manifest import Manifest
from semdec.data.plan import epoch_order
from semdec.data.shards import Split
from semdec.data.tokens import Tokenizers
from semdec.errors import SemdecError
from semdec.model_folder import ModelInfo, read_model
from semdec.models.decoder import evaluating
from semdec.models.flops import sample_flops
from semdec.models.head import TiedHead
from semdec.models.joint import JointModel
from semdec.world import World

_ROWS_PER_RANK = 64


@dataclass(frozen=True)
class Scores:
    nll: float
    """Nats per target token."""
    nll_shuffled: float | None
    """The same with other problems' features. None if all rows have one problem."""
    samples: int
    tokens: int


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


def evaluate(model: JointModel, table: Tensor, loader: Loader, max_rows: int | None, progress: bool = False) -> Scores:
    """Score a split, or a fixed random part of it. All ranks share the work and get the result."""
    world, numbers = loader.world, np.sort(epoch_order(len(loader.split), 0, 0)[:max_rows])
    entries = loader.split.entries(numbers)
    tokens, others = int((entries["target"] - 1).sum()), other_problems(entries["problem"])
    chunks = -(-len(numbers) // (_ROWS_PER_RANK * world.size))

    def nll(problems: np.ndarray, label: str) -> float:
        total = torch.zeros((), dtype=torch.float64, device=world.device)
        batches = loader.batches(np.array_split(np.stack([numbers, problems]), chunks, axis=1))
        with world.together():
            for batch in tqdm(batches, label, chunks, leave=False, disable=None if progress else True):
                for micro in batch.passes:
                    if micro.weight:
                        total += model(micro, head, embed=False)[0].sum(dtype=torch.float64)
        return float(world.sum(total)) / tokens

    with evaluating(model):
        head = TiedHead(table, model.output_proj.weight, 2 * tokens // world.size)
        own = nll(numbers, "own problems")
        return Scores(own, None if others is None else nll(numbers[others], "other problems"), len(numbers), tokens)


def evaluate_run(run: Path, data: str | None, best: bool, trust_remote_code: bool, world: World) -> Scores:
    model, info, tokenizers = read_model(run, best, world.device)
    data = data or info.config.data
    manifest = Manifest.read(data)
    _check_suits(data, manifest, info, tokenizers)
    split = Split(data, manifest, "val")
    if not len(split):
        raise SemdecError(f"{data} has no validation rows.", "Build it with --val SOURCE or a larger --val_fraction.")
    loader = make_loader(split, info.config, world, live_encoder(manifest, info.config, trust_remote_code, world))
    return evaluate(
        model, read_table(data, manifest).to(world.device, torch.float32), loader, None, progress=world.is_main
    )


def _check_suits(data: str, manifest: Manifest, info: ModelInfo, tokenizers: Tokenizers) -> None:
    mismatches = {
        "another encoder": manifest.encoder.revision != info.encoder.revision,
        "another --pooling": manifest.encoder.pooling != info.encoder.pooling,
        "another tokenizer": Tokenizers.of_shards(data, manifest).main.get_vocab() != tokenizers.main.get_vocab(),
        "a larger --max_target_tokens": manifest.text.max_target_tokens > info.text.max_target_tokens,
    }
    if found := [name for name, differs in mismatches.items() if differs]:
        raise SemdecError(
            f"{data} was built with {' and '.join(found)} than the model's shards.",
            f"Build it with `--like {info.config.data}`.",
        )
