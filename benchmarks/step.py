"""Whole training steps."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import measure
from benchmarks.measure import DEVICE, DTYPES, ON_GPU, PRECISIONS, clock, isolated, spread
from benchmarks.workload import RandomEncoder, embedding_matrix_of, running, write_shards
from semdec.batches.order import Order
from semdec.shards.manifest import Manifest
from semdec.shards.split import ENTRY, Split
from tests.oracle.model import plain_model
from tests.oracle.step import pad, read_split
from tests.support import metrics

# Profile, batch, InfoNCE's weight, and the Trainer's micro-batch sizes, of which its fastest counts.
# The first case also has the plain model and the sampled head.
CASES = [
    ("GSM8K", 16, 0, (8, 16) if ON_GPU else (2, 4, 8)),
    ("GSM8K", 16, 0.1, ()),
    ("GSM8K", 64, 0, (16, 32, 64) if ON_GPU else (2, 4)),
    ("long", 8, 0, (2, 4) if ON_GPU else (1,)),
]
SAMPLED_SHARE = 16  # 8,192 of 131,072 rows
# The last epoch is timed. On a CPU an exact step takes many seconds and needs no warm-up, but a sampled one does.
STEPS, EPOCHS, SAMPLED_EPOCHS = (12, 2, 2) if ON_GPU else (1, 1, 2)


@dataclass
class Result:
    seconds: float
    loss: float
    flops: float
    """Of the matrix products that it really computes, padding included."""
    memory: int


def plain_twin(size, config):
    """The oracle's model, with the weights that semdec starts from."""
    model = plain_model(config, asdict(size.shape))
    model.load_state_dict(size.model(config).weights())
    return model.to(DEVICE)


def padded_flops(size, config, count, source, target, y=0):
    entry = np.zeros(1, ENTRY)
    entry["source"], entry["target"], entry["y"] = source, target, y
    return count * size.flops(config).of_samples(entry)[0]


def plain(size, config):
    """The model as specified: padded to the longest, the live encoder run twice, full logits."""
    samples, table, train = read_split(Path(config.data), "train"), embedding_matrix_of(Path(config.data)), config.train
    model, encoder = plain_twin(size, config), RandomEncoder(size.shape, table)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    most_tokens = measure.total_memory() // 2 // (12 * len(table))  # logits, their softmax and their gradient

    for step in range(STEPS * EPOCHS):
        if step % STEPS == 0:
            measure.reset_peak_memory()
            started, nll, aligned, all_tokens, flops = clock(), 0, 0, 0, 0
        batch = [samples[number] for number in Order(len(samples), train.seed).of_step(step + 1, train.batch_size)]
        (source, in_source), (target, in_target), (y, in_y) = (
            [tensor.to(DEVICE) for tensor in pad([sample[key] for sample in batch], torch.long)]
            for key in ("source.npy", "target.npy", "y.npy")
        )
        a, b = encoder(source, in_source), encoder.backbone(source)
        labels, tokens = target.masked_fill(~in_target, -100)[:, 1:], int(in_target[:, 1:].sum())
        for rows in torch.arange(len(batch)).tensor_split(-(-target.numel() // most_tokens)):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
                logits = model(a[rows], b[rows], in_source[rows], target[rows, :-1], table)
                loss = F.cross_entropy(logits.flatten(0, 1), labels[rows].flatten(), reduction="sum")
            del logits
            (loss / tokens).backward()
            nll += loss.detach()
        if config.aligns:
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=ON_GPU):
                features = torch.cat([model.proj_a(a)[:, None], model.proj_b(b)], 1)
                predicted = model.predictor(features, F.pad(in_source, (1, 0), value=True))
                scores, own = predicted @ model.y_encoder(y, in_y).T / 0.07, torch.arange(len(y), device=DEVICE)
                loss = train.infonce_weight * (F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own)) / 2
            loss.backward()
            aligned += loss.detach() / STEPS
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        all_tokens += tokens
        flops += padded_flops(size, config, *source.shape, target.shape[1], y.shape[1])
        flops += source.numel() * 6 * 24 * size.shape.b.width**2  # six passes through a layer of the encoder
    return Result(clock() - started, float(nll / all_tokens + aligned), flops, measure.peak_memory())


