"""Validation during training.

Each target is scored twice: with its own problem, and with a different one. The gap between the two losses shows how
much the model gains from its conditioning.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from semdec.batches.mixture import Mixture
from semdec.batches.order import Order, Shuffle
from semdec.batches.reader import BatchReader
from semdec.cluster.stopping import StopRequest
from semdec.cluster.world import World
from semdec.device.kernels import fast_kernels
from semdec.errors import SemdecError
from semdec.frozen.vocabulary import Vocabulary
from semdec.inference.answers import Answer, AnswerParser
from semdec.inference.ctc.recognizer import Recognizer
from semdec.inference.generator import GenerationRequest, SequenceGenerator
from semdec.models.decoder import eval_mode
from semdec.models.head import Head
from semdec.models.joint import MicroBatch
from semdec.saved.checkpoint import Progress, ValidationResult
from semdec.settings.decoding import Decoding
from semdec.settings.search_weights import DECODER_ALONE, SearchWeights
from semdec.shards.samples import Text
from semdec.shards.split import Split
from semdec.training.measuring import ValidationSet, matched_and_mismatched_losses
from semdec.training.step import Objective
from semdec.training.transcription import Interrupted, Transcriber

_NUM_EXAMPLE_ANSWERS = 3
_MAX_EXAMPLE_TOKENS = 64


@dataclass(frozen=True)
class ValidationReport:
    """The results of one validation."""

    overall: ValidationResult
    """The mean of the shard sets' losses, weighted by their mixture weights."""
    by_folder: dict[str, ValidationResult]
    """The losses on each shard set."""
    examples: list[tuple[Text, Answer]]
    """A few samples' texts, each with the answer that the model generated. This is empty except on rank 0."""
    writes_only_blanks: bool
    """Whether the model has a CTC head that wrote nothing for any sample."""


