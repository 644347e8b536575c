"""The plain version of the models: padded batches, torch's own layers and full logits."""

from itertools import pairwise, takewhile
from math import cos, sin
from operator import eq

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence


class PlainDecoder(nn.Module):
    def __init__(
        self, a_width, b_width, table_width, width, heads, layers, feedforward, conditioning="both", positions=2048
    ):
        super().__init__()
        self.prefixed = conditioning in ("both", "a_only", "a_spread")
        self.remembers = conditioning in ("both", "b_only")
        if self.prefixed:
            self.proj_a = nn.Linear(a_width, width)
        if self.remembers:
            self.proj_b = nn.Linear(b_width, width)
        elif conditioning == "a_spread":
            self.spread_a = nn.Linear(a_width, 8 * width)
        else:
            self.null_memory = nn.Parameter(torch.randn(1, 1, width))
        self.dec_embed_proj = nn.Linear(table_width, width, bias=False)
        self.pos_embed = nn.Embedding(positions, width)
        layer = nn.TransformerDecoderLayer(width, heads, feedforward, 0.0, "gelu", batch_first=True)
        self.decoder = nn.TransformerDecoder(layer, layers)
        self.output_proj = nn.Linear(width, table_width, bias=False)

    def ctc_log_probs(self, frames):
        """For one sample's pooled frames (T, width), return (outputs, 257)."""
        x = self.proj_b(frames)
        for block in self.ctc_head.blocks:
            x = x + block.down(block.up(block.conv(standardized(x).T).T).relu() ** 2)
        return self.ctc_head.output(standardized(x)).view(-1, 257).log_softmax(1)

    def memory(self, b):
        rows = self.proj_b(b)
        return rows + plain_positions(*rows.shape[1:]) if getattr(self, "ordered", False) else rows

    def forward(
        self, a, b, b_real, inputs, table, table_gain=1, source=None, written=None, head_gain=1, retokenized=None
    ):
        """`written` stands in for the softmax over the table. `retokenized` lists each sample's retokenized source."""
        count, length = inputs.shape
        x = self.dec_embed_proj(table[inputs] * table_gain) + self.pos_embed.weight[:length]
        if self.prefixed:
            x = torch.cat([self.proj_a(a)[:, None], x], 1)
        if self.remembers:
            memory, hidden = self.memory(b), ~b_real
        elif hasattr(self, "spread_a"):
            memory, hidden = self.spread_a(a).view(count, 8, -1), None
        else:
            memory, hidden = self.null_memory.repeat(count, 1, 1), None
        copy, bias = getattr(self, "copy_head", None), None
        if copy and retokenized:
            memory, source, hidden = plain_retokenized_memory(memory, retokenized)
        if spans := hasattr(copy, "focus"):
            rows = standardized(self.dec_embed_proj(table[source] * table_gain))
            before = F.pad(torch.cat([rows[:, :-1, -1:], rows[:, :-1, :-1]], 2), (0, 0, 1, 0))
            memory = standardized(memory) + rows + before
            matches = plain_match_features(inputs, source, hidden)
            bias = torch.einsum("btsm,hm->bhts", F.pad(matches, (0, 0, 0, 0, self.prefixed * 1, 0)), 10 * copy.focus)
            bias = bias.flatten(0, 1)
        future = nn.Transformer.generate_square_subsequent_mask(x.shape[1], device=x.device, dtype=x.dtype)
        padding = None if hidden is None else torch.where(hidden, -torch.inf, 0).to(x.dtype)
        x = self.decoder(x, memory, future, bias, memory_key_padding_mask=padding)
        x = x[:, -length:]
        logits = self.lm_head(x) if hasattr(self, "lm_head") else head_gain * self.output_proj(x) @ table.T
        if hasattr(self, "prior"):
            logits = logits + self.prior.logits(x)
        if not copy:
            return written(logits).log() if written else logits
        scores = copy.query(x) @ copy.key(memory).mT / x.shape[-1] ** 0.5 + padding[:, None]
        gate = copy.gate(x)
        if spans:
            scores = scores + torch.einsum("btsm,btm->bts", matches, copy.bonus(x) + torch.tensor([2, 2, 2, 2, 0, 0]))
            gate = gate + 3 - scores.logsumexp(-1, keepdim=True)
        copied = scores.softmax(-1) @ F.one_hot(source, len(table)).float()
        return (
            gate.sigmoid() * (written(logits) if written else logits.softmax(-1)) + (-gate).sigmoid() * copied
        ).log()