def trainer(size, config, micro_batch):
    from benchmarks.trainer import run_trainer

    data, train = Path(config.data), config.train
    model, samples = plain_twin(size, config), read_split(data, "train")
    table = embedding_matrix_of(data, DTYPES[train.precision])
    with measure.same_kernels(train.precision):
        seconds, loss, shapes = run_trainer(model, table, samples, train.batch_size, micro_batch, EPOCHS)
    return Result(seconds, loss, sum(padded_flops(size, config, *shape) for shape in shapes), measure.peak_memory())


def semdec(size, config):
    """The real job, from the shards on disk to the line in metrics.jsonl."""
    train = config.train
    with running(config) as (job, step):
        measure.reset_peak_memory()
        step(train.steps - STEPS)
        started = clock()
        step(STEPS)
        seconds, lines = clock() - started, metrics(Path(job.config.out))[-STEPS:]
    split = Split(config.data, Manifest.read(config.data), "train")
    ce = np.average(
        [line.get("ce") or line["ce_sampled"] for line in lines], weights=[line["tokens"] for line in lines]
    )
    loss = ce + train.infonce_weight * np.mean([line.get("infonce", 0) for line in lines])
    batches = (split.entries(Order(len(split), train.seed).of_step(line["step"], train.batch_size)) for line in lines)
    return Result(seconds, loss, sum(size.flops(config).of_step(batch) for batch in batches), measure.peak_memory())


def contenders(size, case, data):
    """Calls by (name, precision), and the results of those that have run once already."""
    _, batch_size, infonce_weight, micro_batches = case
    calls, tried = {}, {}

    def config(precision, epochs=EPOCHS, **more):
        train = {"batch_size": batch_size, "infonce_weight": infonce_weight, "precision": precision}
        return size.config(data, steps=STEPS * epochs, **train, **more)

    if case is CASES[0]:
        calls["plain", PRECISIONS[0]] = plain, size, config(PRECISIONS[0])
    for precision in PRECISIONS:
        options = {micro: isolated(trainer, size, config(precision), micro) for micro in micro_batches}
        for micro in sorted(options, key=lambda micro: options[micro].seconds)[:1]:
            name = f"Trainer, micro-batch {micro}", precision
            calls[name], tried[name] = (trainer, size, config(precision), micro), options[micro]
        calls["semdec", precision] = semdec, size, config(precision)
        if case is CASES[0]:
            rows = size.shape.table_rows // SAMPLED_SHARE
            calls[f"semdec, {rows:,} rows", precision] = (
                semdec,
                size,
                config(precision, SAMPLED_EPOCHS, sampled_rows=rows),
            )
    return calls, tried


def rows(size, folder):
    for case in CASES:
        profile, batch_size, infonce_weight, _ = case
        data = isolated(write_shards, size, folder, profile, STEPS * batch_size)
        tokens = (next(Split(data, Manifest.read(data), "train").indexes())["target"] - 1).sum()
        calls, tried = contenders(size, case, data)
        results = measure.in_turns(calls | {("peak", p): (measure.matmul_rates, p) for p in PRECISIONS}, tried)
        peaks = {precision: max(map(max, results.pop(("peak", precision)))) for precision in PRECISIONS}
        seconds = {key: np.array([result.seconds for result in found]) for key, found in results.items()}

        for (name, precision), found in results.items():
            losses = {name: found[0].loss, "exact": results["semdec", PRECISIONS[0]][0].loss}
            measure.check_same_loss(losses, measure.LOSS_TOLERANCE["sampled" if "rows" in name else precision])
            own, peak, rivals = seconds[name, precision], peaks[precision], {}
            for (other, its_precision), theirs in seconds.items():
                if other == "plain" or (other.startswith("Trainer") and its_precision == precision):
                    rivals[other.partition(",")[0]] = spread(theirs / own, ".2f") * name.startswith("semdec")
            yield {
                "Case": f"{profile}, batch {batch_size}" + ", Y-Encoder" * bool(infonce_weight),
                "Contender": name,
                "Precision": precision,
                "Tokens/s": spread(tokens / own, ",.0f"),
                "Times plain": rivals.get("plain", ""),
                "Times the Trainer": rivals.get("Trainer", ""),
                "Share of peak": f"{found[0].flops / np.median(own) / peak:.0%} of {peak / 1e9:,.0f}",
                "Peak memory": measure.gib(max(result.memory for result in found)),
                "Loss": f"{found[0].loss:.5f}",
            }
