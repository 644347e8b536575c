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
from benchmarks.rivals import Baseline
from semdec.inputs.line_files import FilePair, read_pair
from semdec.saved.checkpoint import checkpoint_path, checkpoint_steps

MAX_TOKENS, LOSS_ROWS = 128, 256
NAMES = {"semdec": "semdec", "whole": "All weights tuned", "lora": "LoRA"}


def read(name):
    """Read a pair of line files or a JSONL file, and return each problem with its list of references."""
    if pair := FilePair.parse(name):
        return [(row.text.problem, [row.text.solution]) for row in read_pair(pair)]
    rows = map(json.loads, Path(name).read_text().splitlines())
    return [
        (row["problem"], [row["solution"]] if isinstance(row["solution"], str) else row["solution"]) for row in rows
    ]


def examples(name):
    """Return one training example for each reference of each problem."""
    return [{"problem": problem, "solution": text} for problem, references in read(name) for text in references]


def new_baseline(args):
    return Baseline(args.model, args.prefix, args.contender == "lora", args.batch)


def baseline_snapshots(args):
    """Fine-tune a baseline. Yield the time of each snapshot, and its function from (problems, beams) to answers."""
    started = time.monotonic()
    rival = new_baseline(args)
    snapshot_seconds = [60 * args.minutes * share for share in args.shares]
    for seconds, weights in rival.tune(examples(args.train), args.lr[0], args.precision, started, snapshot_seconds):
        yield seconds, partial(rival.with_weights(weights).answers, max_new_tokens=MAX_TOKENS)


def losses_by_rate(args):
    """Return a baseline's validation loss after `--minutes` of training at each learning rate."""
    losses = {}
    for lr in args.lr:
        rival = new_baseline(args)
        rival.tune(examples(args.train), lr, args.precision, time.monotonic(), [60 * args.minutes])
        losses[lr] = rival.loss(examples(args.val)[:LOSS_ROWS])
    return losses


def semdec_snapshots(args, train_flags):
    """Run semdec's real commands, and yield as `baseline_snapshots` does. A checkpoint's time is that of its file."""
    with tempfile.TemporaryDirectory() as folder:
        shards, run = Path(folder, "shards"), Path(folder, "run")
        started = time.time()
        build = ["build", args.train, "--val", args.val, "--encoder", args.model]
        build += ["--prefix", args.prefix, "--max_target_tokens", str(MAX_TOKENS), "--out", shards]
        train = ["train", *train_flags, "--data", shards, "--out", run, "--train.precision", args.precision]
        subprocess.run([sys.executable, "-m", "data_prep", *build], check=True, stdout=sys.stderr)
        subprocess.run([sys.executable, "-m", "semdec", *train, "--train.keep_checkpoints=999"], check=True)

        def answers(model, problems, beams):
            return [answer.solution for answer in model.generate(problems, beams=beams, max_new_tokens=MAX_TOKENS)]

        for path in (checkpoint_path(run, step) for step in checkpoint_steps(run)):
            yield path.stat().st_mtime - started, partial(answers, semdec.load(path))


def score_answers(generate, rows, beams):
    """Generate answers to the rows' problems. Return their speed, BLEU and chrF, and the answers themselves."""
    problems = [problem for problem, _ in rows]
    reference_streams = list(zip_longest(*(references for _, references in rows)))
    started = time.monotonic()
    answers = generate(problems, beams)
    scores = {"answers_per_s": len(rows) / (time.monotonic() - started)}
    for name, metric in {"bleu": sacrebleu.BLEU(), "chrf": sacrebleu.CHRF()}.items():
        scores[name] = metric.corpus_score(answers, reference_streams).score
    return scores, answers


def race(args, train_flags):
    """Train one contender. Score every snapshot on the validation rows, and the last one on the test rows."""
    snapshots = semdec_snapshots(args, train_flags) if args.contender == "semdec" else baseline_snapshots(args)
    curve = []
    for seconds, generate in snapshots:
        curve.append({"minutes": seconds / 60, **score_answers(generate, read(args.val), beams=1)[0]})
        print(curve[-1])
    result = {"contender": args.contender, "hardware": hardware(), "command": sys.argv[1:], "validation": curve}
    return result | {"test": {name: score_answers(generate, read(name), args.beams) for name in args.test}}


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
    parser.add_argument("--minutes", type=float, default=30, help="How long a baseline trains. Not for semdec.")
    parser.add_argument("--lr", type=float, nargs="+", default=[1e-3], help="A baseline's rate, or several to compare.")
    parser.add_argument("--batch", type=int, default=32, help="A baseline's batch size.")
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[0.1, 0.3, 0.6, 1], help="Snapshot times, as shares of --minutes."
    )
    parser.add_argument("--test", nargs="+", default=[], help="Also score the last weights on these rows.")
    parser.add_argument("--beams", type=int, default=5, help="The number of beams for the test rows.")
    args, train_flags = parser.parse_known_args()
    with redirect_stdout(sys.stderr):
        result = losses_by_rate(args) if len(args.lr) > 1 else race(args, train_flags)
    print(json.dumps(result))


if __name__ == "__main__":
    main()
