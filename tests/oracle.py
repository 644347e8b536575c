"""The plain version of everything: padded batches, torch's own layers, full logits, one process, stock AdamW."""

import json
import statistics
from unittest.mock import patch

import torch
import torch.nn.functional as F
import webdataset
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from tests.support import assert_same_curve, metrics


class PlainDecoder(nn.Module):
    def __init__(self, a_width, b_width, table_width, width, heads, layers, feedforward, arm="both", positions=2048):
        super().__init__()
        self.prefixed, self.remembers = arm in ("both", "a_only", "a_spread"), arm in ("both", "b_only")
        if self.prefixed:
            self.proj_a = nn.Linear(a_width, width)
        if self.remembers:
            self.proj_b = nn.Linear(b_width, width)
        elif arm == "a_spread":
            self.spread_a = nn.Linear(a_width, 8 * width)
        else:
            self.null_memory = nn.Parameter(torch.randn(1, 1, width))
        self.dec_embed_proj = nn.Linear(table_width, width, bias=False)
        self.pos_embed = nn.Embedding(positions, width)
        layer = nn.TransformerDecoderLayer(width, heads, feedforward, 0.0, "gelu", batch_first=True)
        self.decoder = nn.TransformerDecoder(layer, layers)
        self.output_proj = nn.Linear(width, table_width, bias=False)

    def forward(self, a, b, b_real, inputs, table, table_gain=1, source=None, written=None, head_gain=1):
        """`written` stands in for the softmax over the table."""
        count, length = inputs.shape
        x = self.dec_embed_proj(table[inputs] * table_gain) + self.pos_embed.weight[:length]
        if self.prefixed:
            x = torch.cat([self.proj_a(a)[:, None], x], 1)
        if self.remembers:
            memory, hidden = self.proj_b(b), ~b_real
        elif hasattr(self, "spread_a"):
            memory, hidden = self.spread_a(a).view(count, 8, -1), None
        else:
            memory, hidden = self.null_memory.repeat(count, 1, 1), None
        future = nn.Transformer.generate_square_subsequent_mask(x.shape[1], device=x.device, dtype=x.dtype)
        x = self.decoder(x, memory, future, memory_key_padding_mask=hidden)
        x = x[:, -length:]
        logits = self.lm_head(x) if hasattr(self, "lm_head") else head_gain * self.output_proj(x) @ table.T
        if hasattr(self, "prior"):
            logits = logits + self.prior.logits(x)
        if not hasattr(self, "copy_head"):
            return written(logits).log() if written else logits
        scores = self.copy_head.query(x) @ self.copy_head.key(memory).mT / x.shape[-1] ** 0.5
        copied = scores.masked_fill(hidden[:, None], -torch.inf).softmax(-1) @ F.one_hot(source, len(table)).float()
        gate = self.copy_head.gate(x).sigmoid()
        return (gate * (written(logits) if written else logits.softmax(-1)) + (1 - gate) * copied).log()


def standardized(x):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()


class PlainModernLayer(nn.Module):
    def __init__(self, width, heads, feedforward):
        super().__init__()
        self.self_attn, self.multihead_attn = (nn.MultiheadAttention(width, heads, bias=False) for _ in range(2))
        self.linear1, self.linear2 = nn.Linear(width, feedforward, False), nn.Linear(feedforward, width, False)

    def forward(self, x, memory, future, hidden):
        x = x + self.attend(self.self_attn, standardized(x), standardized(x), future, rotary=True)
        mask = 0 if hidden is None else torch.where(hidden, -torch.inf, 0)[:, None, None]
        x = x + self.attend(self.multihead_attn, standardized(x), memory, mask, rotary=False)
        return x + self.linear2(self.linear1(standardized(x)).relu() ** 2)

    def attend(self, attention, x, memory, mask, rotary):
        parts = zip((x, memory, memory), attention.in_proj_weight.chunk(3), strict=True)
        q, k, v = ((rows @ w.T).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for rows, w in parts)
        q, k = (self.rotate(standardized(y)) if rotary else standardized(y) for y in (q, k))
        weights = (q @ k.mT / q.shape[-1] ** 0.5 + mask).softmax(-1)
        return attention.out_proj((weights @ v).transpose(1, 2).flatten(2))

    def rotate(self, x):
        pairs = x.shape[-1] // 2
        angles = torch.outer(torch.arange(x.shape[2]), torch.tensor([0.001 ** (i / (pairs - 1)) for i in range(pairs)]))
        even, odd, cos, sin = x[..., 0::2], x[..., 1::2], angles.cos(), angles.sin()
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


class PlainModernStack(nn.Module):
    def __init__(self, width, heads, feedforward, layers):
        super().__init__()
        self.layers = nn.ModuleList(PlainModernLayer(width, heads, feedforward) for _ in range(layers))

    def forward(self, x, memory, future, memory_key_padding_mask):
        for layer in self.layers:
            x = layer(x, memory, future, memory_key_padding_mask)
        return standardized(x)


