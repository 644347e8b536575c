"""Train with a change that has no flag, for the docs: `python -m tests.benchmarks.learning VARIANT FLAGS`.

Read the outcome in the log. A variant's `model/` does not know of the change to its head.
"""

import sys
from dataclasses import replace

import torch

from semdec.cli import main
from semdec.models.decoder import Decoder
from semdec.models.dropout import Masks
from semdec.models.head import TiedHead
from semdec.training import loop


def unscaled():
    """Inputs at the encoder's own scale, and positions at PyTorch's default of 1."""
    build = Decoder.__init__

    def build_unscaled(self, config, shape, positions, gains):
        build(self, config, shape, positions)
        torch.nn.init.normal_(self.pos_embed.weight)

    Decoder.__init__ = build_unscaled


def whitened():
    """The head sees a table whose rows vary equally in every direction, by as much as before in all."""

    def head(self, table, tokens, *options):
        if not hasattr(self, "whitening"):
            variances, directions = torch.linalg.eigh(table.T.cov())
            self.whitening = directions * (variances.mean() / variances.clamp(min=1e-3 * variances.mean())).sqrt()
        return TiedHead(table, self.whitening @ self.output_proj.weight, tokens, *options, gain=self.output_proj.gain)

    Decoder.head = head


def exact_ending():
    """The last twentieth of a sampled run's steps have the exact loss, which is still logged as sampled."""
    take_step = loop.take_step

    def exact_at_the_end(job, progress, stop):
        if progress.step >= 0.95 * job.steps:
            job = replace(job, objective=replace(job.objective, proposal=None))
        return take_step(job, progress, stop)

    loop.take_step = exact_at_the_end


def torch_dropout():
    """torch's own dropout, with single attention weights dropped, in place of the keyed masks."""
    Masks.of = lambda *_: None


if __name__ == "__main__":
    {variant.__name__: variant for variant in (unscaled, whitened, exact_ending, torch_dropout)}[sys.argv[1]]()
    main(["train", *sys.argv[2:]])
