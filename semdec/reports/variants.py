"""The result of comparing runs: each arm's measures, and the figures and the table that are made from them."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from semdec.inference.answers import Answer
from semdec.reports.evaluation import Evaluation
from semdec.reports.statistics import Interval, bootstrap, hit_rate, mean_over_seeds, retrieval_ranks
from semdec.reports.text_metrics import OVERLAPS, Overlap
from semdec.settings.commands import Decoding
from semdec.shards.samples import Text
from semdec.terminal import aligned

SHOWN_PROBLEMS, _SHOWN_TOKENS = 4, 256
_COLUMNS = {  # each figure's heading and format
    "arm": ("arm", ""),
    "seeds": ("seeds", ""),
    "parameters": ("parameters", ","),
    "nll": ("nats per token", ".3f"),
    "range": ("seeds' range", ""),
    "against_first": ("against the first", "+.3f"),
    "against_previous": ("against the one above", "+.3f"),
    "gap": ("with another problem", "+.3f"),
    "recall_at_10": ("recall at 10", ".1%"),
    "bits_per_byte": ("bits per byte", ".3f"),
    **OVERLAPS,
    **{f"{name}_against_first": (f"{label} against the first", f"+{form}") for name, (label, form) in OVERLAPS.items()},
}


@dataclass
class Variant:
    settings: dict[str, Any]
    data: str
    """Where its first run had its shards."""
    name: str = ""
    parameters: int = 0
    runs: dict[Path, list[dict[str, Any]]] = field(default_factory=dict)
    """With the lines of their metrics.jsonl."""
    answers: list[Answer] = field(default_factory=list)
    """Of its first run."""
    nll: list[np.ndarray] = field(default_factory=list)
    """For each run, each sample's summed loss."""
    gap: list[np.ndarray] = field(default_factory=list)
    retrieved: list[np.ndarray] = field(default_factory=list)
    """For each run with a Y-Encoder, whether each sample's solution is among the predictor's first ten."""
    overlaps: dict[str, list[Overlap]] = field(default_factory=dict)
    """Led by those that suit the task."""
    tokens: np.ndarray = field(default_factory=lambda: np.empty(0))
    changed_targets: int = 0

    def add(self, evaluation: Evaluation, decoding: Decoding | None, batch_size: int) -> None:
        if not self.nll:
            self.parameters, self.tokens = evaluation.model.trained_parameters(), evaluation.tokens
            self.changed_targets = evaluation.changed_targets()
        own, other = evaluation.losses()
        self.nll.append(own)
        if other is not None:
            self.gap.append(other - own)
        if evaluation.model.aligner:
            self.retrieved.append(retrieval_ranks(*evaluation.embeddings(), evaluation.entries["solution"])[0] <= 10)
        count = None if decoding else SHOWN_PROBLEMS
        answers = [first for first, *_ in evaluation.answers(decoding or Decoding(_SHOWN_TOKENS), count, batch_size)]
        self.answers = self.answers or answers[:SHOWN_PROBLEMS]
        if decoding:
            solutions, references = [answer.solution for answer in answers], evaluation.references()
            for name in evaluation.overlaps(references):
                self.overlaps.setdefault(name, []).append(Overlap.of(name, solutions, references))