class PlainPrior(nn.Module):
    def __init__(self, rows, width, corrected=2048):
        super().__init__()
        self.correction = nn.Embedding(1 + min(rows, corrected), width)
        self.register_buffer("counts", torch.zeros(rows))

    def corrections(self):
        """(V, width)."""
        counts, trained = self.counts.tolist(), self.correction.weight[1:]
        frequent = sorted(range(len(counts)), key=lambda row: -counts[row])[: len(trained)]
        return trained.new_zeros(len(counts), trained.shape[1]).index_put((torch.tensor(frequent),), trained)

    def logits(self, x):
        return x @ self.corrections().T / 4 + (self.counts + 0.3).log()


class PlainYEncoder(nn.Module):
    def __init__(self, width, embed_dim, heads, blocks):
        super().__init__()
        self.token_embed = nn.Embedding(8192, width, padding_idx=0)
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 512, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(blocks)
        )
        self.norm, self.proj = nn.LayerNorm(width), nn.Linear(width, embed_dim)

    def forward(self, ids, real):
        x = self.token_embed(ids) + self.pos_embed[:, : ids.shape[1]]
        for block in self.blocks:
            x = block(x, src_key_padding_mask=~real)
        means = [row[keep].mean(0) for row, keep in zip(self.norm(x), real, strict=True)]
        return F.normalize(self.proj(torch.stack(means)))


class PlainPredictor(nn.Module):
    def __init__(self, width, heads, embed_dim):
        super().__init__()
        self.query = nn.Parameter(0.02 * torch.randn(1, width))
        self.attn = nn.MultiheadAttention(width, heads, batch_first=True)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, embed_dim))

    def forward(self, features, real):
        pooled, _ = self.attn(self.query.repeat(len(features), 1, 1), features, features, key_padding_mask=~real)
        return F.normalize(self.mlp(pooled[:, 0]))


def plain_model(config, shape):
    """`shape` is the manifest's, as a dict."""
    m, y = config.model, config.y_encoder
    widths = (shape[name]["width"] for name in ("a", "b", "table"))
    model = PlainDecoder(*widths, m.d_model, m.nhead, m.num_decoder_layers, m.dim_feedforward, m.conditioning)
    if m.block != "classic":
        stack = {"modern": PlainModernStack}[m.block]
        model.decoder = stack(m.d_model, m.nhead, m.dim_feedforward, m.num_decoder_layers)
        if m.head != "untied":
            model.prior = PlainPrior(shape["table_rows"], m.d_model)
    if m.head == "untied":
        del model.output_proj
        model.lm_head = nn.Linear(m.d_model, shape["table_rows"], bias=False)
    if m.head == "copy" and model.remembers:
        query, key, gate = (
            nn.Linear(m.d_model, m.d_model),
            nn.Linear(m.d_model, m.d_model, False),
            nn.Linear(m.d_model, 1),
        )
        model.copy_head = nn.ModuleDict({"query": query, "key": key, "gate": gate})
    if config.train.infonce_weight and m.conditioning != "none":
        model.predictor = PlainPredictor(m.d_model, m.nhead, y.embed_dim)
        model.y_encoder = PlainYEncoder(y.hidden_dim, y.embed_dim, y.num_heads, y.num_blocks)
    return model


def read_split(shards, split):
    tars = sorted(str(tar) for tar in (shards / split).glob("*.tar"))
    return list(webdataset.WebDataset(tars, shardshuffle=False).decode()) if tars else []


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
    """`min(1, c * (count + 0.3) ** 0.75)`, with `c` found by bisection."""
    counts = torch.cat([torch.tensor(sample["target.npy"][1:]) for sample in samples]).bincount(minlength=rows)
    weights, low, high = (counts.double() + 0.3) ** 0.75, 0, 10
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if (middle * weights).clamp(max=1).sum() < size else (low, middle)
    return (high * weights).clamp(max=1)


def plain_standard(vectors):
    """Each channel's centre and scale."""
    channels = torch.stack(vectors).float().T.tolist()
    centres = list(map(statistics.median, channels))
    deviations = [[abs(x - centre) for x in xs if x != centre] for xs, centre in zip(channels, centres, strict=True)]
    scales = [1.4826 * statistics.median_low(some or [0]) for some in deviations]
    usual = statistics.median(filter(None, scales))
    floors = [min(usual, max(usual / 1000, max(some) / 8)) if some else usual for some in deviations]
    return torch.tensor(centres), torch.tensor(list(map(max, scales, floors)))


