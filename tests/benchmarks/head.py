"""The head alone, forward and backward."""

from importlib.util import find_spec

import numpy as np
import torch
import torch.nn.functional as F

from semdec.models.head import Head
from tests.benchmarks import measure
from tests.benchmarks.measure import DEVICE, DTYPES, ON_GPU, PRECISIONS, clock, spread
from tests.benchmarks.workload import random_table


def full_logits(hidden, weight, table, labels):
    return F.cross_entropy(F.linear(F.linear(hidden, weight), table).float(), labels)


def torch_chunked(hidden, weight, table, labels):
    """With its own choice of chunks it is several times slower."""
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2048 if ON_GPU else 512, chunking_method=None)
    return F.linear_cross_entropy(F.linear(hidden, weight), table, labels, options=options)


def liger(hidden, weight, table, labels):
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss()(table, F.linear(hidden, weight), labels)


def cut_cross_entropy(hidden, weight, table, labels):
    from cut_cross_entropy import linear_cross_entropy

    return linear_cross_entropy(F.linear(hidden, weight), table, labels)


_nll = torch.compile(Head.nll, fullgraph=True, dynamic=False, disable=not ON_GPU)


def semdec(hidden, weight, table, labels):
    return _nll(Head(table, weight, 1.0, len(labels)), hidden, labels).mean()


def contenders():
    found = {"semdec": semdec, "full logits": full_logits}
    if hasattr(F, "linear_cross_entropy"):
        found["`F.linear_cross_entropy`"] = torch_chunked
    peers = {"liger_kernel": liger, "cut_cross_entropy": cut_cross_entropy}
    return found | {name: peer for name, peer in peers.items() if ON_GPU and find_spec(name)}


def run(size, head, tokens, precision):
    torch.manual_seed(0)
    like, width = (DEVICE, DTYPES[precision]), size.config().model.d_model
    table, hidden = random_table(size.shape).to(*like), torch.randn(tokens, width).to(*like).requires_grad_()
    weight = (torch.randn(table.shape[1], width) / width**0.5).to(*like).requires_grad_()
    labels = torch.randint(len(table), (tokens,)).to(DEVICE)
    # The last one counts. Some import half of torch on their first call, and a GPU compiles for the timed size.
    with measure.same_kernels(precision):
        for count in [tokens] * 5 if ON_GPU else [16, tokens]:
            hidden.grad = weight.grad = None
            before, started = measure.reset_peak_memory(), clock()
            loss = head(hidden[:count], weight, table, labels[:count])
            loss.backward()
            seconds = clock() - started
    return seconds, measure.peak_memory() - before, loss.item()


def rows(size, folder):
    tokens, precision = 16384 if ON_GPU else 2048, PRECISIONS[-1]
    calls = {name: (run, size, head, tokens, precision) for name, head in contenders().items()}
    results = {name: np.array(found).T for name, found in measure.in_turns(calls).items()}
    measure.check_same_loss({name: loss[0] for name, (*_, loss) in results.items()}, measure.LOSS_TOLERANCE[precision])
    for name, (seconds, memory, _) in results.items():
        yield {
            f"{tokens:,} tokens in {precision}": name,
            "Tokens/s": spread(tokens / seconds, ",.0f"),
            "semdec's lead": "" if name == "semdec" else spread(seconds / results["semdec"][0], ".2f"),
            "Extra memory": measure.gib(memory.max()),
        }
