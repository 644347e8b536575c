"""The `semdec` command. Each subcommand imports its machinery after parsing, so help and errors come at once."""

import gc
import json
import logging
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from itertools import dropwhile
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from semdec import console
from semdec.config import ClusterConfig, Config, Decoding, TrainConfig, check_range
from semdec.console import Parser
from semdec.errors import SemdecError
from semdec.files import check_output, write_atomically
from semdec.schema import from_flags
from semdec.stopping import StopRequest, abrupt_exit_among_ranks

if TYPE_CHECKING:
    from semdec.reports.scores import Scores

log = logging.getLogger("semdec")


def train(parser: Parser, args: list[str]) -> None:
    """Train a decoder on a shard set, or resume its run."""
    if stopped_by := run_training(parser, args, StopRequest())[1]:
        sys.exit(128 + stopped_by)


def run_training(parser: Parser, args: list[str], stop: StopRequest) -> tuple[Config, int]:
    """The settings, and the signal that stopped the run, or 0."""
    _add_config_arguments(parser)
    parser.add_trust_flag()
    parser.add_argument("--deepspeed", nargs="?", metavar="FILE", help="DeepSpeed settings, if not the usual ZeRO-2.")
    parser.add_argument("--deepspeed_config", metavar="FILE", help="The same, as some launch scripts spell it.")
    parser.add_argument("--local_rank", type=int, help="Passed by the deepspeed launcher, and ignored.")

    with stop.on(signal.SIGUSR1):  # the scheduler's warning may come while the job still starts
        flags = _run_flags(parser, args)
        config, ds_config = from_flags(Config, flags), flags["deepspeed_config"] or flags["deepspeed"]

        from semdec.training.loop import train

        return config, train(config, Path(ds_config) if ds_config else None, flags["trust_remote_code"], stop)


def plan(parser: Parser, args: list[str]) -> None:
    """Estimate a run's memory, storage and time on a cluster, before queueing it."""
    _add_config_arguments(parser)
    parser.add_class_arguments(ClusterConfig, "cluster")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    flags = _run_flags(parser, args)
    config, cluster = from_flags(Config, flags), from_flags(ClusterConfig, flags["cluster"])

    from semdec.reports.estimate import estimate, render

    result = estimate(config, cluster)
    print(json.dumps({"estimates": asdict(result)}) if flags["json"] else render(result, cluster))


def ablate(parser: Parser, args: list[str]) -> None:
    """Train a run for each combination of some settings, or resume them, and compare them."""
    _add_config_arguments(parser)
    parser.add_trust_flag()
    parser.add_argument("--vary", action="append", required=True, metavar="SETTING=A,B", help="Repeat it for a grid.")
    parser.add_argument("--workers", type=int, default=1, help="How many jobs share the runs. ablate.sbatch sets it.")
    parser.add_argument("--worker", type=int, default=0, help="Which of them this one is, from 0.")
    flags = parser.parse(args)
    if not 0 <= flags["worker"] < flags["workers"]:
        parser.error(f"--worker {flags['worker']} is not one of {flags['workers']} --workers, counted from 0.")

    stop, out = StopRequest(), Path(flags["out"])
    with stop.on(signal.SIGUSR1):
        from semdec.reports.ablation import is_finished, variations
        from semdec.training.loop import train

        runs = variations(flags["vary"])
        configs = [
            from_flags(Config, _run_flags(parser, [*args, *own, f"--out={out / name}"])) for name, own in runs.items()
        ]
        for config in configs[flags["worker"] :: flags["workers"]]:
            log.info(f"\n{config.out}")
            if stopped_by := train(config, None, flags["trust_remote_code"], stop):
                sys.exit(128 + stopped_by)
            gc.collect()  # DeepSpeed's engine is full of cycles, and Python's own collections do not weigh tensors
        if left := sum(not is_finished(config) for config in configs):
            log.info(f"This worker is done. {left} of {len(configs)} runs are left to the others.")
        else:
            _compare([out / name for name in runs], out / "report.html", trust_remote_code=flags["trust_remote_code"])


def evaluate(parser: Parser, args: list[str]) -> None:
    """Score a run on the validation split, with the right problems and with other ones."""
    scores, flags, is_main = run_evaluation(parser, args)

    from semdec.reports.scores import render

    if is_main:
        print(json.dumps(scores.as_dict()) if flags["json"] else render(scores))
        if "bleu" not in scores.intervals and not flags["json"]:
            log.info("For BLEU and chrF, add --beams 1 (greedy) or more.")


