"""The `semdec` command. Subcommands import torch only after parsing, so help and errors appear at once."""

import json
import logging
import os
import signal
import sys
from argparse import SUPPRESS
from collections.abc import Sequence
from dataclasses import asdict
from itertools import dropwhile
from pathlib import Path

from semdec.cli import console
from semdec.cli.parser import Parser
from semdec.cluster.stopping import StopRequest, exit_without_teardown
from semdec.errors import SemdecError
from semdec.inputs.columns import Columns
from semdec.settings.commands import (
    AblateConfig,
    ClusterConfig,
    CompareConfig,
    DoctorConfig,
    EvalConfig,
    GenerateConfig,
)
from semdec.settings.flags import flags_of, from_flags
from semdec.settings.run import Config
from semdec.training.configure import build_run_config, deepspeed_file, merge_config_layers

log = logging.getLogger("semdec")

_RUN = "A run's folder, a checkpoint, a copy of its model/, or a hub id."


def train(parser: Parser, args: list[str]) -> None:
    """Train a decoder on a shard set, or resume its run."""
    _add_run_settings(parser)
    parser.add_trust_flag()
    parser.add_argument(
        "--deepspeed",
        "--deepspeed_config",
        nargs="?",
        const=SUPPRESS,  # launchers pass --deepspeed with no value, along with --deepspeed_config FILE
        metavar="FILE",
        help="A DeepSpeed config file to use in place of the built-in settings.",
    )
    parser.add_argument("--local_rank", metavar="N", help="Passed by the deepspeed launcher, and ignored.")
    stop = StopRequest()
    with stop.listen(signal.SIGUSR1):  # the scheduler's warning can arrive while the job is still starting
        values = merge_config_layers(parser.parse(args), extra_flags=["deepspeed"])
        config = build_run_config(values)

        from semdec.training.loop import train

        stop_signal = train(config, deepspeed_file(values), values["trust_remote_code"], stop)
        if stop_signal:
            console.exit_for_signal(stop_signal)


def plan(parser: Parser, args: list[str]) -> None:
    """Estimate a run's memory, storage and time on a cluster, before queueing it."""
    _add_run_settings(parser)
    parser.add_settings(ClusterConfig, "cluster.")
    parser.add_switch("json", "Print one JSON object.")
    values = merge_config_layers(parser.parse(args), extra_flags=["deepspeed", *flags_of(ClusterConfig, "cluster.")])
    config = build_run_config(values)
    cluster = from_flags(ClusterConfig, values, "cluster.")

    from semdec.reports.plan import estimate, render

    estimates = estimate(config, cluster)
    print(json.dumps({"estimates": asdict(estimates)}) if values["json"] else render(estimates, cluster))


def ablate(parser: Parser, args: list[str]) -> None:
    """Train or resume a run for each combination of the varied settings, and compare the runs."""
    _add_run_settings(parser)
    parser.add_settings(AblateConfig)
    parser.add_trust_flag()
    stop = StopRequest()
    with stop.listen(signal.SIGUSR1):
        values = merge_config_layers(parser.parse(args), extra_flags=flags_of(AblateConfig))
        settings = from_flags(AblateConfig, values)
        trust_remote_code = values["trust_remote_code"]

        from semdec.reports.ablation import grid_configs, is_finished, train_all

        configs = grid_configs(values, settings.vary or [])
        worker_configs = configs[settings.worker :: settings.workers]
        stop_signal = train_all(worker_configs, trust_remote_code, stop)
        if stop_signal:
            console.exit_for_signal(stop_signal)

        unfinished = sum(not is_finished(config) for config in configs)
        if unfinished:
            log.info(f"This worker is done. {unfinished} of {len(configs)} runs are left to the others.")
        else:
            runs = [Path(config.out) for config in configs]
            report = runs[0].with_name("report.html")
            _show_comparison(runs, CompareConfig(out=str(report)), trust_remote_code)


def evaluate(parser: Parser, args: list[str]) -> None:
    """Score a run on the validation split, with the right problems and with shuffled ones."""
    parser.add_argument("run", help=_RUN)
    parser.add_settings(EvalConfig)
    parser.add_trust_flag()
    parser.add_switch("json", "Print one JSON object.")
    values = parser.parse(args)
    settings = from_flags(EvalConfig, values)

    from semdec.cluster.process_group import is_rank_0
    from semdec.reports.score_report import render
    from semdec.reports.scores import evaluate

    scores = evaluate(Path(values["run"]), settings, values["trust_remote_code"])
    if is_rank_0():
        print(json.dumps(scores.as_dict()) if values["json"] else render(scores))
    if "bleu" not in scores.intervals and not values["json"]:
        log.info("For BLEU, chrF, ROUGE-L and error rates, add --beams 1 (greedy) or more.")


