"""Whether the encoder's tokenizer can write the targets. The decoder can write nothing that it cannot."""

import logging
from collections import Counter

import numpy as np

from semdec.frozen.tokens import Tokenizers
from semdec.frozen.vocabulary import Vocabulary
from semdec.shards.manifest import SPLITS, Manifest
from semdec.shards.samples import Text
from semdec.shards.split import Split

log = logging.getLogger("semdec")

_LOSSLESS = "HuggingFaceTB/SmolLM2-135M-Instruct"
_STORED_SAMPLES, _CHARACTERS, _SHOWN = 128, 4096, 40


def check_targets(texts: list[Text], vocabulary: Vocabulary, encoder: str) -> None:
    """Warn if any of these targets comes back changed, and show the one that loses most."""
    targets = [part[:_CHARACTERS].strip() for text in texts for part in (text.thinking, text.solution) if part]
    changed = [pair for pair in zip(targets, vocabulary.as_written(targets), strict=True) if pair[0] != pair[1].strip()]
    if not changed:
        return
    lost = sum(_lost(*pair) for pair in changed) / sum(map(len, targets))
    target, written = max(changed, key=lambda pair: _lost(*map(str.lower, pair)) / len(pair[0]))
    differs = next((at for at, (a, b) in enumerate(zip(target.lower(), written.lower(), strict=False)) if a != b), 0)
    start = max(0, min(differs - _SHOWN // 2, len(target) - _SHOWN))
    shown = slice(start, start + _SHOWN)
    log.warning(
        f"the tokenizer of {encoder} cannot write {len(changed):,} of {len(targets):,} sampled targets as they are, "
        f"and loses {lost:.0%} of all characters: {target[shown]!r} becomes {written[shown]!r}.\n"
        f"If that matters, build with a byte-level tokenizer, such as that of --encoder {_LOSSLESS}."
    )


def check_stored_targets(folder: str) -> None:
    manifest = Manifest.read(folder)
    split = max((Split(folder, manifest, name) for name in SPLITS), key=len)
    samples = split.read(np.unique(np.arange(_STORED_SAMPLES) * len(split) // _STORED_SAMPLES))
    vocabulary = Vocabulary(Tokenizers.of_shards(folder, manifest).main, manifest.text)
    check_targets([sample.text for sample in samples], vocabulary, manifest.encoder.name)


def _lost(target: str, written: str) -> int:
    return (Counter(target) - Counter(written)).total()
