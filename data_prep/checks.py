"""These functions check that a shard set is undamaged, and that its vocabulary can represent its targets."""

import logging
from collections import Counter
from typing import NamedTuple

import numpy as np

from semdec.batches.order import random_sample
from semdec.errors import SemdecError
from semdec.frozen.tokens import Tokenizers
from semdec.frozen.vocabulary import BYTE_LEVEL, Vocabulary
from semdec.shards.manifest import MANIFEST, SPLITS, Manifest, damage_error
from semdec.shards.samples import Text, content_hash, text_hash
from semdec.shards.split import Split, fingerprint
from semdec.shards.storage import Location
from semdec.terminal import progress_bar

log = logging.getLogger("semdec")

_VERIFY_BATCH_SIZE = 64
_LOSSLESS_VOCABULARY = BYTE_LEVEL[0]
# If at most this fraction of the targets has unknown tokens, the build goes on, and drops and counts those rows.
_MAX_UNKNOWN_FRACTION = 0.02
_ROUND_TRIP_SAMPLES = 128
_MAX_ROUND_TRIP_CHARACTERS = 4096
_EXCERPT_CHARACTERS = 40


def verify_shard_set(folder: str) -> int:
    """Verify all of a shard set, and return its number of samples. Raise at the first damaged file."""
    manifest = Manifest.read(folder)
    for name in manifest.checksums:
        manifest.read_file(folder, name)  # raises if the checksum differs
    splits = [Split(folder, manifest, name) for name in SPLITS]
    sample_count = sum(map(len, splits))
    with progress_bar("Checking", "samples", sample_count) as bar:
        for split in splits:
            for start in range(0, len(split), _VERIFY_BATCH_SIZE):
                indices = np.arange(start, min(len(split), start + _VERIFY_BATCH_SIZE))
                _verify_samples(split, indices)
                bar.update(len(indices))
    if fingerprint(folder, manifest.shards, manifest.encoder, manifest.text) != manifest.fingerprint:
        raise damage_error(Location(folder) / MANIFEST, "its fingerprint is not that of the shards")
    return sample_count


def _verify_samples(split: Split, indices: np.ndarray) -> None:
    """Read the samples, and raise if their hashes differ from those in the shard's index."""
    stored_hashes = split.entries(indices)[["problem", "solution", "content"]].tolist()
    for index, sample, expected in zip(indices, split.read(indices), stored_hashes, strict=True):
        actual = (sample.problem_hash, text_hash(sample.text.solution), content_hash(sample))
        if actual != expected:
            raise damage_error(split.locate_sample(index, index=True), f"it has the wrong hashes for sample {index}")


def check_unknown_tokens(texts: list[Text], vocabulary: Vocabulary, vocabulary_name: str, is_inherited: bool) -> None:
    """Raise if too many of these texts' targets contain the unknown token.

    `is_inherited` says that the vocabulary came from --like, which changes the error's advice.
    """
    targets = vocabulary.encode_targets([text.thinking for text in texts], [text.solution for text in texts])
    with_unknown = [(text, ids) for text, (ids, _) in zip(texts, targets, strict=True) if vocabulary.has_unknown(ids)]
    if len(with_unknown) <= _MAX_UNKNOWN_FRACTION * len(texts):
        return
    shortest_text, shortest_ids = min(with_unknown, key=lambda pair: len(pair[1]))
    original = shortest_text.thinking + shortest_text.solution
    decoded_text = "".join(vocabulary.decode_target(shortest_ids[1:-1].tolist()))  # without BOS and EOS
    like_advice = ", and leave out --like" if is_inherited else ""
    raise SemdecError(
        f"the tokenizer of {vocabulary_name} has no tokens for parts of {len(with_unknown):,} of {len(texts):,} "
        f"sampled targets: {original[-80:]!r} becomes {decoded_text[-80:]!r}.",
        f"Pass --vocabulary {_LOSSLESS_VOCABULARY}, which writes any text{like_advice}.",
    )


class RoundTrip(NamedTuple):
    """A `RoundTrip` is a text together with the result of tokenizing it and decoding it again."""

    original: str
    result: str


def warn_if_lossy(texts: list[Text], vocabulary: Vocabulary, vocabulary_name: str) -> None:
    """Warn if tokenizing and decoding changes the thinking or the solution of any of these texts."""
    round_trips = lossy_round_trips(texts, vocabulary)
    if not round_trips:
        return
    targets = _target_strings(texts)
    lost_characters = sum(_count_lost_characters(original, result) for original, result in round_trips)
    lost_fraction = lost_characters / sum(map(len, targets))
    log.warning(
        f"the tokenizer of {vocabulary_name} cannot write {len(round_trips):,} of {len(targets):,} sampled targets "
        f"as they are, and loses {lost_fraction:.0%} of all characters: {describe_worst_round_trip(round_trips)}.\n"
        f"If that matters, build with a byte-level tokenizer, such as that of --vocabulary {_LOSSLESS_VOCABULARY}."
    )


def warn_if_shards_lossy(folder: str) -> None:
    """Warn if tokenizing and decoding changes the targets of random samples from a shard set's larger split."""
    manifest = Manifest.read(folder)
    split = max((Split(folder, manifest, name) for name in SPLITS), key=len)
    samples = split.read(np.unique(random_sample(len(split), _ROUND_TRIP_SAMPLES)))
    vocabulary = Vocabulary(Tokenizers.of_shards(folder, manifest).main, manifest.text)
    warn_if_lossy([sample.text for sample in samples], vocabulary, manifest.encoder.vocabulary_name)


def lossy_round_trips(texts: list[Text], vocabulary: Vocabulary) -> list[RoundTrip]:
    """Tokenize and decode each thinking and solution, and return the round trips that change the text."""
    originals = _target_strings(texts)
    results = vocabulary.round_trip(originals)
    return [
        RoundTrip(original, result)
        for original, result in zip(originals, results, strict=True)
        if original != result.strip()
    ]


def describe_worst_round_trip(round_trips: list[RoundTrip]) -> str:
    """Describe the round trip that loses the largest fraction of its text, with an excerpt of its first difference."""

    def lost_fraction(round_trip: RoundTrip) -> float:
        original, result = round_trip
        return _count_lost_characters(original.lower(), result.lower()) / len(original)

    original, result = max(round_trips, key=lost_fraction)
    character_pairs = zip(original.lower(), result.lower(), strict=False)
    first_difference = next((index for index, (a, b) in enumerate(character_pairs) if a != b), 0)
    start = max(0, min(first_difference - _EXCERPT_CHARACTERS // 2, len(original) - _EXCERPT_CHARACTERS))
    excerpt = slice(start, start + _EXCERPT_CHARACTERS)
    return f"{original[excerpt]!r} becomes {result[excerpt]!r}"


def _target_strings(texts: list[Text]) -> list[str]:
    """Return every non-empty thinking and solution, truncated and stripped."""
    parts = (part for text in texts for part in (text.thinking, text.solution))
    return [part[:_MAX_ROUND_TRIP_CHARACTERS].strip() for part in parts if part]


def _count_lost_characters(original: str, result: str) -> int:
    """Count the characters of `original` that `result` lacks, ignoring their order."""
    return (Counter(original) - Counter(result)).total()
