"""How well does a shard set's Data B spell its texts? A small CTC head learns them, and its validation CER is printed.

python -m benchmarks.ctc_probe SHARDS...

The head needs far fewer clips than a decoder does, so it can compare features that are costly to make.
"""

import sys

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from semdec.metrics.text_metrics import CorpusScore
from semdec.shards.manifest import Manifest
from semdec.shards.split import Split

SEEDS, STEPS, BATCH, WIDTH = 3, 400, 8, 128
ALPHABET = "_ abcdefghijklmnopqrstuvwxyz'"  # the first is the blank


def read(folder, name):
    """Return each sample's Data B, and its text in the alphabet."""
    split = Split(folder, Manifest.read(folder), name)
    samples = split.read(np.arange(len(split)))
    texts = ["".join(c if c in ALPHABET[1:] else " " for c in sample.text.solution.lower()) for sample in samples]
    return [torch.tensor(sample.b).float() for sample in samples], [" ".join(text.split()) for text in texts]


def train_head(features, texts):
    head = nn.Sequential(
        nn.Dropout(0.1),
        nn.Conv1d(features[0].shape[1], WIDTH, 1),
        nn.Conv1d(WIDTH, WIDTH, 5, padding=2),
        nn.GELU(),
        nn.Conv1d(WIDTH, len(ALPHABET), 1),
    )
    head[-1].bias.data[0] = 3  # most frames are blank, and a head that starts elsewhere may get stuck
    optimizer = torch.optim.AdamW(head.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS)
    by_length = np.argsort([len(x) for x in features])
    for start in torch.randint(len(features) - BATCH + 1, (STEPS,)).tolist():
        batch = by_length[start : start + BATCH]
        logits = head(pad_sequence([features[i] for i in batch], batch_first=True).mT).permute(2, 0, 1)
        labels = torch.tensor([ALPHABET.index(c) for i in batch for c in texts[i]])
        lengths = [len(features[i]) for i in batch], [len(texts[i]) for i in batch]
        F.ctc_loss(logits.log_softmax(2), labels, *lengths, zero_infinity=True).backward()
        nn.utils.clip_grad_norm_(head.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return head.eval()


def error_rate(folder, seed):
    (train, train_texts), (val, val_texts) = read(folder, "train"), read(folder, "val")
    std, mean = torch.std_mean(torch.cat(train), 0)
    torch.manual_seed(seed)
    head = train_head([(x - mean) / std for x in train], train_texts)
    paths = [head(((x - mean) / std).T).argmax(0).unique_consecutive() for x in val]
    answers = ["".join(ALPHABET[index] for index in path.tolist() if index) for path in paths]
    score = CorpusScore.compute("cer", answers, [[text] for text in val_texts])
    return score.interval(score.counts).value


if __name__ == "__main__":
    for folder in sys.argv[1:]:
        rates = [error_rate(folder, seed) for seed in range(SEEDS)]
        print(f"{folder}  CER {np.mean(rates):.1%}, from {min(rates):.1%} to {max(rates):.1%} over {SEEDS} seeds")
