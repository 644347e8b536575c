"""Time to quality: semdec against tuning the same pretrained model, whole or with LoRA. docs/results.md has the method.

    python -m benchmarks.race lora TRAIN VAL --model M --minutes 30 --lr 1e-3 >> race.jsonl     # or: whole
    python -m benchmarks.race lora TRAIN VAL --model M --minutes 3 --lr 3e-4 1e-3 3e-3          # to choose a rate
    python -m benchmarks.race semdec TRAIN VAL --model M --config small ... >> race.jsonl       # with train's flags
    python -m benchmarks.race plot race.jsonl race.svg

The rows are a pair of files, as `train.en+train.de`, or JSONL. A contender's clock starts before it loads the model,
and stops when it has trained. Copies of its weights from along the way are scored after that.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from itertools import zip_longest
from pathlib import Path

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", THP_MEM_ALLOC_ENABLE="1")  # huge pages for all, before torch loads

import sacrebleu
from matplotlib.figure import Figure

import semdec
from benchmarks.measure import hardware
from benchmarks.rivals import Rival
from semdec.inputs.line_files import Pair, read_pair
from semdec.saved.checkpoint import checkpoint_path, saved_steps

MAX_TOKENS, LOSS_ROWS = 128, 256
NAMES = {"semdec": "semdec", "whole": "All weights tuned", "lora": "LoRA"}


def read(name):
    """Each problem with its references."""
    if pair := Pair.named(name):
        return [(row.text.problem, [row.text.solution]) for row in read_pair(pair)]
    rows = map(json.loads, Path(name).read_text().splitlines())
    return [(row["problem"], [one] if isinstance(one := row["solution"], str) else one) for row in rows]


def examples(name):
    return [{"problem": problem, "solution": one} for problem, references in read(name) for one in references]


def new_rival(args):
    return Rival(args.model, args.prefix, args.contender == "lora", args.batch)


def rival_writers(args):
    """Seconds, each with a function from problems and a number of beams to answers."""
    started, rival = time.monotonic(), new_rival(args)
    moments = [60 * args.minutes * share for share in args.shares]
    for seconds, weights in rival.tune(examples(args.train), args.lr[0], args.precision, started, moments):
        yield seconds, partial(rival.with_weights(weights).answers, max_new_tokens=MAX_TOKENS)


def losses_by_rate(args):
    """A rival's validation loss after `--minutes` at each rate."""
    losses = {}
    for lr in args.lr:
        rival = new_rival(args)
        rival.tune(examples(args.train), lr, args.precision, time.monotonic(), [60 * args.minutes])
        losses[lr] = rival.loss(examples(args.val)[:LOSS_ROWS])
    return losses


def semdec_writers(args, train_flags):
    """The real commands. Each checkpoint counts from when its file was written."""
    with tempfile.TemporaryDirectory() as folder:
        shards, run, started = Path(folder, "shards"), Path(folder, "run"), time.time()
        build = ["build", args.train, "--val", args.val, "--encoder", args.model]
        build += ["--prefix", args.prefix, "--max_target_tokens", str(MAX_TOKENS), "--out", shards]
        train = ["train", *train_flags, "--data", shards, "--out", run, "--train.precision", args.precision]
        subprocess.run([sys.executable, "-m", "data_prep", *build], check=True, stdout=sys.stderr)
        subprocess.run([sys.executable, "-m", "semdec", *train, "--train.keep_checkpoints=999"], check=True)

        def answers(model, problems, beams):
            return [answer.solution for answer in model.generate(problems, beams=beams, max_new_tokens=MAX_TOKENS)]

        for path in (checkpoint_path(run, step) for step in saved_steps(run)):
            yield path.stat().st_mtime - started, partial(answers, semdec.load(path))


def scored(write, rows, beams):
    problems, references = [problem for problem, _ in rows], list(zip_longest(*(some for _, some in rows)))
    started, answers = time.monotonic(), write(problems, beams)
    found = {"answers_per_s": len(rows) / (time.monotonic() - started)}
    for name, metric in {"bleu": sacrebleu.BLEU(), "chrf": sacrebleu.CHRF()}.items():
        found[name] = metric.corpus_score(answers, references).score
    return found, answers


def race(args, train_flags):
    writers = semdec_writers(args, train_flags) if args.contender == "semdec" else rival_writers(args)
    curve = []
    for seconds, write in writers:
        curve.append({"minutes": seconds / 60, **scored(write, read(args.val), beams=1)[0]})
        print(curve[-1])
    result = {"contender": args.contender, "hardware": hardware(), "command": sys.argv[1:], "validation": curve}
    return result | {"test": {name: scored(write, read(name), args.beams) for name in args.test}}


def plot(results, out):
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.subplots()
    for result in results:
        minutes, bleu = ([point[key] for point in result["validation"]] for key in ("minutes", "bleu"))
        axes.plot(minutes, bleu, marker="o", label=NAMES[result["contender"]])
    axes.set(xlabel="Minutes from the start", ylabel="Validation BLEU, greedy", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(out, metadata={"Date": None, "Creator": None})


def main():
    if sys.argv[1:2] == ["plot"]:
        return plot(map(json.loads, Path(sys.argv[2]).read_text().splitlines()), sys.argv[3])
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("contender", choices=NAMES)
    parser.add_argument("train")
    parser.add_argument("val")
    parser.add_argument("--model", required=True)
    parser.add_argument("--prefix", default="")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--minutes", type=float, default=30, help="A rival's. semdec takes as long as its steps do.")
    parser.add_argument("--lr", type=float, nargs="+", default=[1e-3], help="A rival's. Several are only compared.")
    parser.add_argument("--batch", type=int, default=32, help="A rival's.")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.1, 0.3, 0.6, 1], help="When to copy a rival.")
    parser.add_argument("--test", nargs="+", default=[], help="Also score the last weights on these rows.")
    parser.add_argument("--beams", type=int, default=5, help="For those.")
    args, train_flags = parser.parse_known_args()
    with redirect_stdout(sys.stderr):
        result = losses_by_rate(args) if len(args.lr) > 1 else race(args, train_flags)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
