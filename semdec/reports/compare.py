"""`semdec compare`: runs that differ only in their seed form an arm, and each is set against the first."""

import json
import logging
import math
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import numpy as np

from semdec.cluster.world import World, connected, find_world
from semdec.errors import SemdecError
from semdec.files import check_output, write_atomically
from semdec.reports.evaluation import Evaluation
from semdec.reports.html_report import SIGNATURE, page
from semdec.reports.variants import SHOWN_PROBLEMS, Comparison, Variant
from semdec.saved.model_folder import BEST, LATEST, ModelInfo
from semdec.settings.commands import CompareConfig
from semdec.settings.run import TrainConfig
from semdec.settings.schema import defining_settings
from semdec.shards.manifest import EncoderInfo
from semdec.shards.samples import text_hash
from semdec.training.optimizer import learning_rate, warmup_steps
from semdec.training.tracking import read_metrics

log = logging.getLogger("semdec")


def compare(runs: list[Path], settings: CompareConfig, trust_remote_code: bool) -> Comparison:
    """Every rank calls it, and gets the same. Rank 0 writes the page."""
    if not (runs := [run for run in runs if run.suffix != ".html"]):  # `runs/*` takes in an ablation's page
        raise SemdecError("there is no run to compare.", "Name the --out folders of some runs.")
    if settings.out:
        check_output(Path(settings.out), ".html", SIGNATURE.encode())
    with connected(world := find_world(), TrainConfig.timeout):
        comparison = _compare(runs, settings, trust_remote_code, world)
    if world.is_main and settings.out:
        write_atomically(Path(settings.out), page(comparison))
        log.info(f"Wrote {settings.out}.")
    return comparison


def _compare(runs: list[Path], options: CompareConfig, trust_remote_code: bool, world: World) -> Comparison:
    if (data := options.data) and len(data) not in (1, len(runs)):
        raise SemdecError(f"there are {len(runs)} runs and {len(data)} --data.", "Give one for all, or one for each.")
    sets = cycle(data or [None])
    waiting = deque(Evaluation(run, next(sets), options.best, trust_remote_code, world) for run in runs)
    decoding = options.decoding() if options.beams or any(one.info.encoder.media for one in waiting) else None
    if data and len(data) == 1:
        _check_one_source(waiting)
    _pair(waiting)
    cut = _check_cuts(waiting)
    sizes = np.array([len((text.thinking + text.solution).encode()) for text in waiting[0].texts()])
    shown = waiting[0].samples(waiting[0].first_rows[:SHOWN_PROBLEMS])
    texts = [replace(sample.text, problem=sample.shown_problem) for sample in shown]
    solutions = len(np.unique(waiting[0].entries["solution"]))

    variants, seen = dict[str, Variant](), Counter[tuple[str, int]]()
    while waiting:
        evaluation = waiting.popleft()  # so that one model is in memory at a time
        run, info = evaluation.run, evaluation.info
        metrics = list(read_metrics(_run_folder(run)))
        settings = _source_settings(info.encoder) | defining_settings(info.config)
        settings |= {"steps": info.step, "data": info.fingerprint, "schedule": _schedule(metrics, info)}
        train, is_best = info.config.train, info.best or run.name == BEST
        if is_best or (train.patience and _has_ended(metrics, info)):  # each seed at a step of its own
            length = train.steps or f"{train.epochs:g}-epochs"
            kind = f"patience-{train.patience}" if train.patience and run.name != BEST else "best"
            settings |= {"steps": f"{kind}-of-{length}", "schedule": "straight"}
        seed = settings.pop("train.seed")
        # The same run on another cluster, or from int8 features, is no new seed, so it gets an arm of its own.
        seen[json.dumps(settings), seed] += 1
        settings["repeat"] = seen[json.dumps(settings), seed]
        folders = "+".join([info.config.data if data else evaluation.data, *(info.config.mix or ())])
        variant = variants.setdefault(json.dumps(settings), Variant(settings, folders))
        variant.runs[run] = metrics
        log.info(f"Scoring {run}.")
        variant.add(evaluation, decoding, options.batch_size)

    _name(list(variants.values()))
    return Comparison(list(variants.values()), sizes, texts, solutions, cut)


def _check_one_source(evaluations: Sequence[Evaluation]) -> None:
    """A set records its encoder, but nothing tells whose features a user has brought."""
    first = evaluations[0]
    for other in evaluations if first.info.encoder.kind == "precomputed" else ():
        if other.info.fingerprint.partition("+")[0] != first.info.fingerprint.partition("+")[0]:
            raise SemdecError(
                f"{other.run} and {first.run} were trained on different features, and one --data may not suit both.",
                "Give a --data for each run, in their order. If one model made all the features, repeat the same one.",
            )


def _check_cuts(evaluations: Sequence[Evaluation]) -> int:
    """How many targets are cut. A run that predicts less of them than another must not win by that."""
    first, cuts = evaluations[0], [evaluation.cut_targets() for evaluation in evaluations]
    for other, cut in zip(evaluations, cuts, strict=True):
        if (cut | cuts[0]).any() and not (np.array_equal(cut, cuts[0]) and np.array_equal(other.tokens, first.tokens)):
            raise SemdecError(
                f"{(other if cut.sum() > cuts[0].sum() else first).run} has validation targets that are cut, "
                f"so {first.run} and {other.run} predict different texts.",
                "Build its shards with a --max_target_tokens that keeps them whole, and train it again.",
            )
    return int(cuts[0].sum())


