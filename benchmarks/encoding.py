"""A whole build with features, against MiniLM alone on the same problems, tokenized and sorted beforehand."""

import json

import torch

from benchmarks.measure import DEVICE, clock, isolated
from benchmarks.prep import build, write_rows
from tests.support import MINILM


@torch.inference_mode()
def encoder_alone(source, batch_size):
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(MINILM).to(DEVICE), AutoTokenizer.from_pretrained(MINILM)
    ids = sorted(tokenizer([json.loads(line)["problem"] for line in source.open()])["input_ids"], key=len)
    batches = [
        tokenizer.pad({"input_ids": ids[at : at + batch_size]}, return_tensors="pt")
        for at in range(0, len(ids), batch_size)
    ]
    started = clock()
    for batch in batches:
        model(**batch.to(DEVICE))
    return clock() - started


def rows(size, folder):
    count, batch_size = 8000 // size.shrink, 512 if DEVICE.type == "cuda" else 32
    source = write_rows(folder / "problems.jsonl", count)
    before = isolated(encoder_alone, source, batch_size)
    seconds, _ = isolated(build, source, folder / "encoded")
    alone = (before + isolated(encoder_alone, source, batch_size)) / 2
    yield {
        "Encoder alone, rows/s": f"{count / alone:.0f}",
        "Build, rows/s": f"{count / seconds:.0f}",
        "Share": f"{alone / seconds:.0%}",
    }
