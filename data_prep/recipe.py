"""What turns a row into a sample: the encoder, both tokenizers and the limits. New, or copied with `--like`."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

from data_prep.config import DEFAULT_ENCODER, BuildConfig
from data_prep.corpus import Survey
from semdec.config import MAX_TARGET_TOKENS, Y_VOCAB_SIZE
from semdec.data.encoder import FrozenEncoder
from semdec.data.hub import Pretrained, special_ids
from semdec.data.manifest import EncoderInfo, Features, Manifest, TextFormat
from semdec.data.packed import Packed
from semdec.data.shards import FEATURE, Sample, Text
from semdec.data.tokens import MARKER, Tokenizers
from semdec.errors import SemdecError
from semdec.world import local_device

_SOURCE_TOKENS_WITHOUT_A_LIMIT = 2048


@dataclass(frozen=True)
class Recipe:
    info: EncoderInfo
    encoder: FrozenEncoder
    table: Tensor
    tokenizers: Tokenizers
    features: Features

    def samples(self, texts: list[Text], counts: Counter[str]) -> list[Sample]:
        """Tokenize and encode, adding to `counts` the rows that are cut or have no tokens."""
        solutions = [text.solution for text in texts]
        sources = self.tokenizers.sources([text.problem for text in texts])
        targets = self.tokenizers.targets([text.thinking for text in texts], solutions)
        samples = []
        for text, source, target, y in zip(texts, sources, targets, self.tokenizers.ys(solutions), strict=True):
            if len(source[0]):
                samples.append(Sample(text, source[0], target[0], y[0]))
                counts.update(cut=source[1] or target[1], cut_source=source[1], cut_target=target[1], cut_y=y[1])
        counts.update(kept=len(samples), skipped=len(texts) - len(samples))
        if self.features == "none" or not samples:
            return samples
        a, b = self.encoder(Packed.of([sample.source for sample in samples]))
        b_rows = np.split(self._stored(b.values), np.cumsum(b.lengths)[:-1])
        return [replace(s, a=a_s, b=b_s) for s, a_s, b_s in zip(samples, self._stored(a), b_rows, strict=True)]

    def _stored(self, features: Tensor) -> np.ndarray:
        if not (largest := float(features.abs().max())) <= float(np.finfo(FEATURE).max):
            raise SemdecError(f"{self.info.name} gives a feature of {largest}, past fp16.", "Pass --features none.")
        return features.half().cpu().numpy()


def make_recipe(config: BuildConfig, survey: Survey, trust_remote_code: bool) -> Recipe:
    if config.like:
        return _copied_recipe(Path(config.like), config, survey, trust_remote_code)
    pooling = config.pooling or "mean"
    pretrained = Pretrained.latest(config.encoder or DEFAULT_ENCODER, trust_remote_code)
    encoder, dtype = pretrained.encoder(pooling, local_device())
    tokenizer = pretrained.tokenizer()
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SemdecError(f"{pretrained.name} has no fast tokenizer.", "Use an encoder that has a tokenizer.json.")
    text = TextFormat(
        *special_ids(tokenizer),
        marker=MARKER if survey.has_thinking else None,
        max_source_tokens=_source_limit(config.max_source_tokens, encoder, tokenizer),
        max_target_tokens=config.max_target_tokens or MAX_TARGET_TOKENS,
    )
    tokenizers = Tokenizers(tokenizer.backend_tokenizer, train_y_tokenizer(survey.solutions), text)
    info = EncoderInfo(pretrained.name, pretrained.revision, pooling, encoder.probe(tokenizers.vocab_size))
    return Recipe(info, encoder, encoder.table.to("cpu", dtype), tokenizers, config.features or "ab")


def train_y_tokenizer(solutions: list[str]) -> Tokenizer:
    """A byte-level BPE with pad id 0. Few solutions give fewer than the full number of tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=Y_VOCAB_SIZE, special_tokens=["<pad>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(solutions, trainer)
    return tokenizer


def _copied_recipe(folder: Path, config: BuildConfig, survey: Survey, trust_remote_code: bool) -> Recipe:
    manifest = Manifest.read(folder)
    info, text = manifest.encoder, manifest.text
    theirs = {
        "encoder": info.name,
        "pooling": info.pooling,
        "max_source_tokens": text.max_source_tokens,
        "max_target_tokens": text.max_target_tokens,
    }
    for flag, value in theirs.items():
        if (ours := getattr(config, flag)) not in (None, value):
            raise SemdecError(f"--{flag} is {ours}, but --like {folder} has {value}.", f"Leave out --{flag}.")
    encoder, dtype = Pretrained.recorded(info, trust_remote_code).encoder(info.pooling, local_device())
    tokenizers = Tokenizers.read(folder, replace(text, marker=text.marker or (MARKER if survey.has_thinking else None)))
    return Recipe(info, encoder, encoder.table.to("cpu", dtype), tokenizers, config.features or manifest.features)


def _source_limit(asked: int | None, encoder: FrozenEncoder, tokenizer: Any) -> int:
    stated = getattr(encoder.model.config, "max_position_embeddings", None), tokenizer.model_max_length
    limit = min((n for n in stated if n and 0 < n < 10**9), default=None)  # a tokenizer without one says 1e30
    if asked and limit and asked > limit:
        raise SemdecError(f"--max_source_tokens {asked} is past the encoder's positions.", f"Pass at most {limit}.")
    return asked or limit or _SOURCE_TOKENS_WITHOUT_A_LIMIT
