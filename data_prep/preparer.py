"""What turns a row into a sample: the encoder, both tokenizers and the limits. New, or copied with `--like`."""

import json
import logging
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor

from data_prep.config import DEFAULT_ENCODER, BuildConfig
from data_prep.survey import Survey
from semdec.config import MAX_TARGET_TOKENS, Y_VOCAB_SIZE
from semdec.errors import SemdecError
from semdec.frozen.hub import Pretrained, own_pooling
from semdec.frozen.source import FrozenEncoder, SourceTokenizer, measure_shape
from semdec.frozen.tokens import Tokenizers
from semdec.frozen.trials import learned_positions
from semdec.frozen.vocabulary import MARKER, Vocabulary, special_ids, table_of
from semdec.inputs.rows import Row
from semdec.packed import Packed
from semdec.shards.int8 import quantize
from semdec.shards.manifest import BDtype, EncoderInfo, Features, Manifest, TextFormat
from semdec.shards.samples import FEATURE, INDEX, Sample, Text, tar_bytes
from semdec.world import local_device

log = logging.getLogger("semdec")

_SOURCE_TOKENS_WITHOUT_A_LIMIT = 2048
# Training a BPE takes time in the square of a word's length. A word is a run of letters, digits, spaces or others.
_LONGEST_BPE_WORD = 10_000
_WORD = re.compile(r"[^\W\d_]+|\d+|\s+|(?:[^\w\s]|_)+")
_NPY_HEADER = 128


@dataclass(frozen=True)
class Preparer:
    info: EncoderInfo
    text: TextFormat
    encoder: FrozenEncoder
    table: Tensor
    tokenizers: Tokenizers
    features: Features
    b_dtype: BDtype
    drops_overlong: bool

    @cached_property
    def source(self) -> SourceTokenizer:
        return SourceTokenizer(self.tokenizers.main, self.text, self.info.prefix)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizers.main, self.text)

    def samples(self, rows: list[Row], counts: Counter[str]) -> list[Sample | None]:
        """Tokenize and encode. A row that is left out gives None, and `counts` learns what became of each."""
        samples = self._tokenized(rows, counts)
        kept = [sample for sample in samples if sample]
        if self.features == "none" or not kept:
            return samples
        encoded = iter(self._encoded(kept))
        return [sample and next(encoded) for sample in samples]

    def row_bytes(self, examples: list[Text]) -> float:
        """The mean size of a stored row, judged by these without encoding them."""
        shape, total = self.info.shape, 0
        for sample in filter(None, self._tokenized([Row(text, "") for text in examples], Counter())):
            arrays, b = [ids.nbytes for ids in (sample.source, sample.target, sample.y)], len(sample.source)
            if self.features == "ab":
                arrays += [2 * shape.a.width]
                arrays += [b * shape.b.width, 4 * shape.b.width] if self.b_dtype == "int8" else [2 * b * shape.b.width]
            total += tar_bytes([len(json.dumps(vars(sample.text))), *(_NPY_HEADER + size for size in arrays)])
        return total / len(examples) + INDEX.itemsize

    def _tokenized(self, rows: list[Row], counts: Counter[str]) -> list[Sample | None]:
        texts = [row.text for row in rows]
        solutions = [text.solution for text in texts]
        sources = self.source.sources([text.problem for text in texts])
        for at, row in enumerate(rows):
            if row.turns and sources[at][1]:
                sources[at] = self.source.sources([self.source.latest(row.turns)])[0][0], True
        targets = self.vocabulary.targets([text.thinking for text in texts], solutions)
        samples: list[Sample | None] = []
        for text, source, target, y in zip(texts, sources, targets, self.tokenizers.ys(solutions), strict=True):
            too_long = source[1] or target[1]
            fate = "skipped" if not len(source[0]) else "dropped" if too_long and self.drops_overlong else "kept"
            counts[fate] += 1
            if fate == "kept":
                cuts = {"cut": too_long, "cut_source": source[1], "cut_target": target[1], "cut_y": y[1]}
                counts.update(name for name, happened in cuts.items() if happened)
            samples.append(Sample(text, source[0], target[0], y[0]) if fate == "kept" else None)
        return samples

    def _encoded(self, samples: list[Sample]) -> list[Sample]:
        a, b = self.encoder(Packed.of([sample.source for sample in samples]))
        for features in (a, b.values):
            if not (largest := float(features.abs().max())) <= float(np.finfo(FEATURE).max):
                raise SemdecError(
                    f"{self.info.name} gives a feature of {largest}, past fp16.", "Pass --features none --overwrite."
                )
        as_int8 = self.b_dtype == "int8"
        rows = np.split((b.values if as_int8 else b.values.half()).cpu().numpy(), np.cumsum(b.lengths)[:-1])
        stored = [quantize(row) if as_int8 else (row, None) for row in rows]
        return [
            replace(sample, a=its_a, b=its_b, b_scale=scale)
            for sample, its_a, (its_b, scale) in zip(samples, a.half().cpu().numpy(), stored, strict=True)
        ]


