"""What turns a row into a sample: tokenizing it, cutting it to the limits, and adding its features."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_prep.survey import Survey
from semdec.device.kernels import has_fast_fp16
from semdec.device.transfer import AsyncHostCopy, Packed
from semdec.errors import SemdecError
from semdec.frozen.media import MediaBackbone
from semdec.frozen.probes import holds_in_fp16
from semdec.frozen.retokenizer import Retokenizer
from semdec.frozen.text import SourceTokenizer, TextBackbone
from semdec.frozen.tokens import Tokenized, Tokenizers
from semdec.frozen.vocabulary import Vocabulary
from semdec.inputs.media import Media
from semdec.inputs.rows import Row
from semdec.shards.int8 import quantize
from semdec.shards.manifest import BDtype, EncoderInfo, Features, TextFormat
from semdec.shards.samples import DIGEST, FEATURE, ID, INDEX, SHORT_INDEX, Sample, Text, tar_bytes

log = logging.getLogger("semdec")

_NPY_HEADER, _LARGEST = 128, float(np.finfo(FEATURE).max)
_FEWEST_TRIAL_ROWS, _TRIAL_TOKENS = 32, 512


@dataclass(frozen=True)
class Preparer:
    info: EncoderInfo
    text: TextFormat
    encoder: TextBackbone | MediaBackbone | None
    """None where the rows bring their own features."""
    table: Tensor
    tokenizers: Tokenizers
    features: Features
    b_dtype: BDtype
    drops_overlong: bool
    in_fp16: bool = False
    """Whether the encoder's products are."""

    @cached_property
    def source(self) -> SourceTokenizer:
        return SourceTokenizer(self.tokenizers, self.text, self.info, lambda: self.encoder)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizers.main, self.text)

    @cached_property
    def _speller(self) -> Retokenizer | None:
        return Retokenizer(self.tokenizers, self.text, self.info) if self.info.spells else None

    @cached_property
    def longest_clip(self) -> float:
        """In seconds."""
        return (
            self.encoder.longest(self.text.max_source_tokens) if isinstance(self.encoder, MediaBackbone) else math.inf
        )

    def at_its_fastest(self, examples: list[Text], rows: Iterator[Row]) -> "Preparer":
        """With its encoder in fp16, if that is on a GPU in fp32, and these texts or the first rows' files bear it."""
        encoder = self.encoder
        if not encoder or self.features == "none" or not has_fast_fp16(encoder.device):
            return self
        if isinstance(encoder, MediaBackbone):
            files = (row.media for row in rows if row.media and row.media.seconds <= self.longest_clip)
            some = [file.decoded(encoder.rate) for file in islice(files, _FEWEST_TRIAL_ROWS)]
        else:
            sources = self.source.sources([text.problem for text in examples])
            some = [ids[:_TRIAL_TOKENS] for ids, _ in sources if len(ids)]
        if encoder.dtype != torch.float32 or len(some) < _FEWEST_TRIAL_ROWS:
            return self
        holds = holds_in_fp16(encoder, some if self.info.media else Packed.of(some[:: len(some) // _FEWEST_TRIAL_ROWS]))
        log.info(
            "The encoder runs in fp16." if holds else "fp16 would blur the encoder's features, so it runs in fp32."
        )
        return replace(self, in_fp16=holds)

    def with_features(self, rows: list[Row], samples: list[Sample | None]) -> list[Sample | None]:
        """For what `tokenized` has made of these rows."""
        if not self.encoder:
            return [sample and self._with_own(sample, row) for sample, row in zip(samples, rows, strict=True)]
        kept = [(sample, row) for sample, row in zip(samples, rows, strict=True) if sample]
        if self.features == "none" or not kept:
            return samples
        if isinstance(self.encoder, MediaBackbone):
            encoded = self._of_files([(sample, row.media) for sample, row in kept if row.media], self.encoder)
        else:
            encoded = self._of_texts([sample for sample, _ in kept])
        return [sample and next(encoded) for sample in samples]

    def row_bytes(self, survey: Survey) -> float:
        """The mean size of a stored row, judged by the survey's examples without encoding them."""
        shape, examples, total = self.info.shape, survey.examples, 0
        each, own_b = self.info.stored_as.itemsize, self._mean_length(survey)
        for sample in filter(None, self.tokenized([Row(text, "") for text in examples], Counter())):
            all_ids, b = (sample.source, sample.spelling, sample.target, sample.y), own_b or len(sample.source)
            arrays = [ids.nbytes for ids in all_ids if ids is not None]
            arrays += [DIGEST.itemsize] * (not self.info.reads_text) + [each * shape.a.width] * (
                self.features != "none"
            )
            if self.features == "ab":
                width = shape.b.width
                arrays += [b * width, 2 * each * width] if self.b_dtype == "int8" else [each * b * width]
            total += tar_bytes([len(sample.text_member()), *(_NPY_HEADER + size for size in arrays)])
        return total / len(examples) + (INDEX if self._speller else SHORT_INDEX).itemsize

    def _mean_length(self, survey: Survey) -> int:
        """The mean number of vectors that a row keeps of Data B, or 0 if it has one for each token."""
        if isinstance(self.encoder, MediaBackbone):
            rate, clips = self.encoder.frame_rate, ((int(tenths) / 10, rows) for tenths, rows in survey.clips.items())
            seconds = sum(rows * length for length, rows in clips if length <= self.longest_clip) / survey.rows
            return math.ceil(seconds * rate) if rate else self.text.max_source_tokens
        lengths, limit = own.lengths if (own := survey.features.get("data_b")) else [], self.text.max_source_tokens
        kept = (rows * min(length, limit) for length, rows in lengths if length <= limit or not self.drops_overlong)
        return round(sum(kept) / survey.rows)

    def tokenized(self, rows: list[Row], counts: Counter[str], splits: Sequence[str] = ()) -> list[Sample | None]:
        """A row that is left out gives None, and `counts` learns what became of each."""
        texts = [row.text for row in rows]
        solutions, (sources, spellings) = [text.solution for text in texts], self._sources(rows)
        targets = self.vocabulary.targets([text.thinking for text in texts], solutions)
        samples: list[Sample | None] = []
        parts = zip(rows, sources, targets, self.tokenizers.ys(solutions), strict=True)
        for (row, source, target, y), spelling, split in zip_longest(parts, spellings, splits):
            too_long = source[1] or target[1]
            fate = "skipped" if not len(source[0]) else "dropped" if too_long and self.drops_overlong else "kept"
            # A clip that was cut would lack words that its text has.
            if self.info.kind == "audio" and row.media and row.media.seconds > self.longest_clip:
                fate = "dropped"
                counts["long_clips"] += 1
            if fate == "kept" and split == "train" and self.vocabulary.has_unknown(target[0]):
                fate = "unwritable"
            counts[fate] += 1
            if fate == "kept" and (too_long or y[1]):
                cuts = {"cut": too_long, "cut_source": source[1], "cut_target": target[1], "cut_y": y[1]}
                counts.update(name for name, happened in cuts.items() if happened)
            sample = Sample(row.text, source[0], target[0], y[0], spelling=spelling, kept=row.kept)
            samples.append(sample if fate == "kept" else None)
        return samples

    def _sources(self, rows: list[Row]) -> tuple[list[Tokenized], list[np.ndarray]]:
        """And their spellings, if the set has those."""
        if not self.info.reads_text:
            has_b, limit = self.features == "ab", self.text.max_source_tokens
            lengths = (len(row.features.arrays()["data_b"]) if row.features and has_b else 1 for row in rows)
            return [(np.zeros(min(length, limit), ID), length > limit) for length in lengths], []
        sources = self.source.sources(problems := [row.text.problem for row in rows])
        for at, row in enumerate(rows):
            if row.turns and sources[at][1]:
                problems[at] = self.source.latest(row.turns)
                sources[at] = self.source.sources([problems[at]])[0][0], True
        return self._speller.spelled(problems, sources) if self._speller else (sources, [])

    def _with_own(self, sample: Sample, row: Row) -> Sample:
        assert row.features
        sample = replace(sample, digest=np.array([row.features.digest], DIGEST))
        a, b = row.features.data_a(self.info.pooling), row.features.b
        return self._with_features(sample, a, None if b is None else b[: len(sample.source)])

    def _with_features(self, sample: Sample, a: np.ndarray, b: np.ndarray | None) -> Sample:
        dtype = self.info.stored_as
        if b is None or self.features == "a":
            return replace(sample, a=a.astype(dtype))
        b, scale = quantize(b, dtype) if self.b_dtype == "int8" else (b.astype(dtype, copy=False), None)
        return replace(sample, a=a.astype(dtype), b=b, b_scale=scale)

    def _of_texts(self, samples: list[Sample]) -> Iterator[Sample]:
        """A problem with several solutions is encoded once."""
        distinct = {sample.source.tobytes(): sample.source for sample in samples}
        features = dict(zip(distinct, self._encoded(lambda: Packed.of(list(distinct.values()))), strict=True))
        return (self._with_features(sample, *features[sample.source.tobytes()]) for sample in samples)

    def _of_files(self, pairs: list[tuple[Sample, Media]], encoder: MediaBackbone) -> Iterator[Sample]:
        distinct = {file.digest: file for _, file in pairs}
        found = self._encoded(lambda: (file.decoded(encoder.rate) for file in distinct.values()))
        features = dict(zip(distinct, found, strict=True))
        for sample, file in pairs:
            a, b = features[file.digest]
            source, digest = np.zeros(len(b) if self.features == "ab" else 1, ID), np.array([file.digest], DIGEST)
            yield self._with_features(replace(sample, source=source, digest=digest, file=file.name), a, b)

    def _encoded(self, source: Callable[[], Any]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each problem's Data A and Data B, on the host."""
        encoder, has_b = self.encoder, self.features == "ab"
        assert encoder
        for in_fp16 in dict.fromkeys([self.in_fp16, False]):  # a rare text can overflow where the trial's did not
            with torch.autocast(encoder.device.type, torch.float16, enabled=in_fp16):
                a, b = encoder(source(), has_b)
            if (largest := float(torch.stack([x.abs().max() for x in (a, b.values) if x.numel()]).max())) <= _LARGEST:
                break
        else:
            remedy = "another --layer or --encoder, and" if self.info.media else "--features none"
            raise SemdecError(
                f"{self.info.name} gives a feature of {largest}, past fp16.", f"Pass {remedy} --overwrite."
            )
        on_host = AsyncHostCopy(a), AsyncHostCopy(b.values if self.b_dtype == "int8" else b.values.half())
        return zip(on_host[0].get(), np.split(on_host[1].get(), b.lengths.cumsum()[:-1]), strict=True)