class Validator:
    """A `Validator` measures the loss on a fixed random subset of each validation split, and generates examples."""

    def __init__(
        self,
        train_reader: BatchReader,
        data: Mixture,
        objective: Objective,
        vocabulary: Vocabulary,
        shuffle: Shuffle,
        total_steps: int,
    ) -> None:
        self._objective = objective
        self._vocabulary = vocabulary
        self._total_steps = total_steps
        self._scores_answers = bool(objective.ctc or data.manifest.encoder.media)

        self._sets: dict[str, ValidationSet] = {}
        with train_reader.world.fail_together():
            for (folder, manifest), mixture_weight in zip(data.sets, data.weights, strict=True):
                split = Split(folder, manifest, "val")
                if len(split) == 0:
                    continue
                subset_size = min(len(split), objective.train.eval_samples)
                sample_numbers = Order(len(split), 0, shuffle).sample_numbers(np.arange(subset_size))
                entries = split.entries(np.sort(sample_numbers))
                self._sets[folder] = ValidationSet(folder, replace(train_reader, split=split), entries, mixture_weight)

        self.has_validation_rows = data.folders[0] in self._sets
        """Whether the run's main shard set, as opposed to those that are mixed in, has validation samples."""
        if objective.train.patience and not self._sets:
            raise SemdecError("--train.patience needs validation rows.", "Build the shards with --val SOURCE.")

    def is_due(self, progress: Progress) -> bool:
        if not self._sets or progress.last_validated_step == progress.step:
            return False
        return progress.is_due(self._objective.train.eval_every, self._total_steps)

    def run(self, progress: Progress, stop: StopRequest) -> ValidationReport | None:
        """Validate the model. All ranks must call this.

        If any rank receives a stop signal, all return None early, to leave the remaining time for the checkpoint.
        """
        model = self._objective.model
        world = self._objective.world
        sets = self._sets.values()
        rank_tokens = 2 * sum(val_set.label_count for val_set in sets) // world.size  # each label is scored twice

        with eval_mode(model):
            head = model.decoder.head(self._objective.embedding_matrix, rank_tokens)
            by_folder = {val_set.folder: self._measure_losses(val_set, head, progress.step, stop) for val_set in sets}
            overall = _weighted_mean(list(by_folder.values()), [val_set.mixture_weight for val_set in sets])
            writes_only_blanks = False
            if self._scores_answers and math.isfinite(overall.nll):
                with suppress(Interrupted):
                    transcriber = Transcriber(self._objective, head, self._vocabulary, next(iter(sets)), stop)
                    overall, writes_only_blanks = self._with_scores(overall, transcriber, progress)
            examples = []
            with world.fail_together(), fast_kernels():
                if world.is_main and not stop.signal and math.isfinite(overall.nll):
                    examples = self._generate_examples(head, overall.search)

        if world.all_reduce_max(stop.signal):
            return None
        return ValidationReport(overall, by_folder, examples, writes_only_blanks)

    def _with_scores(
        self, result: ValidationResult, transcriber: Transcriber, progress: Progress
    ) -> tuple[ValidationResult, bool]:
        """Add a CTC head's error rates and its search. The run's last validation tunes that, and scores some answers.

        Of a mixture, only the first shard set counts. Also return whether the head writes only blanks.
        """
        writes_only_blanks = False
        if self._objective.ctc:
            greedy, writes_only_blanks = transcriber.measure_greedy()
            result = replace(result, greedy=greedy, search=SearchWeights() if greedy.follows_frames else DECODER_ALONE)
        stops_early = progress.after_validation(result).should_stop_early(self._objective.train)
        if progress.step == self._total_steps or stops_early:
            search, scores = transcriber.score_answers(tunes_search=bool(result.search and result.search.uses_ctc))
            result = replace(result, search=search if self._objective.ctc else None, scores=scores)
        return result, writes_only_blanks

    def _measure_losses(self, val_set: ValidationSet, head: Head, step: int, stop: StopRequest) -> ValidationResult:
        def token_nll(micro_batch: MicroBatch) -> Tensor:
            if stop.signal:  # skip the model, but keep making the collective calls that the other ranks expect
                return torch.zeros_like(micro_batch.labels)
            return self._objective.model.nll(micro_batch, head)

        matched, mismatched = matched_and_mismatched_losses(
            token_nll, val_set.reader, self._objective.prefetcher, val_set.entries
        )
        return ValidationResult(
            step=step,
            samples=len(val_set.entries),
            nll=float(matched.sum()) / val_set.label_count,
            nll_shuffled=None if mismatched is None else float(mismatched.sum()) / val_set.label_count,
        )

    def _generate_examples(self, head: Head, search: SearchWeights | None) -> list[tuple[Text, Answer]]:
        """Generate answers for the first few samples of each shard set, on this rank alone."""
        model = self._objective.model
        generator: SequenceGenerator | Recognizer = SequenceGenerator(model.decoder, head, self._vocabulary.ids)
        if search and search.uses_ctc:
            generator = Recognizer(model.decoder, head, self._vocabulary, search)
        answer_reader = AnswerParser(self._vocabulary)
        single_rank = World(rank=0, size=1, device=self._objective.world.device)
        examples_per_set = math.ceil(_NUM_EXAMPLE_ANSWERS / len(self._sets))

        examples = []
        for val_set in self._sets.values():
            entries = val_set.entries[:examples_per_set]
            batch = replace(val_set.reader, world=single_rank).read(entries)
            decoding = Decoding(max_new_tokens=min(_MAX_EXAMPLE_TOKENS, 2 * int(entries["target"].max())))
            micro_batches = self._objective.prefetcher.feed(batch.packed_batches)
            answers: dict[int, Answer] = {}
            for batch_indices, packed in zip(batch.batch_indices, micro_batches, strict=True):
                context = model.context(packed.unpack(), head.embedding_matrix)
                sequences = generator.generate(GenerationRequest(context, decoding))
                for index, (sequence,) in zip(batch_indices, sequences, strict=True):
                    answers[index] = answer_reader.parse(sequence)
            for index, sample in enumerate(val_set.reader.split.read_entries(entries)):
                examples.append((sample.text, answers[index]))
        return examples


def _weighted_mean(results: list[ValidationResult], mixture_weights: list[float]) -> ValidationResult:
    """Average the shard sets' losses by their mixture weights, or evenly if all of those weights are 0."""
    weights = np.array(mixture_weights) if any(mixture_weights) else np.ones(len(results))
    weights = weights / weights.sum()
    mismatched = [result.nll_shuffled for result in results if result.nll_shuffled is not None]
    return ValidationResult(
        step=results[0].step,
        samples=sum(result.samples for result in results),
        nll=float(weights @ [result.nll for result in results]),
        nll_shuffled=float(weights @ mismatched) if len(mismatched) == len(results) else None,
    )
