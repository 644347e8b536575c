"""The plain version of the losses and of a run: one process and stock AdamW."""

import json
import statistics
from unittest.mock import patch

import torch
import torch.nn.functional as F
import webdataset
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from semdec.hashing import hash_integers
from tests.oracle.ctc import plain_ctc_loss
from tests.oracle.model import plain_model, plain_pooling
from tests.support import assert_same_curve, metrics


def read_split(shards, split):
    tars = sorted(str(tar) for tar in (shards / split).glob("*.tar"))
    records = webdataset.WebDataset(tars, shardshuffle=False).decode() if tars else []
    return [sample for record in records for sample in references(record)]


def references(record):
    """Yield a sample for each of a record's references, as docs/shard-format.md describes."""
    first = {key: value for key, value in record.items() if not key.startswith("ref")}
    yield first
    for number in range(1, 1 + (len(record) - len(first)) // 3):
        yield first | {member: record[f"ref{number}.{member}"] for member in ("target.npy", "text.json", "y.npy")}


def identity(sample):
    """What tells repeats apart. A user's own features stand in for the problem."""
    return sample["text.json"] | ({"problem": sample["a.npy"].tobytes()} if "digest.npy" in sample else {})


def pad(arrays, dtype):
    tensors = [torch.tensor(array, dtype=dtype) for array in arrays]
    real = pad_sequence([torch.ones(len(tensor), dtype=torch.bool) for tensor in tensors], batch_first=True)
    return pad_sequence(tensors, batch_first=True), real


def plain_infonce(predicted, actual, texts):
    scores, total = predicted @ actual.T / 0.07, 0
    for i, mine in enumerate(texts):
        unrelated = [all(mine[key] != other[key] for key in ("problem", "solution")) for other in texts]
        rivals = [i, *(j for j in range(len(texts)) if unrelated[j])]
        total += scores[i, rivals].logsumexp(0) + scores[rivals, i].logsumexp(0) - 2 * scores[i, i]
    return total / (2 * len(texts))


def plain_sampled_nll(logits, labels, ids, chances):
    """Each token's label against the candidates, each weighted by one over its chance. The label counts once."""
    weights = logits.new_zeros(logits.shape[-1]).index_put((ids,), 1 / chances.to(logits.dtype))
    weights = weights.expand_as(logits).scatter(-1, labels[..., None], 1.0)
    return (logits + weights.log()).logsumexp(-1) - logits.gather(-1, labels[..., None])[..., 0]


def plain_chances(samples, rows, size):
    """The seen tokens are certain if that leaves the unseen ones an eighth of the rows. If not, they share the rest."""
    counts = torch.cat([torch.tensor(sample["target.npy"][1:]) for sample in samples]).bincount(minlength=rows)
    seen, unseen = int((counts > 0).sum()), int((counts == 0).sum())
    for_seen = max(min(seen, size * 7 / 8), size - unseen)
    weights, low, high = (counts.double() + 0.3) ** 0.75 * (counts > 0), 0, 10
    for _ in range(60):  # for the c of min(1, c * weights)
        middle = (low + high) / 2
        low, high = (middle, high) if (middle * weights).clamp(max=1).sum() < for_seen else (low, middle)
    return (high * weights).clamp(max=1).where(counts > 0, (size - for_seen) / max(1, unseen))


def plain_centre_and_scale(vectors):
    """Return each channel's centre and scale."""
    channels = torch.stack(vectors).float().T.tolist()
    centres = list(map(statistics.median, channels))
    deviations = [[abs(x - centre) for x in xs if x != centre] for xs, centre in zip(channels, centres, strict=True)]
    scales = [1.4826 * statistics.median_low(some or [0]) for some in deviations]
    usual = statistics.median(filter(None, scales))
    floors = [min(usual, max(usual / 1000, max(some) / 8)) if some else usual for some in deviations]
    return torch.tensor(centres), torch.tensor(list(map(max, scales, floors)))


def plain_feature_norms(samples):
    """Return the centres and scales of Data A and Data B for at most 251 samples, from up to 16 tokens of each."""
    all_b = [torch.tensor(s["b.npy"]) for s in samples]
    shifts = [int(hash_integers(number)[0]) % len(b) for number, b in enumerate(all_b)]
    rows = [b[at] for b, s in zip(all_b, shifts, strict=True) for at in {(n * len(b) + s) // 16 for n in range(16)}]
    return plain_centre_and_scale([torch.tensor(s["a.npy"]) for s in samples]), plain_centre_and_scale(rows)


def plain_weights(folder):
    """Return a model folder's weights, which already include the feature normalization."""
    return {name: x for name, x in load_file(folder / "model.safetensors").items() if not name.startswith("standard_")}


def plain_losses(model, samples, table, scale_factors=((0, 1), (0, 1), 1, 1), candidates=None):
    """With the ids and the chances of `candidates`, "ce" is the sampled one."""
    a = pad([s["a.npy"] for s in samples], torch.float32)[0]
    b, b_real = pad([plain_pooling(s["b.npy"], getattr(model, "stride", 1)) for s in samples], torch.float32)
    a, b = ((x - centre) / scale for x, (centre, scale) in zip((a, b), scale_factors, strict=False))
    target, real = pad([s["target.npy"] for s in samples], torch.long)

    def written(logits):
        """Only the label's entry is read."""
        return plain_sampled_nll(logits, target[:, 1:], *candidates).neg().exp()[..., None].expand_as(logits)

    source = pad([s["source.npy"] for s in samples], torch.long)[0]
    retokenized = [s["spelling.npy"].tolist() for s in samples if "spelling.npy" in s]
    options = scale_factors[2], source, written if candidates else None, scale_factors[3], retokenized
    logits = model(a, b, b_real, target[:, :-1], table, *options)
    logits, labels = logits[real[:, 1:]], target[:, 1:][real[:, 1:]]
    ce = (F.nll_loss if candidates else F.cross_entropy)(logits, labels)
    losses = {"ce": ce, "accuracy": (logits.argmax(1) == labels).float().mean()}
    if hasattr(model, "ctc_head"):
        texts = [s["text.json"]["solution"].encode() for s in samples]
        each = [
            plain_ctc_loss(model.ctc_log_probs(x[keep]), text) for x, keep, text in zip(b, b_real, texts, strict=True)
        ]
        losses["ctc"] = sum(loss for loss in each if loss is not None) / len(labels)
        losses["ctc_left_out"] = torch.tensor(sum(loss is None for loss in each))
    if hasattr(model, "y_encoder"):
        parts = [(model.proj_a(a)[:, None], b_real[:, :1])] if model.prefixed else []
        parts += [(model.memory(b), b_real)] if model.remembers else []
        if hasattr(model, "spread_a"):
            parts += [(model.spread_a(a).view(len(a), 8, -1), b_real[:, :1].expand(-1, 8))]
        predicted = model.predictor(*(torch.cat(side, 1) for side in zip(*parts, strict=True)))
        actual = model.y_encoder(*pad([s["y.npy"] for s in samples], torch.long))
        losses["pairs"] = predicted, actual
        losses["infonce"] = plain_infonce(predicted, actual, list(map(identity, samples)))
    return losses


class PlainMuon:
    """`torch.optim.Muon` in fp32, with each head's queries, keys and values as matrices of their own."""

    def __init__(self, model, config):
        projections = "proj_b.weight", "spread_a.weight", "dec_embed_proj.weight", "output_proj.weight"
        self.counts = {
            parameter: 3 * config.model.nhead if "in_proj" in name else 8 if "spread" in name else 1
            for name, parameter in model.named_parameters()
            if parameter.dim() == 2 and (name.startswith(("decoder.", "ctc_head.blocks.")) or name in projections)
        }
        self.matrices = [part for parameter, count in self.counts.items() for part in parameter.data.chunk(count)]
        options = {"weight_decay": config.train.weight_decay, "adjust_lr_fn": "match_rms_adamw"}
        self.optimizer = torch.optim.Muon(self.matrices, momentum=0.9, ns_steps=3, **options)

    def step(self, lr):
        """It takes these parameters' gradients away, so that AdamW passes them over."""
        gradients = [part for parameter, count in self.counts.items() for part in parameter.grad.chunk(count)]
        for matrix, gradient in zip(self.matrices, gradients, strict=True):
            matrix.grad = gradient
        for parameter in self.counts:
            parameter.grad = None
        self.optimizer.param_groups[0]["lr"] = lr
        with patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
            self.optimizer.step()


def plain_run(run, shards, follows=False):
    """Repeat a run from its config.yaml. Returns the lines of its curve, the model and the optimizer.

    Only the initial weights, the order of the samples and the draw of sampled rows come from semdec.
    If it `follows`, so do the weights after each step, which must all have a checkpoint.
    """

    from semdec.batches.order import Order
    from semdec.models.joint import JointModel
    from semdec.shards.manifest import Manifest
    from semdec.training.configure import build_run_config, merge_config_layers
    from semdec.training.sampled_softmax import NegativeSampler

    config = build_run_config(merge_config_layers({"config": run / "config.yaml"}))
    train, shape = config.train, json.loads((shards / "manifest.json").read_text())["encoder"]["shape"]
    samples, table = read_split(shards, "train"), load_file(shards / "table.safetensors")["table"]
    model = plain_model(config, shape)
    torch.manual_seed(train.seed)
    counts = torch.cat([torch.tensor(s["target.npy"][1:]) for s in samples]).bincount(minlength=len(table))
    constants = {"prior.counts": counts} if hasattr(model, "prior") else {}
    model.load_state_dict(
        JointModel(config.model, config.aligner, Manifest.read(shards).encoder.shape, 2048).weights() | constants
    )

    scale_factors = [*plain_feature_norms(samples), shape["table"]["gain"]]
    scale_factors.append(scale_factors[2] / 8)  # the power of two nearest to the root of the tiny table's width
    groups = [{"params": [p], "slow": name.startswith("y_encoder")} for name, p in model.named_parameters()]
    muon, lines = {"adamw": lambda *_: None, "muon": PlainMuon}[train.optimizer](model, config), []
    optimizer = torch.optim.AdamW(groups, weight_decay=train.weight_decay, betas=(0.8, 0.95) if muon else (0.9, 0.999))
    hold = [min(1, (step + 1) / max(1, min(train.warmup_steps, train.steps // 3))) for step in range(train.steps)]
    decay = torch.linspace(1, 0, (int(0.9 * train.steps) if muon else train.steps // 5) + 2)[1:-1].tolist()
    shares = map(min, hold, [1] * (train.steps - len(decay)) + decay)
    for step, share in enumerate(shares, 1):
        batch = [samples[number] for number in Order(len(samples), train.seed).batch_numbers(step, train.batch_size)]
        candidates = None
        if train.sampled_rows:
            negative_sampler = NegativeSampler(counts.numpy(), train.sampled_rows, train.seed, table.device)
            ids = negative_sampler.draw(torch.tensor(negative_sampler.random_offset(step), dtype=torch.float64)).ids
            candidates = ids, plain_chances(samples, len(table), train.sampled_rows)[ids]
        losses = plain_losses(model, batch, table, scale_factors, candidates)
        weights = {"ce": 1, "infonce": train.infonce_weight, "ctc": train.ctc_weight, "ctc_left_out": 0}
        terms = {name: losses[name] for name in weights if name in losses}
        loss = sum(weights[name] * term for name, term in terms.items())
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), train.max_grad_norm or torch.inf)
        for group in optimizer.param_groups:
            group["lr"] = train.lr * share * (config.y_encoder.lr_multiplier if group["slow"] else 1)
        if muon:
            muon.step(train.lr * share)
        optimizer.step()
        if follows:
            saved = load_file(run / f"checkpoints/step-{step:08}.safetensors")
            model.load_state_dict({name: saved[name] for name in model.state_dict()})
        figures = {"loss": loss, **terms, "grad_norm": norm}
        if candidates:
            figures["ce_sampled"] = figures.pop("ce")
        tokens = sum(len(sample["target.npy"]) - 1 for sample in batch)
        lines.append(
            {"step": step, "tokens": tokens, "lr": train.lr * share, **{k: v.item() for k, v in figures.items()}}
        )
    return lines, model, optimizer


# A large first step leaves no bias at 0 and no norm at 1, which would hide mistakes in the second.
TWO_STEPS = {"train.steps": 2, "train.batch_size": 13, "train.lr": 0.02, "train.warmup_steps": 1}
TWO_STEPS |= {"train.save_every": 1, "train.max_grad_norm": 0, "y_encoder.lr_multiplier": 1, "train.eval_samples": 2}


def assert_plain_gradients(run, shards):
    """For a run of `TWO_STEPS`. Adam's mean gives away the gradient of each."""
    lines, model, _ = plain_run(run, shards, follows=True)
    assert_same_curve(metrics(run), lines, 1e-5)
    first, second = (load_file(path) for path in sorted((run / "checkpoints").iterdir()))
    for name, parameter in model.named_parameters():
        gradient = 10 * second[f"exp_avg/{name}"] - 9 * first[f"exp_avg/{name}"]
        torch.testing.assert_close(gradient, parameter.grad, rtol=1e-4, atol=2e-6, msg=name)
