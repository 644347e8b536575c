"""`semdec compare`: runs that differ only in their seed form an arm, and each arm is set against the first."""

import json
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from semdec.data.shards import Text
from semdec.errors import SemdecError
from semdec.generate import Answer
from semdec.scores import Evaluation
from semdec.statistics import mean_over_seeds
from semdec.world import World

log = logging.getLogger("semdec")

_SHOWN_PROBLEMS, _SHOWN_TOKENS = 4, 256


@dataclass
class Arm:
    settings: dict[str, Any]
    parameters: int
    answers: list[Answer]
    """Of its first run."""
    name: str = ""
    runs: list[Path] = field(default_factory=list)
    seeds: list[int] = field(default_factory=list)
    nll: list[np.ndarray] = field(default_factory=list)
    """For each run, each sample's summed loss."""
    gap: list[np.ndarray] = field(default_factory=list)


@dataclass(frozen=True)
class Comparison:
    arms: list[Arm]
    tokens: np.ndarray
    texts: list[Text]

    def table(self) -> list[list[str]]:
        """With its header. Intervals resample both the samples and the seeds."""
        rows = [
            [
                "arm",
                "seeds",
                "parameters",
                "nats per token",
                "seeds' range",
                "against the first",
                "with another problem",
            ]
        ]
        for arm in self.arms:
            each = np.sum(arm.nll, axis=1) / self.tokens.sum()
            against = mean_over_seeds(arm.nll, self.tokens, minus=self.arms[0].nll) if arm is not self.arms[0] else None
            gap = mean_over_seeds(arm.gap, self.tokens) if arm.gap else None
            spread = f"{each.min():.3f} to {each.max():.3f}" if len(each) > 1 else ""
            intervals = (f"{i.value:+.3f} [{i.low:+.3f}, {i.high:+.3f}]" if i else "" for i in (against, gap))
            rows.append([arm.name, str(len(each)), f"{arm.parameters:,}", f"{each.mean():.3f}", spread, *intervals])
        return rows

    def caption(self) -> str:
        return (
            f"{len(self.tokens):,} validation samples. Differences are paired by sample, with 95% intervals over "
            "samples and seeds; with one seed they leave out the luck of training. The last column is how much "
            "higher the loss is with another problem's features."
        )

    def __str__(self) -> str:
        rows = self.table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows)
        return "\n".join([*lines, "", self.caption()])


def compare(runs: list[Path], data: str | None, best: bool, trust_remote_code: bool, world: World) -> Comparison:
    def opened(run: Path) -> Evaluation:
        return Evaluation(run, data, best, trust_remote_code, world)

    first = opened(runs[0])
    expected, tokens, texts = _identity(first), first.tokens, list(first.texts(_SHOWN_PROBLEMS))
    del first  # one model at a time, and every refusal before any scoring
    for run in runs[1:]:
        if _identity(opened(run)) != expected:
            raise SemdecError(
                f"{run} and {runs[0]} have different validation samples or tokens, so their losses do not compare.",
                "If they share an encoder, score both on one shard set with --data.",
            )

    arms: dict[str, Arm] = {}
    for run in runs:
        log.info(f"Scoring {run}.")
        evaluation = opened(run)
        info = evaluation.info
        settings = info.config.defining_settings() | {"steps": info.step, "data": info.fingerprint[:8]}
        seed = info.config.train.seed
        del settings["train.seed"]
        if (key := json.dumps(settings)) not in arms:
            answers = evaluation.answers(_SHOWN_PROBLEMS, _SHOWN_TOKENS)
            arms[key] = Arm(settings, evaluation.parameters, answers)
        arm, (own, other) = arms[key], evaluation.losses()
        if seed in arm.seeds:
            twin = arm.runs[arm.seeds.index(seed)]
            raise SemdecError(f"{run} has the settings and the seed of {twin}.", "Leave one of them out.")
        arm.runs.append(run)
        arm.seeds.append(seed)
        arm.nll.append(own)
        arm.gap += [] if other is None else [other - own]

    for arm in arms.values():
        varied = [flag for flag, value in arm.settings.items() if any(a.settings[flag] != value for a in arms.values())]
        arm.name = " ".join(f"{flag}={arm.settings[flag]}" for flag in varied) or "all runs"
    return Comparison(list(arms.values()), tokens, texts)


def _identity(evaluation: Evaluation) -> list[bytes]:
    return [evaluation.entries[name].tobytes() for name in ("problem", "solution", "target")]
