"""The CTC loss of a training step.

`F.ctc_loss` takes its lengths from the host, so no CUDA graph can hold it. It runs between two graphs, as a collective
does, and leaves its gradient in a tensor that the second graph reads.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semdec.batches.lengths import unstack_lengths
from semdec.batches.packed_batch import PackedBatch
from semdec.device.graphs import run_between_graphs
from semdec.device.transfer import starts_of, to_device
from semdec.frozen.vocabulary import Vocabulary
from semdec.models.ctc import ctc_losses, required_outputs
from semdec.settings.run import ModelConfig


@dataclass(frozen=True)
class _Targets:
    """The samples of one micro-batch whose texts the head can spell."""

    texts: list[bytes]
    starts: np.ndarray
    """The index of each one's first output in the micro-batch's logits."""
    lengths: np.ndarray
    """The number of each one's outputs."""
    num_left_out: int
    """The number of other samples: those with more bytes than outputs, or with a target that was cut."""


class CtcLoss:
    """A `CtcLoss` computes the loss of one micro-batch after another. Call `prepare` before each `compute`."""

    def __init__(self, model: ModelConfig, vocabulary: Vocabulary) -> None:
        self._model = model
        self._vocabulary = vocabulary
        self._targets = _Targets([], np.empty(0), np.empty(0), 0)

    def prepare(self, host_batch: PackedBatch) -> None:
        """Read the next micro-batch's texts and lengths on the host."""
        assert isinstance(host_batch.sizes, np.ndarray)
        lengths = self._model.ctc_lengths(unstack_lengths(host_batch.sizes).source)
        texts, fits = [], np.zeros(len(lengths), bool)
        for index, labels in enumerate(host_batch.labels()):
            text = self._vocabulary.spell(labels)
            if labels[-1] == self._vocabulary.ids.eos and required_outputs(text) <= lengths[index]:
                texts.append(text)
                fits[index] = True
        self._targets = _Targets(texts, starts_of(lengths)[fits], lengths[fits], int((~fits).sum()))

    def compute(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss of the packed logits (outputs, 257), and the number of samples that it leaves out."""
        values = logits.detach()
        gradient = torch.empty_like(values)
        totals = values.new_empty(2, dtype=torch.float32)
        run_between_graphs(lambda: self._compute_eagerly(values, gradient, totals))
        loss, num_left_out = totals.unbind()
        # The second term is 0, and has the gradient of the first.
        return loss + ((logits - values) * gradient).sum(), num_left_out

    @torch.enable_grad()
    def _compute_eagerly(self, logits: Tensor, gradient: Tensor, totals: Tensor) -> None:
        """Overwrite `gradient`, and the two `totals` that `compute` returns."""
        targets = self._targets
        gradient.zero_()
        totals.zero_()[1:].fill_(targets.num_left_out)
        if not targets.texts:
            return
        times = np.minimum(np.arange(targets.lengths.max())[:, None], targets.lengths - 1)
        leaf = logits.detach().requires_grad_()
        log_probs = F.embedding(to_device(targets.starts + times, logits.device), leaf.float().log_softmax(1))
        loss = ctc_losses(log_probs, targets.lengths, targets.texts).sum()
        gradient.copy_(torch.autograd.grad(loss, leaf)[0])
        totals[0] = loss.detach()