def compare(parser: Parser, args: list[str]) -> None:
    """Compare runs with the first one, in a table and an HTML report. Runs that differ only by seed are grouped."""
    parser.add_argument("runs", nargs="+", help=_RUN)
    parser.add_settings(CompareConfig)
    parser.add_trust_flag()
    values = parser.parse(args)
    runs = [Path(run) for run in values["runs"]]
    _show_comparison(runs, from_flags(CompareConfig, values), values["trust_remote_code"])


def generate(parser: Parser, args: list[str]) -> None:
    """Generate an answer to each problem, recording, picture or vector."""
    parser.add_argument("run", help=_RUN)
    parser.add_argument(
        "problems", nargs="*", default=[], help="The problems, each in quotes, or the paths of recordings or pictures."
    )
    parser.add_settings(GenerateConfig)
    parser.add_settings(Columns, "columns.", skip=["thinking", "solution", "group", "split"])
    parser.add_trust_flag()
    values = parser.parse(args)
    settings, columns = from_flags(GenerateConfig, values), from_flags(Columns, values, "columns.")
    if settings.file and any(map(os.path.isfile, values["problems"])):
        raise SemdecError("several files follow --file, which takes one source.", "Name a folder, or a glob in quotes.")

    from semdec.cli.generate import print_answers

    with console.unwind_on_termination():  # a pipe is copied to a temporary file
        num_refused = print_answers(values["run"], values["problems"], settings, columns, values["trust_remote_code"])
    if num_refused:
        sys.exit(1)


def export(parser: Parser, args: list[str]) -> None:
    """Save a model together with its encoder and embedding matrix, for a machine with no network."""
    parser.add_argument("run", help=_RUN)
    parser.add_argument("out", help="The folder to write.")
    parser.add_switch("best", "Use the weights with the lowest validation loss, or a CTC head's lowest error rate.")
    parser.add_trust_flag()
    values = parser.parse(args)

    from semdec.saved.export import export
    from semdec.saved.model_folder import ModelFolder

    model = ModelFolder(Path(values["run"]), values["best"])
    with console.unwind_on_termination():
        sizes = export(model, Path(values["out"]), values["trust_remote_code"])
    parts = ", ".join(f"{size / 2**20:,.0f} of {name}" for name, size in sizes.items() if size)
    print(f"Wrote {values['out']}, {sum(sizes.values()) / 2**20:,.0f} MiB: {parts}.")


def doctor(parser: Parser, args: list[str]) -> None:
    """Check that a job will work on these ranks. Start it with the launcher that you will train with."""
    parser.add_settings(DoctorConfig)
    settings = from_flags(DoctorConfig, parser.parse(args))

    from semdec.cluster.process_group import find_world, join_process_group
    from semdec.reports.doctor import run_checks

    world = find_world()
    failures = []
    with join_process_group(world, settings.timeout):
        for finding in run_checks(world, Path(settings.out), settings.timeout):
            if finding.remedy:
                failures.append(f"{finding.subject}: {finding.result.rstrip('.')}.\n{finding.remedy}")
            if world.is_main:
                print(finding, flush=True)
        failures = world.broadcast_object(failures, from_rank=0)
    if failures:
        raise SemdecError(failures[0])
    log.info("A job will work on these ranks.")


def _add_run_settings(parser: Parser) -> None:
    parser.add_argument(
        "--config",
        action="append",
        help="A YAML file of settings, or a preset: small (for a laptop) or base (for GPUs). "
        "A later --config overrides an earlier one, and flags override them all.",
    )
    parser.add_settings(Config)


def _show_comparison(runs: list[Path], settings: CompareConfig, trust_remote_code: bool) -> None:
    from semdec.cluster.process_group import is_rank_0
    from semdec.reports.compare import compare

    comparison = compare(runs, settings, trust_remote_code)
    if is_rank_0():
        print(comparison)


COMMANDS = {
    "plan": plan,
    "train": train,
    "eval": evaluate,
    "generate": generate,
    "compare": compare,
    "export": export,
    "ablate": ablate,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the `semdec` program with these arguments, or with those of this process."""
    if argv is None:
        argv = sys.argv[1:]
    # `deepspeed --module semdec train` puts this flag before the command. The variable LOCAL_RANK has the same value.
    args = dropwhile(lambda arg: arg.startswith("--local_rank="), argv)
    with exit_without_teardown():
        console.run("semdec", COMMANDS, list(args))
