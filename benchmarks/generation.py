"""Sampling 256 tokens for each of 16 prompts, from their features."""

import numpy as np
import torch

from benchmarks.measure import DEVICE, clock, median_and_range, run_interleaved
from benchmarks.step import reference_model
from benchmarks.workload import lengths, random_embedding_matrix
from semdec.device.layout import pack_padded
from semdec.frozen.vocabulary import TokenIds
from semdec.inference.generator import GenerationRequest, SequenceGenerator
from semdec.settings.decoding import Decoding

PROMPTS, TOKENS = 16, 256


def plain(size, a, b, source_mask, embedding_matrix):
    """Return a sampler for the reference model, which has no KV cache and reruns the whole prefix for each token."""
    model = reference_model(size, size.config()).eval()
    # Only the last position reaches the head, and Data B is projected only once.
    model.output_proj.register_forward_pre_hook(lambda _, inputs: inputs[0][:, -1])
    memory = model.proj_b(b)
    model.proj_b = torch.nn.Identity()

    def generate(num_tokens, greedy):
        ids = torch.zeros(PROMPTS, 1, dtype=torch.long, device=DEVICE)
        for _ in range(num_tokens):
            logits = model(a, memory, source_mask, ids, embedding_matrix)
            next_ids = logits.argmax(1, keepdim=True) if greedy else torch.multinomial(logits.softmax(1), 1)
            ids = torch.cat([ids, next_ids], 1)
        return ids[:, 1:].tolist()

    return generate


def semdec(size, a, b, source_mask, embedding_matrix):
    """Return a sampler that uses semdec's generator. Its EOS id never occurs, so no sequence ends early."""
    model = size.model(size.config()).decoder.to(DEVICE).eval()
    head = model.head(embedding_matrix, PROMPTS * TOKENS)
    generator = SequenceGenerator(model, head, TokenIds(0, -1, len(embedding_matrix)), use_graphs=True)

    def generate(num_tokens, greedy):
        context = model.context(a, *pack_padded(b, source_mask))
        decoding = Decoding(num_tokens, temperature=0 if greedy else 1)
        seeds = np.arange(PROMPTS)[:, None]
        return [list(sequence.ids) for (sequence,) in generator.generate(GenerationRequest(context, decoding, seeds))]

    return generate


@torch.no_grad()
def run(size, contender):
    """Return the seconds that a contender takes to sample, and a few greedy tokens for checking its output."""
    torch.manual_seed(0)
    source_lengths = torch.tensor(lengths("GSM8K", PROMPTS, np.random.default_rng(0))[0])
    a = torch.randn(PROMPTS, size.shape.a.width)
    b = torch.randn(PROMPTS, source_lengths.max(), size.shape.b.width)
    source_mask = torch.arange(source_lengths.max()) < source_lengths[:, None]
    inputs = a, b, source_mask, random_embedding_matrix(size.shape).float()
    generate = contender(size, *(tensor.to(DEVICE) for tensor in inputs))
    greedy_ids = generate(4, greedy=True)
    started = clock()
    assert np.shape(generate(TOKENS, greedy=False)) == (PROMPTS, TOKENS)
    return clock() - started, greedy_ids


def report(size, folder):
    results = run_interleaved({contender.__name__: (run, size, contender) for contender in (plain, semdec)})
    if results["plain"][0][1] != results["semdec"][0][1]:
        raise SystemExit("The contenders do not write the same greedy tokens.")
    seconds = {name: np.array([time for time, _ in rounds]) for name, rounds in results.items()}
    for name, durations in seconds.items():
        lead = median_and_range(durations / seconds["semdec"], ".2f") if name == "plain" else ""
        yield {
            "Contender": name,
            "Tokens/s": median_and_range(PROMPTS * TOKENS / durations, ",.0f"),
            "semdec's lead": lead,
        }
