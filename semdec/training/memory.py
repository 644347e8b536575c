"""Short errors for a model that does not fit."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from semdec.config import Config
from semdec.data.manifest import Manifest
from semdec.errors import SemdecError
from semdec.models.joint import JointModel


def check_fits(config: Config, manifest: Manifest) -> None:
    """The weights are made on the host, and copied once. If that cannot fit, nothing can."""
    with torch.device("meta"):
        model = JointModel(config, manifest.encoder.shape, manifest.text.max_target_tokens)
    size, memory = sum(p.numel() for p in model.parameters()), os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if 8 * size > memory:
        raise SemdecError(
            f"these sizes give {size:,} parameters, which do not fit in this machine's {memory / 2**30:,.0f} GiB.",
            "Pass a smaller --model.d_model, or lower the other --model and --y_encoder sizes.",
        )


@contextmanager
def out_of_memory_explained(config: Config) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise SemdecError(
            f"the GPU ran out of memory with --train.micro_tokens {config.train.micro_tokens}.",
            "Run the same command with a lower one, which does not change the result.",
        ) from error