def _pair(evaluations: Sequence[Evaluation]) -> None:
    """Put all runs' samples in the order of the first's: by their features if those are the same, or else by text.

    Where some have no problem's text, the answers must do. Rows that share one pair up only in the same order.
    """
    first, keys = evaluations[0], [_text_hashes(evaluation) for evaluation in evaluations]
    if any(text_hash("") in own[0] for own in keys):
        keys = [own[1:] for own in keys]
    problems = [evaluation.entries["problem"] for evaluation in evaluations]
    if all(np.array_equal(np.sort(own), np.sort(problems[0])) for own in problems):
        keys = [np.vstack(pair) for pair in zip(keys, problems, strict=True)]
    orders = [np.lexsort(own) for own in keys]
    for other, own, order in zip(evaluations, keys, orders, strict=True):
        if not np.array_equal(own[:, order], keys[0][:, orders[0]]):
            raise SemdecError(
                f"{other.run} and {first.run} have different validation samples, so their losses do not compare.",
                "Build both sets with the same --val. Or build the same rows --like each run, as its --data.",
            )
        is_ambiguous = (
            np.unique(np.vstack([own, other.entries["problem"]]), axis=1).shape[1] > np.unique(own, axis=1).shape[1]
        )
        if is_ambiguous and not np.array_equal(own, keys[0]):
            raise SemdecError(
                f"{other.run} and {first.run} have different features, and their texts repeat, so rows do not pair up.",
                "Build both sets with a --val that has the same rows in the same order.",
            )
        other.arrange(order[orders[0].argsort()])
    # One text may have been given two vectors. Answers pair up only if all runs have the same problems.
    if not all(np.array_equal(other.problem_of, first.problem_of) for other in evaluations):
        for other in evaluations:
            other.arrange(other.entries["number"], grouped=False)


def _text_hashes(evaluation: Evaluation) -> np.ndarray:
    """(3, N): of each problem, thinking and solution."""
    return np.array([list(map(text_hash, vars(text).values())) for text in evaluation.texts()], np.uint64).T


def _source_settings(encoder: EncoderInfo) -> dict[str, Any]:
    """Those of a build that make a model another one."""
    return {
        "encoder": encoder.name or "own",
        "layer": "last" if encoder.layer is None else encoder.layer,
        "pooling": encoder.pooling or "own",
        "prefix": repr(encoder.prefix or ""),
        "vocabulary": encoder.vocabulary_name,
        "padded_to": (encoder.media and encoder.media.padded_to) or "own",
    }


def _name(variants: list[Variant]) -> None:
    """By the settings that differ. The shard set is named only where no setting of its build tells it from another."""

    def kinds(*flags: str) -> int:
        return len({tuple(variant.settings.get(flag) for flag in flags) for variant in variants})

    source = "encoder", "layer", "pooling", "prefix", "vocabulary", "padded_to"
    causes = {"data": source, "model.ordered": ("encoder", "model.conditioning"), "model.spans": ("model.head",)}
    follows = {flag: kinds(*others, flag) == kinds(*others) for flag, others in causes.items()}
    follows["vocabulary"] = all(variant.settings["vocabulary"] == variant.settings["encoder"] for variant in variants)
    varied = [
        flag
        for flag in dict.fromkeys(chain(*(variant.settings for variant in variants)))
        if kinds(flag) > 1 and not follows.get(flag)
    ]
    was_rebuilt = len({(variant.data, variant.settings["data"]) for variant in variants}) > len(
        {variant.data for variant in variants}
    )
    for variant in variants:
        shown = variant.settings | {
            "data": f"{variant.data}@{variant.settings['data'][:8]}" if was_rebuilt else variant.data
        }
        for flag in ("encoder", "vocabulary"):
            if len({Path(other.settings[flag]).name for other in variants}) == kinds(flag):
                shown[flag] = Path(shown[flag]).name
        variant.name = " ".join(f"{flag}={shown.get(flag)}" for flag in varied) or "all runs"


def _run_folder(path: Path) -> Path:
    """Of a checkpoint, of a model folder that is in its run, or the path itself."""
    return path.parent.parent if path.is_file() else path.parent if path.name in (LATEST, BEST) else path


def _has_ended(metrics: list[dict[str, Any]], info: ModelInfo) -> bool:
    """At its full length, or by its patience."""
    train = info.config.train
    if info.step == train.steps or (not train.steps and metrics and _schedule(metrics, info) == "straight"):
        return True
    losses = [line["val_nll"] for line in metrics if line["step"] <= info.step and line.get("val_nll")]
    return bool(losses) and len(losses) - 1 - int(np.argmin(losses)) >= (train.patience or math.inf)


def _schedule(metrics: list[dict[str, Any]], info: ModelInfo) -> str:
    """An extended or unfinished run had other rates than one that was set to this length from the start."""
    rates = ((line["step"], line["lr"]) for line in metrics if line["step"] <= info.step and "lr" in line)
    warmup = warmup_steps(train := info.config.train, info.step, info.guarded)
    others = [step for step, lr in rates if lr != learning_rate(step, info.step, warmup, train)]
    return "straight" if not others else "unfinished" if others[-1] == info.step else f"extended-after-{others[-1]}"
