"""Whole training steps."""

import tempfile
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from semdec.data.manifest import Manifest
from semdec.data.plan import step_samples
from semdec.data.shards import INDEX, Split
from semdec.models.flops import sample_flops, step_flops
from semdec.training.ds_config import PACKAGED
from semdec.training.loop import Job
from tests.benchmarks import measure
from tests.benchmarks.measure import DEVICE, ON_GPU, clock, isolated
from tests.benchmarks.workload import RandomEncoder, table_of, write_shards
from tests.oracle import pad, plain_model, read_split
from tests.support import metrics

# Profile, batch, InfoNCE's weight, and the Trainer's micro-batch sizes, of which its fastest counts.
CASES = [
    ("GSM8K", 16, 0, (8, 16) if ON_GPU else (2, 4, 8)),
    ("GSM8K", 64, 0, (16, 32, 64) if ON_GPU else (4, 8, 16)),
    ("GSM8K", 64, 0.1, ()),
    ("long", 8, 0, (2, 4) if ON_GPU else (1, 2)),
]
# A CPU's step takes many seconds, and needs no warm-up. A GPU is timed over its second epoch.
STEPS, EPOCHS = (12, 2) if ON_GPU else (1, 1)


@dataclass
class Result:
    seconds: float
    loss: float
    flops: float
    """Of the matrix products that it really computes, padding included."""
    memory: int
    waited: float | None = None


def plain_twin(size, config):
    """The oracle's model, with the weights that semdec starts from."""
    model = plain_model(config, asdict(size.shape))
    model.load_state_dict(size.model(config).state_dict())
    return model.to(DEVICE)


def padded_flops(size, config, count, source, target, y=0):
    entry = np.zeros(1, INDEX)
    entry["source"], entry["target"], entry["y"] = source, target, y
    return count * sample_flops(entry, config, size.shape)[0]


def plain(size, config):
    """The model as specified: padded to the longest, the live encoder run twice, full logits."""
    samples, table, train = read_split(Path(config.data), "train"), table_of(Path(config.data)), config.train
    model, encoder = plain_twin(size, config), RandomEncoder(size.shape, table)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0)
    most_tokens = measure.total_memory() // 2 // (12 * len(table))  # logits, their softmax and their gradient

    for step in range(STEPS * EPOCHS):
        if step % STEPS == 0:
            measure.reset_peak_memory()
            started, nll, aligned, all_tokens, flops = clock(), 0, 0, 0, 0
        batch = [samples[number] for number in step_samples(step + 1, len(samples), train.batch_size, train.seed)]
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
    from tests.benchmarks.trainer import run_trainer

    data = Path(config.data)
    model, samples = plain_twin(size, config), read_split(data, "train")
    seconds, loss, shapes = run_trainer(model, table_of(data), samples, config.train.batch_size, micro_batch, EPOCHS)
    return Result(seconds, loss, sum(padded_flops(size, config, *shape) for shape in shapes), measure.peak_memory())


def semdec(size, config):
    """The real job, from the shards on disk to the line in metrics.jsonl."""
    with tempfile.TemporaryDirectory() as out, ExitStack() as cleanup:
        job, flops = Job(replace(config, out=out), PACKAGED, False, cleanup), []
        measure.reset_peak_memory()
        started = clock()
        for step, batch in job.batches():
            job.step(step, batch)
            flops.append(step_flops(batch.entries, config, size.shape))
            if step == STEPS * (EPOCHS - 1):
                started = clock()
        seconds, lines = clock() - started, metrics(Path(out))[-STEPS:]
    ce = np.average([line["ce"] for line in lines], weights=[line["tokens"] for line in lines])
    loss = ce + config.train.infonce_weight * np.mean([line.get("infonce", 0) for line in lines])
    return Result(seconds, loss, sum(flops[-STEPS:]), measure.peak_memory(), sum(line["data_wait"] for line in lines))


def rows(size, folder):
    for profile, batch_size, infonce_weight, micro_batches in CASES:
        data = isolated(write_shards, size, folder, profile, STEPS * batch_size)
        config = size.config(data, steps=STEPS * EPOCHS, batch_size=batch_size, infonce_weight=infonce_weight)
        tokens = (Split(data, Manifest.read(data), "train").indexes[0]["target"] - 1).sum()

        results = {"plain": isolated(plain, size, config)}
        tried = {f"Trainer, micro-batch {micro}": isolated(trainer, size, config, micro) for micro in micro_batches}
        results |= dict(sorted(tried.items(), key=lambda item: item[1].seconds)[:1])
        rates = isolated(measure.matmul_rates)
        results["semdec"] = ours = isolated(semdec, size, config)
        rates += isolated(measure.matmul_rates)
        measure.check_same_loss({name: result.loss for name, result in (results | tried).items()})

        for name, result in results.items():
            yield {
                "Case": f"{profile}, batch {batch_size}" + ", Y-Encoder" * config.aligns,
                "Contender": name,
                "Tokens/s": f"{tokens / result.seconds:,.0f}",
                "semdec's lead": "" if result is ours else f"{result.seconds / ours.seconds:.2f} x",
                "Peak memory": measure.gib(result.memory),
                "GFLOP/s": f"{result.flops / result.seconds / 1e9:,.0f}",
                "Share of best matmul": f"{result.flops / result.seconds / max(rates):.0%}",
                "Share of median matmul": f"{result.flops / result.seconds / np.median(rates):.0%}",
                "Waiting for data": "" if result.waited is None else f"{result.waited / result.seconds:.2%}",
                "Loss": f"{result.loss:.5f}",
            }
