"""`semdec compare` and `ablate`: runs that differ only in their seed form an arm, and each is set against the first."""

import itertools
import json
import logging
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from semdec.batches.assignment import with_batch_size
from semdec.config import Config, Decoding
from semdec.errors import SemdecError
from semdec.generate import Answer
from semdec.reports.evaluation import Evaluation
from semdec.reports.measures import OVERLAPS, Overlap, bootstrap, hit_rate, mean_over_seeds, retrieval_ranks
from semdec.saved.model_folder import BEST, LATEST, ModelInfo, info_if_whole
from semdec.schema import defining_settings
from semdec.shards.manifest import Manifest
from semdec.shards.samples import Text
from semdec.shards.split import Split
from semdec.training.optimizer import learning_rate
from semdec.training.tracking import read_metrics
from semdec.world import World

log = logging.getLogger("semdec")

_SHOWN_PROBLEMS = 4


@dataclass
class Arm:
    settings: dict[str, Any]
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

    def add(self, evaluation: Evaluation, decoding: Decoding | None, batch_size: int) -> None:
        self.parameters = evaluation.model.trained_parameters()
        own, other = evaluation.losses()
        self.nll.append(own)
        if other is not None:
            self.gap.append(other - own)
        if evaluation.model.aligner:
            self.retrieved.append(retrieval_ranks(*evaluation.embeddings(), evaluation.entries["solution"])[0] <= 10)
        count = None if decoding else _SHOWN_PROBLEMS
        answers = [first for first, *_ in evaluation.answers(decoding or Decoding(), count, batch_size)]
        self.answers = self.answers or answers[:_SHOWN_PROBLEMS]
        if decoding:
            texts = [answer.solution for answer in answers], evaluation.references()
            for name in OVERLAPS:
                self.overlaps.setdefault(name, []).append(Overlap.of(name, *texts))


@dataclass(frozen=True)
class Comparison:
    arms: list[Arm]
    tokens: np.ndarray
    texts: list[Text]
    solutions: int
    """How many are distinct."""

    def table(self) -> list[list[str]]:
        """With its header, and without the columns that no arm fills."""
        rows = [self._row(number) for number in range(len(self.arms))]
        header = [name for name in rows[0] if any(row[name] for row in rows)]
        return [header, *([row[name] for name in header] for row in rows)]

    def _row(self, number: int) -> dict[str, str]:
        def interval(runs: list[np.ndarray], minus: Sequence[np.ndarray] = ()) -> str:
            return f"{mean_over_seeds(runs, self.tokens, minus):+.3f}"

        arm = self.arms[number]
        each = np.sum(arm.nll, axis=1) / self.tokens.sum()
        return {
            "arm": arm.name,
            "seeds": str(len(each)),
            "parameters": f"{arm.parameters:,}",
            "nats per token": f"{each.mean():.3f}",
            "seeds' range": f"{each.min():.3f} to {each.max():.3f}" if len(each) > 1 else "",
            "against the first": interval(arm.nll, self.arms[0].nll) if number > 0 else "",
            "against the one above": interval(arm.nll, self.arms[number - 1].nll) if number > 1 else "",
            "with another problem": interval(arm.gap) if arm.gap else "",
            "recall at 10": f"{hit_rate(arm.retrieved):.1%}" if arm.retrieved else "",
            **dict(self._overlap_cells(number)),
        }

    def _overlap_cells(self, number: int) -> Iterator[tuple[str, str]]:
        for name, runs in self.arms[number].overlaps.items():
            ours, firsts = ([run.counts for run in some] for some in (runs, self.arms[0].overlaps[name]))
            yield OVERLAPS[name], f"{bootstrap(runs[0].score, ours):.1f}"
            yield (
                f"{OVERLAPS[name]} against the first",
                f"{bootstrap(runs[0].score, ours, firsts):+.1f}" if number else "",
            )

    def caption(self) -> str:
        retrieves = any(arm.retrieved for arm in self.arms)
        chance = f" Recall by chance is {min(1, 10 / self.solutions):.1%}." if retrieves else ""
        signatures = (
            f" {OVERLAPS[name]}: {runs[0].metric.get_signature()}." for name, runs in self.arms[0].overlaps.items()
        )
        return (
            f"{len(self.tokens):,} validation samples. Differences are paired by sample, with 95% intervals over "
            'samples and seeds; with one seed they leave out the luck of training. "With another problem" is how '
            f"much higher the loss is with another problem's features.{chance}{''.join(signatures)}"
        )

    def __str__(self) -> str:
        rows = self.table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows)
        return "\n".join([*lines, "", self.caption()])


