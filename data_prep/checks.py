"""Checks of a shard set: that every byte is whole, and that its vocabulary can write its targets."""

import logging
from collections import Counter

import numpy as np

from semdec.errors import SemdecError
from semdec.frozen.tokens import Tokenizers
from semdec.frozen.vocabulary import BYTE_LEVEL, Vocabulary
from semdec.shards.manifest import MANIFEST, SPLITS, Manifest, damaged
from semdec.shards.samples import Text, content_hash, text_hash
from semdec.shards.split import Split, fingerprint
from semdec.shards.storage import Location
from semdec.terminal import progress_bar

log = logging.getLogger("semdec")

_SAMPLES_AT_ONCE = 64
_LOSSLESS = BYTE_LEVEL[0]
_MOST_UNWRITABLE = 0.02  # of the rows. Fewer are left out of training, and counted
_STORED_SAMPLES, _CHARACTERS, _SHOWN = 128, 4096, 40


def check_whole(folder: str) -> int:
    """Raise an error that names the first damaged file, or return the number of samples."""
    manifest = Manifest.read(folder)
    for name in manifest.checksums:
        manifest.read_file(folder, name)
    splits = [Split(folder, manifest, name) for name in SPLITS]
    with progress_bar("Checking", "samples", sum(map(len, splits))) as bar:
        for split in splits:
            for start in range(0, len(split), _SAMPLES_AT_ONCE):
                bar.update(_verify_samples(split, np.arange(start, min(len(split), start + _SAMPLES_AT_ONCE))))
    if fingerprint(folder, manifest.shards, manifest.encoder, manifest.text) != manifest.fingerprint:
        raise damaged(Location(folder) / MANIFEST, "its fingerprint is not that of the shards")
    return sum(map(len, splits))


def _verify_samples(split: Split, numbers: np.ndarray) -> int:
    recorded = split.entries(numbers)[["problem", "solution", "content"]].tolist()
    for number, sample, hashes in zip(numbers, split.read(numbers), recorded, strict=True):
        if hashes != (sample.problem_hash, text_hash(sample.text.solution), content_hash(sample)):
            raise damaged(split.file_of(number, index=True), f"it has the wrong hashes for sample {number}")
    return len(numbers)


def check_writable(texts: list[Text], vocabulary: Vocabulary, name: str, is_inherited: bool) -> None:
    """Refuse a vocabulary that has no tokens for many of these targets."""
    targets = vocabulary.targets([text.thinking for text in texts], [text.solution for text in texts])
    lost = [(text, ids) for text, (ids, _) in zip(texts, targets, strict=True) if vocabulary.has_unknown(ids)]
    if len(lost) > _MOST_UNWRITABLE * len(texts):
        text, ids = min(lost, key=lambda pair: len(pair[1]))
        was, written = (text.thinking + text.solution)[-80:], "".join(vocabulary.read_target(ids[1:-1].tolist()))[-80:]
        raise SemdecError(
            f"the tokenizer of {name} has no tokens for parts of {len(lost):,} of {len(texts):,} sampled targets: "
            f"{was!r} becomes {written!r}.",
            f"Pass --vocabulary {_LOSSLESS}, which writes any text{', and leave out --like' * is_inherited}.",
        )


def check_targets(texts: list[Text], vocabulary: Vocabulary, name: str) -> None:
    """Warn if any of these targets comes back changed."""
    if not (pairs := changed(texts, vocabulary)):
        return
    targets = _parts(texts)
    lost = sum(_lost(*pair) for pair in pairs) / sum(map(len, targets))
    log.warning(
        f"the tokenizer of {name} cannot write {len(pairs):,} of {len(targets):,} sampled targets as they are, "
        f"and loses {lost:.0%} of all characters: {shown(pairs)}.\n"
        f"If that matters, build with a byte-level tokenizer, such as that of --vocabulary {_LOSSLESS}."
    )


def changed(texts: list[Text], vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Each thinking and solution that does not come back from the tokenizer, with what does."""
    targets = _parts(texts)
    return [pair for pair in zip(targets, vocabulary.as_written(targets), strict=True) if pair[0] != pair[1].strip()]


def shown(pairs: list[tuple[str, str]]) -> str:
    """Of those, the one that loses most, where it first differs."""
    target, written = max(pairs, key=lambda pair: _lost(*map(str.lower, pair)) / len(pair[0]))
    differs = next((at for at, (a, b) in enumerate(zip(target.lower(), written.lower(), strict=False)) if a != b), 0)
    start = max(0, min(differs - _SHOWN // 2, len(target) - _SHOWN))
    return f"{target[start:][:_SHOWN]!r} becomes {written[start:][:_SHOWN]!r}"


def _parts(texts: list[Text]) -> list[str]:
    return [part[:_CHARACTERS].strip() for text in texts for part in (text.thinking, text.solution) if part]


def check_stored_targets(folder: str) -> None:
    manifest = Manifest.read(folder)
    split = max((Split(folder, manifest, name) for name in SPLITS), key=len)
    samples = split.read(np.unique(split.spaced(_STORED_SAMPLES)))
    vocabulary = Vocabulary(Tokenizers.of_shards(folder, manifest).main, manifest.text)
    check_targets([sample.text for sample in samples], vocabulary, manifest.encoder.vocabulary_name)


def _lost(target: str, written: str) -> int:
    return (Counter(target) - Counter(written)).total()
