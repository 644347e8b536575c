"""Made-up data, a tiny encoder, and ways to run the real commands."""

import json
import os
import random
import re
import signal
import sys
from collections import Counter
from pathlib import Path
from typing import get_args, get_type_hints
from unittest.mock import patch

import pytest

from semdec.settings.run import ModelConfig

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
WORD_PIECES = f"--vocabulary={MINILM}"  # for a lossy vocabulary, which no build takes by itself

# Two decoder layers, a table wider than the decoder (so that the head is folded), and no dropout.
TINY = {
    "model.d_model": 32,
    "model.nhead": 4,
    "model.num_decoder_layers": 2,
    "model.dim_feedforward": 40,
    "model.dropout": 0,
    "y_encoder.hidden_dim": 24,
    "y_encoder.embed_dim": 20,
    "y_encoder.num_heads": 2,
    "y_encoder.num_blocks": 2,
    "y_encoder.dropout": 0,
    "train.steps": 6,
    "train.batch_size": 7,
    "train.lr": 0.003,
    "train.warmup_steps": 2,
    "train.infonce_weight": 0.5,
}
AS_SHARDS = "--val_fraction=0.25", "--shard_megabytes=0.03"  # the flags of the `shards` fixture
AS_BRIEF = "--val_fraction=0.25", "--max_target_tokens=80"
TIMINGS = "tokens_per_s", "data_wait", "mfu", "eager_steps"
HEADS, BLOCKS, CONDITIONINGS = (get_args(get_type_hints(ModelConfig)[key]) for key in ("head", "block", "conditioning"))
SPANS = {"model.head": "copy", "model.spans": "true"}  # whatever the rows repeat
EACH_HEAD = [SPANS if head == "copy" else {"model.head": head} for head in HEADS]
# Each variant has every gradient checked against the oracle, on one rank with several micro-batches.
VARIANTS = [
    *({"model.conditioning": kind} for kind in CONDITIONINGS),
    *({"model.conditioning": kind, "train.infonce_weight": 0} for kind in ("both", "a_only", "b_only")),
    *EACH_HEAD[1:],
    {"model.conditioning": "a_only", "model.head": "untied"},
    *({"model.block": block, **head} for block in BLOCKS[1:] for head in EACH_HEAD),
    {"model.block": "modern", "model.head": "copy", "model.spans": False},
    {"model.block": "modern", "model.conditioning": "none"},
    {"model.block": "modern", "model.conditioning": "b_only", "train.sampled_rows": 50, "model.ordered": "true"},
]
# Between them, these have every head, block and conditioning, and the sampled softmax. They are also checked with one
# micro-batch, on three ranks, and at static shapes.
COVERING_VARIANTS = [
    SPANS,
    {"model.block": "modern", "model.conditioning": "b_only", "train.sampled_rows": 50, "model.ordered": "true"},
    {"model.conditioning": "a_only", "model.head": "untied"},
    {"model.conditioning": "a_spread"},
    {"model.block": "modern", "model.conditioning": "none"},
]
MODERN = {"model.block": "modern", "train.optimizer": "muon"}
DROPOUT = {"model.dropout": 0.2, "y_encoder.dropout": 0.2}


def slow(*values, **options):
    """Return a case of a parametrized test that `make test` leaves to `make test-slow`."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def make_rows(count, seed=0):
    """Rows of very uneven length. Answers repeat often, problems now and then, and a third have no thinking."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        a, b = rng.randrange(4), rng.randrange(4)
        story = " ".join(rng.choices(["red", "green", "fox", "hen", "runs"], k=rng.choice([0, 2, 9, 45])))
        problem = rows[-1]["problem"] if number % 7 == 6 else f"{story} Task {number}: add {a} and {b}.".strip()
        thinking = " ".join([f"So {a} plus {b}."] * rng.choice([0, 1, 7]))
        rows.append({"problem": problem, "thinking": thinking, "solution": f"It is {a + b}." + " Yes." * (a + b)})
    return rows


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(source, **columns):
    from semdec.inputs.columns import Columns
    from semdec.inputs.data_sources import InputFinder

    inputs = InputFinder(Columns(**columns)).find(str(source) if isinstance(source, os.PathLike) else source)
    return [row for data_input in inputs for row in data_input.read(Columns(**columns))]


