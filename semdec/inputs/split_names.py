"""These functions infer a split ("train", "val" or "test") from the name of a file or a folder."""

import re

_SPLIT_WORDS = {
    "train": {"train", "training"},
    "test": {"test"},
    "val": {"val", "valid", "validation", "dev", "eval"},
}


def infer_split(name: str) -> str | None:
    """Return the split that a word of the name refers to, as "dev" does in "squad-dev.json", or None."""
    words = set(re.findall("[a-z]+", name.lower()))
    return next((split for split, split_words in _SPLIT_WORDS.items() if words & split_words), None)


def is_split_name(name: str) -> bool:
    """Return whether the entire name is a word for a split, such as "train" or "dev"."""
    return any(name.lower() in split_words for split_words in _SPLIT_WORDS.values())