def run_evaluation(parser: Parser, args: list[str]) -> tuple["Scores", dict[str, Any], bool]:
    """The scores, the flags, and whether this is rank 0."""
    _add_run_arguments(parser)
    parser.add_argument("--data", metavar="DIR", help="A shard set, if not the one that the run trained on.")
    parser.add_argument(
        "--exact_match", action="store_true", help="Also write answers, and check their final one and their whole text."
    )
    _add_decoding_arguments(parser)
    parser.add_argument("--samples", metavar="FILE", help="Write each sample's results there as JSONL.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    flags = parser.parse(args)
    decoding = _decoding(flags)
    writes = flags["exact_match"] or flags["beams"] or decoding.temperature
    if flags["samples"]:
        check_output(Path(flags["samples"]), ".jsonl", b'{"sample": ')

    from semdec.reports.evaluation import Evaluation
    from semdec.reports.scores import sample_lines, score
    from semdec.world import connected, find_world

    world = find_world()
    with connected(world, TrainConfig.timeout):
        evaluation = Evaluation(Path(flags["run"]), flags["data"], flags["best"], flags["trust_remote_code"], world)
        scores = score(evaluation, decoding if writes else None, flags["exact_match"], flags["batch_size"])
    if world.is_main and flags["samples"]:
        write_atomically(Path(flags["samples"]), "".join(sample_lines(evaluation, scores)))
    return scores, flags, world.is_main


def compare(parser: Parser, args: list[str]) -> None:
    """Set runs against the first of them, with their seeds grouped, in a table and a page."""
    _add_run_arguments(parser, "runs", nargs="+")
    parser.add_argument(
        "--data", action="append", metavar="DIR", help="A shard set for all, or one for each run in turn."
    )
    parser.add_argument("--out", default="report.html", help="The page to write.")
    parser.add_argument("--beams", type=int, help="Also compare BLEU and chrF, with this many beams. 1 is greedy.")
    _add_batch_size(parser)
    flags = parser.parse(args)
    check_range(SimpleNamespace(**flags), "", "batch_size", 1)
    runs = [Path(run) for run in flags["runs"] if not run.endswith(".html")]  # `runs/*` takes in an ablation's page
    decoding = None if flags["beams"] is None else Decoding(beams=flags["beams"])
    options = {name: flags[name] for name in ("data", "best", "trust_remote_code", "batch_size")}
    _compare(runs or [Path(flags["runs"][0])], Path(flags["out"]), decoding=decoding, **options)


def _compare(runs: list[Path], out: Path, **options: Any) -> None:
    from semdec.reports.compare import compare
    from semdec.reports.page import SIGNATURE, page
    from semdec.world import connected, find_world

    check_output(out, ".html", SIGNATURE.encode())
    world = find_world()
    with connected(world, TrainConfig.timeout):
        comparison = compare(runs, world, **options)
    if world.is_main:
        print(comparison)
        write_atomically(out, page(comparison))
        log.info(f"Wrote {out}.")


def generate(parser: Parser, args: list[str]) -> None:
    """Write an answer to each problem, or to each vector."""
    _add_run_arguments(parser)
    parser.add_argument("problems", nargs="*", default=[], help="The problems, each in quotes.")
    parser.add_argument("--file", help="More of them: a text file, a .npy file of Data A, any source of a build, or -.")
    parser.add_column_flags("problem", "messages", "data_a", "data_b")
    parser.add_argument("--max_new_tokens", type=int, help="Stop an answer here, if not at the model's own limit.")
    _add_decoding_arguments(parser)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="What the decoder computes in.")
    parser.add_argument("--json", action="store_true", help="Print a JSON object per answer.")
    flags = parser.parse(args)
    decoding = _decoding(flags)

    from semdec.generate import fitted_problems, load
    from semdec.inputs.columns import Columns
    from semdec.inputs.pipes import spooled
    from semdec.inputs.sources import read_problems
    from semdec.models.decoding import Answer

    with ExitStack() as cleanup:
        columns = Columns(**flags["columns"], needs_solution=False)
        rows = [*read_problems(spooled(flags["file"], columns, cleanup), columns)] if flags["file"] else []
    features = [row.features for row in rows if row.features]
    if features and flags["problems"]:
        raise SemdecError("there are both texts and features to answer.", "Give them in two commands.")
    problems = flags["problems"] + [row.where if row.features else row.text.problem for row in rows]
    is_blank = [False] * len(flags["problems"]) + [not row.features and not row.text.problem for row in rows]
    if all(is_blank):
        raise SemdecError("there is no problem to answer.", "Give some in quotes, or a --file with one on each line.")
    model = load(flags["run"], **{name: flags[name] for name in ("trust_remote_code", "best", "precision")})
    options = {"batch_size": flags["batch_size"], **asdict(decoding), "seed": flags["seed"]}
    if features:
        a, b = ([row.arrays()[role] for row in features if role in row.arrays()] for role in ("data_a", "data_b"))
        answers = model.decode(a or None, b or None, **options)
    else:
        answers = model.generate(
            flags["problems"] + fitted_problems(model, [row for row in rows if row.text.problem]), **options
        )
    written = iter(answers)
    for problem, blank in zip(problems, is_blank, strict=True):
        for _ in range(decoding.num_answers):
            answer = Answer("", "", True, 0.0) if blank else next(written)  # the output lines up with the file
            if flags["json"]:
                print(json.dumps({"problem": problem, **asdict(answer)}))
            else:
                is_alone = len(problems) == decoding.num_answers == 1
                print(console.printable(str(answer) if is_alone else f"> {problem}\n{answer}\n"))
    if unfinished := sum(not answer.finished for answer in answers):
        log.warning(f"{unfinished} of {len(answers)} answers reached the token limit before their end.")


