"""Whole training steps."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import measure
from benchmarks.measure import DEVICE, DTYPES, ON_GPU, PRECISIONS, clock, isolated, median_and_range
from benchmarks.workload import RandomEncoder, load_embedding_matrix, running, write_shards
from semdec.batches.order import Order
from semdec.shards.manifest import Manifest
from semdec.shards.split import ENTRY, Split
from tests.oracle.model import plain_model
from tests.oracle.step import pad, read_split
from tests.support import metrics

# Each case is (length profile, batch size, InfoNCE's weight, micro-batch sizes to try for the Trainer).
# The Trainer's fastest size counts. The first case also times the reference model and the sampled softmax.
CASES = [
    ("GSM8K", 16, 0, (8, 16) if ON_GPU else (2, 4, 8)),
    ("GSM8K", 16, 0.1, ()),
    ("GSM8K", 64, 0, (16, 32, 64) if ON_GPU else (2, 4)),
    ("long", 8, 0, (2, 4) if ON_GPU else (1,)),
]
VOCAB_PER_NEGATIVE = 16  # The sampled softmax draws 8,192 of the 131,072 tokens.
# The last epoch is timed. On a CPU an exact step takes many seconds and needs no warm-up, but a sampled one does.
STEPS, EPOCHS, SAMPLED_EPOCHS = (12, 2, 2) if ON_GPU else (1, 1, 2)


@dataclass
class Result:
    seconds: float
    loss: float
    flops: float
    """The FLOPs of the matmuls that the contender actually runs, including those on padding."""
    memory: int


def reference_model(size, config):
    """Return the tests' reference model, with the same initial weights as semdec."""
    model = plain_model(config, asdict(size.shape))
    model.load_state_dict(size.model(config).weights())
    return model.to(DEVICE)


def padded_flops(size, config, count, source, target, y=0):
    """Return the FLOPs of `count` samples that are all padded to the given lengths."""
    entry = np.zeros(1, ENTRY)
    entry["source"], entry["target"], entry["y"] = source, target, y
    return count * size.flops(config).sample_flops(entry)[0]


def plain(size, config):
    """Time the model as specified: padded batches, a live encoder that runs twice, and full logits."""
    train = config.train
    samples = read_split(Path(config.data), "train")
    embedding_matrix = load_embedding_matrix(Path(config.data))
    model = reference_model(size, config)
    encoder = RandomEncoder(size.shape, embedding_matrix)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    max_tokens = measure.total_memory() // 2 // (12 * len(embedding_matrix))  # logits, their softmax and their gradient

    for step in range(STEPS * EPOCHS):
        if step % STEPS == 0:
            measure.reset_peak_memory()
            started = clock()
            nll = infonce_loss = all_tokens = flops = 0
        batch = [
            samples[number] for number in Order(len(samples), train.seed).batch_numbers(step + 1, train.batch_size)
        ]
        (source, source_mask), (target, target_mask), (y, y_mask) = (
            [tensor.to(DEVICE) for tensor in pad([sample[key] for sample in batch], torch.long)]
            for key in ("source.npy", "target.npy", "y.npy")
        )
        a, b = encoder(source, source_mask), encoder.backbone(source)
        labels = target.masked_fill(~target_mask, -100)[:, 1:]
        tokens = int(target_mask[:, 1:].sum())
        num_chunks = math.ceil(target.numel() / max_tokens)
        for chunk in torch.arange(len(batch)).tensor_split(num_chunks):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
                logits = model(a[chunk], b[chunk], source_mask[chunk], target[chunk, :-1], embedding_matrix)
                loss = F.cross_entropy(logits.flatten(0, 1), labels[chunk].flatten(), reduction="sum")
            del logits
            (loss / tokens).backward()
            nll += loss.detach()
        if config.has_aligner:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
                features = torch.cat([model.proj_a(a)[:, None], model.proj_b(b)], 1)
                predicted = model.predictor(features, F.pad(source_mask, (1, 0), value=True))
                scores = predicted @ model.y_encoder(y, y_mask).T / 0.07
                pairs = torch.arange(len(y), device=DEVICE)
                loss = train.infonce_weight * (F.cross_entropy(scores, pairs) + F.cross_entropy(scores.T, pairs)) / 2
            loss.backward()
            infonce_loss += loss.detach() / STEPS
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        all_tokens += tokens
        flops += padded_flops(size, config, *source.shape, target.shape[1], y.shape[1])
        flops += source.numel() * 6 * 24 * size.shape.b.width**2  # six passes through a layer of the encoder
    return Result(clock() - started, float(nll / all_tokens + infonce_loss), flops, measure.peak_memory())


