"""An `Evaluation` runs a trained model on a validation split, and returns raw per-sample measurements."""

from collections.abc import Iterator
from dataclasses import astuple
from functools import cached_property, partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from semdec.batches.prefetcher import Prefetcher
from semdec.batches.reader import BatchReader
from semdec.cluster.world import World
from semdec.errors import TRY_BEST_CHECKPOINT_REMEDY, SemdecError, shell_quote
from semdec.frozen.vocabulary import Vocabulary, read_embedding_matrix
from semdec.inference.answerers import check_takes_language_model, make_answerer
from semdec.inference.answers import Answer, AnswerParser, answer_seeds
from semdec.inference.generator import GenerationRequest
from semdec.inference.next_token import greedy_tokens
from semdec.inputs.columns import normalize_name
from semdec.metrics.text_metrics import metrics_by_relevance
from semdec.models.head import Head
from semdec.models.joint import JointModel, MicroBatch
from semdec.reports.contamination import find_contamination
from semdec.saved.model_folder import ModelFolder
from semdec.settings.decoding import Decoding
from semdec.shards.layer_view import view_layers
from semdec.shards.manifest import Manifest
from semdec.shards.samples import Sample, Text
from semdec.shards.split import Split
from semdec.training.measuring import for_each_micro_batch, matched_and_mismatched_losses, measure_samples

_SAMPLES_PER_READ = 64
_MIN_RESAMPLED_GROUPS = 5
_PASSES_THROUGH_HEAD = 3  # One pass each for the loss, the loss with other problems, and the token accuracy.


