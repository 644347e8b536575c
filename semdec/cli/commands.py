"""The `semdec` command. Each subcommand imports its machinery after parsing, so help and errors come at once."""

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
from semdec.cluster.stopping import StopRequest, abrupt_exit_among_ranks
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
from semdec.settings.flags import flags_of, from_values
from semdec.settings.run import Config
from semdec.training.configure import deepspeed_file, layered, run_config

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
        const=SUPPRESS,  # launchers pass it bare, beside --deepspeed_config FILE
        metavar="FILE",
        help="DeepSpeed settings, if not the usual ones.",
    )
    parser.add_argument("--local_rank", metavar="N", help="Passed by the deepspeed launcher, and ignored.")
    with (stop := StopRequest()).on(signal.SIGUSR1):  # the scheduler's warning may come while the job still starts
        values = layered(parser.parse(args), others=["deepspeed"])
        config = run_config(values)

        from semdec.training.loop import train

        _exit_if_stopped(train(config, deepspeed_file(values), values["trust_remote_code"], stop))


def plan(parser: Parser, args: list[str]) -> None:
    """Estimate a run's memory, storage and time on a cluster, before queueing it."""
    _add_run_settings(parser)
    parser.add_settings(ClusterConfig, "cluster.")
    parser.add_switch("json", "Print one JSON object.")
    values = layered(parser.parse(args), others=["deepspeed", *flags_of(ClusterConfig, "cluster.")])
    config, cluster = run_config(values), from_values(ClusterConfig, values, "cluster.")

    from semdec.reports.plan import estimate, render

    found = estimate(config, cluster)
    print(json.dumps({"estimates": asdict(found)}) if values["json"] else render(found, cluster))


def ablate(parser: Parser, args: list[str]) -> None:
    """Train a run for each combination of some settings, or resume them, and compare them."""
    _add_run_settings(parser)
    parser.add_settings(AblateConfig)
    parser.add_trust_flag()
    with (stop := StopRequest()).on(signal.SIGUSR1):
        values = layered(parser.parse(args), others=flags_of(AblateConfig))
        settings, trusts = from_values(AblateConfig, values), values["trust_remote_code"]

        from semdec.reports.ablation import is_finished, train_each, variations

        configs = variations(values, settings.vary or [])
        _exit_if_stopped(train_each(configs[settings.worker :: settings.workers], trusts, stop))
        if left := sum(not is_finished(config) for config in configs):
            log.info(f"This worker is done. {left} of {len(configs)} runs are left to the others.")
        else:
            runs = [Path(config.out) for config in configs]
            _show_comparison(runs, CompareConfig(out=str(runs[0].with_name("report.html"))), trusts)


def evaluate(parser: Parser, args: list[str]) -> None:
    """Score a run on the validation split, with the right problems and with other ones."""
    parser.add_argument("run", help=_RUN)
    parser.add_settings(EvalConfig)
    parser.add_trust_flag()
    parser.add_switch("json", "Print one JSON object.")
    values = parser.parse(args)
    settings = from_values(EvalConfig, values)

    from semdec.cluster.world import is_rank_0
    from semdec.reports.scores import evaluate, render

    scores = evaluate(Path(values["run"]), settings, values["trust_remote_code"])
    if is_rank_0():
        print(json.dumps(scores.as_dict()) if values["json"] else render(scores))
    if "bleu" not in scores.intervals and not values["json"]:
        log.info("For BLEU, chrF, ROUGE-L and error rates, add --beams 1 (greedy) or more.")


def compare(parser: Parser, args: list[str]) -> None:
    """Set runs against the first of them, with their seeds grouped, in a table and a page."""
    parser.add_argument("runs", nargs="+", help=_RUN)
    parser.add_settings(CompareConfig)
    parser.add_trust_flag()
    values = parser.parse(args)
    _show_comparison(list(map(Path, values["runs"])), from_values(CompareConfig, values), values["trust_remote_code"])


def generate(parser: Parser, args: list[str]) -> None:
    """Write an answer to each problem, recording, picture or vector."""
    parser.add_argument("run", help=_RUN)
    parser.add_argument(
        "problems", nargs="*", default=[], help="The problems, each in quotes, or the paths of recordings or pictures."
    )
    parser.add_settings(GenerateConfig)
    parser.add_settings(Columns, "columns.", skip=["thinking", "solution", "keep", "group"])
    parser.add_trust_flag()
    parser.add_switch("json", "Print a JSON object per answer.")
    values = parser.parse(args)
    settings, columns = from_values(GenerateConfig, values), from_values(Columns, values, "columns.")
    if settings.file and any(map(os.path.isfile, values["problems"])):
        raise SemdecError("several files follow --file, which takes one source.", "Name a folder, or a glob in quotes.")

    from semdec.cli.generate import print_answers

    print_answers(values["run"], values["problems"], settings, columns, values["trust_remote_code"], values["json"])


def export(parser: Parser, args: list[str]) -> None:
    """Write a model with its encoder and its table inside, for a machine with no network."""
    parser.add_argument("run", help=_RUN)
    parser.add_argument("out", help="The folder to write.")
    parser.add_switch("best", "Take the weights with the lowest validation loss.")
    parser.add_trust_flag()
    values = parser.parse(args)

    from semdec.saved.export import export
    from semdec.saved.model_folder import ModelFolder

    size = export(ModelFolder(Path(values["run"]), values["best"]), Path(values["out"]), values["trust_remote_code"])
    print(f"Wrote {values['out']}, {size / 2**20:,.0f} MiB.")


def doctor(parser: Parser, args: list[str]) -> None:
    """Check that a job will work on these ranks. Start it with the launcher that you will train with."""
    parser.add_settings(DoctorConfig)
    settings = from_values(DoctorConfig, parser.parse(args))

    from semdec.cluster.world import connected, find_world
    from semdec.reports.doctor import examine

    world, failed = find_world(), []
    with connected(world, settings.timeout):
        for finding in examine(world, Path(settings.out), settings.timeout):
            if finding.remedy:
                failed.append(f"{finding.subject}: {finding.result.rstrip('.')}.\n{finding.remedy}")
            if world.is_main:
                print(finding, flush=True)
        failed = world.broadcast_object(failed, owner=0)
    if failed:
        raise SemdecError(failed[0])
    log.info("A job will work on these ranks.")


def _add_run_settings(parser: Parser) -> None:
    text = "The preset small (a laptop) or base (GPUs), or a YAML file. Later ones beat it, and flags beat all."
    parser.add_argument("--config", action="append", help=text)
    parser.add_settings(Config)


def _show_comparison(runs: list[Path], settings: CompareConfig, trust_remote_code: bool) -> None:
    from semdec.cluster.world import is_rank_0
    from semdec.reports.compare import compare

    comparison = compare(runs, settings, trust_remote_code)
    if is_rank_0():
        print(comparison)


def _exit_if_stopped(signal_number: int) -> None:
    if signal_number:
        sys.exit(128 + signal_number)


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
    # `deepspeed --module semdec train` puts this flag before the command. LOCAL_RANK says the same.
    args = dropwhile(lambda arg: arg.startswith("--local_rank="), sys.argv[1:] if argv is None else argv)
    with abrupt_exit_among_ranks():
        console.run("semdec", COMMANDS, list(args))