def doctor(parser: Parser, args: list[str]) -> None:
    """Check that a job will work on these ranks. Start it with the launcher that you will train with."""
    parser.add_argument("--out", default=Config.out, help="The run's folder, which all ranks must share.")
    parser.add_argument("--timeout", type=float, default=60, help="Seconds that a rank waits for the others.")
    flags = parser.parse(args)
    check_range(SimpleNamespace(**flags), "", "timeout", 1)

    from semdec.reports.doctor import examine
    from semdec.world import connected, find_world

    world, failed = find_world(), []
    with connected(world, flags["timeout"]):
        for finding in examine(world, Path(flags["out"]), flags["timeout"]):
            if finding.remedy:
                failed.append(f"{finding.subject}: {finding.result.rstrip('.')}.\n{finding.remedy}")
            if world.is_main:
                print(finding, flush=True)
        failed = world.share(failed, owner=0)
    if failed:
        raise SemdecError(failed[0])
    log.info("A job will work on these ranks.")


def _run_flags(parser: Parser, args: list[str]) -> dict[str, Any]:
    """With `--init_from`, the model's settings default to that run's, and on a resume to the run's own."""
    if not (flags := parser.parse(args))["init_from"]:
        return flags

    from semdec.saved.checkpoint import newest_whole
    from semdec.saved.model_folder import ModelFolder

    own, _ = newest_whole(Path(flags["out"]))
    theirs = asdict(own.config if own else ModelFolder(Path(flags["init_from"])).info.config)
    defaults = {f"{part}.{name}": value for part in ("model", "y_encoder") for name, value in theirs[part].items()}
    parser.set_defaults(defaults | {"train.infonce_weight": theirs["train"]["infonce_weight"]})
    return parser.parse(args)


def _add_config_arguments(parser: Parser) -> None:
    presets = "The preset small (a laptop) or base (GPUs), or a YAML file. Later ones beat it, and flags beat all."
    parser.add_argument("--config", action="config", help=presets)
    parser.add_class_arguments(Config)


def _add_decoding_arguments(parser: Parser) -> None:
    parser.add_argument("--beams", type=int, help="Write answers by beam search, with this many beams. 1 is greedy.")
    parser.add_argument("--temperature", type=float, default=0.0, help="Above 0, tokens are sampled.")
    parser.add_argument("--top_p", type=float, default=1.0, help="Sample from the likeliest tokens with this share.")
    parser.add_argument("--seed", type=int, help="Seeds the sampling. Without it eval takes 0, and generate any.")
    _add_batch_size(parser)
    parser.add_argument("--num_answers", type=int, default=1, help="For each problem: samples, or the best beams.")


def _add_batch_size(parser: Parser) -> None:
    parser.add_argument("--batch_size", type=int, default=32, help="Problems to answer at once. Bounds memory.")


def _decoding(flags: dict[str, Any]) -> Decoding:
    check_range(SimpleNamespace(**flags), "", "batch_size", 1)
    return Decoding(**{name: flags[name] for name in vars(Decoding()) if flags.get(name) is not None})


def _add_run_arguments(parser: Parser, name: str = "run", nargs: str | None = None) -> None:
    parser.add_argument(name, nargs=nargs, help="A run's folder, a checkpoint, a copy of its model/, or a hub id.")
    parser.add_argument("--best", action="store_true", help="Take the weights with the lowest validation loss.")
    parser.add_trust_flag()


COMMANDS = {
    "plan": plan,
    "train": train,
    "eval": evaluate,
    "generate": generate,
    "compare": compare,
    "ablate": ablate,
    "doctor": doctor,
}


def main(argv: Sequence[str] | None = None) -> None:
    # `deepspeed --module semdec train` puts this flag before the command. LOCAL_RANK says the same.
    args = dropwhile(lambda arg: arg.startswith("--local_rank="), sys.argv[1:] if argv is None else argv)
    with abrupt_exit_among_ranks():
        console.run("semdec", COMMANDS, list(args))