class Evaluation:
    """An `Evaluation` pairs a run's model with a validation split.

    The constructor checks that the two are compatible. The weights, the embedding matrix and the encoder are loaded on
    first use. Every rank must call the same methods, and all ranks get the results.

    Several samples may have the same problem. Their solutions are then the references for that problem.
    """

    entries: np.ndarray
    """The index entries of the N samples, in the order in which all per-sample results are returned."""
    token_counts: np.ndarray
    """The number of predicted tokens in each sample, which is its target without BOS."""
    problem_of_sample: np.ndarray
    """The index of each sample's problem. Problems are numbered in order of first appearance."""
    first_sample_of_problem: np.ndarray
    """The index of each problem's first sample."""

    def __init__(
        self,
        run: Path,
        data_folder: str | None,
        best: bool,
        trust_remote_code: bool,
        world: World,
        lm: str | None = None,
    ) -> None:
        """Open a run with the shard set in `data_folder`, or by default with the set that it trained on."""
        self.run = run
        self._world = world
        self._trust_remote_code = trust_remote_code
        self._model_folder = ModelFolder(run, best)
        self.info = self._model_folder.info
        self._vocabulary = self._model_folder.vocabulary
        self._lm = lm
        check_takes_language_model(self.info, lm)
        config = self.info.config

        if data_folder:
            manifest = Manifest.read(data_folder)
        else:
            data_folder, manifest = _find_training_shards(run, self._model_folder)
        self.data_folder = data_folder
        manifest = view_layers(manifest, self.info.encoder.b_layers)
        self._model_folder.check_compatible(data_folder, manifest)
        if config.model.uses_b and manifest.features == "a":
            raise SemdecError(
                f"{data_folder} has Data A alone, and {run} reads Data B.", "Build it with --features ab."
            )

        self.split = Split(data_folder, manifest, "val")
        if not len(self.split):
            raise SemdecError(
                f"{data_folder} has no validation rows.", "Build it with --val SOURCE or a larger --val_fraction."
            )
        self.set_order(np.arange(len(self.split)))
        self._reader = BatchReader(self.split, config.model, config.aligner, config.train, world)

    def set_order(self, sample_numbers: np.ndarray, group_by_problem: bool = True) -> None:
        """Use the split's samples in the given order. Without `group_by_problem`, each counts as a separate problem."""
        self.entries = self.split.entries(sample_numbers)
        self.token_counts = self.entries["target"] - 1
        problem_keys = self.entries["problem"] if group_by_problem else sample_numbers
        _, first_indices, inverse = np.unique(problem_keys, return_index=True, return_inverse=True)
        # np.unique numbers the problems by key. Renumber them by first appearance.
        appearance_rank = first_indices.argsort().argsort()
        self.problem_of_sample = appearance_rank[inverse]
        self.first_sample_of_problem = np.sort(first_indices)

    @property
    def always_scores_answers(self) -> bool:
        """Whether answers are generated and scored even if no flag asks for it, as for recordings and pictures."""
        return self.info.encoder.media is not None or self.info.config.model.has_ctc_head

    @cached_property
    def group_of_sample(self) -> np.ndarray | None:
        """The index of each sample's value in the build's `--columns.group`, or None if it has too few values."""
        if not (column := self.split.manifest.group):
            return None
        parts = [normalize_name(part) for part in column.split("+")]
        values = [normalize_name("\n".join(kept.get(part, "") for part in parts)) for kept in self.split.iter_kept()]
        names, groups = np.unique(np.array(values, object), return_inverse=True)
        return groups[self.entries["number"]] if len(names) >= _MIN_RESAMPLED_GROUPS else None

    def sum_by_group(self, values: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """Add up the values of the selected samples in each group, so that a bootstrap resamples whole groups.

        One speaker's clips are not independent. With too few groups, the values are returned as they are.
        """
        if self.group_of_sample is None:
            return values
        groups, indices = np.unique(self.group_of_sample[samples], return_inverse=True)
        if len(groups) < _MIN_RESAMPLED_GROUPS:
            return values
        sums = np.zeros((len(groups), *values.shape[1:]))
        np.add.at(sums, indices, values)
        return sums

    @cached_property
    def model(self) -> JointModel:
        return self._model_folder.load(self._world.device)

    @cached_property
    def _prefetcher(self) -> Prefetcher:
        return Prefetcher.of(
            self.data_folder, self.split.manifest, self.info.config.model, self._trust_remote_code, self._world.device
        )

    @cached_property
    def _head(self) -> Head:
        embedding_matrix = read_embedding_matrix(self.data_folder, self.split.manifest)
        tokens_per_rank = _PASSES_THROUGH_HEAD * int(self.token_counts.sum()) // self._world.size
        return self.model.decoder.head(embedding_matrix.to(self._world.device, torch.float32), tokens_per_rank)

    def losses(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return each sample's summed loss given its own problem, and given a different problem.

        The second array is None if all samples have the same problem.
        """
        token_nll = partial(self.model.nll, head=self._head)
        nll, shuffled_nll = matched_and_mismatched_losses(token_nll, self._reader, self._prefetcher, self.entries)
        self._check_finite(nll)
        if shuffled_nll is not None:
            self._check_finite(shuffled_nll)
        return nll, shuffled_nll

    def count_correct_tokens(self) -> np.ndarray:
        """Count the target tokens of each sample that the model predicts correctly under teacher forcing."""

        def count_correct(micro_batch: MicroBatch) -> Tensor:
            decoder = self.model.decoder
            embedding_matrix = self._head.embedding_matrix
            context = self.model.context(micro_batch, embedding_matrix)
            hidden = decoder.states(micro_batch.inputs, micro_batch.target_layout, context, embedding_matrix)
            predictions = greedy_tokens(decoder, context, self._head, hidden)
            return micro_batch.target_layout.sums(predictions == micro_batch.labels)

        return measure_samples(self._reader, self._prefetcher, self.entries, count_correct, "Accuracy")

    def embeddings(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the predictor's embeddings of the problems and the Y-Encoder's embeddings of the solutions.

        Both have the shape (samples, embed_dim).
        """
        pair_shape = (2, self.info.config.y_encoder.embed_dim)
        pairs = measure_samples(
            self._reader, self._prefetcher, self.entries, self.model.embeddings, "Embeddings", pair_shape
        )
        self._check_finite(pairs)
        return pairs[:, 0], pairs[:, 1]

    def generate(self, decoding: Decoding, batch_size: int, max_problems: int | None = None) -> list[list[Answer]]:
        """Generate a list of candidate answers for each problem, or only for the first `max_problems`.

        As in `semdec generate`, an answer may by default be as long as the model's token limit.
        """
        entries = self.entries[self.first_sample_of_problem[:max_problems]]
        seeds = answer_seeds(entries["problem"].tolist(), decoding)
        longest_first = np.argsort(-entries["source"], kind="stable")
        to_answer = AnswerParser(self._vocabulary).parse
        with self._world.fail_together():
            generator = make_answerer(
                self.info, self.model.decoder, self._head, self._vocabulary, self._lm, self._trust_remote_code
            )

        # Ranks exchange JSON, so each answer travels as the tuple of its fields, next to its problem's index.
        rank_results: list[tuple[int, list[tuple]]] = []

        def generate_micro_batch(micro_batch: MicroBatch, sorted_indices: np.ndarray) -> None:
            problem_indices = longest_first[sorted_indices]
            context = self.model.context(micro_batch, self._head.embedding_matrix)
            outputs = generator.generate(GenerationRequest(context, decoding, seeds[problem_indices]))
            for problem_index, sequences in zip(problem_indices.tolist(), outputs, strict=True):
                rank_results.append((problem_index, [astuple(to_answer(sequence)) for sequence in sequences]))

        sorted_entries = entries[longest_first]
        for_each_micro_batch(
            self._reader, self._prefetcher, sorted_entries, generate_micro_batch, "Answers", samples_per_rank=batch_size
        )
        results = dict(chain.from_iterable(self._world.all_gather_object(rank_results)))
        return [[Answer(*fields) for fields in results[i]] for i in range(len(entries))]

    def samples(self, indices: np.ndarray | slice = slice(None)) -> Iterator[Sample]:
        """Read all samples, or those at the given indices."""
        entries = self.entries[indices]
        for start in range(0, len(entries), _SAMPLES_PER_READ):
            yield from self.split.read_entries(entries[start : start + _SAMPLES_PER_READ])

    def texts(self) -> Iterator[Text]:
        return (sample.text for sample in self.samples())

    def references(self) -> list[list[str]]:
        """Return the unique solutions of each problem."""
        solutions_by_problem: list[list[str]] = [[] for _ in self.first_sample_of_problem]
        for problem_index, text in zip(self.problem_of_sample, self.texts(), strict=True):
            solutions_by_problem[problem_index].append(text.solution)
        return [list(dict.fromkeys(solutions)) for solutions in solutions_by_problem]

    def text_metric_names(self, references: list[list[str]]) -> list[str]:
        """Return the names of all text metrics, starting with the most relevant to this task."""
        encoder = self.info.encoder
        compression = self.entries["source"].sum() / self.token_counts.sum() if encoder.has_token_ids else 1
        return metrics_by_relevance(encoder.kind, self.info.search_weights is not None, references, compression)

    def contaminated_mask(self) -> tuple[np.ndarray, bool]:
        """Return a mask of the samples that the model is known to have trained on, and whether there can be no more."""
        indices, is_complete = self._world.run_on_main(
            lambda: find_contamination(self._model_folder, self.data_folder, self.split, self.entries)
        )
        return np.isin(self.problem_of_sample, self.problem_of_sample[indices]), is_complete

    def truncated_mask(self) -> np.ndarray:
        """Return a mask of the samples whose target was truncated at the shard set's token limit."""
        vocabulary = Vocabulary(self._model_folder.tokenizers.main, self.split.manifest.text)
        mask = []
        for text in self.texts():
            _, is_truncated = vocabulary.encode_targets([text.thinking], [text.solution])[0]
            mask.append(is_truncated)
        return np.array(mask)

    def count_lossy_targets(self) -> int:
        """Count the targets that do not decode back to their text, because of the tokenizer or the token limit."""
        count = 0
        for sample in self.samples():
            ids = sample.target[1:-1].tolist()  # Drop BOS and EOS.
            count += self._vocabulary.decode_target(ids) != (sample.text.thinking, sample.text.solution)
        return count

    def round_trip(self, text: str, truncate: bool = False) -> str:
        """Tokenize a text and decode it again, optionally at the token limit. The model cannot get any closer to it."""
        return self._vocabulary.round_trip([text], truncate)[0]

    def _check_finite(self, values: np.ndarray) -> None:
        if not np.isfinite(values).all():
            raise SemdecError(f"{self.run} has diverged: its loss is not finite.", TRY_BEST_CHECKPOINT_REMEDY)


def _find_training_shards(run: Path, model_folder: ModelFolder) -> tuple[str, Manifest]:
    """Return the folder and the manifest of the main shard set that the run trained on.

    A set that was rebuilt in the same folder is not accepted, since it may validate on samples that the run trained on.
    """
    if shard_sets := model_folder.find_shard_sets():
        return next(iter(shard_sets.items()))
    remedy = (
        f"Name a shard set with --data. `semdec-prep build ROWS --like {shell_quote(run)} --val_fraction 1` makes one."
    )
    raise SemdecError(f"the shards that {run} trained on are no longer where it had them.", remedy)
