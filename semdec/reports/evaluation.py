"""A trained model on a validation split: the raw measures of each sample."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from semdec.config import Decoding
from semdec.data.batch import MicroBatch
from semdec.data.feeder import Feeder
from semdec.data.manifest import MANIFEST, Manifest
from semdec.data.reader import read_table
from semdec.data.shards import Split, Text
from semdec.data.storage import Location
from semdec.errors import DIVERGED, SemdecError
from semdec.generate import Answer, read_answer, vocabulary_of
from semdec.models.decoding import Hypothesis, answer_keys, decode
from semdec.models.head import Head
from semdec.models.joint import JointModel
from semdec.models.writer import likeliest
from semdec.saved.model_folder import ModelFolder, ModelInfo
from semdec.training.feeding import live_encoder, make_reader
from semdec.training.validation import losses, per_sample
from semdec.world import World


class Evaluation:
    """A run's model on a validation split. Every rank must call the same methods, and all get the results.

    Making one checks that the two suit each other. The weights, the table and the encoder are read on first use.
    """

    def __init__(self, run: Path, data: str | None, best: bool, trust_remote_code: bool, world: World) -> None:
        self._folder = ModelFolder(run)
        self.run, self.info, self._tokenizers = run, self._folder.info, self._folder.tokenizers
        config = self.info.config
        data, manifest = (data, Manifest.read(data)) if data else (config.data, _own_manifest(run, self.info))
        self._folder.check_suits(data, manifest)
        self.split = Split(data, manifest, "val")
        if not len(self.split):
            raise SemdecError(
                f"{data} has no validation rows.", "Build it with --val SOURCE or a larger --val_fraction."
            )
        self.entries = self.split.entries(np.arange(len(self.split)))
        self.tokens = self.entries["target"] - 1
        self._reader = make_reader(self.split, config, world)
        self._data, self._best, self._trust_remote_code, self._world = data, best, trust_remote_code, world

    @cached_property
    def model(self) -> JointModel:
        return self._folder.load(self._best, self._world.device)

    @cached_property
    def _feeder(self) -> Feeder:
        encoder = live_encoder(self._data, self.split.manifest, self.info.config, self._trust_remote_code, self._world)
        return Feeder(self._world.device, encoder)

    @cached_property
    def _head(self) -> Head:
        table = read_table(self._data, self.split.manifest).to(self._world.device, torch.float32)
        return self.model.decoder.head(table, 3 * int(self.tokens.sum()) // self._world.size)

    def losses(self) -> tuple[np.ndarray, np.ndarray | None]:
        own, other = losses(self.model, self._head, self._reader, self._feeder, self.entries)
        return self._finite(own), None if other is None else self._finite(other)

    def correct_tokens(self) -> np.ndarray:
        """How often the likeliest next token is the right one."""

        def measure(micro: MicroBatch, _: np.ndarray) -> Tensor:
            decoder, context = self.model.decoder, self.model.context(micro)
            hidden = micro.inputs.like(decoder.hidden(micro.inputs, context, self._head.table, micro.layout.decoder))
            return hidden.like(likeliest(decoder, context, self._head, hidden) == micro.labels).sums()

        return per_sample(self._reader, self._feeder, self.entries, measure, (), "Accuracy")

    def embeddings(self) -> tuple[np.ndarray, np.ndarray]:
        """The predictor's and the Y-Encoder's, each (N, E)."""

        def measure(micro: MicroBatch, _: np.ndarray) -> Tensor:
            return self.model.embeddings(micro)

        pairs = per_sample(
            self._reader, self._feeder, self.entries, measure, (2, self.info.config.y_encoder.embed_dim), "Embeddings"
        )
        return self._finite(pairs)[:, 0], pairs[:, 1]

    def answers(self, decoding: Decoding, count: int | None = None) -> list[list[Answer]]:
        """To the first `count` problems. One that runs to twice the longest reference is cut."""
        limit, entries = min(2 * int(self.tokens.max()), self._tokenizers.text.max_target_tokens), self.entries[:count]
        decoding, keys = replace(decoding, max_new_tokens=limit), answer_keys(entries["problem"].tolist(), decoding)

        def write(micro: MicroBatch, places: np.ndarray) -> Tensor:
            """Each answer as its log-probability, its ids, and then -1."""
            context, vocabulary = self.model.context(micro), vocabulary_of(self._tokenizers)
            found = decode(self.model.decoder, context, self._head, vocabulary, decoding, keys[places])
            rows = [[[h.log_probability, *h.ids] + [-1] * (limit - len(h.ids)) for h in some] for some in found]
            return torch.tensor(rows, device=micro.rows.device)

        def answer(row: np.ndarray) -> Answer:
            return read_answer(Hypothesis(tuple(int(i) for i in row[1:] if i >= 0), float(row[0])), self._tokenizers)

        found = per_sample(self._reader, self._feeder, entries, write, (decoding.num_answers, 1 + limit), "Answers")
        return [[answer(row) for row in some] for some in found]

    def texts(self, count: int | None = None) -> Iterator[Text]:
        entries = self.entries[:count]
        return (s.text for start in range(0, len(entries), 64) for s in self.split.fetch(entries[start : start + 64]))

    def _finite(self, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise SemdecError(f"{self.run} has diverged: its loss is not finite.", DIVERGED)
        return values

    def as_written(self, text: str) -> str:
        return self._tokenizers.as_written([text])[0]


def _own_manifest(run: Path, info: ModelInfo) -> Manifest:
    """A set that was built again in the same place may hold out samples that the run trained on."""
    data = info.config.data
    if (Location(data) / MANIFEST).is_file() and (manifest := Manifest.read(data)).fingerprint == info.fingerprint:
        return manifest
    raise SemdecError(f"the shards that {run} trained on are no longer in {data}.", "Name a shard set with --data.")
