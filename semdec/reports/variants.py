"""A variant is a group of compared runs that differ only in their seed. Printed reports call it an "arm"."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from semdec.inference.answers import Answer
from semdec.metrics.text_metrics import CorpusScore
from semdec.reports.evaluation import Evaluation
from semdec.reports.retrieval import retrieval_ranks
from semdec.settings.decoding import Decoding

NUM_EXAMPLES = 4  # The HTML report shows each variant's answers to this many problems.
_MAX_EXAMPLE_TOKENS = 256

TrainingLog = list[dict[str, Any]]
"""The parsed lines of a run's metrics.jsonl."""


@dataclass
class Variant:
    """A `Variant` collects the per-sample measurements of runs that differ only in their seed."""

    settings: dict[str, Any]
    data_folders: str
    """The folders of the shard sets that the first run trained on, joined by "+"."""
    name: str = ""
    num_parameters: int = 0
    token_counts: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The number of predicted tokens in each validation sample."""
    num_lossy_targets: int = 0
    """The number of validation targets that do not decode back to their original text."""
    example_answers: list[Answer] = field(default_factory=list)
    """The first run's answers to the first `NUM_EXAMPLES` problems."""
    training_logs: dict[Path, TrainingLog] = field(default_factory=dict)
    """The training log of each run, by the run's path."""
    nll: list[np.ndarray] = field(default_factory=list)
    """Each sample's summed loss, with one array per run."""
    nll_gap: list[np.ndarray] = field(default_factory=list)
    """The increase in each sample's summed loss when it is given another problem, with one array per run."""
    in_top_10: list[np.ndarray] = field(default_factory=list)
    """Whether each sample's solution is among the ten best retrieved, with one array per run that has a Y-Encoder."""
    text_scores: dict[str, list[CorpusScore]] = field(default_factory=dict)
    """Each run's score for each text metric. The metrics that are most relevant to the task come first."""

    def add_run(
        self, evaluation: Evaluation, training_log: TrainingLog, decoding: Decoding | None, batch_size: int
    ) -> None:
        """Score a run and record its measurements. Text metrics are computed only if `decoding` is given."""
        is_first_run = not self.nll
        self.training_logs[evaluation.run] = training_log
        if is_first_run:
            self.num_parameters = evaluation.model.count_trained_parameters()
            self.token_counts = evaluation.token_counts
            self.num_lossy_targets = evaluation.count_lossy_targets()

        nll, shuffled_nll = evaluation.losses()
        self.nll.append(nll)
        if shuffled_nll is not None:
            self.nll_gap.append(shuffled_nll - nll)

        if evaluation.model.aligner:
            predicted, actual = evaluation.embeddings()
            ranks, _ = retrieval_ranks(predicted, actual, evaluation.entries["solution"])
            self.in_top_10.append(ranks <= 10)

        if decoding:
            answers = evaluation.generate(decoding, batch_size)
            self._add_text_scores(evaluation, [candidates[0].solution for candidates in answers])
        else:
            answers = evaluation.generate(Decoding(max_new_tokens=_MAX_EXAMPLE_TOKENS), batch_size, NUM_EXAMPLES)
        if is_first_run:
            self.example_answers = [candidates[0] for candidates in answers[:NUM_EXAMPLES]]

    def _add_text_scores(self, evaluation: Evaluation, solutions: list[str]) -> None:
        references = evaluation.references()
        for metric in evaluation.text_metric_names(references):
            self.text_scores.setdefault(metric, []).append(CorpusScore.compute(metric, solutions, references))
