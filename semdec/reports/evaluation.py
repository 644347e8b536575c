"""A trained model on a validation split: the raw measures of each sample."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from semdec.data.batch import MicroBatch
from semdec.data.feeder import Feeder
from semdec.data.loader import read_table
from semdec.data.manifest import MANIFEST, Manifest
from semdec.data.shards import Split, Text
from semdec.data.storage import Location
from semdec.errors import DIVERGED, SemdecError
from semdec.generate import Answer, read_answer
from semdec.models.head import Head
from semdec.models.sampling import likeliest, sample
from semdec.saved.model_folder import ModelInfo, check_suits, read_model
from semdec.training.feeding import live_encoder, make_loader
from semdec.training.validation import losses, per_sample
from semdec.world import World


class Evaluation:
    """A run's model on a validation split. Every rank must call the same methods, and all get the results."""

    def __init__(self, run: Path, data: str | None, best: bool, trust_remote_code: bool, world: World) -> None:
        self.model, self.info, self._tokenizers = read_model(run, best, world.device)
        self.parameters = self.model.trained_parameters()
        self.model.requires_grad_(False)
        config = self.info.config
        data, manifest = (data, Manifest.read(data)) if data else (config.data, _own_manifest(run, self.info))
        check_suits(data, manifest, self.info, self._tokenizers)
        self.split = Split(data, manifest, "val")
        if not len(self.split):
            raise SemdecError(
                f"{data} has no validation rows.", "Build it with --val SOURCE or a larger --val_fraction."
            )
        self._numbers = np.arange(len(self.split))
        self.entries = self.split.entries(self._numbers)
        self.tokens = self.entries["target"] - 1
        self._loader = make_loader(self.split, config, world)
        self._feeder = Feeder(world.device, live_encoder(data, manifest, config, trust_remote_code, world))
        self._run, self._data = run, data

    @cached_property
    def _head(self) -> Head:
        """Made on first use: it reads and folds the whole table, and `compare` also opens runs only to check them."""
        world = self._loader.world
        table = read_table(self._data, self.split.manifest).to(world.device, torch.float32)
        return self.model.head(table, 3 * int(self.tokens.sum()) // world.size)

    def losses(self) -> tuple[np.ndarray, np.ndarray | None]:
        own, other = losses(self.model, self._head, self._loader, self._feeder, self._numbers)
        return self._finite(own), None if other is None else self._finite(other)

    def correct_tokens(self) -> np.ndarray:
        """How often the likeliest next token is the right one."""

        def measure(micro: MicroBatch) -> Tensor:
            context = self.model.context_of(micro)
            hidden = micro.inputs.like(self.model.hidden(micro.inputs, context, self._head.table, micro.layout.decoder))
            return hidden.like(likeliest(self.model, context, self._head, hidden) == micro.labels).sums()

        return per_sample(self._loader, self._feeder, self._numbers, measure, (), "Accuracy")

    def embeddings(self) -> tuple[np.ndarray, np.ndarray]:
        """The predictor's and the Y-Encoder's, each (N, E)."""

        def measure(micro: MicroBatch) -> Tensor:
            return self.model(micro, None, embed=True)[1]

        pairs = per_sample(
            self._loader, self._feeder, self._numbers, measure, (2, self.info.config.y_encoder.embed_dim), "Embeddings"
        )
        return self._finite(pairs)[:, 0], pairs[:, 1]

    def answers(self, count: int | None = None) -> list[Answer]:
        """Greedy answers to the first `count` problems. One that runs to twice the longest reference is cut."""
        text = self._tokenizers.text
        limit = min(2 * int(self.tokens.max()), text.max_target_tokens)
        options = {"bos_id": text.bos_id, "eos_id": text.eos_id, "vocab_size": self._tokenizers.vocab_size}

        def write(micro: MicroBatch) -> Tensor:
            context = self.model.context_of(micro)
            rows = sample(self.model, context, self._head, **options, max_new_tokens=limit, temperature=0)  # type: ignore[arg-type]
            return torch.tensor([row + [-1] * (limit - len(row)) for row in rows], device=micro.rows.device)

        rows = per_sample(self._loader, self._feeder, self._numbers[:count], write, (limit,), "Answers").astype(int)
        return [read_answer(row[row >= 0].tolist(), self._tokenizers) for row in rows]

    def texts(self, count: int | None = None) -> Iterator[Text]:
        numbers = self._numbers[:count]
        return (s.text for part in np.array_split(numbers, -(-len(numbers) // 64)) for s in self.split.read(part))

    def _finite(self, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise SemdecError(f"{self._run} has diverged: its loss is not finite.", DIVERGED)
        return values

    def as_written(self, text: str) -> str:
        return self._tokenizers.as_written([text])[0]


def _own_manifest(run: Path, info: ModelInfo) -> Manifest:
    """A set that was built again in the same place may hold out samples that the run trained on."""
    data = info.config.data
    if (Location(data) / MANIFEST).is_file() and (manifest := Manifest.read(data)).fingerprint == info.fingerprint:
        return manifest
    raise SemdecError(f"the shards that {run} trained on are no longer in {data}.", "Name a shard set with --data.")