@dataclass(frozen=True)
class Comparison:
    variants: list[Variant]
    sizes: np.ndarray
    """Of each sample's thinking and solution, in bytes."""
    texts: list[Text]
    solutions: int
    """How many are distinct."""
    cut: int
    """Targets that all arms have cut alike."""

    @property
    def per_token(self) -> bool:
        """Whether losses compare per token. If not, they compare per byte."""
        return all(np.array_equal(variant.tokens, self.variants[0].tokens) for variant in self.variants)

    def as_dicts(self) -> list[dict[str, Any]]:
        """Each arm's figures. As in `eval`, their intervals stand apart."""
        rows = []
        for variant, figures in zip(self.variants, self._figures, strict=True):
            intervals = {name: x for name, x in figures.items() if isinstance(x, Interval)}
            row = {name: x for name, x in figures.items() if name != "range"} | {"runs": list(map(str, variant.runs))}
            row |= {name: float(x.value) for name, x in intervals.items()}
            rows.append(row | {"intervals": {name: [float(x.low), float(x.high)] for name, x in intervals.items()}})
        return rows

    def table(self) -> list[list[str]]:
        """With its header, and without the columns that no arm fills. The leading two overlaps come first."""
        rows, overlaps = self._figures, list(self.variants[0].overlaps)
        leading = [key for name in overlaps[:2] for key in (name, f"{name}_against_first")]
        left_out = {f"{name}_against_first" for name in overlaps[2:]} | ({"wer_normalized"} - set(leading))
        names = [name for name in dict.fromkeys(["arm", *leading, *rows[0]]) if name not in left_out]
        names = [name for name in names if any(row[name] is not None for row in rows)]
        cells = (["" if row[name] is None else format(row[name], _COLUMNS[name][1]) for name in names] for row in rows)
        return [[_COLUMNS[name][0] for name in names], *cells]

    @cached_property
    def _figures(self) -> list[dict[str, Any]]:
        return list(self._each_arms_figures())

    def _each_arms_figures(self) -> Iterator[dict[str, Any]]:
        first, per_bit = self.variants[0], self.sizes * math.log(2)
        units = first.tokens if self.per_token else per_bit

        def loss(runs: list[np.ndarray], minus: Sequence[np.ndarray] = ()) -> Interval:
            return mean_over_seeds(runs, units, minus)

        for number, variant in enumerate(self.variants):
            totals = np.sum(variant.nll, axis=1)
            each = totals / units.sum()
            figures: dict[str, Any] = {
                "arm": variant.name,
                "seeds": len(each),
                "parameters": variant.parameters,
                "nll" if self.per_token else "bits_per_byte": float(each.mean()),
                "range": f"{each.min():.3f} to {each.max():.3f}" if len(each) > 1 else None,
                "against_first": loss(variant.nll, first.nll) if number > 0 else None,
                "against_previous": loss(variant.nll, self.variants[number - 1].nll) if number > 1 else None,
                "gap": loss(variant.gap) if variant.gap else None,
                "recall_at_10": hit_rate(variant.retrieved) if variant.retrieved else None,
            }
            figures.setdefault("bits_per_byte", None if self.cut else float(totals.mean() / per_bit.sum()))
            for name, runs in variant.overlaps.items():
                ours, firsts = ([run.counts for run in some] for some in (runs, first.overlaps[name]))
                figures[name] = runs[0].interval(*ours)
                figures[f"{name}_against_first"] = bootstrap(runs[0].score, ours, firsts) if number else None
            yield figures

    def caption(self) -> str:
        retrieves = any(variant.retrieved for variant in self.variants)
        chance = f" Recall by chance is {min(1, 10 / self.solutions):.1%}." if retrieves else ""
        losses = (
            f" All arms have the same {self.cut:,} targets cut." if self.cut else "".join(self._lossy_vocabularies())
        )
        firsts = {OVERLAPS[name][0]: runs[0] for name, runs in self.variants[0].overlaps.items()}
        signatures = (f" {label}: {run.signature}." for label, run in firsts.items() if run.signature)
        return (
            f"{len(self.sizes):,} validation samples. Differences are paired by sample, with 95% intervals over "
            'samples and seeds; with one seed they leave out the luck of training. "With another problem" is how '
            f"much higher the loss is with another problem's features.{chance}{''.join(signatures)}"
            f"{'' if self.per_token else ' The arms have different tokens, so losses are in bits per byte.'}"
            f"{losses}"
        )

    def _lossy_vocabularies(self) -> Iterator[str]:
        changed = {
            variant.settings["vocabulary"]: variant.changed_targets
            for variant in self.variants
            if variant.changed_targets
        }
        for name, count in changed.items():
            yield f" The targets in {name}'s tokens lose characters of {count:,} texts, which flatters bits per byte."

    def __str__(self) -> str:
        return "\n".join([*aligned(self.table()), "", self.caption()])