def plain_positions(length, width):
    rates = [0.001 ** (pair / (width // 2 - 1)) for pair in range(width // 2)]
    return torch.tensor([[wave(at * rate) for rate in rates for wave in (cos, sin)] for at in range(length)])


def plain_match_features(inputs, source, hidden):
    """Return the n-gram match features (batch, target, source, 6), by comparing lists of ids."""

    def at_position(said, problem):
        singles, pairs, backwards = set(said), set(pairwise(said)), said[:-33:-1]
        shared = [sum(takewhile(bool, map(eq, backwards, problem[:s][::-1]))) for s in range(len(problem))]
        return [
            [n >= 1, n >= 2, n >= 3, n == max(shared) > 0, token in singles, tuple(problem[s - 1 : s + 1]) in pairs]
            for s, (n, token) in enumerate(zip(shared, problem, strict=True))
        ] + [[False] * 6] * (source.shape[1] - len(problem))

    rows = zip(inputs.tolist(), [ids[~pad].tolist() for ids, pad in zip(source, hidden, strict=True)], strict=True)
    matches = [[at_position(ids[: t + 1], problem) for t in range(len(ids))] for ids, problem in rows]
    return torch.tensor(matches).float()


def plain_retokenized_memory(memory, retokenized):
    """Return the memory at the tokens of the retokenized source, their ids, and the padding mask."""
    rows = [
        torch.stack([own[start] + own[stop - 1] if stop > start else 0 * own[0] for _, start, stop in tokens])
        for own, tokens in zip(memory, retokenized, strict=True)
    ]
    ids = pad_sequence([torch.tensor(tokens)[:, 0] for tokens in retokenized], batch_first=True, padding_value=-1)
    return pad_sequence(rows, batch_first=True), ids.clamp(min=0), ids < 0


def standardized(x):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()


class PlainModernLayer(nn.Module):
    def __init__(self, width, heads, feedforward):
        super().__init__()
        self.self_attn, self.multihead_attn = (nn.MultiheadAttention(width, heads, bias=False) for _ in range(2))
        self.linear1, self.linear2 = nn.Linear(width, feedforward, False), nn.Linear(feedforward, width, False)

    def forward(self, x, memory, future, bias, padding):
        x = x + self.attend(self.self_attn, standardized(x), standardized(x), future, rotary=True)
        mask = 0 if padding is None else padding[:, None, None]
        mask = mask if bias is None else mask + bias.unflatten(0, (len(x), -1))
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

    def forward(self, x, memory, future, bias, memory_key_padding_mask):
        for layer in self.layers:
            x = layer(x, memory, future, bias, memory_key_padding_mask)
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


def plain_conv_block(width):
    conv = nn.Conv1d(width, width, 15, padding="same", groups=width)
    return nn.ModuleDict(
        {"conv": conv, "up": nn.Linear(width, 2 * width, False), "down": nn.Linear(2 * width, width, False)}
    )


def plain_pooling(b, stride):
    """Average groups of frames, after repeating the last frame until the last group is full."""
    frames = torch.tensor(b).float()
    return torch.cat([frames, frames[-1:].repeat(-len(frames) % stride, 1)]).unflatten(0, (-1, stride)).mean(1).numpy()


def plain_model(config, shape):
    """`shape` is the manifest's, as a dict."""
    m, y = config.model, config.y_encoder
    widths = (shape[name]["width"] for name in ("a", "b", "table"))
    model = PlainDecoder(*widths, m.d_model, m.nhead, m.num_decoder_layers, m.dim_feedforward, m.conditioning)
    model.ordered = m.ordered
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
        if m.spans:
            model.copy_head.bonus = nn.Linear(m.d_model, 6, False)
            model.copy_head.focus = nn.Parameter(torch.zeros(m.nhead, 6))
    model.stride = m.ctc_stride or 1
    if config.train.ctc_weight:
        blocks = nn.ModuleList(plain_conv_block(m.d_model) for _ in range(2))
        model.ctc_head = nn.ModuleDict({"blocks": blocks, "output": nn.Linear(m.d_model, 257 * m.ctc_outputs)})
    if config.train.infonce_weight and m.conditioning != "none":
        model.predictor = PlainPredictor(m.d_model, m.nhead, y.embed_dim)
        model.y_encoder = PlainYEncoder(y.hidden_dim, y.embed_dim, y.num_heads, y.num_blocks)
    return model
