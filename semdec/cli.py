"""The `semdec` command. Each subcommand imports its machinery after parsing, so help and errors come at once."""

import json
import signal
import sys
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from semdec import console
from semdec.config import ClusterConfig, Config, TrainConfig, from_dict
from semdec.console import Parser
from semdec.stopping import StopRequest


def train(parser: Parser, args: list[str]) -> None:
    """Train a decoder on a shard set, or resume its run."""
    _add_config_arguments(parser)
    parser.add_trust_flag()
    parser.add_argument("--deepspeed", nargs="?", metavar="FILE", help="DeepSpeed settings, if not the usual ZeRO-2.")
    parser.add_argument("--deepspeed_config", metavar="FILE", help="The same, as some launch scripts spell it.")
    parser.add_argument("--local_rank", type=int, help="Passed by the deepspeed launcher, and ignored.")
    flags = parser.parse(args)
    config, ds_config = from_dict(Config, flags), flags["deepspeed_config"] or flags["deepspeed"]

    stop = StopRequest()
    with stop.on(signal.SIGUSR1):  # the scheduler's warning may come while the job still starts
        from semdec.train import train

        if stopped_by := train(config, Path(ds_config) if ds_config else None, flags["trust_remote_code"], stop):
            sys.exit(128 + stopped_by)


def plan(parser: Parser, args: list[str]) -> None:
    """Estimate a run's memory, storage and time on a cluster, before queueing it."""
    _add_config_arguments(parser)
    parser.add_class_arguments(ClusterConfig, "cluster")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    flags = parser.parse(args)
    config, cluster = from_dict(Config, flags), from_dict(ClusterConfig, flags["cluster"])

    from semdec.estimate import estimate, render

    result = estimate(config, cluster)
    print(json.dumps({"estimates": asdict(result)}) if flags["json"] else render(result, cluster))


def evaluate(parser: Parser, args: list[str]) -> None:
    """Score a run on the validation split, with the right problems and with other ones."""
    _add_run_arguments(parser)
    parser.add_argument("--data", metavar="DIR", help="A shard set, if not the one that the run trained on.")
    parser.add_argument("--json", action="store_true", help="Print one JSON object.")
    flags = parser.parse(args)

    from semdec.evaluate import evaluate_run
    from semdec.world import connected, find_world

    world = find_world()
    with connected(world, TrainConfig.timeout):
        scores = evaluate_run(Path(flags["run"]), flags["data"], flags["best"], flags["trust_remote_code"], world)
    if not world.is_main:
        return
    if flags["json"]:
        print(json.dumps(asdict(scores)))
        return
    print(f"Nats per token on {scores.samples:,} validation samples ({scores.tokens:,} tokens)")
    print(f"  with the right problem  {scores.nll:.4f}")
    if scores.nll_shuffled is not None:
        print(f"  with another problem    {scores.nll_shuffled:.4f}")


def generate(parser: Parser, args: list[str]) -> None:
    """Write an answer to each problem."""
    _add_run_arguments(parser)
    parser.add_argument("problems", nargs="+", help="The problems, each in quotes.")
    parser.add_argument("--max_new_tokens", type=int, help="Stop an answer here, if not at the model's own limit.")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy; above it, tokens are sampled.")
    parser.add_argument("--seed", type=int, default=0, help="Seeds the sampling.")
    parser.add_argument("--json", action="store_true", help="Print a JSON object per answer.")
    flags = parser.parse(args)

    from semdec.generate import load, log

    model = load(flags["run"], trust_remote_code=flags["trust_remote_code"], best=flags["best"])
    problems = flags["problems"]
    answers = model.generate(problems, **{name: flags[name] for name in ("max_new_tokens", "temperature", "seed")})
    for problem, answer in zip(problems, answers, strict=True):
        if flags["json"]:
            print(json.dumps({"problem": problem, **asdict(answer)}))
        else:
            print(f"> {problem}\n{answer}\n" if len(problems) > 1 else answer)
    if unfinished := sum(not answer.finished for answer in answers):
        log.warning(f"{unfinished} of {len(answers)} answers reached the token limit before their end.")


def _add_config_arguments(parser: Parser) -> None:
    parser.add_argument("--config", action="config", help="A YAML file of these settings. Flags beat it.")
    parser.add_class_arguments(Config)


def _add_run_arguments(parser: Parser) -> None:
    parser.add_argument("run", help="A run's folder, or a copy of its model/.")
    parser.add_argument("--best", action="store_true", help="Take the checkpoint with the lowest validation loss.")
    parser.add_trust_flag()


def main(argv: Sequence[str] | None = None) -> None:
    console.run("semdec", {"train": train, "plan": plan, "eval": evaluate, "generate": generate}, argv)
