"""`semdec compare` scores several runs on the same validation samples.

Runs that differ only in their seed form a variant, and every variant is compared with the first.
"""

import json
import logging
from collections import Counter, deque
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np

from semdec.cluster.process_group import find_world, join_process_group
from semdec.cluster.world import World
from semdec.errors import SemdecError
from semdec.files import check_output, write_atomically
from semdec.reports.comparison_table import Comparison
from semdec.reports.evaluation import Evaluation
from semdec.reports.html_report import PAGE_PREFIX, render_page
from semdec.reports.pairing import check_same_feature_origin, check_same_truncation, pair_samples
from semdec.reports.variant_settings import name_variants, run_settings
from semdec.reports.variants import NUM_EXAMPLES, Variant
from semdec.saved.model_folder import BEST_MODEL, LATEST_MODEL
from semdec.settings.commands import CompareConfig
from semdec.settings.run import TrainConfig
from semdec.training.tracking import read_metrics

log = logging.getLogger("semdec")


def compare(runs: list[Path], settings: CompareConfig, trust_remote_code: bool) -> Comparison:
    """Score the runs and return their comparison.

    Every rank must call this function, and all get the same result. Rank 0 writes the HTML page.
    """
    runs = [run for run in runs if run.suffix != ".html"]  # The glob `runs/*` also matches an ablation's page.
    if not runs:
        raise SemdecError("there is no run to compare.", "Name the --out folders of some runs.")
    if settings.out:
        check_output(Path(settings.out), ".html", PAGE_PREFIX.encode())

    world = find_world()
    with join_process_group(world, TrainConfig.timeout):
        evaluations = _open_evaluations(runs, settings, trust_remote_code, world)
        comparison = _build_comparison(evaluations, settings)

    if world.is_main and settings.out:
        write_atomically(Path(settings.out), render_page(comparison))
        log.info(f"Wrote {settings.out}.")
    return comparison


def _open_evaluations(
    runs: list[Path], settings: CompareConfig, trust_remote_code: bool, world: World
) -> deque[Evaluation]:
    """Open each run with its validation split. No weights are loaded yet."""
    data_folders = settings.data or []
    if len(data_folders) not in (0, 1, len(runs)):
        raise SemdecError(
            f"there are {len(runs)} runs and {len(data_folders)} --data.", "Give one for all, or one for each."
        )
    evaluations = deque(
        Evaluation(run, data_folder, settings.best, trust_remote_code, world, settings.lm)
        for run, data_folder in zip(runs, cycle(data_folders or [None]))
    )
    if len(data_folders) == 1:
        check_same_feature_origin(evaluations)
    return evaluations


def _build_comparison(evaluations: deque[Evaluation], settings: CompareConfig) -> Comparison:
    """Check that the runs are comparable, and score them. This empties `evaluations`."""
    pair_samples(evaluations)
    num_truncated = check_same_truncation(evaluations)

    # All runs now have the same texts in the same order, so the first run can stand for all.
    target_bytes = np.array([len((text.thinking + text.solution).encode()) for text in evaluations[0].texts()])
    example_samples = evaluations[0].samples(evaluations[0].first_sample_of_problem[:NUM_EXAMPLES])
    examples = [replace(sample.text, problem=sample.display_problem) for sample in example_samples]
    num_solutions = len(np.unique(evaluations[0].entries["solution"]))

    variants = _score_variants(evaluations, settings)
    name_variants(variants)
    return Comparison(variants, target_bytes, examples, num_solutions, num_truncated)


def _score_variants(evaluations: deque[Evaluation], settings: CompareConfig) -> list[Variant]:
    """Score each run and group the runs into variants.

    The evaluations are popped from the queue as they are scored, so that only one model is in memory at a time.
    """
    asks_for_answers = settings.beams or settings.max_new_tokens
    scores_answers = asks_for_answers or any(evaluation.always_scores_answers for evaluation in evaluations)
    decoding = settings.decoding() if scores_answers else None

    variants: dict[str, Variant] = {}
    repeats: Counter[tuple[str, int]] = Counter()
    while evaluations:
        evaluation = evaluations.popleft()
        run, config = evaluation.run, evaluation.info.config
        training_log = list(read_metrics(_run_folder(run)))
        variant_settings = run_settings(run, evaluation.info, training_log)

        # A second run with the same settings and seed (on another cluster, or from int8 features) must not count as
        # an independent seed. Its repeat number puts it in a separate variant.
        seed = variant_settings.pop("train.seed")
        run_key = json.dumps(variant_settings), seed
        repeats[run_key] += 1
        variant_settings["repeat"] = repeats[run_key]

        variant_key = json.dumps(variant_settings)
        if variant_key not in variants:
            main_folder = config.data if settings.data else evaluation.data_folder
            data_folders = "+".join([main_folder, *(config.mix or ())])
            variants[variant_key] = Variant(variant_settings, data_folders)

        log.info(f"Scoring {run}.")
        variants[variant_key].add_run(evaluation, training_log, decoding, settings.batch_size)
    return list(variants.values())


def _run_folder(path: Path) -> Path:
    """Return the run folder, given a checkpoint file, a model folder inside the run, or the run folder itself."""
    if path.is_file():
        return path.parent.parent
    if path.name in (LATEST_MODEL, BEST_MODEL):
        return path.parent
    return path
