"""A whole build with features, against MiniLM alone on the same problems, tokenized and sorted beforehand."""

import json

import torch

from benchmarks.measure import DEVICE, clock, isolated
from benchmarks.prep import build, write_rows
from tests.support import MINILM


@torch.inference_mode()
def encoder_alone(input_file, batch_size):
    """Return the seconds that MiniLM takes to encode the problems in a JSONL file."""
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(MINILM).to(DEVICE)
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    ids = sorted(tokenizer([json.loads(line)["problem"] for line in input_file.open()])["input_ids"], key=len)
    batches = [
        tokenizer.pad({"input_ids": ids[start : start + batch_size]}, return_tensors="pt")
        for start in range(0, len(ids), batch_size)
    ]
    started = clock()
    for batch in batches:
        model(**batch.to(DEVICE))
    return clock() - started


def report(size, folder):
    count = 8000 // size.shrink
    batch_size = 512 if DEVICE.type == "cuda" else 32
    input_file = write_rows(folder / "problems.jsonl", count)
    before = isolated(encoder_alone, input_file, batch_size)
    seconds, _ = isolated(build, input_file, folder / "encoded")
    alone = (before + isolated(encoder_alone, input_file, batch_size)) / 2
    yield {
        "Encoder alone, rows/s": f"{count / alone:.0f}",
        "Build, rows/s": f"{count / seconds:.0f}",
        "Share": f"{alone / seconds:.0%}",
    }
