"""Train with a change that has no flag, for the docs: `python -m tests.benchmarks.learning VARIANT FLAGS`."""

import sys

import torch

from semdec.cli import main
from semdec.models.decoder import Decoder
from semdec.models.dropout import Dropout


def unscaled():
    """Inputs at the encoder's own scale, and positions at PyTorch's default of 1."""
    build = Decoder.__init__

    def build_unscaled(self, config, shape, positions, gains):
        build(self, config, shape, positions)
        torch.nn.init.normal_(self.pos_embed.weight)

    Decoder.__init__ = build_unscaled


def torch_dropout():
    """torch's own dropout, with single attention weights dropped, in place of the keyed masks."""
    Dropout.masks = lambda *_: None


if __name__ == "__main__":
    {variant.__name__: variant for variant in (unscaled, torch_dropout)}[sys.argv[1]]()
    main(["train", *sys.argv[2:]])