def compare(
    runs: list[Path],
    world: World,
    trust_remote_code: bool,
    data: str | None = None,
    best: bool = False,
    decoding: Decoding | None = None,
    batch_size: int = 32,
) -> Comparison:
    waiting = deque(Evaluation(run, data, best, trust_remote_code, world) for run in runs)
    _check_same_samples(waiting)
    tokens, texts = waiting[0].tokens, list(waiting[0].texts(waiting[0].first_rows[:_SHOWN_PROBLEMS]))
    solutions = len(np.unique(waiting[0].entries["solution"]))

    arms, seen = dict[str, Arm](), Counter[tuple[str, int]]()
    while waiting:
        evaluation = waiting.popleft()  # so that one model is in memory at a time
        run, info = evaluation.run, evaluation.info
        metrics = list(read_metrics(run.parent if run.name in (LATEST, BEST) else run))
        settings = defining_settings(info.config)
        settings |= {"steps": info.step, "data": info.fingerprint[:8], "schedule": _schedule(metrics, info)}
        if info.best or run.name == BEST:  # each seed has its best at a step of its own
            length = info.config.train.steps or f"{info.config.train.epochs:g}-epochs"
            settings |= {"steps": f"best-of-{length}", "schedule": "straight"}
        seed = settings.pop("train.seed")
        # The same run on another cluster, or from int8 features, is no new seed, so it gets an arm of its own.
        seen[json.dumps(settings), seed] += 1
        settings["repeat"] = seen[json.dumps(settings), seed]
        arm = arms.setdefault(json.dumps(settings), Arm(settings))
        arm.runs[run] = metrics
        log.info(f"Scoring {run}.")
        arm.add(evaluation, decoding, batch_size)

    for arm in arms.values():
        varied = [flag for flag, value in arm.settings.items() if any(a.settings[flag] != value for a in arms.values())]
        arm.name = " ".join(f"{flag}={arm.settings[flag]}" for flag in varied) or "all runs"
    return Comparison(list(arms.values()), tokens, texts, solutions)


def _check_same_samples(evaluations: Sequence[Evaluation]) -> None:
    first, *others = evaluations
    for other in others:
        if not all(np.array_equal(first.entries[key], other.entries[key]) for key in ("problem", "solution", "target")):
            raise SemdecError(
                f"{other.run} and {first.run} have different validation samples or tokens, "
                "so their losses do not compare.",
                "If they share an encoder, score both on one shard set with --data.",
            )


def _schedule(metrics: list[dict[str, Any]], info: ModelInfo) -> str:
    """An extended or unfinished run had other rates than one that was set to this length from the start."""
    rates = ((line["step"], line["lr"]) for line in metrics if line["step"] <= info.step and "lr" in line)
    others = [step for step, lr in rates if lr != learning_rate(step, info.step, info.config.train)]
    return "straight" if not others else "unfinished" if others[-1] == info.step else f"extended-after-{others[-1]}"


def variations(vary: list[str]) -> dict[str, list[str]]:
    """For `semdec ablate`: each run's folder name and its own flags, from `SETTING=VALUE,VALUE` arguments."""
    choices = {}
    for argument in vary:
        setting, _, values = argument.partition("=")
        if setting not in defining_settings(Config()) or not values or setting in choices:
            raise SemdecError(
                f"--vary {argument} does not name a new setting that defines a run, with its values.",
                "Write it like --vary model.conditioning=both,none --vary train.seed=0,1,2.",
            )
        choices[setting] = [f"{setting}={value}" for value in values.split(",")]
    return {quote(",".join(run), "=,"): [f"--{flag}" for flag in run] for run in itertools.product(*choices.values())}


def is_finished(config: Config) -> bool:
    split = Split(config.data, Manifest.read(config.data), "train")
    steps = with_batch_size(config, split).train.total_steps(len(split))
    info = info_if_whole(Path(config.out) / LATEST)
    return info is not None and info.step == steps