def read_corpus(*sources, **flags):
    """Return each split and row that a build with these flags would store, and its counts. No encoder is loaded."""
    from data_prep.config import BuildConfig
    from data_prep.corpus import Corpus
    from semdec.settings.flags import flatten_sections, from_flags

    sources = [str(source) if isinstance(source, os.PathLike) else source for source in sources]
    corpus, counts = Corpus(sources, from_flags(BuildConfig, flatten_sections(flags)), None, None), Counter()
    corpus.select(corpus.count_hints())
    corpus.choose_val_groups()
    rows = [row for number in range(len(corpus)) for row in corpus.iter_input_rows(number, counts)]
    return rows, counts + Counter(other_splits=corpus.left_out_rows)


def read(source, **columns):
    return [vars(row.text) for row in read_rows(source, **columns)]


def save_tiny_encoder(folder, seed=0):
    import torch
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    from tests.tiny_lite.modeling_tiny_lite import TinyLite, TinyLiteConfig

    bpe = ByteLevelBPETokenizer()
    texts = [text for row in make_rows(50) for text in row.values()]
    bpe.train_from_iterator(texts, vocab_size=320, special_tokens=["<s>", "</s>", "<pad>"], show_progress=False)
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(bpe.to_str()), **special).save_pretrained(folder)
    torch.manual_seed(seed)
    TinyLiteConfig.register_for_auto_class()
    TinyLite.register_for_auto_class("AutoModel")
    TinyLite(TinyLiteConfig()).save_pretrained(folder)
    return folder


def flags(settings):
    return [f"--{name}" if value is True else f"--{name}={value}" for name, value in settings.items()]


def sections(*settings):
    """As the keyword arguments of `semdec.train`."""
    found = {}
    for name, value in (item for some in settings for item in some.items()):
        section, _, key = name.rpartition(".")
        (found.setdefault(section, {}) if section else found)[key] = value
    return found


def prep(*args):
    from data_prep.cli import main

    main([str(arg) for arg in args])


def semdec(*args):
    from semdec.cli import main

    try:
        main([str(arg) for arg in args])
    finally:  # or processes that tests start later would take themselves for this rank
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)


def build(source, out, encoder, *more):
    prep("build", source, "--out", out, "--encoder", encoder, "--trust_remote_code", *more)
    return out


def train_flags(data, out, *overrides):
    settings = {"data": data, "out": out, **TINY}
    for override in overrides:
        settings |= override
    return flags(settings)


def train(data, out, *overrides):
    """Train in this process, through the real engine."""
    semdec("train", *train_flags(data, out, *overrides))
    return out


def signalled_in(step, number):
    """While this step is launched, the process gets the signal."""
    from semdec.training import loop

    def launch(job, stop, real=loop.launch_step):
        if job.stream.peek().step == step:
            signal.raise_signal(number)
        return real(job, stop)

    return patch.object(loop, "launch_step", launch)


def refusal(capsys, command, *args):
    """Run a command that must fail, and return its error: short, with a remedy, and without a traceback."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stopped:
        command(*args)
    assert stopped.value.code == 1
    _, error = capsys.readouterr().err.split("error: ", 1)
    assert 2 <= len(error.splitlines()) <= 5
    return error


def compared(capsys, *args):
    """The columns of `compare`, by name, and its caption."""
    capsys.readouterr()
    semdec("compare", *args, "--trust_remote_code")
    header, *lines, _, caption = capsys.readouterr().out.splitlines()
    starts = {cell[0]: cell.start() for cell in re.finditer(r"\S+( \S+)*", header)}
    return {name: [line[at:].split("  ")[0] for line in lines] for name, at in starts.items()}, caption


def scores(capsys, *args):
    capsys.readouterr()
    semdec("eval", *args, "--json")
    return {name: value for name, value in json.loads(capsys.readouterr().out).items() if name != "intervals"}


def metrics(run, kind="loss"):
    """The lines of metrics.jsonl that have this key."""
    lines = (run / "metrics.jsonl").read_text().split("\n")[:-1]
    return [line for line in map(json.loads, lines) if kind in line]


def curve(run):
    """All of metrics.jsonl but the timings."""
    return [{k: v for k, v in line.items() if k not in TIMINGS} for line in metrics(run, "step")]


def assert_same_curve(lines, expected, tolerance=1e-4):
    assert len(lines) == len(expected) > 0
    for line, wanted in zip(lines, expected, strict=True):
        close = {key: value and pytest.approx(value, rel=tolerance, abs=1e-7) for key, value in wanted.items()}
        if wanted.get("infonce") is not None:  # it is a difference of logits of up to 14, so near 0 it is all rounding
            close["infonce"] = pytest.approx(wanted["infonce"], rel=tolerance, abs=3e-6)
        assert {key: line[key] for key in wanted} == close


def snapshot(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
