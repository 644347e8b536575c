"""Sampling 256 tokens for each of 16 prompts, from their features."""

import numpy as np
import torch

from benchmarks.measure import DEVICE, clock, in_turns, spread
from benchmarks.step import plain_twin
from benchmarks.workload import lengths, random_table
from semdec.device.layout import unpadded
from semdec.frozen.vocabulary import TokenIds
from semdec.inference.generator import Request, SequenceGenerator
from semdec.settings.commands import Decoding

PROMPTS, TOKENS = 16, 256


def plain(size, a, b, real, table):
    """As specified: no cache, so each token runs the decoder over all before it. Only the last reaches the head."""
    model = plain_twin(size, size.config()).eval()
    model.output_proj.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1])
    model.proj_b, memory = torch.nn.Identity(), model.proj_b(b)

    def write(tokens, greedy):
        ids = torch.zeros(PROMPTS, 1, dtype=torch.long, device=DEVICE)
        for _ in range(tokens):
            logits = model(a, memory, real, ids, table)
            ids = torch.cat([ids, logits.argmax(1, True) if greedy else torch.multinomial(logits.softmax(1), 1)], 1)
        return ids[:, 1:].tolist()

    return write


def semdec(size, a, b, real, table):
    model = size.model(size.config()).decoder.to(DEVICE).eval()

    writer = SequenceGenerator(model, model.head(table, PROMPTS * TOKENS), TokenIds(0, -1, len(table)), many=True)

    def write(tokens, greedy):
        context, decoding = model.context(a, *unpadded(b, real)), Decoding(tokens, temperature=0 if greedy else 1)
        return [list(one.ids) for (one,) in writer.write(Request(context, decoding, np.arange(PROMPTS)[:, None]))]

    return write


@torch.no_grad()
def run(size, contender):
    torch.manual_seed(0)
    sources = torch.tensor(lengths("GSM8K", PROMPTS, np.random.default_rng(0))[0])
    a, b = torch.randn(PROMPTS, size.shape.a.width), torch.randn(PROMPTS, sources.max(), size.shape.b.width)
    inputs = a, b, torch.arange(sources.max()) < sources[:, None], random_table(size.shape).float()
    write = contender(size, *(tensor.to(DEVICE) for tensor in inputs))
    greedy, started = write(4, greedy=True), clock()
    assert np.shape(write(TOKENS, greedy=False)) == (PROMPTS, TOKENS)
    return clock() - started, greedy


def rows(size, folder):
    results = in_turns({contender.__name__: (run, size, contender) for contender in (plain, semdec)})
    if results["plain"][0][1] != results["semdec"][0][1]:
        raise SystemExit("The contenders do not write the same greedy tokens.")
    seconds = {name: np.array([time for time, _ in found]) for name, found in results.items()}
    for name, own in seconds.items():
        lead = spread(own / seconds["semdec"], ".2f") * (name == "plain")
        yield {"Contender": name, "Tokens/s": spread(PROMPTS * TOKENS / own, ",.0f"), "semdec's lead": lead}