def trainer(size, config, micro_batch):
    """Time the reference model in the Hugging Face Trainer."""
    from benchmarks.trainer import run_trainer

    data, train = Path(config.data), config.train
    model = reference_model(size, config)
    samples = read_split(data, "train")
    embedding_matrix = load_embedding_matrix(data, DTYPES[train.precision])
    with measure.same_kernels(train.precision):
        seconds, loss, shapes = run_trainer(model, embedding_matrix, samples, train.batch_size, micro_batch, EPOCHS)
    return Result(seconds, loss, sum(padded_flops(size, config, *shape) for shape in shapes), measure.peak_memory())


def semdec(size, config):
    """Time the real job, from reading the shards to logging in metrics.jsonl."""
    train = config.train
    with running(config) as (job, step):
        measure.reset_peak_memory()
        step(train.steps - STEPS)
        started = clock()
        step(STEPS)
        seconds = clock() - started
        lines = metrics(Path(job.config.out))[-STEPS:]
    split = Split(config.data, Manifest.read(config.data), "train")
    ce = np.average(
        [line.get("ce") or line["ce_sampled"] for line in lines], weights=[line["tokens"] for line in lines]
    )
    loss = ce + train.infonce_weight * np.mean([line.get("infonce", 0) for line in lines])
    batches = (
        split.entries(Order(len(split), train.seed).batch_numbers(line["step"], train.batch_size)) for line in lines
    )
    return Result(seconds, loss, sum(size.flops(config).step_flops(batch) for batch in batches), measure.peak_memory())


def contenders(size, case, data):
    """Return the (function, *args) of each contender by (name, precision), and any results already measured."""
    _, batch_size, infonce_weight, micro_batches = case
    calls, first_results = {}, {}

    def config(precision, epochs=EPOCHS, **more):
        train = {"batch_size": batch_size, "infonce_weight": infonce_weight, "precision": precision}
        return size.config(data, steps=STEPS * epochs, **train, **more)

    if case is CASES[0]:
        calls["plain", PRECISIONS[0]] = plain, size, config(PRECISIONS[0])
    for precision in PRECISIONS:
        options = {micro: isolated(trainer, size, config(precision), micro) for micro in micro_batches}
        if options:
            micro = min(options, key=lambda micro: options[micro].seconds)
            name = f"Trainer, micro-batch {micro}", precision
            calls[name] = trainer, size, config(precision), micro
            first_results[name] = options[micro]
        calls["semdec", precision] = semdec, size, config(precision)
        if case is CASES[0]:
            negatives = size.shape.table_rows // VOCAB_PER_NEGATIVE
            calls[f"semdec, {negatives:,} rows", precision] = (
                semdec,
                size,
                config(precision, SAMPLED_EPOCHS, sampled_rows=negatives),
            )
    return calls, first_results


def report(size, folder):
    for case in CASES:
        profile, batch_size, infonce_weight, _ = case
        data = isolated(write_shards, size, folder, profile, STEPS * batch_size)
        tokens = (next(Split(data, Manifest.read(data), "train").indexes())["target"] - 1).sum()
        calls, first_results = contenders(size, case, data)
        results = measure.run_interleaved(
            calls | {("peak", p): (measure.matmul_rates, p) for p in PRECISIONS}, first_results
        )
        peaks = {precision: max(map(max, results.pop(("peak", precision)))) for precision in PRECISIONS}
        seconds = {key: np.array([result.seconds for result in rounds]) for key, rounds in results.items()}

        for (name, precision), rounds in results.items():
            losses = {name: rounds[0].loss, "exact": results["semdec", PRECISIONS[0]][0].loss}
            measure.check_same_loss(losses, measure.LOSS_TOLERANCE["sampled" if "rows" in name else precision])
            durations = seconds[name, precision]
            peak = peaks[precision]
            speedups = {}
            if name.startswith("semdec"):
                for (other, other_precision), other_durations in seconds.items():
                    if other == "plain" or (other.startswith("Trainer") and other_precision == precision):
                        speedups[other.partition(",")[0]] = median_and_range(other_durations / durations, ".2f")
            yield {
                "Case": f"{profile}, batch {batch_size}" + (", Y-Encoder" if infonce_weight else ""),
                "Contender": name,
                "Precision": precision,
                "Tokens/s": median_and_range(tokens / durations, ",.0f"),
                "Times plain": speedups.get("plain", ""),
                "Times the Trainer": speedups.get("Trainer", ""),
                "Share of peak": f"{rounds[0].flops / np.median(durations) / peak:.0%} of {peak / 1e9:,.0f}",
                "Peak memory": measure.gib(max(result.memory for result in rounds)),
                "Loss": f"{rounds[0].loss:.5f}",
            }
