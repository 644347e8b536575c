"""The input as a whole: which rows go to which split, and a first read that finds bad input before any long work."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tqdm import tqdm

from data_prep.config import DEFAULT_VAL_FRACTION, BuildConfig
from data_prep.sources import read_source
from semdec.data.shards import Text, text_hash
from semdec.errors import SemdecError

_BPE_CHARACTERS = 20_000_000


@dataclass
class Survey:
    rows: Counter[str] = field(default_factory=Counter)
    """By split, and under "skipped" those without a problem or a solution."""
    has_thinking: bool = False
    solutions: list[str] = field(default_factory=list)
    """The first of the training split, enough to train the Y-Encoder's BPE."""


def assigned_rows(sources: list[str], config: BuildConfig) -> Iterator[tuple[str, Text]]:
    """Each row with "train", "val" or "skipped". A hash of the problem decides, so repeats never straddle splits."""
    fraction = DEFAULT_VAL_FRACTION if config.val_fraction is None else config.val_fraction
    shares = [(source, 0 if config.val else fraction) for source in sources] + ([(config.val, 1)] if config.val else [])
    for source, val_share in shares:
        for text in read_source(source, config.columns):
            if not (text.problem and text.solution):
                yield "skipped", text
            else:
                yield "val" if text_hash(text.problem) < val_share * 2**64 else "train", text


def survey(sources: list[str], config: BuildConfig) -> Survey:
    found, characters = Survey(), 0
    for split, text in tqdm(assigned_rows(sources, config), "Reading", unit=" rows", delay=2, leave=False):
        found.rows[split] += 1
        found.has_thinking |= split != "skipped" and bool(text.thinking)
        if split == "train" and characters < _BPE_CHARACTERS:
            found.solutions.append(text.solution)
            characters += len(text.solution)
    if not found.rows["train"] + found.rows["val"]:
        raise SemdecError(
            f"none of the {found.rows['skipped']:,} rows in {', '.join(sources)} has both a problem and a solution.",
            "Check --columns.problem and --columns.solution.",
        )
    return found
