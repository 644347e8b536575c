"""A picture's patches lie on a grid. These functions find it, and turn it into fewer vectors."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_CLASS_TOKENS = 16  # including registers


def fit_cells(max_cells: int, width: float, height: float) -> tuple[int, int]:
    """Return the columns and the rows of the largest grid of at most `max_cells` that has about this aspect ratio."""
    aspect_ratio = max(width, height) / min(width, height)
    # The short side is rounded up if it lacks under a quarter of a cell. The long side is then squeezed a little.
    short = max(1, math.floor(math.sqrt(max_cells / aspect_ratio) + 0.25))
    long = min(round(short * aspect_ratio), max_cells // short)
    return (long, short) if width >= height else (short, long)


def averaged_size(grid: int, columns: int, rows: int) -> tuple[int, int]:
    """Return the columns and the rows of cells that `--grid` averages these patches into."""
    if columns * rows <= grid**2:
        return columns, rows
    cell_columns, cell_rows = fit_cells(grid**2, columns, rows)
    return min(columns, cell_columns), min(rows, cell_rows)


def find_patch_grid(vectors: int, width: int, height: int, patch_size: object) -> tuple[int, int] | None:
    """Return the columns and the rows of patches that give this many vectors, beside a few class tokens.

    The config's `patch_size` is tried first. Models such as Swin merge their patches, so any divisor may be the size.
    """
    common = math.gcd(width, height)
    sizes = [patch_size] if isinstance(patch_size, int) else []
    for size in sizes + [size for size in range(1, common + 1) if common % size == 0]:
        columns, rows = width // size, height // size
        if columns and rows and 0 <= vectors - columns * rows <= _MAX_CLASS_TOKENS:
            return columns, rows
    return None


def average_patches(class_tokens: Tensor, patches: Tensor, grid: int) -> Tensor:
    """Return the class tokens (N, C), followed row by row by the means of cells of the patches (C, rows, columns)."""
    columns, rows = averaged_size(grid, patches.shape[2], patches.shape[1])
    return torch.cat([class_tokens, F.adaptive_avg_pool2d(patches, (rows, columns)).flatten(1).T])


def as_columns(patches: Tensor) -> Tensor:
    """Turn patches (C, rows, columns) into a vector for each column, with its patches side by side from the top."""
    return patches.permute(2, 1, 0).flatten(1)