def make_preparer(
    config: BuildConfig, survey: Survey, trust_remote_code: bool, begun: dict[str, Any] | None
) -> Preparer:
    """A resumed build keeps the hub commit and the pooling that it has `begun` with."""
    if config.like:
        return _copied_preparer(config.like, config, survey, trust_remote_code)
    pretrained = Pretrained.find(
        config.encoder or DEFAULT_ENCODER, begun["revision"] if begun else None, trust_remote_code
    )
    pooling = begun["pooling"] if begun else config.pooling or own_pooling(pretrained, config.prefix)
    encoder, dtype = pretrained.encoder(config.pooling or pooling, local_device(), config.layer)
    if config.pooling and not encoder.pooling:
        raise SemdecError(f"{pretrained.name} makes Data A itself.", "Leave out --pooling.")
    tokenizer = pretrained.tokenizer()
    _set_language(tokenizer, config.language)
    rows = len(table_of(encoder.model))
    text = TextFormat(
        *special_ids(tokenizer, rows),
        marker=MARKER if survey.has_thinking else None,
        max_source_tokens=_source_limit(config.max_source_tokens, encoder, tokenizer),
        max_target_tokens=config.max_target_tokens or MAX_TARGET_TOKENS,
    )
    tokenizers = Tokenizers(_within_table(tokenizer.backend_tokenizer, rows), train_y_tokenizer(survey.solutions))
    shape = measure_shape(encoder, table_of(encoder.model), tokenizers.main.get_vocab_size())
    prefix = config.prefix or None
    info = EncoderInfo(pretrained.name, pretrained.revision, encoder.pooling, shape, encoder.layer, prefix)
    storage = config.features or "ab", config.b_dtype or "fp16"
    table = table_of(encoder.model).to("cpu", dtype)
    return Preparer(info, text, encoder, table, tokenizers, *storage, config.overlong == "drop")


def _copied_preparer(folder: str, config: BuildConfig, survey: Survey, trust_remote_code: bool) -> Preparer:
    manifest = Manifest.read(folder)
    info, text = manifest.encoder, manifest.text
    theirs = {
        "encoder": info.name,
        "pooling": info.pooling,
        "layer": info.layer,
        "prefix": info.prefix,
        "max_source_tokens": text.max_source_tokens,
        "max_target_tokens": text.max_target_tokens,
    }
    for flag, value in theirs.items():
        if (ours := getattr(config, flag)) not in (None, value):
            raise SemdecError(f"--{flag} is {ours}, but --like {folder} has {value}.", f"Leave out --{flag}.")
    if config.language:
        raise SemdecError(f"--like {folder} brings its tokenizer, with its language.", "Leave out --language.")
    pretrained = Pretrained.recorded(info, folder, trust_remote_code)
    encoder, dtype = pretrained.encoder(info.pooling, local_device(), info.layer)
    tokenizers = Tokenizers.of_shards(folder, manifest)
    if survey.has_thinking and not text.marker:
        text = replace(text, marker=MARKER)
    storage = config.features or manifest.features, config.b_dtype or manifest.b_dtype
    table = table_of(encoder.model).to("cpu", dtype)
    return Preparer(info, text, encoder, table, tokenizers, *storage, config.overlong == "drop")


def _set_language(tokenizer: Any, language: str | None) -> None:
    if not getattr(tokenizer, "src_lang", None):
        if language:
            raise SemdecError("the encoder's tokenizer does not mark a text's language.", "Leave out --language.")
        return
    if language and language not in tokenizer.get_vocab():
        raise SemdecError(f"the tokenizer has no language {language!r}.", f"Write it like {tokenizer.src_lang}.")
    tokenizer.src_lang = language or tokenizer.src_lang
    log.info(f"The tokenizer marks each problem as {tokenizer.src_lang}. --language chooses another.")


def _within_table(tokenizer: Tokenizer, rows: int) -> Tokenizer:
    """A token that was added to the tokenizer, and not to the table, is spelled in ordinary ones."""
    if max(tokenizer.get_vocab().values()) < rows:
        return tokenizer
    parts = json.loads(tokenizer.to_str())
    parts["added_tokens"] = [token for token in parts["added_tokens"] if token["id"] < rows]
    tokenizer = Tokenizer.from_str(json.dumps(parts))
    if (last := max(*tokenizer.get_vocab().values(), *tokenizer.encode("").ids, 0)) >= rows:
        raise SemdecError(
            f"the tokenizer has ids up to {last:,}, and the encoder's table has {rows:,} rows.",
            "Save the model with the tokenizer that it was trained with.",
        )
    return tokenizer


def _source_limit(asked: int | None, encoder: FrozenEncoder, tokenizer: Any) -> int:
    positions = getattr(encoder.model.config, "max_position_embeddings", None)
    stated = positions, tokenizer.model_max_length, learned_positions(encoder)
    limit = min((n for n in stated if n and 0 < n < 10**9), default=None)  # a tokenizer without one says 1e30
    if asked and limit and asked > limit:
        raise SemdecError(f"--max_source_tokens {asked} is past the encoder's positions.", f"Pass at most {limit}.")
    return asked or limit or _SOURCE_TOKENS_WITHOUT_A_LIMIT


def train_y_tokenizer(solutions: list[str]) -> Tokenizer:
    """A byte-level BPE with pad id 0. Few solutions give fewer than the full number of tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=Y_VOCAB_SIZE, special_tokens=["<pad>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(map(_without_endless_words, solutions), trainer)
    return tokenizer


def _without_endless_words(text: str) -> str:
    return _WORD.sub(lambda word: word[0][:_LONGEST_BPE_WORD], text) if len(text) > _LONGEST_BPE_WORD else text
