"""A trained model on a validation split: the raw measures of each sample."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from semdec.batches.prefetcher import Prefetcher
from semdec.batches.reader import BatchReader
from semdec.cluster.world import World
from semdec.errors import DIVERGED, SemdecError, quoted
from semdec.frozen.vocabulary import Vocabulary, read_embedding_matrix
from semdec.inference.answers import Answer, AnswerReader, answer_seeds
from semdec.inference.generator import Request, SequenceGenerator
from semdec.inference.next_token import likeliest
from semdec.models.head import Head
from semdec.models.joint import JointModel, MicroBatch
from semdec.reports.contamination import seen_in
from semdec.reports.text_metrics import in_order_for
from semdec.saved.model_folder import ModelFolder
from semdec.settings.commands import Decoding
from semdec.shards.manifest import Manifest
from semdec.shards.samples import Sample, Text
from semdec.shards.split import Split
from semdec.training.validation import losses, per_sample, visit_share


class Evaluation:
    """A run's model on a validation split. Every rank must call the same methods, and all get the results.

    Making one checks that the two suit each other. The weights, the table and the encoder are read on first use.
    """

    def __init__(self, run: Path, data: str | None, best: bool, trust_remote_code: bool, world: World) -> None:
        self._folder = ModelFolder(run, best)
        self.run, self.info, self._vocabulary = run, self._folder.info, self._folder.vocabulary
        config = self.info.config
        data, manifest = (data, Manifest.read(data)) if data else _own_shards(run, self._folder)
        self._folder.check_suits(data, manifest)
        if config.model.uses_b and manifest.features == "a":
            raise SemdecError(f"{data} has Data A alone, and {run} reads Data B.", "Build it with --features ab.")
        self.split = Split(data, manifest, "val")
        if not len(self.split):
            raise SemdecError(
                f"{data} has no validation rows.", "Build it with --val SOURCE or a larger --val_fraction."
            )
        self.arrange(np.arange(len(self.split)))
        self._reader = BatchReader(self.split, config.model, config.aligner, config.train, world)
        self.data, self._trust_remote_code, self._world = data, trust_remote_code, world

    def arrange(self, numbers: np.ndarray, grouped: bool = True) -> None:
        """Take the samples in this order. If they are `grouped`, rows with the same problem are its references."""
        self.entries = self.split.entries(numbers)
        self.tokens = self.entries["target"] - 1
        problems = self.entries["problem"] if grouped else numbers
        _, first_rows, which = np.unique(problems, return_index=True, return_inverse=True)
        self.first_rows, self.problem_of = np.sort(first_rows), first_rows.argsort().argsort()[which]
        """Each problem's first row, and each row's problem."""

    @cached_property
    def model(self) -> JointModel:
        return self._folder.load(self._world.device)

    @cached_property
    def _feeder(self) -> Prefetcher:
        model, device = self.info.config.model, self._world.device
        return Prefetcher.of(self.data, self.split.manifest, model, self._trust_remote_code, device)

    @cached_property
    def _head(self) -> Head:
        embedding_matrix = read_embedding_matrix(self.data, self.split.manifest).to(self._world.device, torch.float32)
        return self.model.decoder.head(embedding_matrix, 3 * int(self.tokens.sum()) // self._world.size)

    def losses(self) -> tuple[np.ndarray, np.ndarray | None]:
        own, other = losses(partial(self.model.nll, head=self._head), self._reader, self._feeder, self.entries)
        return self._finite(own), None if other is None else self._finite(other)

    def correct_tokens(self) -> np.ndarray:
        """How often the likeliest next token is the right one."""

        def measure(micro: MicroBatch) -> Tensor:
            decoder, context = self.model.decoder, self.model.context(micro, self._head.embedding_matrix)
            states = decoder.states(micro.inputs, micro.targets, context, self._head.embedding_matrix)
            found = likeliest(decoder, context, self._head, states)
            return micro.targets.sums(found == micro.labels)

        return per_sample(self._reader, self._feeder, self.entries, measure, "Accuracy")

    def embeddings(self) -> tuple[np.ndarray, np.ndarray]:
        """The predictor's and the Y-Encoder's, each (N, E)."""

        shape = 2, self.info.config.y_encoder.embed_dim
        pairs = per_sample(self._reader, self._feeder, self.entries, self.model.embeddings, "Embeddings", shape)
        return self._finite(pairs)[:, 0], pairs[:, 1]

    def answers(self, decoding: Decoding, count: int | None = None, batch_size: int = 32) -> list[list[Answer]]:
        """To the first `count` problems. They may run to the model's own limit, as in `generate`."""
        entries, world, read = self.entries[self.first_rows[:count]], self._world, AnswerReader(self._vocabulary).answer
        seeds, order = (
            answer_seeds(entries["problem"].tolist(), decoding),
            np.argsort(-entries["source"], kind="stable"),
        )
        generator = SequenceGenerator(self.model.decoder, self._head, self._vocabulary.ids, many=True)
        mine = list[tuple[int, list[tuple]]]()

        def write(micro: MicroBatch, places: np.ndarray) -> None:
            context = self.model.context(micro, self._head.embedding_matrix)
            found = generator.write(Request(context, decoding, seeds[order[places]]))
            mine.extend(zip(order[places].tolist(), ([astuple(read(a)) for a in some] for some in found), strict=True))

        visit_share(self._reader, self._feeder, entries[order], write, "Answers", rows=batch_size)
        answers = dict(pair for own in world.all_gather_object(mine) for pair in own)
        return [[Answer(*one) for one in answers[at]] for at in range(len(entries))]

    def references(self) -> list[list[str]]:
        """Each problem's distinct solutions."""
        found: list[dict[str, None]] = [{} for _ in self.first_rows]
        for problem, text in zip(self.problem_of, self.texts(), strict=True):
            found[problem][text.solution] = None
        return [list(solutions) for solutions in found]

    def texts(self, rows: np.ndarray | slice = slice(None)) -> Iterator[Text]:
        return (sample.text for sample in self.samples(rows))

    def samples(self, rows: np.ndarray | slice = slice(None)) -> Iterator[Sample]:
        entries = self.entries[rows]
        return (s for start in range(0, len(entries), 64) for s in self.split.fetch(entries[start : start + 64]))

    def overlaps(self, references: list[list[str]]) -> list[str]:
        """Their keys, led by those that suit the task."""
        shortening = self.entries["source"].sum() / self.tokens.sum() if self.info.encoder.has_token_ids else 1
        return in_order_for((self.info.encoder.media and self.info.encoder.media.kind) or None, references, shortening)

    def seen(self) -> np.ndarray | None:
        """Whether the run has trained on each sample's problem. None if its shards are not at hand."""

        def numbers() -> list[int] | None:
            with suppress(SemdecError):  # their training split may have been deleted
                if sets := self._folder.shard_sets_at_hand():
                    return seen_in(list(sets.items()), self.split, self.entries, self.info.guarded).tolist()
            return None

        found = self._world.on_main(numbers)
        return None if found is None else np.isin(self.problem_of, self.problem_of[found])

    def cut_targets(self) -> np.ndarray:
        """Whether the set's limit has cut each one."""
        vocabulary = Vocabulary(self._folder.tokenizers.main, self.split.manifest.text)
        return np.array([vocabulary.targets([text.thinking], [text.solution])[0][1] for text in self.texts()])

    def changed_targets(self) -> int:
        """How many do not read back as their text, because the tokenizer or the limit lost something."""
        pairs = ((self._vocabulary.read_target(s.target[1:-1].tolist()), s.text) for s in self.samples())
        return sum(written != (text.thinking, text.solution) for written, text in pairs)

    def _finite(self, values: np.ndarray) -> np.ndarray:
        if not np.isfinite(values).all():
            raise SemdecError(f"{self.run} has diverged: its loss is not finite.", DIVERGED)
        return values

    def as_written(self, text: str, cut: bool = False) -> str:
        return self._vocabulary.as_written([text], cut)[0]


def _own_shards(run: Path, folder: ModelFolder) -> tuple[str, Manifest]:
    """A set that was built again in the same place may hold out samples that the run trained on."""
    if sets := folder.shard_sets():
        return next(iter(sets.items()))
    remedy = f"Name a shard set with --data. `semdec-prep build ROWS --like {quoted(run)} --val_fraction 1` makes one."
    raise SemdecError(f"the shards that {run} trained on are no longer where it had them.", remedy)
