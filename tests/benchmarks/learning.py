"""Train with a change that has no flag, for the docs: `python -m tests.benchmarks.learning VARIANT FLAGS`."""

import sys

from semdec.cli import main
from semdec.models.dropout import Dropout


def torch_dropout():
    """torch's own dropout, with single attention weights dropped, in place of the keyed masks."""
    Dropout.masks = lambda *_: None


if __name__ == "__main__":
    {variant.__name__: variant for variant in [torch_dropout]}[sys.argv[1]]()
    main(["train", *sys.argv[2:]])