def plain_standards(samples):
    """Of a set of at most 251 samples, from up to 16 rows of each one's Data B."""
    all_b = [torch.tensor(s["b.npy"]) for s in samples]
    rows = [b[at] for b in all_b for at in {n * len(b) // 16 for n in range(16)}]
    return plain_standard([torch.tensor(s["a.npy"]) for s in samples]), plain_standard(rows)


def plain_weights(folder):
    """A model folder's, which need no standards."""
    return {name: x for name, x in load_file(folder / "model.safetensors").items() if not name.startswith("standard_")}


def plain_losses(model, samples, table, gains=((0, 1), (0, 1), 1, 1), candidates=None):
    """With the ids and the chances of `candidates`, "ce" is the sampled one."""
    a = pad([s["a.npy"] for s in samples], torch.float32)[0]
    b, b_real = pad([s["b.npy"] for s in samples], torch.float32)
    a, b = ((x - centre) / scale for x, (centre, scale) in zip((a, b), gains, strict=False))
    target, real = pad([s["target.npy"] for s in samples], torch.long)

    def written(logits):
        """Only the label's entry is read."""
        return plain_sampled_nll(logits, target[:, 1:], *candidates).neg().exp()[..., None].expand_as(logits)

    source = pad([s["source.npy"] for s in samples], torch.long)[0]
    logits = model(a, b, b_real, target[:, :-1], table, gains[2], source, written if candidates else None, gains[3])
    logits, labels = logits[real[:, 1:]], target[:, 1:][real[:, 1:]]
    ce = (F.nll_loss if candidates else F.cross_entropy)(logits, labels)
    losses = {"ce": ce, "accuracy": (logits.argmax(1) == labels).float().mean()}
    if hasattr(model, "y_encoder"):
        parts = [(model.proj_a(a)[:, None], b_real[:, :1])] if model.prefixed else []
        parts += [(model.proj_b(b), b_real)] if model.remembers else []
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
            if parameter.dim() == 2 and (name.startswith("decoder.") or name in projections)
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
    import yaml

    from semdec.batches.order import Order
    from semdec.config import Config
    from semdec.models.joint import JointModel
    from semdec.schema import from_flags
    from semdec.shards.manifest import Manifest
    from semdec.training.proposal import Proposal

    config = from_flags(Config, yaml.safe_load((run / "config.yaml").read_text()))
    train, shape = config.train, json.loads((shards / "manifest.json").read_text())["encoder"]["shape"]
    samples, table = read_split(shards, "train"), load_file(shards / "table.safetensors")["table"]
    model = plain_model(config, shape)
    torch.manual_seed(train.seed)
    counts = torch.cat([torch.tensor(s["target.npy"][1:]) for s in samples]).bincount(minlength=len(table))
    constants = {"prior.counts": counts} if hasattr(model, "prior") else {}
    model.load_state_dict(JointModel(config, Manifest.read(shards).encoder.shape, 2048).weights() | constants)

    gains = [*plain_standards(samples), shape["table"]["gain"]]
    gains.append(gains[2] / 8)  # the power of two nearest to the root of the tiny table's width
    groups = [{"params": [p], "slow": name.startswith("y_encoder")} for name, p in model.named_parameters()]
    muon, lines = {"adamw": lambda *_: None, "muon": PlainMuon}[train.optimizer](model, config), []
    optimizer = torch.optim.AdamW(groups, weight_decay=train.weight_decay, betas=(0.8, 0.95) if muon else (0.9, 0.999))
    hold = [min(1, (step + 1) / max(1, min(train.warmup_steps, train.steps // 3))) for step in range(train.steps)]
    decay = torch.linspace(1, 0, (int(0.9 * train.steps) if muon else train.steps // 5) + 2)[1:-1].tolist()
    shares = map(min, hold, [1] * (train.steps - len(decay)) + decay)
    for step, share in enumerate(shares, 1):
        batch = [samples[number] for number in Order(len(samples), train.seed).of_step(step, train.batch_size)]
        candidates = None
        if train.sampled_rows:
            proposal = Proposal(counts.numpy(), train.sampled_rows, train.seed, table.device)
            ids = proposal.draw(torch.tensor(proposal.shift(step), dtype=torch.float64)).ids
            candidates = ids, plain_chances(samples, len(table), train.sampled_rows)[ids]
        losses = plain_losses(model, batch, table, gains, candidates)
        weights = {"ce": 1, "infonce": train.infonce_weight}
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
            model.load_state_dict({name: weight for name, weight in saved.items() if name in model.state_dict()})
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
TWO_STEPS |= {"train.save_every": 1, "train.max_grad_norm": 0, "y_encoder.lr_multiplier": 1}


def assert_plain_gradients(run, shards):
    """For a run of `TWO_STEPS`. Adam's mean gives away the gradient of each."""
    lines, model, _ = plain_run(run, shards, follows=True)
    assert_same_curve(metrics(run), lines, 1e-5)
    first, second = (load_file(path) for path in sorted((run / "checkpoints").iterdir()))
    for name, parameter in model.named_parameters():
        gradient = 10 * second[f"exp_avg/{name}"] - 9 * first[f"exp_avg/{name}"]
        torch.testing.assert_close(gradient, parameter.grad, rtol=1e-4, atol=2e-6, msg=name)
