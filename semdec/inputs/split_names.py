"""These functions tell a split from the words of a name, which may be a file's, a folder's or a value in a column."""

import re
from functools import lru_cache

_SPLIT_WORDS = {
    "train": {"train", "training", "trainval", "restval"},
    "test": {"test", "testing", "devtest"},
    "val": {"val", "valid", "validate", "validation", "dev"},
    "eval": {"eval", "evaluation"},  # some corpora validate on this split, and others test on it
    "development": {"development"},  # some validate on this one, and others train on it
}
HELD_OUT_SPLITS = "val", "eval", "test"

_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


@lru_cache(maxsize=4096)
def infer_split(name: str) -> str | None:
    """Return the split that a word of the name refers to, as in "squad-dev.json", "testImages" or "valset", or None."""
    words = {word.lower().removesuffix("set").removesuffix("data") for word in _WORD.findall(name)}
    return next((split for split, split_words in _SPLIT_WORDS.items() if words & split_words), None)


def is_split_name(name: str) -> bool:
    """Return whether the entire name is a word for a split, such as "train" or "dev"."""
    return any(name.lower() in split_words for split_words in _SPLIT_WORDS.values())
