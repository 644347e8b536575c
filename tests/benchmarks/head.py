"""The head alone, forward and backward."""

from importlib.util import find_spec

import torch
import torch.nn.functional as F

from semdec.models.head import TiedHead
from tests.benchmarks import measure
from tests.benchmarks.measure import DEVICE, DTYPE, ON_GPU, clock, isolated
from tests.benchmarks.workload import random_table


def full_logits(hidden, weight, table, labels):
    return F.cross_entropy(F.linear(F.linear(hidden, weight), table).float(), labels)


def torch_chunked(hidden, weight, table, labels, chunk=None):
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk, chunking_method=None if chunk else "auto")
    return F.linear_cross_entropy(F.linear(hidden, weight), table, labels, options=options)


def torch_chunked_as_semdec(*inputs):
    return torch_chunked(*inputs, chunk=2048 if ON_GPU else 512)


def liger(hidden, weight, table, labels):
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(table, F.linear(hidden, weight), labels)


def cut_cross_entropy(hidden, weight, table, labels):
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(F.linear(hidden, weight), table, labels)


def semdec(hidden, weight, table, labels):
    return TiedHead(table, weight, len(labels), compiled=ON_GPU).nll(hidden, labels).mean()


def contenders(tokens):
    found = {"semdec": semdec}
    if hasattr(F, "linear_cross_entropy"):
        found["`F.linear_cross_entropy`, semdec's chunk size"] = torch_chunked_as_semdec
        if ON_GPU or tokens <= 2048:
            found["`F.linear_cross_entropy`, its own chunk size"] = torch_chunked
    if ON_GPU or tokens <= 2048:
        found["full logits"] = full_logits
    peers = {"liger_kernel": liger, "cut_cross_entropy": cut_cross_entropy}
    return found | {name: peer for name, peer in peers.items() if ON_GPU and find_spec(name)}


def run(size, head, tokens):
    torch.manual_seed(0)
    table, width = random_table(size.shape).to(DEVICE, DTYPE), size.config().model.d_model
    hidden = torch.randn(tokens, width).to(DEVICE, DTYPE).requires_grad_()
    weight = (torch.randn(table.shape[1], width) / width**0.5).to(DEVICE, DTYPE).requires_grad_()
    labels = torch.randint(len(table), (tokens,)).to(DEVICE)
    head(hidden[:64], weight, table, labels[:64]).backward()  # some import half of torch on their first call
    for _ in range(5 if ON_GPU else 1):  # the last one counts
        hidden.grad = weight.grad = None
        before, started = measure.reset_peak_memory(), clock()
        loss = head(hidden, weight, table, labels)
        loss.backward()
        seconds = clock() - started
    return seconds, measure.peak_memory() - before, loss.item()


def rows(size, folder):
    for tokens in (2048, 16384):
        results = {name: isolated(run, size, head, tokens) for name, head in contenders(tokens).items()}
        measure.check_same_loss({name: loss for name, (*_, loss) in results.items()})
        for name, (seconds, memory, _) in results.items():
            yield {
                "Tokens": f"{tokens:,}",
                "Head": name,
                "Tokens/s": f"{tokens / seconds:,.0f}",
                "semdec's lead": "" if name == "semdec" else f"{seconds / results['semdec'][0]:.2f} x",
                "Extra memory": measure.gib(memory),
            }
