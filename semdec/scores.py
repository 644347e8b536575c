"""`semdec eval`: everything that is measured of a trained model, for each validation sample and over all of them."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from semdec.data.loader import MicroBatch, read_table
from semdec.data.manifest import Manifest
from semdec.data.shards import Split, Text
from semdec.errors import SemdecError
from semdec.evaluate import live_encoder, losses, make_loader, per_sample
from semdec.generate import Answer, read_answer
from semdec.model_folder import check_suits, read_model
from semdec.models.sampling import likeliest, sample
from semdec.statistics import Interval, effective_rank, final_answer, ratio, retrieval_ranks
from semdec.world import World

MAX_ANSWER_TOKENS = 512


class Evaluation:
    """A run's model on a validation split. Every rank must call the same methods, and all get the results."""

    def __init__(self, run: Path, data: str | None, best: bool, trust_remote_code: bool, world: World) -> None:
        self.model, self.info, self._tokenizers = read_model(run, best, world.device)
        self.parameters = self.model.trained_parameters()
        config, data = self.info.config, data or self.info.config.data
        manifest = Manifest.read(data)
        check_suits(data, manifest, self.info, self._tokenizers)
        self.split = Split(data, manifest, "val")
        if not len(self.split):
            raise SemdecError(
                f"{data} has no validation rows.", "Build it with --val SOURCE or a larger --val_fraction."
            )
        self._numbers = np.arange(len(self.split))
        self.entries = self.split.entries(self._numbers)
        self.tokens = self.entries["target"] - 1
        self._loader = make_loader(self.split, config, world, live_encoder(manifest, config, trust_remote_code, world))
        table = read_table(data, manifest).to(world.device, torch.float32)
        self._head = self.model.requires_grad_(False).head(table, 3 * int(self.tokens.sum()) // world.size)

    def losses(self) -> tuple[np.ndarray, np.ndarray | None]:
        return losses(self.model, self._head, self._loader, self._numbers, progress=True)

    def correct_tokens(self) -> np.ndarray:
        """How often the likeliest next token is the right one."""

        def measure(micro: MicroBatch) -> Tensor:
            context = self.model.context_of(micro)
            hidden = micro.inputs.like(self.model.hidden(micro.inputs, context, self._head.table))
            return hidden.like(likeliest(self.model, context, self._head, hidden) == micro.labels).sums()

        return per_sample(self._loader, self._numbers, measure, (), "accuracy")

    def embeddings(self) -> tuple[np.ndarray, np.ndarray]:
        """The predictor's and the Y-Encoder's, each (N, E)."""

        def measure(micro: MicroBatch) -> Tensor:
            return self.model(micro, None, embed=True)[1]

        pairs = per_sample(
            self._loader, self._numbers, measure, (2, self.info.config.y_encoder.embed_dim), "embeddings"
        )
        return pairs[:, 0], pairs[:, 1]

    def answers(self, count: int | None = None, max_new_tokens: int = MAX_ANSWER_TOKENS) -> list[Answer]:
        """Greedy answers to the first `count` problems."""
        text = self._tokenizers.text
        limit = min(max_new_tokens, text.max_target_tokens)
        options = {"bos_id": text.bos_id, "eos_id": text.eos_id, "vocab_size": self._tokenizers.vocab_size}

        def write(micro: MicroBatch) -> Tensor:
            context = self.model.context_of(micro)
            rows = sample(self.model, context, self._head, **options, max_new_tokens=limit, temperature=0)  # type: ignore[arg-type]
            return torch.tensor([row + [-1] * (limit - len(row)) for row in rows], device=micro.rows.device)

        rows = per_sample(self._loader, self._numbers[:count], write, (limit,), "answers").astype(int)
        return [read_answer(row[row >= 0].tolist(), self._tokenizers) for row in rows]

    def texts(self, count: int | None = None) -> Iterator[Text]:
        numbers = self._numbers[:count]
        return (s.text for part in np.array_split(numbers, -(-len(numbers) // 64)) for s in self.split.read(part))

    def as_written(self, text: str) -> str:
        """What is left of a text after the tokenizer, which is all that the decoder could write of it."""
        main = self._tokenizers.main
        return main.decode(main.encode(text, add_special_tokens=False).ids, False)


@dataclass(frozen=True)
class Scores:
    intervals: dict[str, Interval]
    facts: dict[str, float]
    columns: dict[str, list[Any]]
    """A value for each sample."""

    def as_json(self) -> str:
        values = {"nll_shuffled": None} | {name: interval.value for name, interval in self.intervals.items()}
        return json.dumps(values | self.facts | {"intervals": {k: [v.low, v.high] for k, v in self.intervals.items()}})


def score(evaluation: Evaluation, exact_match: bool) -> Scores:
    tokens, (own, other), correct = evaluation.tokens, evaluation.losses(), evaluation.correct_tokens()
    per_token, per_row = {"nll": own, "token_accuracy": correct}, dict[str, np.ndarray]()
    facts: dict[str, float] = {"samples": len(tokens), "tokens": int(tokens.sum())}
    if other is not None:
        per_token |= {"nll_shuffled": other, "nll_gap": other - own}
    columns = {"tokens": tokens.tolist()} | {name: (totals / tokens).tolist() for name, totals in per_token.items()}

    if evaluation.model.aligns:
        predicted, actual = evaluation.embeddings()
        ranks, candidates = retrieval_ranks(predicted, actual, evaluation.entries["solution"])
        columns["retrieval_rank"] = ranks.tolist()
        per_row |= {f"recall_at_{k}": ranks <= k for k in (1, 10)}
        facts |= {f"chance_at_{k}": min(1, k / candidates) for k in (1, 10)}
        facts |= {"predictor_directions": effective_rank(predicted), "y_encoder_directions": effective_rank(actual)}
    if exact_match:
        answers = evaluation.answers()
        wanted = (final_answer(evaluation.as_written(text.solution)) for text in evaluation.texts())
        matches = [
            answer.finished and final_answer(answer.solution) == w for answer, w in zip(answers, wanted, strict=True)
        ]
        per_row["exact_match"], facts["unfinished_answers"] = np.array(matches), sum(not a.finished for a in answers)
        columns |= {"exact_match": matches, "generated": [asdict(answer) for answer in answers]}

    intervals = {name: ratio(totals, tokens) for name, totals in per_token.items()}
    return Scores(intervals | {name: ratio(hits, np.ones(len(hits))) for name, hits in per_row.items()}, facts, columns)


def sample_lines(evaluation: Evaluation, scores: Scores) -> Iterator[str]:
    for number, text in enumerate(tqdm(evaluation.texts(), "samples", len(evaluation.tokens), leave=False, delay=2)):
        values = {name: column[number] for name, column in scores.columns.items()}
        yield json.dumps({"sample": number, "problem": text.problem, "solution": text.solution, **values}) + "\n"


def render(scores: Scores) -> str:
    facts = scores.facts
    labels = {
        "nll": "nats per token",
        "nll_shuffled": "  with another problem",
        "nll_gap": "  the gap",
        "token_accuracy": "token accuracy",
        "exact_match": "exact final answer",
        "recall_at_1": "retrieval, recall at 1",
        "recall_at_10": "retrieval, recall at 10",
    }
    lines = [f"{facts['samples']:,} validation samples, {facts['tokens']:,} tokens; 95% intervals in brackets"]
    for name, label in labels.items():
        if found := scores.intervals.get(name):
            style, chance = ".4f" if "nll" in name else ".1%", facts.get(f"chance{name.removeprefix('recall')}")
            line = f"  {label:<25}{found:{style}}"
            lines.append(line + (f"  chance {chance:.1%}" if chance else ""))
    if "predictor_directions" in facts:
        used = f"predictor {facts['predictor_directions']:.1f}, Y-Encoder {facts['y_encoder_directions']:.1f}"
        lines.append(f"  {'directions in use':<25}{used} (near 1 is collapse)")
    if unfinished := facts.get("unfinished_answers"):
        lines.append(f"{unfinished:,} answers reached the token limit, and count as wrong.")
    return "\n".join(lines)
